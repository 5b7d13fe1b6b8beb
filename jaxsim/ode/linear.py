"""Evaluates equations, and solves (shift*I - J) x = b for their Jacobian J, on dense arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular

from jaxsim.network.functions import Value
from jaxsim.ode.equations import Equations, Numbers


def finite(slope: Value) -> Value:
    # An infinite slope at one point says nothing about the step; its error is still measured.
    return jnp.where(jnp.isfinite(slope), slope, 0.0)


class Algebra:
    """`large.py` has the same for sparse matrices, and `small.py` for a fused kernel."""

    in_kernel = False
    solves_per_factoring = 20.0  # about how many cost as much as one call of `factors`

    def __init__(self, equations: Equations) -> None:
        self.equations = equations
        self.rates, self.drift = self.prepared(equations.rates), self.prepared(self._drift)
        self.scales, self.fault = self.prepared(equations.scales), self.prepared(equations.fault)

    def prepared(self, function: Callable) -> Callable:
        """A function of arrays, in the form that runs best here."""
        return function

    def _drift(self, t: Value, y: Value, numbers: Numbers) -> Value:
        """df/dt"""
        return finite(jax.jvp(lambda t: self.equations.rates(t, y, numbers), (t,), (1.0,))[1])

    def shifted(self, t: Value, y: Value, numbers: Numbers, shift: Value) -> Value:
        return shift * jnp.eye(len(y)) - finite(self.equations.jacobian(t, y, numbers))

    def factors(self, t: Value, y: Value, numbers: Numbers, shift: Value) -> Any:
        """What `solve` needs, as a pytree."""
        matrix, sizes = self.shifted(t, y, numbers, shift), stop_gradient(jnp.abs(y))
        scales = self.scales(sizes, sizes)  # unscaled, the largest variables would be every pivot
        sizes = jnp.ones(len(y)) if scales is None else sizes + scales
        triangles, _, order = jax.lax.linalg.lu(matrix * sizes / sizes[:, None])
        return triangles, order, sizes

    def solve(self, factors: Any, b: Value) -> Value:
        triangles, order, sizes = factors
        half = solve_triangular(triangles, (b / sizes)[order], lower=True, unit_diagonal=True)
        return solve_triangular(triangles, half) * sizes

    def solve_any(self, matrix: Value, b: Value) -> tuple[Value, Value]:
        """For a matrix whose diagonal may be 0. Also gives the sign of its determinant."""
        return jnp.linalg.solve(matrix, b), jnp.linalg.slogdet(matrix)[0]
