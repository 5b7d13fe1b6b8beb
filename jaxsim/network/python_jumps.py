"""The comparisons and roundings inside Python propensities, as their jaxprs show them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep.unstable import Equation, Jaxpr, Literal, applied, called_jaxpr, opened
from jaxsim.network.functions import Value

STEPPED = frozenset({"floor", "ceil", "round", "sign"})
_ORDERS = frozenset({"lt", "le", "gt", "ge"})
# These compare their argument with something, yet have no jump.
_CONTINUOUS = frozenset(
    """elu celu selu leaky_relu hard_tanh softplus sparse_plus sparse_sigmoid logsumexp sinc hypot
    _interp""".split()  # noqa: SIM905
)
_WIDEST = 64  # entries of an array whose jumps are followed


class Jump(NamedTuple):
    branch: Value  # changes at the jump
    gap: Value  # the smooth quantity that decides it
    is_comparison: bool


def is_continuous(equation: Equation) -> bool:
    """Whether it calls a function that has no jump, whatever is inside."""
    is_custom = equation.primitive.name.startswith("custom_")
    return is_custom or equation.params.get("name") in _CONTINUOUS


def jumps_in(function: Callable[[], Any]) -> list[Jump]:
    """Of all that `function` works out, with an entry for each number that is compared."""
    found: list[Jump] = []
    _follow(jax.make_jaxpr(function)(), [], found)
    return found


def _follow(closed: Jaxpr, arguments: Sequence[Value], found: list[Jump]) -> list[Value]:
    jaxpr, constants = opened(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(var: Any) -> Value:
        return var.val if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        operands = [read(var) for var in equation.invars]
        if not is_continuous(equation) and (body := called_jaxpr(equation)) is not None:
            results = _follow(body, operands, found)
        else:
            results = applied(equation, operands)
            results = results if equation.primitive.multiple_results else [results]
            found += _of_equation(equation, operands, results[0]) if results else []
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _of_equation(equation: Equation, operands: list[Value], branch: Value) -> list[Jump]:
    name = equation.primitive.name
    if name not in {*_ORDERS, *STEPPED, "rem"} or np.size(branch) > _WIDEST:
        return []
    if equation.invars[0].aval.dtype.kind != "f":
        return []
    gap = operands[0] - operands[1] if name in _ORDERS else operands[0]
    if name == "rem":
        branch = jnp.trunc(gap := gap / operands[1])
    pairs = zip(jnp.ravel(branch), jnp.ravel(gap), strict=True)
    return [Jump(jnp.float64(own), jnp.float64(size), name in _ORDERS) for own, size in pairs]
