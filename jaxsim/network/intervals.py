"""Interval arithmetic on JAX functions: bounds on a result, given ranges for some arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.errors import ModelError
from jaxsim.lockstep.unstable import Equation, Jaxpr, Literal, called_jaxpr, opened

Value = Any
_LGAMMA_MINIMUM = 1.4616321449683623


class Interval(NamedTuple):
    """For a condition, `low` is whether it surely holds and `high` whether it may."""

    low: Value
    high: Value


def is_interval(value: Any) -> bool:
    return isinstance(value, Interval)


def widened(value: Any) -> Interval:
    return value if is_interval(value) else Interval(value, value)


def enclose(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, where leaves may be Intervals. Each leaf of the result is one.

    Bounds are right up to rounding, and a bound that cannot be told is NaN or infinite.
    """
    leaves, tree = jax.tree.flatten(arguments, is_leaf=is_interval)
    points = jax.tree.unflatten(tree, [widened(leaf).low for leaf in leaves])
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*points)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(widened, _interpret(jaxpr, leaves)))


def reads(function: Callable[..., Any], argument: Any, *others: Any) -> list[set[int]]:
    """For each leaf of the result, the leaves of the first argument that it depends on."""
    jaxpr, _ = opened(jax.make_jaxpr(function)(argument, *others))
    sources = {jaxpr.invars[place]: {place} for place in range(len(jax.tree.leaves(argument)))}

    def behind(variables: Sequence[Any]) -> set[int]:
        return set().union(*(sources.get(v, ()) for v in variables if not isinstance(v, Literal)))

    for equation in jaxpr.eqns:
        sources |= dict.fromkeys(equation.outvars, behind(equation.invars))
    return [behind([var]) for var in jaxpr.outvars]


