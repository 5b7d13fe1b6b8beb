"""Derivatives of users' functions: where they jump, and their slopes where they do not."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import when
from jaxsim.lockstep.unstable import Equation, Jaxpr, Literal, called_jaxpr, opened
from jaxsim.network.functions import Value

Labels = frozenset[Any]
Rule = Callable[[Equation, list[Value]], Any]
_STEPPED = frozenset({"floor", "ceil", "round", "sign"})
# These compare their argument with something, yet have no jump.
_CONTINUOUS = frozenset(
    """elu celu selu leaky_relu hard_tanh softplus sparse_plus sparse_sigmoid logsumexp sinc hypot
    _interp""".split()  # noqa: SIM905
)


class Flow(NamedTuple):
    """How a value depends on labelled arguments."""

    smooth: Labels = frozenset()  # those it has a derivative in
    jumps: frozenset[Labels] = frozenset()  # for each place where it may jump, those that decide

    @property
    def deciding(self) -> Labels:
        return frozenset().union(*self.jumps)

    @property
    def labels(self) -> Labels:
        return self.smooth | self.deciding


def joined(flows: Sequence[Flow]) -> Flow:
    return Flow(*(frozenset().union(*(flow[part] for flow in flows)) for part in range(2)))


def flows(closed: Jaxpr, labels: Sequence[Any]) -> list[Flow]:
    """For each result of a jaxpr, given a label for each of its arguments."""
    return _follow(closed, [Flow(frozenset([label])) for label in labels])


def _follow(closed: Jaxpr, operands: Sequence[Flow]) -> list[Flow]:
    jaxpr, _ = opened(closed)
    known = dict(zip(jaxpr.invars, operands, strict=True))

    def read(var: Any) -> Flow:
        return Flow() if isinstance(var, Literal) else known.get(var, Flow())

    for equation in jaxpr.eqns:
        results = _through(equation, [read(var) for var in equation.invars])
        known.update(zip(equation.outvars, results, strict=False))
    return [read(var) for var in jaxpr.outvars]


def _through(equation: Equation, operands: list[Flow]) -> list[Flow]:
    name, flow, count = equation.primitive.name, joined(operands), len(equation.outvars)
    if name.startswith("custom_") or equation.params.get("name") in _CONTINUOUS:
        return [flow] * count
    if (body := called_jaxpr(equation)) is not None:
        return _follow(body, operands)
    if name == "cond":
        outcomes = [_follow(branch, operands[1:]) for branch in equation.params["branches"]]
        return [joined([operands[0], *column]) for column in zip(*outcomes, strict=True)]
    if name == "is_finite" or (name == "ne" and equation.invars[0] is equation.invars[1]):
        return [Flow()]
    broken = Flow(jumps=flow.jumps | {flow.labels}) if flow.smooth else flow
    if name == "rem":
        return [broken._replace(smooth=flow.smooth)]
    return [
        flow if jnp.issubdtype(var.aval.dtype, np.floating) and name not in _STEPPED else broken
        for var in equation.outvars
    ]


def pullback(
    function: Callable[[Any], Any], argument: Any, hot: bool = False
) -> tuple[Any, Callable[[Any], Any]]:
    """`jax.vjp`, in which 0 times anything is 0.

    At a count of 0, `hill(X, K, 0.5)` and `where(X > 0, k/X, 0)` would have NaN for a derivative.
    A `hot` one, of scalars, takes that care only where the plain products give NaN.
    """
    result, transposed = _rewritten(functools.partial(jax.vjp, function), argument, _Powers())

    def careful(cotangent: Any) -> Any:
        return _rewritten(transposed, cotangent, _with_strong_zeros)[0]

    def quick(cotangent: Any) -> Any:
        (plain,) = transposed(cotangent)
        total = sum(jax.tree.leaves(plain), np.float64(0))
        return when(total != total, lambda _: careful(cotangent), plain)

    # Twice the code for arrays could be too much for the fused engine.
    return result, quick if hot and not any(map(np.ndim, jax.tree.leaves(argument))) else careful


def gradient(function: Callable[[Any], Value], argument: Any) -> tuple[Value, Any]:
    """`jax.value_and_grad`, by `pullback`."""
    value, back = pullback(lambda own: jnp.asarray(function(own), float), argument)
    return value, back(np.float64(1))


def _applied(equation: Equation, operands: list[Value]) -> Any:
    return equation.primitive.bind(*operands, **equation.params)


def _with_strong_zeros(equation: Equation, operands: list[Value]) -> Any:
    name, result = equation.primitive.name, _applied(equation, operands)
    if name not in ("mul", "div"):
        return result
    vanishes = (operands[0] == 0) | (operands[1] == 0) if name == "mul" else operands[0] == 0
    return jnp.where(vanishes, jnp.zeros_like(result), result)


class _Powers:
    """Gets the x^(y - 1) of a derivative from x^y: a power costs as much as a whole firing."""

    def __init__(self) -> None:
        self.last: tuple[Value, Value, Value] | None = None  # x, y and x^y
        self.lowered: Value = None  # that y, less 1

    def __call__(self, equation: Equation, operands: list[Value]) -> Any:
        name, last = equation.primitive.name, self.last
        if name == "pow" and last and operands[0] is last[0] and operands[1] is self.lowered:
            x, y, power = last
            at_zero = jnp.where(y == 1, 1.0, jnp.where(y > 1, 0.0, np.inf))
            return jnp.where(x == 0, at_zero, power / x)
        result = _applied(equation, operands)
        if name == "pow":
            self.last, self.lowered = (operands[0], operands[1], result), None
        elif name == "sub" and last and operands[0] is last[1]:
            subtracted = equation.invars[1]
            if isinstance(subtracted, Literal) and subtracted.val == 1:
                self.lowered = result
        return result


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
        if (body := called_jaxpr(equation)) is not None:
            results = _interpreted(body, values, rule)
        else:
            results = rule(equation, values)
            results = results if equation.primitive.multiple_results else [results]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
