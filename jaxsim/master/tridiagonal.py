"""Solves (shift - A) x = b for a few shifts, where A only moves to a neighbour on a line.

Columns are diagonally dominant, so no pivoting is needed, and one set of pivots serves many solves.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxsim.network.functions import Value


class Line(NamedTuple):
    up: Value  # the rates out of each state
    down: Value
    diagonal: Value  # (states, shifts)
    inverse_pivots: Value


def eliminated(up: Value, down: Value, shifts: Value) -> Line:
    def eliminate(inverse: Value, row: tuple[Value, Value]) -> tuple[Value, Value]:
        inverse = 1 / (row[0] - row[1] * inverse)
        return inverse, inverse

    diagonal = (up + down)[:, None] + shifts
    rows = diagonal, jnp.roll(up, 1) * down
    return Line(up, down, diagonal, lax.scan(eliminate, jnp.zeros_like(shifts), rows)[1])


def solved(line: Line, way: str, b: Value) -> Value:
    """`b` has a row for each shift. `way` is "N", or "T" for the transpose."""
    inverses = line.inverse_pivots
    from_below, from_above = jnp.roll(line.up, 1), jnp.roll(line.down, -1)
    if way == "T":
        from_below, from_above = line.down, line.up

    def substitute(x: Value, row: tuple[Value, Value]) -> tuple[Value, Value]:
        x = row[0] + row[1] * x
        return x, x

    def sweep(x: Value, weights: Value) -> tuple[Value, None]:
        return lax.scan(substitute, jnp.zeros_like(x[0]), (x, weights))[1][::-1], None

    def in_turn(b: Value) -> Value:
        """There and back by one loop, which halves the compiling."""
        weights = [inverses * from_below[:, None], (inverses * from_above[:, None])[::-1]]
        return lax.scan(sweep, inverses * b.T, jnp.stack(weights))[0].T

    def at_once(b: Value) -> Value:
        """A GPU would launch a kernel for each state of that loop."""
        below, above = (jnp.broadcast_to(-x + 0j, b.shape) for x in (from_below, from_above))
        return lax.linalg.tridiagonal_solve(below, line.diagonal.T, above, b[..., None])[..., 0]

    return lax.platform_dependent(b, cpu=in_turn, default=at_once)
