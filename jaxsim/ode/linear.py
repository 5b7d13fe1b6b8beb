"""Solves (shift*I - J) x = b, for many b, as the stages of a Rosenbrock step need."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import lu_factor, lu_solve

from jaxsim.network.functions import Value

Solve = Callable[[Any], Any]


def finite(slope: Value) -> Value:
    # An infinite slope at one point says nothing about the step; its error is still measured.
    return jnp.where(jnp.isfinite(slope), slope, 0.0)


def dense(jacobian: Value, shift: Value) -> Solve:
    factors = lu_factor(shift * jnp.eye(len(jacobian)) - finite(jacobian))
    return lambda b: lu_solve(factors, b)


def sparse(
    function: Callable[[tuple], tuple], y: tuple, pattern: frozenset[tuple[int, int]], shift: Value
) -> Solve:
    """Elimination written out in scalars, which `vmap` turns into vector lanes.

    Pivots are the diagonal, in the order that fills in least. A poor one spoils the error estimate
    too, and the shorter step that follows makes the diagonal dominate.
    """
    matrix: dict[tuple[int, int], Value] = {}
    for column, value in enumerate(y):
        slopes = jax.jvp(
            lambda x, column=column: function((*y[:column], x, *y[column + 1 :])),
            (value,),
            (jnp.ones_like(value),),
        )[1]
        matrix |= {(i, column): -finite(s) for i, s in enumerate(slopes) if (i, column) in pattern}
        matrix[column, column] = shift + matrix.get((column, column), 0.0)

    left, steps = set(range(len(y))), []
    while left:
        below = {k: [i for i in sorted(left - {k}) if (i, k) in matrix] for k in left}
        right = {k: [j for j in sorted(left - {k}) if (k, j) in matrix] for k in left}
        _, pivot = min((len(below[k]) * len(right[k]), k) for k in left)
        left.remove(pivot)
        inverse = 1.0 / matrix[pivot, pivot]
        multiples = {i: matrix[i, pivot] * inverse for i in below[pivot]}
        row = {j: matrix[pivot, j] for j in right[pivot]}
        for i, multiple in multiples.items():
            for j, entry in row.items():
                matrix[i, j] = matrix.get((i, j), 0.0) - multiple * entry
        steps.append((pivot, inverse, multiples, row))

    def solve(b: tuple) -> tuple:
        x = list(b)
        for pivot, _, multiples, _ in steps:
            for i, multiple in multiples.items():
                x[i] = x[i] - multiple * x[pivot]
        for pivot, inverse, _, row in reversed(steps):
            for j, entry in row.items():
                x[pivot] = x[pivot] - entry * x[j]
            x[pivot] = x[pivot] * inverse
        return tuple(x)

    return solve
