"""A network as discrete methods need it: one-way reactions that move whole molecules."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network.expression import ONE, Expression, Number, call, product, show_number
from jaxsim.network.inputs import is_traced
from jaxsim.network.network import Network
from jaxsim.network.rates import Scope
from jaxsim.network.reaction import Side, Step, as_expression
from jaxsim.network.splitting import split
from jaxsim.network.structure import Structure

_USE_ODE = "Use method=js.ODE()."


def for_jumps(network: Network) -> Structure:
    """The structure with every reaction one-way, and every coefficient a positive whole float.

    Species and parameters keep their places. A coefficient that is a formula in constant
    parameters is folded at their present values (under tracing, at the model file's). Should a run
    give them others, as a sweep might, that reaction's propensity is NaN: it fails, and is never
    simulated with the wrong stoichiometry.
    """
    structure = network.structure
    memo = structure.memo
    if "coefficients read" not in memo:
        _refuse_continuous(structure)
        memo["coefficients read"] = _read_by_coefficients(structure)
    key = "jumps", tuple(_value(network, name) for name in memo["coefficients read"])
    if key not in memo:
        extras = dict(zip(memo["coefficients read"], key[1], strict=True))
        scope = Scope(structure, (), (), extras, 0.0)
        steps = tuple(part for step in structure.reactions for part in _one_way(step, scope))
        same = steps == structure.reactions
        memo[key] = structure if same else dataclasses.replace(structure, reactions=steps)
    return memo[key]


def _refuse_continuous(structure: Structure) -> None:
    if structure.substance is not None:
        raise ModelError(
            f"The model's amounts are in {structure.substance}, and a discrete method counts "
            "molecules. Load it with volume= (litres) or molecules_per_unit=, or use "
            "method=js.ODE()."
        )
    for name, _ in structure.derivatives:
        raise ModelError(
            f"{name!r} follows a rate rule (a derivative), which a discrete method cannot "
            f"simulate. {_USE_ODE}"
        )


def _read_by_coefficients(structure: Structure) -> tuple[str, ...]:
    read: set[str] = set()
    for step in structure.reactions:
        for name, coefficient in (*step.reactants, *step.products):
            if isinstance(coefficient, float):
                continue
            if not structure.is_constant(coefficient):
                raise ModelError(
                    f"The stoichiometry of {name!r} in '{step}' changes during a run, which a "
                    f"discrete method cannot simulate. {_USE_ODE}"
                )
            read |= structure.names_read(coefficient)
    return tuple(sorted(read))


def _value(network: Network, name: str) -> float:
    if name not in network.extras and not is_traced(network.values):
        return np.asarray(network.values)[network.structure.param_index[name]]
    nominal = dict(network.structure.nominal)
    if name in network.extras or name not in nominal:
        raise ModelError(f"{name!r} sets a stoichiometry, so it must be a plain number. {_USE_ODE}")
    return np.float64(nominal[name])


def _is_ready(side: Side) -> bool:
    return all(type(count) is float and count > 0 and count.is_integer() for _, count in side)


def _one_way(step: Step, scope: Scope) -> Iterator[Step]:
    unchanged: list[Expression] = []
    if not (_is_ready(step.reactants) and _is_ready(step.products)):
        step, unchanged = _with_whole_coefficients(step, scope)
    for part in split(step, scope.structure) if step.reversible else [step]:
        if unchanged and part.law is not None:
            guard = call("where", call("and", *unchanged), ONE, Number(math.nan))
            part = part._replace(law=product(guard, part.law))
        yield part


def _with_whole_coefficients(step: Step, scope: Scope) -> tuple[Step, list[Expression]]:
    """Also the conditions under which the folded coefficients still hold."""
    sides: tuple[dict[str, float], dict[str, float]] = {}, {}
    unchanged: list[Expression] = []
    for index, side in enumerate((step.reactants, step.products)):
        for name, coefficient in side:
            count = float(scope.number(as_expression(coefficient)))
            slack = 1e-9 * abs(count)
            if not (math.isfinite(count) and abs(count - round(count)) <= slack):
                raise ModelError(
                    f"'{step}' moves {show_number(count)} of {name!r}, and a discrete method "
                    f"needs a whole stoichiometry. {_USE_ODE}"
                )
            if isinstance(coefficient, Expression):
                gap = call("abs", call("add", coefficient, Number(-count)))
                unchanged.append(call("le", gap, Number(slack)))
            if count:  # a negative coefficient belongs on the other side
                terms = sides[index if count > 0 else 1 - index]
                terms[name] = terms.get(name, 0.0) + abs(round(count))
    whole = step._replace(reactants=tuple(sides[0].items()), products=tuple(sides[1].items()))
    return whole, unchanged
