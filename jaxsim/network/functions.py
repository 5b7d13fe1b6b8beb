"""The functions a formula may call, and the evaluation of a tree with NumPy or JAX."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.expression import TIME, Call, Expression, Number, Symbol

Value = Any  # a NumPy or JAX number or array, perhaps traced


def array_module(*values: Value) -> Any:
    """NumPy where it will do, since it compiles nothing; JAX for JAX's arrays and tracers."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


class Function(NamedTuple):
    arity: int | None  # None: one argument or more
    apply: Callable[..., Value]  # takes the array module first


def _named(name: str, arity: int = 1) -> Function:
    return Function(arity, lambda xp, *arguments: getattr(xp, name)(*arguments))


def _folded(name: str) -> Function:
    return Function(None, lambda xp, *arguments: functools.reduce(getattr(xp, name), arguments))


def _divide(xp: Any, top: Value, bottom: Value) -> Value:
    # XLA would multiply by the reciprocal of a constant, and find 35/100 > 0.35.
    if isinstance(top, jax.core.Tracer) and top.ndim and not np.ndim(bottom):
        bottom = jax.lax.optimization_barrier(bottom)
    return xp.divide(top, bottom)


def _power(xp: Any, base: Value, exponent: Value) -> Value:
    # Whole exponents become products: faster, and differentiable at a base of 0.
    if xp is jnp and isinstance(exponent, float) and exponent.is_integer() and abs(exponent) <= 64:
        return base ** int(exponent)
    return xp.power(base, exponent)


@jax.custom_jvp
def _under_power(top: Value, bottom: Value, exponent: Value) -> Value:
    return top / bottom


@_under_power.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Value, Value]:
    """The root of 0/K is 0 for every K, though its slope there is infinite."""
    (top, bottom, exponent), ratio = primals, _under_power(*primals)
    moved = jnp.where((top == 0) & (exponent < 1), 0.0, tangents[1])
    return ratio, (tangents[0] - ratio * moved) / bottom


def power_of_ratio(top: Value, bottom: Value, exponent: Value) -> Value:
    xp = array_module(top, bottom, exponent)
    is_plain = array_module(bottom) is np or (isinstance(exponent, float) and exponent >= 1)
    return _power(xp, top / bottom if is_plain else _under_power(top, bottom, exponent), exponent)


def _hill(xp: Any, x: Value, half: Value, steepness: Value, rising: bool) -> Value:
    ratio = xp.minimum(power_of_ratio(x, half, steepness), 1e300)
    return (ratio if rising else 1.0) / (1.0 + ratio)


def _factorial(xp: Any, n: Value) -> Value:
    return xp.round(xp.exp(xp.asarray(jax.lax.lgamma(n + 1.0))))


_UNARY = "exp expm1 log log1p log2 log10 sqrt abs sign floor ceil round trunc"
TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
FUNCTIONS: dict[str, Function] = {
    **{name: _named(name) for name in (*_UNARY.split(), *TRIGONOMETRIC)},
    **{"a" + name: _named("arc" + name) for name in TRIGONOMETRIC},
    "add": Function(None, lambda xp, *terms: functools.reduce(operator.add, terms)),
    "mul": Function(None, lambda xp, *factors: functools.reduce(operator.mul, factors)),
    "div": Function(2, _divide),
    "neg": _named("negative"),
    "pow": Function(2, _power),
    "mod": _named("mod", 2),  # takes the divisor's sign
    "rem": _named("fmod", 2),  # takes the dividend's sign
    "min": _folded("minimum"),
    "max": _folded("maximum"),
    "factorial": Function(1, _factorial),
    "hill": Function(3, functools.partial(_hill, rising=True)),
    "repress": Function(3, functools.partial(_hill, rising=False)),
    "where": _named("where", 3),
    "lt": _named("less", 2),
    "le": _named("less_equal", 2),
    "gt": _named("greater", 2),
    "ge": _named("greater_equal", 2),
    "eq": _named("equal", 2),
    "ne": _named("not_equal", 2),
    "and": _folded("logical_and"),
    "or": _folded("logical_or"),
    "xor": _folded("logical_xor"),
    "not": _named("logical_not"),
}
LOGICAL = frozenset({"and", "or", "xor", "not"})

# Draws, for event assignments. `apply` gives the mean, which deterministic methods use.
RANDOM: dict[str, Function] = {
    "binomial": Function(2, lambda xp, trials, probability: trials * probability),
    "poisson": Function(1, lambda xp, mean: mean),
    "geometric": Function(1, lambda xp, mean: mean),
    "exponential": Function(1, lambda xp, mean: mean),
    "normal": Function(2, lambda xp, mean, deviation: mean),
    "uniform": Function(2, lambda xp, low, high: (low + high) / 2),
}

Lookup = Callable[[str], Value]
Draw = Callable[..., Value]  # draw("binomial", trials, probability)


def as_number(value: Value) -> Value:
    return value.astype(float) if getattr(value, "dtype", None) == np.bool_ else value


def as_truth(value: Value) -> Value:
    return value if getattr(value, "dtype", None) == np.bool_ else value != np.float64(0)


def evaluate(expression: Expression, lookup: Lookup, t: Value, draw: Draw | None = None) -> Value:
    """The value of a tree: a float, or a bool for a condition. Without `draw`, draws are means."""

    def visit(node: Expression) -> Value:
        if isinstance(node, Number):
            return np.float64(node.value)
        if isinstance(node, Symbol):
            return lookup(node.name)
        if node == TIME:
            return t
        match node:
            case Call("pow", (Call("div", ratio), exponent)):
                return power_of_ratio(*(as_number(visit(part)) for part in (*ratio, exponent)))
        name, values = node.function, [visit(argument) for argument in node.arguments]
        truths = len(values) if name in LOGICAL else int(name == "where")
        values = [*map(as_truth, values[:truths]), *map(as_number, values[truths:])]
        if name in RANDOM and draw is not None:
            return draw(name, *values)
        return (FUNCTIONS.get(name) or RANDOM[name]).apply(array_module(*values), *values)

    with np.errstate(all="ignore"):
        return visit(expression)
