"""Follows the rates between a step's few samples, so that no pulse is missed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.master.process import Numbers, Process
from jaxsim.master.space import Space
from jaxsim.network.functions import Value
from jaxsim.network.intervals import Interval, enclose

_PIECES = 128
SHARES = np.linspace(0, 1, _PIECES + 1)


class Watch(NamedTuple):
    """Samples are (times, laws, states), and 0 where a law is not always finite."""

    few: Value  # at the step's own times
    close: Value  # at SHARES of it
    hidden: Value  # whether a pulse may lie even between these

    def total(self, errors: Value) -> Value:
        """Of errors in each law, at the state where that is greatest."""
        return errors.sum(0).max()


def watch(
    process: Process, space: Space, numbers: Numbers, p: Value, few: Value, allowed: Value
) -> Watch:
    """Follows each rate closely at the likeliest state, and at the one where it may vary most.

    A pulse shows either in those samples, or in interval bounds that stand out from them however
    finely the step is cut. Bounds that are merely loose shrink with the pieces.
    """
    first, last = few[0], few[-1]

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
    times = first + (last - first) * SHARES
    both = jax.vmap(laws, (None, 0))(probes, jnp.append(times, few))
    samples, finite = both[: len(SHARES)], jnp.isfinite(both).all(0)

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
    both = jnp.where(finite, both, 0.0)
    return Watch(both[len(SHARES) :], both[: len(SHARES)], (hidden & finite).any())
