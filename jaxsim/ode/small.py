"""The algebra of a small system written out in scalars, for a fused kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.network.functions import Value
from jaxsim.ode import scalars
from jaxsim.ode.equations import Equations, Numbers
from jaxsim.ode.linear import Algebra

# For each pivot in turn: its inverse, the multiples of its row taken from others, and that row.
Elimination = list[tuple[dict[int, Any], dict[int, Any], dict[int, Any]]]


def _eliminated(entries: scalars.Entries) -> Elimination:
    """Pivots are the diagonal, in the order that fills in least. A poor one spoils the error
    estimate too, and the shorter step that follows makes the diagonal dominate."""
    matrix, left, steps = entries.copy(), list(range(len(entries))), []
    while left:
        filled = matrix[np.ix_(left, left)] != 0
        pivot = left.pop(np.argmin((filled.sum(0) - 1) * (filled.sum(1) - 1)))
        inverse = 1.0 / matrix[pivot, pivot]
        multiples = {i: matrix[i, pivot] * inverse for i in left if matrix[i, pivot] != 0}
        row = {j: matrix[pivot, j] for j in left if matrix[pivot, j] != 0}
        for i, multiple in multiples.items():
            for j, entry in row.items():
                matrix[i, j] -= multiple * entry
        steps.append(({pivot: inverse}, multiples, row))
    return steps


@jax.jit
def _substituted(steps: Elimination, b: Value) -> Value:
    x = list(jnp.unstack(b))
    for (pivot,), multiples, _ in steps:
        for i, multiple in multiples.items():
            x[i] = lax.sub(x[i], lax.mul(multiple, x[pivot]))
    for inverse, _, row in reversed(steps):
        (pivot,) = inverse
        for j, entry in row.items():
            x[pivot] = lax.sub(x[pivot], lax.mul(entry, x[j]))
        x[pivot] = lax.mul(x[pivot], inverse[pivot])
    return jnp.stack(x)


class Unrolled(Algebra):
    in_kernel = True

    def __init__(self, equations: Equations) -> None:
        super().__init__(equations)
        self._factors = jax.jit(self._written_out)

    def prepared(self, function: Callable) -> Callable:
        return scalars.simplified(function)

    def _written_out(self, *arguments: Any) -> Elimination:
        graph, (matrix,), shape = scalars.entries_of(self.shifted, *arguments)
        entries, tree = jax.tree.flatten(_eliminated(matrix))
        shapes = [jax.ShapeDtypeStruct((), shape.dtype)] * len(entries)
        return jax.tree.unflatten(
            tree, graph.computed([np.array(x, object) for x in entries], shapes)
        )

    def factors(self, t: Value, y: Value, numbers: Numbers, shift: Value) -> Elimination:
        return self._factors(t, y, numbers, shift)

    def solve(self, factors: Elimination, b: Value) -> Value:
        return _substituted(factors, b)

    def solve_any(self, matrix: Value, b: Value) -> tuple[Value, Value]:
        rest, pivots, sign = jnp.column_stack([matrix, b]), [], jnp.float64(1)
        while len(rest):
            best = jnp.argmax(jnp.abs(rest[:, 0]))
            pivot = lax.dynamic_index_in_dim(rest, best.astype(np.uint32), keepdims=False)
            rest = jnp.where(np.arange(1, len(rest))[:, None] == best, rest[0], rest[1:])
            pivots.append(pivot[1:] * (1 / pivot[0]))
            rest = rest[:, 1:] - rest[:, :1] * pivots[-1]
            sign *= jnp.sign(pivot[0]) * jnp.where(best > 0, -1.0, 1.0)
        x = rest
        for pivot in reversed(pivots):
            x = jnp.vstack([pivot[len(x) :] - pivot[: len(x)] @ x, x])
        return x.reshape(b.shape), sign
