"""What each estimator cannot see, so that it is refused by name and never given as 0."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, NoReturn

from jaxsim.errors import ModelError, abridge
from jaxsim.inference.gradients.flows import Flow, law_flows, traced_flows
from jaxsim.methods.system import System
from jaxsim.network import Network
from jaxsim.network.expression import TIME, Call, Expression, Symbol
from jaxsim.network.functions import RANDOM
from jaxsim.network.structure import Structure

COUPLED = "Use estimator='coupled', which can."
_SPREAD = frozenset({"time", "exponential", "normal", "uniform"})
_NONE = "Compare runs at two of its values instead."


class Obstacle(NamedTuple):
    names: Collection[str]
    role: str  # completes "it ..."
    for_coupled: bool  # whether finite differences are no help either


def _continuous(structure: Structure) -> set[str]:
    """The parameters that events give a continuous law: by a draw, or from the time."""
    rules = [rule for event in structure.events for rule in event.set]
    found: set[Expression] = set()

    def is_spread(node: Expression) -> bool:
        return node.function in _SPREAD if type(node) is Call else node in found

    while (
        more := {Symbol(x) for x, to in rules if any(map(is_spread, structure.nodes([to])))} - found
    ):
        found |= more
    return {name for name in structure.params if Symbol(name) in found}


def _jumps_in(system: System, flow: Flow, place: str) -> Iterator[Obstacle]:
    for deciding in flow.jumps:
        if TIME in deciding:
            yield Obstacle(deciding, f"sets a time at which {place} switches", False)
        elif spread := sorted(deciding & _continuous(system.structure)):
            yield Obstacle(deciding, f"is compared with the random {spread[0]!r} in {place}", False)
        else:  # between whole counts a threshold changes nothing, so any other effect is all
            yield Obstacle(deciding - flow.smooth, f"is a threshold in {place}", True)


def _in_reactions(system: System) -> Iterator[Obstacle]:
    structure = system.structure
    for j, flow in law_flows(system).items():
        yield from _jumps_in(system, flow, f"'{structure.reactions[j]}'")
    for step in structure.reactions:
        means = [mean for _, mean in step.bursts]
        if step.delay is not None:
            yield Obstacle(structure.names_read(step.delay), f"is a delay in '{step}'", False)
        if means and (step.delay is not None or len(dict(step.bursts)) < len(means)):
            role = f"sizes a delayed or repeated burst in '{step}'"
            yield Obstacle(structure.names_read(*means), role, False)
        for flow in _formula_flows(system, means):
            yield from _jumps_in(system, flow, f"'{step}'")


def _formula_flows(system: System, formulas: list[Expression]) -> list[Flow]:
    return traced_flows(system, lambda scope: map(scope.number, formulas)) if formulas else []


def _in_events(system: System) -> Iterator[Obstacle]:
    structure, inputs = system.structure, {*system.stepped, *system.smooth}
    for event in structure.events:
        timing = structure.names_read(event.at, event.every, event.delay)
        yield Obstacle(timing, f"is an event time in {event!r}", False)
        conditions = [formula for formula in (event.when, event.priority) if formula is not None]
        for flow in _formula_flows(system, conditions):
            yield from _jumps_in(system, Flow(jumps=flow.jumps | {flow.smooth}), repr(event))
        for target, formula in (*event.set, *event.scales):
            read, nodes = structure.names_read(formula), structure.nodes([formula])
            draws = [node for node in nodes if type(node) is Call and node.function in RANDOM]
            if draws:
                yield Obstacle(read, f"is in a random assignment of {event!r}", False)
            elif target in structure.species_index:
                yield Obstacle(read, f"sets a count, a whole number, in {event!r}", True)
            else:
                yield from _jumps_in(system, _formula_flows(system, [formula])[0], repr(event))
                yield Obstacle(read & inputs, f"is an input that {event!r} reads", False)
            if event.delay is not None and event.values_at_trigger:
                yield Obstacle({target, *read}, f"is kept waiting by {event!r}", False)


@functools.lru_cache(maxsize=64)
def _observable_flows(system: System, saved: tuple[str, ...]) -> dict[str, Flow]:
    names = [name for name in saved if name in system.structure.definitions]
    return dict(zip(names, _formula_flows(system, [*map(Symbol, names)]), strict=True))


def _in_observables(system: System, saved: tuple[str, ...]) -> Iterator[Obstacle]:
    """A threshold on whole counts or on a saved time has a slope of 0, but no other has."""
    for name, flow in _observable_flows(system, saved).items():
        jumps = (jump - {TIME} for jump in flow.jumps if jump & _continuous(system.structure))
        yield from _jumps_in(system, Flow(jumps=frozenset(jumps)), repr(name))


@functools.lru_cache(maxsize=64)
def _obstacles(system: System, saved: tuple[str, ...]) -> list[Obstacle]:
    found = *_in_reactions(system), *_in_events(system), *_in_observables(system, saved)
    return [own for own in found if own.names]


def refuse(name: str, role: str, estimator: str, remedy: str) -> NoReturn:
    raise ModelError(f"The {estimator} estimator cannot see {name!r}: it {role}. {remedy}")


def check_seen(
    network: Network,
    system: System,
    saved: tuple[str, ...],
    reach: Mapping[str, Iterable[str]],
    estimator: str,
    otherwise: str,
) -> None:
    """`reach` maps each differentiated parameter to those that move with it, itself included."""
    starts = [
        Obstacle(network.structure.names_read(formula), f"sets the initial {name}", True)
        for name, formula in network.assigned
        if name in network.structure.species_index
    ]
    found = [*starts, *_obstacles(system, saved)]
    found.sort(key=lambda own: not own.for_coupled)
    found = [own for own in found if own.for_coupled or estimator != "coupled"]
    met = {
        name: own
        for name, moving in reach.items()
        for own in reversed(found)
        if any(part in own.names for part in moving)
    }
    for name, own in met.items():
        others = f"Nor can it see {abridge(map(repr, list(met)[1:]), 40)}. " * (len(met) > 1)
        refuse(
            name,
            own.role,
            estimator,
            f"{_NONE if own.for_coupled else COUPLED} {others}{otherwise}",
        )


def check_smooth(system: System, saved: tuple[str, ...]) -> None:
    """Refuses a model in which a slightly different path can have a very different future."""
    structure = system.structure
    species, found = set(structure.species), []
    laws = ((str(structure.reactions[j]), flow) for j, flow in law_flows(system).items())
    for place, flow in (*laws, *_observable_flows(system, saved).items()):
        if deciding := sorted(flow.deciding & species):
            found.append(f"'{place}', which jumps with {abridge(deciding)}")
    found += [f"the delay of '{structure.reactions[j]}'" for j in system.delayed]
    for event in structure.events:
        if species & (structure.names_read(*event.expressions()) | dict(event.set).keys()):
            found.append(f"{event!r}, which reads or sets a count")
    for cause in found:
        raise ModelError(
            f"The pathwise estimator cannot follow a path through {cause}. "
            "Leave out method= and estimator=, for the score of exact paths."
        )
