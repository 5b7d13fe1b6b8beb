"""Works out which values of a jaxpr may differ between lanes. The rest stay scalars.

The answer errs on the side of "differs".
"""

import functools
from collections.abc import Sequence
from typing import Any

from jaxsim.lockstep import elementary
from jaxsim.lockstep.unstable import Equation, Jaxpr, Literal, called_jaxpr, opened


def is_rare(branching: Equation) -> bool:
    """Whether a `cond` came from `when(..., rare=True)`."""
    equations = opened(branching.params["branches"][-1])[0].eqns
    return bool(equations) and equations[0].primitive.name == "lane_rare"


def loop_carry(loop: Equation, operands: Sequence[bool]) -> list[bool]:
    """Which of the values that a `while` carries differ, given which operands do."""
    params = loop.params
    split = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = list(operands[split[1] :])
    while True:
        if _results(params["cond_jaxpr"], (*operands[: split[0]], *carry))[0]:
            return [True] * len(carry)
        after = _results(params["body_jaxpr"], (*operands[split[0] : split[1]], *carry))
        widened = [old or new for old, new in zip(carry, after, strict=True)]
        if widened == carry:
            return carry
        carry = widened


def _equation(equation: Equation, operands: list[bool]) -> Sequence[bool]:
    name, count = equation.primitive.name, len(equation.outvars)
    if name == "while":
        return loop_carry(equation, operands)
    if name == "cond" and not operands[0]:
        columns = [_results(branch, tuple(operands[1:])) for branch in equation.params["branches"]]
        return [any(column) for column in zip(*columns, strict=True)]
    if (body := called_jaxpr(equation)) is not None:
        return _results(body, tuple(operands))
    if name in ("lane_count", "lane_size"):
        return [False]
    if name == "lane_read":
        return [operands[1] or equation.params["own"]] * count
    if name in elementary.FUNCTIONS and equation.outvars[0].aval.dtype.kind == "f":
        return [True]
    return [any(operands) or name in ("scan", "lane_take", "lane_recall", "lane_noted")] * count


@functools.lru_cache(maxsize=1024)
def _results(closed: Jaxpr, operands: tuple[bool, ...]) -> list[bool]:
    jaxpr, _ = opened(closed)
    varying = {var for var, varies in zip(jaxpr.invars, operands, strict=True) if varies}

    def flags(variables: Sequence[Any]) -> list[bool]:
        return [not isinstance(var, Literal) and var in varying for var in variables]

    for equation in jaxpr.eqns:
        results = _equation(equation, flags(equation.invars))
        varying.update(var for var, varies in zip(equation.outvars, results, strict=True) if varies)
    return flags(jaxpr.outvars)
