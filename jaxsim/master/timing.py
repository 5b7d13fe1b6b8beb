"""How a model depends on time, and which of its events the master equation can follow."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.master.process import Numbers, Process
from jaxsim.network import Event, Interpolated
from jaxsim.network.expression import TIME, Call, Expression, Symbol
from jaxsim.network.functions import RANDOM
from jaxsim.network.inputs import Input
from jaxsim.network.intervals import reads
from jaxsim.network.structure import Structure
from jaxsim.network.switches import COMPARISONS, JUMPING

_USE_PATHS = "Use js.simulate or js.statistics."


class Timing(NamedTuple):
    varies: bool  # whether rates change with time at all
    smooth: bool  # whether they do so between the times that are known in advance


def _laws(structure: Structure) -> list[Expression]:
    return [formula for step in structure.reactions for formula in step.expressions()]


def _is_switch(structure: Structure, node: Expression) -> bool:
    """Whether it compares bare `t` with a formula in parameters."""
    if not (isinstance(node, Call) and node.function in COMPARISONS):
        return False
    sides = node.arguments, node.arguments[::-1]
    return any(side == TIME and structure.is_level(other) for side, other in sides)


@functools.lru_cache(maxsize=256)
def _uses_of_time(structure: Structure, formulas: tuple | None) -> tuple[int, int, set[str]]:
    """How often `t` is read, how often by a switch, and the names that are read."""
    within = _laws(structure) if formulas is None else formulas
    nodes = list(structure.nodes(within))
    switches = sum(_is_switch(structure, node) for node in nodes)
    return nodes.count(TIME), switches, structure.names_read(*within)


def timing_of(structure: Structure, extras: dict, formulas: tuple | None = None) -> Timing:
    """Of some formulas, by default those of the reactions."""
    uses, switches, names = _uses_of_time(structure, formulas)
    inputs = [value for name, value in extras.items() if name in names and isinstance(value, Input)]
    ramps = any(isinstance(value, Interpolated) for value in inputs)
    return Timing(bool(uses or inputs), uses > switches or ramps)


def timing(process: Process, numbers: Numbers) -> Timing:
    structure = process.structure
    found = timing_of(structure, dict(numbers.extras))
    in_python = [
        j for j, step in enumerate(structure.reactions) if not any((step.law, step.constant))
    ]
    if not in_python:
        return found
    counts = np.ones((len(structure.species), 1))
    behind = reads(lambda t: process.propensities(counts, numbers, t), jnp.float64(0))
    return Timing(True, True) if any(behind[j] for j in in_python) else found


def smooth_moves(process: Process, extras: dict) -> tuple[int, ...]:
    """The moves whose rates may vary between the times that are known in advance: one at least."""
    structure = process.structure
    smooth = [
        not (step.law or step.constant)
        or timing_of(structure, extras, tuple(step.expressions())).smooth
        for step in structure.reactions
    ]
    found = [move for move, own in enumerate(process.makers) if any(smooth[j] for j in own)]
    return tuple(found) or (0,)


def survival(name: str, formula: Expression) -> Expression | None:
    """q, if the formula is binomial(name, q)."""
    match formula:
        case Call("binomial", (Symbol(trials), chance)) if trials == name:
            return chance
    return None


def check_events(structure: Structure, extras: dict) -> None:
    """Refuses events whose time, or effect on the parameters, differs from one state to another."""

    species = structure.species_index

    def is_random(*formulas: Expression | None) -> bool:
        nodes = structure.nodes(filter(None, formulas))
        return any(isinstance(node, Call) and node.function in RANDOM for node in nodes)

    def fault(event: Event) -> str | None:
        if structure.reads_counts(event.when):
            return "is triggered by the counts"
        if event.when is not None and timing_of(structure, extras, (event.when,)).smooth:
            return "has a trigger that does not just compare t with parameters"
        if structure.reads_counts(event.delay, event.priority) or is_random(event.delay):
            return "has a delay or priority that is random or reads the counts"
        if event.shuffled and sum(other.shuffled for other in structure.events) > 1:
            return "takes a random place among other events"
        others = [pair for other in structure.events if other is not event for pair in other.set]
        for name, formula in event.set:
            chance = survival(name, formula) if name in species else None
            if is_random(chance or formula) or structure.reads_counts(chance):
                return (
                    "makes a random assignment other than X = binomial(X, q), with q in parameters"
                )
            if name not in species and structure.reads_counts(formula):
                return f"sets the parameter {name!r} from the counts"
            if (
                event.delay is not None
                and event.values_at_trigger
                and structure.reads_counts(formula)
            ):
                return "keeps counts from its trigger through a delay"
            plain = [(target, by) for target, by in others if not survival(target, by)]
            touched = {target for target, _ in plain} | structure.names_read(
                *(by for _, by in plain)
            )
            if chance and (name in touched or name in dict(event.scales)):
                return f"draws {name!r} at random, which is also scaled or used by another event"
        return None

    for event in structure.events:
        if reason := fault(event):
            raise ModelError(
                f"{event!r} {reason}, which the master equation cannot follow. {_USE_PATHS}"
            )


@functools.lru_cache(maxsize=64)
def without_gradient(structure: Structure) -> set[str]:
    """The names that act through whole counts, or through jumps in time that are only found by
    shortening steps. Differentiating the steps would give 0 for them."""
    jumps = [
        node
        for node in structure.nodes(_laws(structure))
        if isinstance(node, Call) and node.function in JUMPING and not _is_switch(structure, node)
        if TIME in structure.leaves(node)
    ]
    assigned = [
        formula
        for event in structure.events
        for name, formula in event.set
        if name in structure.species_index and not survival(name, formula)
    ]
    return structure.names_read(*jumps, *assigned)
