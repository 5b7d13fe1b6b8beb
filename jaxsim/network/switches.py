"""Times that are known in advance: where formulas switch, and when two count as one."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network.expression import TIME, Call, Expression, Symbol, show
from jaxsim.network.functions import Value, array_module
from jaxsim.network.structure import Structure

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
STAIRS = frozenset({"floor", "ceil", "trunc", "round", "sign"})
JUMPING = COMPARISONS | STAIRS | {"mod", "rem"}
_ROUNDING = 8 * 2.0**-52


def just_after(t: Value) -> Value:
    """The last time that counts as `t`: 3 * 0.1 is above 0.3, but not above just_after(0.3)."""
    return t + _ROUNDING * abs(t)


def just_before(t: Value) -> Value:
    """The first time that `t` counts as, which may be infinite."""
    return t * (1 - _ROUNDING * array_module(t).sign(t))


def beyond(t: Value) -> Value:
    """A time hardly later than `t`, yet too late to count as it: where `time > t` turns true."""
    return t + array_module(t).maximum(4 * _ROUNDING * abs(t), 1e-200)


def earliest(times: Iterable[Value]) -> Value:
    """The least of some traced times, passing over NaN; inf if there are none."""
    first: Value = np.float64(np.inf)
    for time in times:
        first = jnp.where(time < first, time, first)
    return first


def switch_times(
    structure: Structure, within: Iterable[Expression] | None = None
) -> tuple[Expression, ...]:
    """The formulas in parameters alone that bare `t` is compared with, such as `tau` in `t < tau`.

    Looks `within` the given formulas or, by default, in all laws, derivatives and triggers, and
    through the observables they read. Events may change the parameters, so work the times out
    afresh after each.
    """
    if within is None:
        within = [
            *(formula for step in structure.reactions for formula in step.expressions()),
            *(rate for _, rate in structure.derivatives),
            *(event.when for event in structure.events if event.when is not None),
        ]

    def is_time(node: Expression) -> bool:
        while isinstance(node, Symbol) and node.name in structure.definitions:
            node = structure.definitions[node.name]
        return node == TIME

    found = [
        other
        for node in structure.nodes(within)
        if isinstance(node, Call) and node.function in COMPARISONS
        for side, other in (node.arguments, node.arguments[::-1])
        if is_time(side) and structure.is_level(other)
    ]
    return tuple(dict.fromkeys(found))


def _flows(structure: Structure, formula: Expression) -> bool:
    """Whether it changes with the time, and not only in steps."""
    waiting, seen = [formula], set[str]()
    while waiting:
        node = waiting.pop()
        if isinstance(node, Symbol) and node.name in structure.definitions.keys() - seen:
            seen.add(node.name)
            waiting.append(structure.definitions[node.name])
        elif node == TIME:
            return True
        elif isinstance(node, Call) and node.function not in COMPARISONS | STAIRS:
            waiting += node.arguments
    return False


def refuse_instants(structure: Structure, condition: Expression, has_stops: bool) -> None:
    """An equality in time holds for an instant, which is met only if a run `has_stops` there."""
    for node in structure.nodes([condition]):
        sides = node.arguments if isinstance(node, Call) and node.function == "eq" else ()
        is_instant = any(_flows(structure, side) for side in sides)
        if is_instant and not (has_stops and switch_times(structure, [node])):
            raise ModelError(
                f"{show(node)!r} holds for an instant, which a run would step over. Write >= in "
                "place of ==, or give an Event its at= or every=."
            )