def _interpret(closed: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    jaxpr, constants = opened(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        results = _equation(equation, [read(var) for var in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _equation(equation: Equation, operands: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    fixed_after_first = not any(map(is_interval, operands[1:]))
    if (body := called_jaxpr(equation)) is not None:
        if params.get("name") == "_interp" and is_interval(operands[0]) and fixed_after_first:
            return [_interpolated(body, *operands)]
        return _interpret(body, operands)

    def apply(*points: Value) -> Any:
        return equation.primitive.bind(*points, **params)

    if not any(map(is_interval, operands)):
        return apply(*operands) if equation.primitive.multiple_results else [apply(*operands)]
    if name in ("eq", "ne") and operands[0] is operands[1]:  # a test for NaN
        return [apply(operands[0].low, operands[0].low)]
    if name == "cond":
        outcomes = [_interpret(branch, operands[1:]) for branch in params["branches"]]
        return [_select(None, operands[0], *column) for column in zip(*outcomes, strict=True)]
    if name == "convert_element_type" and params["new_dtype"] == np.bool_:
        zero = np.zeros((), equation.invars[0].aval.dtype)
        return [_negated(None, _equal(None, operands[0], zero))]
    indexing = name in ("dynamic_slice", "gather") and fixed_after_first
    if equation.primitive.multiple_results and name in _RISING:
        return [*map(Interval, *_rising(apply, *operands))]
    rule = _rising if indexing or name in _RISING else _RULES.get(name)
    if rule is None:
        raise ModelError(
            f"A rate or condition passes the time through {name!r}, which jaxsim cannot bound, so "
            "it could step over a change. Give the course in time as a js.Steps or "
            "js.Interpolated parameter, or build it from elementary functions."
        )
    return [rule(apply, *operands)]


def _rising(apply: Any, *operands: Any) -> Interval:
    return Interval(*(apply(*[widened(x)[side] for x in operands]) for side in (0, 1)))


def _rising_from(edge: float) -> Callable[..., Interval]:
    """Over the part of a range where it is defined, as a `where` around it may see to."""
    return lambda apply, x: Interval(apply(jnp.clip(edge, x.low, x.high)), apply(x.high))


def _negated(apply: Any, x: Interval) -> Interval:
    """For a falling function, or without one for `not`."""
    apply = apply or jnp.logical_not
    return Interval(apply(x.high), apply(x.low))


def _opposed(apply: Any, x: Any, y: Any) -> Interval:
    """Rising in x and falling in y."""
    x, y = widened(x), widened(y)
    return Interval(apply(x.low, y.high), apply(x.high, y.low))


def _hull(*candidates: Value) -> Interval:
    return Interval(*(functools.reduce(best, candidates) for best in (jnp.minimum, jnp.maximum)))


def _corners(apply: Any, x: Any, y: Any) -> Interval:
    ends = [value if is_interval(value) else (value,) for value in (x, y)]
    return _hull(*(apply(a, b) for a in ends[0] for b in ends[1]))


def _unless(unbounded: Value, bounds: Interval) -> Interval:
    if not jnp.issubdtype(bounds.low.dtype, np.floating):
        return bounds
    return Interval(
        jnp.where(unbounded, -np.inf, bounds.low), jnp.where(unbounded, np.inf, bounds.high)
    )


def _spans_zero(x: Any) -> Value:
    return (x.low < 0) & (x.high >= 0) if is_interval(x) else np.False_


def _valley(apply: Any, x: Interval) -> Interval:
    """For a function that is monotonic on each side of 0."""
    return _hull(apply(x.low), apply(x.high), apply(jnp.clip(jnp.zeros_like(x.low), x.low, x.high)))


def _whole_power(apply: Any, x: Interval) -> Interval:
    bounds = _valley(apply, x)
    return _unless(_spans_zero(x) & (bounds.high == np.inf), bounds)


def _power(apply: Any, x: Any, y: Any) -> Interval:
    if not is_interval(x):
        return _corners(apply, x, y)
    nearest_zero = jnp.clip(jnp.zeros_like(x.low), x.low, x.high)
    is_root = False if is_interval(y) else y != jnp.round(y)  # as in `_rising_from`
    x = Interval(jnp.where(is_root & (x.low < 0), nearest_zero, x.low), x.high)
    bounds = _hull(*_corners(apply, x, y), *_corners(apply, nearest_zero, y))
    return _unless((x.low < 0) & (is_interval(y) | (bounds.high == np.inf)), bounds)


def _wave(peak: float) -> Callable[..., Interval]:
    def rule(apply: Any, x: Interval) -> Interval:
        ends = _hull(apply(x.low), apply(x.high))
        return Interval(
            jnp.where(_passes(x, peak + math.pi, 2 * math.pi), -1.0, ends.low),
            jnp.where(_passes(x, peak, 2 * math.pi), 1.0, ends.high),
        )

    return rule


def _passes(x: Interval, point: float, period: float) -> Value:
    return jnp.ceil((x.low - point) / period) <= (x.high - point) / period


def _remainder(apply: Any, x: Any, y: Any) -> Interval:
    x, size = widened(x), _valley(jnp.abs, y).high if is_interval(y) else jnp.abs(y)
    low, high = apply(x.low, size), apply(x.high, size)
    unbroken = (x.high - x.low < size) & (low <= high) & (not is_interval(y))
    lowest = jnp.where(x.low < 0, -size, 0).astype(low.dtype)
    return Interval(
        jnp.where(unbroken, low, lowest), jnp.where(unbroken, high, size * (x.high > 0))
    )


def _equal(apply: Any, x: Any, y: Any) -> Interval:
    x, y = widened(x), widened(y)
    return Interval((x.low >= y.high) & (x.high <= y.low), (x.low <= y.high) & (x.high >= y.low))


def _select(apply: Any, which: Any, *cases: Any) -> Interval:
    """The hull of the cases that `which` may pick."""
    first, last = (end.astype(np.int32) for end in map(jnp.asarray, widened(which)))
    low, high = (lax.select_n(first, *[widened(case)[side] for case in cases]) for side in (0, 1))
    for index, case in enumerate(map(widened, cases[1:] if is_interval(which) else ()), start=1):
        possible = (first < index) & (index <= last)
        low = jnp.where(possible, jnp.minimum(low, case.low), low)
        high = jnp.where(possible, jnp.maximum(high, case.high), high)
    return Interval(low, high)


def _first_true(apply: Any, x: Interval) -> Interval:
    """The `argmax` behind `jnp.select`, which is 0 if nothing holds."""
    if x.low.dtype != np.bool_ or x.low.ndim != 1:
        raise ModelError("A rate takes an argmax over the time, which jaxsim cannot bound.")
    last = (x.high.size - 1 - apply(x.high[::-1])) * x.high.any()
    return Interval(apply(x.high) * x.low.any(), jnp.where(x.low.any(), apply(x.low), last))


def _bitwise(apply: Any, x: Any, y: Any) -> Interval:
    if jnp.result_type(widened(x).low) != np.bool_:
        raise ModelError("A rate does bit operations on the time, which jaxsim cannot bound.")
    return _corners(apply, x, y)


def _dot(apply: Any, x: Any, y: Any) -> Interval:
    """By midpoints and radii."""
    (a, ra), (b, rb) = (((v.high + v.low) / 2, (v.high - v.low) / 2) for v in map(widened, (x, y)))
    centre, radius = apply(a, b), apply(jnp.abs(a) + ra, rb) + apply(ra, jnp.abs(b))
    return Interval(centre - radius, centre + radius)


def _interpolated(body: Jaxpr, x: Interval, knots: Value, heights: Value, *more: Value) -> Interval:
    """`jnp.interp`, whose extremes are at the ends or at knots between them."""
    ends = _hull(*(_interpret(body, [end, knots, heights, *more])[0] for end in x))
    inside = (knots >= jnp.asarray(x.low)[..., None]) & (knots <= jnp.asarray(x.high)[..., None])
    if more:
        return _hull(*ends, jnp.min(heights), jnp.max(heights))
    return Interval(
        jnp.minimum(ends.low, jnp.where(inside, heights, np.inf).min(-1)),
        jnp.maximum(ends.high, jnp.where(inside, heights, -np.inf).max(-1)),
    )


_RISING = frozenset(
    """add add_any max min clamp exp exp2 expm1 cbrt logistic tanh sinh asinh acosh
    atanh atan asin erf floor ceil round sign convert_element_type stop_gradient copy
    optimization_barrier
    broadcast_in_dim reshape squeeze transpose rev slice pad tile concatenate stack unstack split
    reduce_sum reduce_max reduce_min reduce_and reduce_or cumsum""".split()  # noqa: SIM905
)
_RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(("neg", "not", "acos", "erfc", "rsqrt"), _negated),
    **dict.fromkeys(("sub", "gt", "ge"), _opposed),
    **dict.fromkeys(("lt", "le"), lambda apply, x, y: _opposed(lambda b, a: apply(a, b), y, x)),
    **dict.fromkeys(("abs", "square", "cosh"), _valley),
    **dict.fromkeys(("and", "or", "xor"), _bitwise),
    **dict.fromkeys(("log", "sqrt"), _rising_from(0.0)),
    "log1p": _rising_from(-1.0),
    "mul": _corners,
    "div": lambda apply, x, y: _unless(_spans_zero(y), _corners(apply, x, y)),
    "integer_pow": _whole_power,
    "pow": _power,
    "sin": _wave(math.pi / 2),
    "cos": _wave(0.0),
    "tan": lambda apply, x: _unless(_passes(x, math.pi / 2, math.pi), _rising(apply, x)),
    "rem": _remainder,
    "lgamma": lambda apply, x: _unless(
        x.low <= 0, _hull(*map(apply, (*x, jnp.clip(_LGAMMA_MINIMUM, x.low, x.high))))
    ),
    "eq": _equal,
    "ne": lambda apply, x, y: _negated(None, _equal(apply, x, y)),
    "is_finite": lambda apply, x: Interval(apply(x.low) & apply(x.high), x.low == x.low),
    "select_n": _select,
    "argmax": _first_true,
    "dot_general": _dot,
}
