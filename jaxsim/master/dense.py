"""exp(tA) p by scaling and squaring, for small spaces however stiff.

All entries stay positive and columns keep their sum, so nothing cancels and slow rates survive
beside fast ones. Each time is built from the squares that its binary digits name.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.master.links import Links
from jaxsim.network.functions import Value

_JUMPS = 0.125  # expected in the shortest time, at the fastest rate
_TERMS = 11  # the next is below 1e-19
_MOST_SQUARINGS = 72


def square(links: Links, rates: Value, p: Value, gaps: Value, accuracy: Value) -> tuple:
    """The distribution after each of the successive `gaps`, and an allowance for rounding."""
    times, states, leaving = gaps.cumsum(), jnp.arange(links.size), rates.sum(0)
    fastest = lax.stop_gradient(jnp.maximum(leaving.max(), _JUMPS / jnp.maximum(times[-1], 1e-100)))
    stochastic = jnp.diag(1 - leaving / fastest).at[links.targets(), states].add(rates / fastest)
    ticks = lax.stop_gradient(jnp.floor(times * fastest / _JUMPS))

    def series(start: Value, jumps: Value) -> Value:
        def add(total: Value, k: Value) -> tuple[Value, None]:
            return start + stochastic @ total * (jumps / k), None

        return lax.scan(add, start, jnp.arange(_TERMS, 0.0, -1))[0] * jnp.exp(-jumps)

    @jax.checkpoint
    def digit(matrix: Value, saved: Value, ticks: Value) -> tuple:
        saved = jnp.where(ticks % 2 == 1, matrix @ saved, saved)
        matrix = matrix @ matrix
        return matrix / matrix.sum(0), saved, ticks // 2

    def maybe(carry: tuple, _: None) -> tuple[tuple, None]:
        return lax.cond(carry[2][-1] > 0, digit, lambda *same: same, *carry), None

    rest = series(jnp.tile(p[:, None], len(times)), times * fastest - ticks * _JUMPS)
    first = series(jnp.eye(links.size), _JUMPS), rest, ticks
    (_, saved, left), _ = lax.scan(maybe, first, length=_MOST_SQUARINGS)
    return saved.T, jnp.where(left > 0, jnp.inf, 4e-15 * (16 + jnp.log2(1 + ticks)))
