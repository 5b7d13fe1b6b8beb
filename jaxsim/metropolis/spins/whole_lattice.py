"""The checkerboard update with a thread to each word, so that one large lattice fills a GPU.

All words must finish a colour before any starts the next, which lanes cannot arrange among
themselves. So XLA runs the code of `words` on whole arrays, and gets the same spins as lanes do.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.ensemble.progress import Progress
from jaxsim.lockstep.random import Stream
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.metropolis.spins import words
from jaxsim.metropolis.spins.checkerboard import Checkerboard
from jaxsim.metropolis.spins.program import Shuffle, first_stream, per_spin
from jaxsim.network.functions import Value

_BLOCK = 32  # sweeps in a call: a GPU runs a loop of fixed length without asking the host
Words = tuple[Stream, Value, Value]  # each array is (temperatures, replicas, words)


def through_all_bits(step: Any, doubt: words.Doubt) -> Value:
    """For a GPU: one kernel, with nothing written in between and no test of when to stop."""
    while doubt.bits_left:
        doubt = step(doubt)
    return doubt.below


def _settle(step: Any, doubt: words.Doubt) -> Value:
    def until_settled() -> Value:
        return lax.while_loop(lambda d: (d.bits_left > 0) & d.spins.any(), step, doubt).below

    return lax.platform_dependent(cpu=until_settled, default=lambda: through_all_bits(step, doubt))


def _reader(array: Value) -> words.Read:
    return lambda index: array.at[..., index].get(mode="promise_in_bounds")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _filled(
    packing: words.Packing, n: int, keys: Value, shuffle: Value, turning: Value, start: Value
) -> Words:
    key = keys[..., :1], keys[..., 1:]
    stream, turned = first_stream(key, jnp.arange(n)[:, None], shuffle, turning)
    at_random, given = shuffle == Shuffle.EACH_SPIN.value, jnp.split(start, 2, -1)
    index = jnp.arange(packing.words)
    stream, (black, white) = words.first_words(packing, stream, index, given, turned, at_random)
    return stream, black, white


@functools.partial(jax.jit, static_argnums=(0, 1))
def _swept(
    program: Checkerboard, sweeps: int, lattices: Words, thresholds: Value
) -> tuple[Words, Value]:
    packing = program.packing

    def sweep(lattices: Words, _: None) -> tuple[Words, Value]:
        (stream, *spins), index = lattices, jnp.arange(packing.words)
        limits = jnp.split(thresholds, thresholds.shape[-1], -1)
        for colour in (0, 1):
            own = spins[colour]
            unlike = packing.unlike(own, _reader(spins[1 - colour]), colour, index)
            groups = words.groups(own, unlike, limits, program.has_field)
            stream, flips = words.flips(stream, groups, packing.used(index), _settle)
            # Or XLA may compute a word afresh for each neighbour that reads it.
            stream, spins[colour] = lax.optimization_barrier((stream, own ^ flips))
        counts = words.counts(packing, spins[0], _reader(spins[1]), index)
        totals = jnp.stack([count.sum(-1, np.uint32) for count in counts])
        return (stream, spins[0], spins[1]), totals

    return lax.scan(sweep, lattices, length=sweeps)


def run(
    program: Checkerboard,
    inputs: dict[str, Value],
    n: int,
    sweeps: range,
    progress: Progress | None,
) -> dict[str, Value]:
    """What lanes would write. `sweeps` holds the counts of sweeps after which to record."""
    shuffle, thresholds = inputs["plan"][0, 0, 2], jnp.asarray(inputs["thresholds"])
    lattices = _filled(
        program.packing, n, inputs["key"], shuffle, inputs["turning"], inputs["start"]
    )
    total = sweeps[-1]
    if is_tracing():
        lattices, counts = _swept(program, total, lattices, thresholds)
    else:
        blocks = []
        for length in [_BLOCK] * (total // _BLOCK) + [1] * (total % _BLOCK):
            lattices, block = _swept(program, length, lattices, thresholds)
            blocks.append(block)
            if len(blocks) % 8 == 0:
                blocks[-8:] = jax.device_get(blocks[-8:])
                if progress:
                    progress(min(len(blocks) * _BLOCK / total, 1.0))
        counts = np.concatenate(jax.device_get(blocks))
    unlike, up = counts[sweeps.start - 1 :: sweeps.step].transpose(1, 2, 3, 0)
    energy, magnetization = per_spin(unlike, up, program.sites, *inputs["terms"][0, 0])
    spins = jnp.concatenate(lattices[1:], -1)
    return {"energy": energy, "magnetization": magnetization, "spins": spins}
