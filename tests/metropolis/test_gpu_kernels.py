"""What a CPU can check of the code for GPUs."""

import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
from ensemble.test_engines import Captured, find_ptxas
from expectations import assert_frequency

import jaxsim as js
from jaxsim.lockstep import choice, gpu, launch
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
    ptxas = find_ptxas() or pytest.skip("ptxas is not installed")

    def capture(task, *_):
        raise Captured(task)

    monkeypatch.setattr(launch, "_self_test", lambda platform: None)
    monkeypatch.setattr(choice, "choose", capture)
    with pytest.raises(Captured) as caught:
        CALLS[call]()
    source = tmp_path / "kernel.ptx"
    source.write_text(gpu.GpuEngine(*caught.value.args).ptx)
    for card in ("sm_75", "sm_90"):
        subprocess.run([ptxas, "-O1", f"-arch={card}", source, "-o", tmp_path / "k.o"], check=True)


def test_comparing_all_bits_flips_each_spin_at_its_rate():
    stream = Stream(*np.random.default_rng(0).integers(1, 2**32, (4, 2**17), np.uint32))
    everywhere = np.full(2**17, 2**32 - 1, np.uint32)
    groups = [(everywhere, np.array([round(2**31 * 1e-3)], np.uint32))]
    flips = words.flips(stream, groups, everywhere, whole_lattice.through_all_bits)[1]
    assert_frequency(np.unpackbits(np.asarray(flips).view(np.uint8)), 1e-3)
