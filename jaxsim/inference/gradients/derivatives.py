"""Reverse-mode derivatives of rate laws, made cheap enough to take at every firing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxsim.lockstep import when
from jaxsim.lockstep.elementary import in_octaves, multiply_add, octave_series, polynomial
from jaxsim.lockstep.unstable import Equation, Jaxpr, Literal, applied, opened
from jaxsim.network.functions import Value

Rule = Callable[[Equation, list[Value]], Any]
_LOG_SERIES = octave_series(lambda f: np.log1p(f) / f)


def pullback(
    function: Callable[[Any], Any], argument: Any, hot: bool = False
) -> tuple[Any, Callable[[Any], Any]]:
    """`jax.vjp`, in which 0 times anything is 0.

    At a count of 0, `sqrt(k*X)` and `where(X > 0, k/X, 0)` would have NaN for a derivative.
    A `hot` one, of scalars, takes that care only where the plain products give NaN.
    """
    result, transposed = jax.vjp(lambda own: _rewritten(function, own, _CheapSlopes()), argument)

    def careful(cotangent: Any) -> Any:
        return _rewritten(transposed, cotangent, _with_strong_zeros)[0]

    def quick(cotangent: Any) -> Any:
        (plain,) = transposed(cotangent)
        total = sum(jax.tree.leaves(plain), np.float64(-0.0))
        return when(total != total, lambda _: careful(cotangent), plain)

    # Twice the code for arrays could be too much for the fused engine.
    return result, quick if hot and not any(map(np.ndim, jax.tree.leaves(argument))) else careful


def gradient(function: Callable[[Any], Value], argument: Any) -> tuple[Value, Any]:
    """`jax.value_and_grad`, by `pullback`."""
    value, back = pullback(lambda own: jnp.asarray(function(own), float), argument)
    return value, back(np.float64(1))


def rough_log(x: Value) -> Value:
    """Right to 1 part in a million, and finite at 0 and at infinity."""
    exponent, f = in_octaves(jnp.abs(x))
    found = multiply_add(exponent, math.log(2), f * polynomial(f, _LOG_SERIES))
    return jnp.where(x < 0, np.nan, found)


@jax.custom_jvp
def _sloping(value: Value, operands: list[Value], slopes: list[Value]) -> Value:
    """`value`, with the given slope in each of the operands."""
    return value


@functools.partial(_sloping.defjvp, symbolic_zeros=True)
def _(primals: tuple, tangents: tuple) -> tuple[Value, Value]:
    pairs = zip(primals[2], tangents[1], strict=True)
    first, *rest = (slope * by for slope, by in pairs if type(by) is not SymbolicZero)
    return primals[0], sum(rest, first)


class _CheapSlopes:
    """Spares a Hill function's derivative the power, logarithm and divisions of JAX's rules."""

    def __init__(self) -> None:
        self.quotients: dict[int, tuple[Value, ...]] = {}  # by id: each, and its two operands

    def __call__(self, equation: Equation, operands: list[Value]) -> Any:
        name = equation.primitive.name
        doubles = all(v.aval.dtype == np.float64 and not v.aval.ndim for v in equation.invars)
        if not (doubles and name in ("div", "pow", "min", "max")):
            return applied(equation, operands)
        x, y = map(lax.stop_gradient, operands)
        value = applied(equation, [x, y])
        if name == "div":
            quotient = _sloping(value, operands, [1 / y, -value * (1 / y)])
            self.quotients[id(quotient)] = quotient, *operands
            return quotient
        if name == "pow":  # the slope of (X/K)^n in K needs no division by the count X
            _, *parts = self.quotients.get(id(operands[0]), (None, operands[0], np.float64(1)))
            above, below = map(lax.stop_gradient, parts)
            at_zero = jnp.where(y == 1, 1 / below, jnp.where(y > 1, 0.0, np.inf))
            in_above = jnp.where(above == 0, at_zero, value * (y / above))
            slopes = [in_above, value * (-y / below), value * rough_log(x)]
            return _sloping(value, [*parts, operands[1]], slopes)
        share = jnp.where(x == y, 0.5, jnp.where(x == value, 1.0, 0.0))
        return _sloping(value, operands, [share, 1 - share])


def _with_strong_zeros(equation: Equation, operands: list[Value]) -> Any:
    name, result = equation.primitive.name, applied(equation, operands)
    if name not in ("mul", "div"):
        return result
    vanishes = (operands[0] == 0) | (operands[1] == 0) if name == "mul" else operands[0] == 0
    return jnp.where(vanishes, jnp.zeros_like(result), result)


def _rewritten(function: Callable[[Any], Any], argument: Any, rule: Rule) -> Any:
    """`function(argument)`, with each of its primitives applied by `rule`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    leaves = _interpreted(closed, jax.tree.leaves(argument), rule)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _interpreted(closed: Jaxpr, operands: Sequence[Value], rule: Rule) -> list[Value]:
    jaxpr, constants = opened(closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(var: Any) -> Value:
        return var.val if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        values = [read(var) for var in equation.invars]
        if equation.primitive.name == "jit":
            results = _interpreted(equation.params["jaxpr"], values, rule)
        else:
            results = rule(equation, values)
            results = results if equation.primitive.multiple_results else [results]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
