"""Tells whether a step's few samples of the rates have missed a pulse."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.master.process import Numbers, Process
from jaxsim.master.space import Space
from jaxsim.network.functions import Value
from jaxsim.network.intervals import Interval, enclose

_PIECES = 128


def _simpson(samples: Value) -> Value:
    """The mean over time."""
    return (samples[:-2:2] + 4 * samples[1::2] + samples[2::2]).mean(0) / 6


def is_blind(
    process: Process,
    space: Space,
    numbers: Numbers,
    p: Value,
    first: Value,
    last: Value,
    allowed: Value,
) -> Value:
    """Whether five even samples from `first` to `last` misjudge a rate's integral.

    Each rate is followed closely at the likeliest state and at the one where it may vary most. A
    pulse shows either in those samples, or in interval bounds that stand out from them however
    finely the step is cut. Bounds that are merely loose shrink with the pieces.
    """

    def laws(counts: Value, t: Value) -> Value:
        scope = process.scope(counts, numbers, t)
        sizes = [
            scope.number(mean) + 0 * counts[0]
            for step in process.structure.reactions
            for _, mean in step.bursts
        ]
        return jnp.stack([*process.propensities(counts, numbers, t), *sizes])

    whole = enclose(laws, space.counts, Interval(first, last))
    widest = jnp.argmax(jnp.where(space.live, whole.high - whole.low, -1.0), 1)
    probes = space.counts[:, jnp.append(widest, jnp.argmax(p * space.live))]
    times = first + (last - first) * np.linspace(0, 1, _PIECES + 1)
    samples = jax.vmap(laws, (None, 0))(probes, times)

    def excess(stride: int) -> Value:
        ends, values = times[::stride], samples[::stride]
        low, high = jax.vmap(lambda a, b: enclose(laws, probes, Interval(a, b)))(
            ends[:-1], ends[1:]
        )
        above = high - jnp.maximum(values[:-1], values[1:])
        return jnp.maximum(above, jnp.minimum(values[:-1], values[1:]) - low).max(0)

    floor = allowed / (last - first) + 1e-13 * jnp.abs(samples).max(0)
    fine = jnp.nan_to_num(excess(1), nan=jnp.inf, posinf=jnp.inf)
    hidden = (fine > _PIECES * floor) & ~(fine < 0.6 * excess(4))
    close, five, three = (_simpson(samples[::stride]) for stride in (1, _PIECES // 4, _PIECES // 2))
    missed = jnp.abs(close - five) > jnp.maximum(jnp.abs(five - three), floor)
    return ((hidden | missed) & jnp.isfinite(samples).all(0)).any()
