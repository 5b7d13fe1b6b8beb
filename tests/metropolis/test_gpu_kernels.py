"""What a CPU can check of the code for GPUs."""

import jax.numpy as jnp
import numpy as np
import pytest
from ensemble import test_engines
from expectations import assert_frequency

import jaxsim as js
from jaxsim.lockstep.random import Stream
from jaxsim.metropolis.spins import whole_lattice, words

CALLS = {
    "sample": lambda: js.metropolis.sample(lambda x: jnp.log(x).sum(), np.ones(8), 10, seed=0),
    "random": lambda: js.metropolis.ising(20, 2.0, 1, seed=0),
    "checkerboard": lambda: js.metropolis.ising(20, 2.0, 1, seed=0, update="checkerboard"),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_kernels_assemble(call, monkeypatch, tmp_path):
    monkeypatch.setitem(test_engines.CALLS, call, CALLS[call])
    test_engines.test_kernels_assemble_for_old_and_new_gpus(call, monkeypatch, tmp_path)


def test_comparing_all_bits_flips_each_spin_at_its_rate():
    stream = Stream(*np.random.default_rng(0).integers(1, 2**32, (4, 2**17), np.uint32))
    everywhere = np.full(2**17, 2**32 - 1, np.uint32)
    groups = [(everywhere, np.array([round(2**31 * 1e-3)], np.uint32))]
    flips = words.flips(stream, groups, everywhere, whole_lattice.through_all_bits)[1]
    assert_frequency(np.unpackbits(np.asarray(flips).view(np.uint8)), 1e-3)
