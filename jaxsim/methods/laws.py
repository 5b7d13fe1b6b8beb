"""A network's rate laws, taken apart by how often each part must be worked out."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from jaxsim.network.expression import TIME, Call, Expression, Number, Symbol, rewrite
from jaxsim.network.reaction import Step
from jaxsim.network.structure import Definitions, Structure
from jaxsim.network.switches import COMPARISONS, switch_times

# Stands for `t` where it is compared with a fixed time. Chains stop at all such times, so the
# answer is the one just after their last stop.
SINCE = Symbol("~since")
_SPECIES, _TIME = 1, 2


class Laws(NamedTuple):
    clocked: Structure  # the network, with SINCE in its switches
    hoisted: Structure  # that again, reading the parts below by name
    steady: Definitions  # parts that hold from one stop to the next
    signals: Definitions  # parts that move with time, but not with the counts
    switches: tuple[Expression, ...]  # the times that rates switch at
    varying: frozenset[int]  # the reactions whose formulas read a signal
    smooth_conditions: frozenset[Expression]  # those that may change between stops and firings


def plain_constant(step: Step, structure: Structure) -> tuple[float, str | None] | None:
    """A mass-action constant as a number times perhaps a parameter, if it is no more than that."""
    match step.constant:
        case Number(value):
            return value, None
        case Symbol(name) if name in structure.param_index:
            return 1.0, name
        case Call("mul", (Number(value), Symbol(name))) if name in structure.param_index:
            return value, name
    return None


def take_apart(
    structure: Structure,
    smooth_inputs: Collection[str],
    passage: Expression | None,
    hoist_steady: bool,
) -> Laws:
    def is_plain(step: Step) -> bool:
        constant = plain_constant(step, structure)
        return constant is not None and constant[1] not in smooth_inputs

    intricate = {j: step for j, step in enumerate(structure.reactions) if not is_plain(step)}
    formulas = [step.constant or step.law for step in intricate.values()]
    rate_formulas = [formula for formula in formulas if formula is not None]

    def with_since(node: Expression) -> Expression:
        if isinstance(node, Call) and node.function in COMPARISONS and TIME in node.arguments:
            (other,) = [side for side in node.arguments if side != TIME] or [TIME]
            if structure.is_level(other) and not _reads(structure, other, smooth_inputs):
                sides = (SINCE if side == TIME else side for side in node.arguments)
                return Call(node.function, tuple(sides))
        return node

    def clock(formula: Expression) -> Expression:
        return rewrite(formula, with_since)

    definitions = {name: clock(formula) for name, formula in structure.definitions.items()}
    reading: dict[str, int] = dict.fromkeys(structure.species, _SPECIES)
    reading |= dict.fromkeys(smooth_inputs, _TIME)

    def reads(node: Expression) -> int:
        if isinstance(node, Call):
            found = _TIME * (node == TIME)
            for argument in node.arguments:
                found |= reads(argument)
            return found
        return reading.get(node.name, 0) if isinstance(node, Symbol) else 0

    for name, formula in definitions.items():
        reading[name] = reads(formula)
    parts: tuple[dict[Expression, str], ...] = {}, {}
    used = {n.name for n in structure.nodes(rate_formulas) if isinstance(n, Symbol)}

    def hoist(node: Expression) -> Expression:
        kind = reads(node)
        if kind & _SPECIES:
            if isinstance(node, Call):
                return Call(node.function, tuple([hoist(part) for part in node.arguments]))
            return node
        is_work = isinstance(node, Call) or (isinstance(node, Symbol) and node.name in definitions)
        if not kind and not (hoist_steady and is_work):
            return node
        own = parts[kind == _TIME]
        return Symbol(own.setdefault(node, f"~{kind}.{len(own)}"))

    reactions, varying = list(structure.reactions), set()
    for j, step in intricate.items():
        if (rate := step.constant or step.law) is not None:
            part = hoist(clock(rate))
            reactions[j] = (
                step._replace(constant=part) if step.constant else step._replace(law=part)
            )
            varying |= {j} if reads(clock(rate)) & _TIME else set()
    inner = {
        name: hoist(formula) if name in used and reading[name] & _SPECIES else formula
        for name, formula in definitions.items()
    }
    clocked = dataclasses.replace(structure, observables=(), unlisted=tuple(definitions.items()))
    steady, signals = (tuple((name, node) for node, name in own.items()) for own in parts)
    conditions = [event.when for event in structure.events if event.when is not None]
    smooth = {condition for condition in conditions if reads(clock(condition)) & _TIME}
    if passage is not None and _reads(structure, passage, smooth_inputs, or_time=True):
        smooth.add(passage)
    return Laws(
        clocked,
        dataclasses.replace(clocked, reactions=tuple(reactions), unlisted=tuple(inner.items())),
        steady,
        signals,
        switch_times(structure, [*rate_formulas, *_python_readable(structure)]),
        frozenset(varying),
        frozenset(smooth),
    )


def _python_readable(structure: Structure) -> list[Expression]:
    """A Python propensity may read any observable."""
    return list(structure.definitions.values()) if structure.has_python else []


def _reads(
    structure: Structure, formula: Expression, names: Collection[str], or_time: bool = False
) -> bool:
    return any(
        leaf.name in names if isinstance(leaf, Symbol) else or_time
        for leaf in structure.leaves(formula)
    )
