"""What each estimator cannot see, so that it is refused by name and never given as 0."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, NoReturn

from jaxsim.errors import ModelError, abridge
from jaxsim.inference.gradients.flows import Flow, law_flows, traced_flows
from jaxsim.methods.system import System
from jaxsim.network import Network
from jaxsim.network.expression import TIME, Call, Expression
from jaxsim.network.functions import RANDOM

COUPLED = "Use estimator='coupled', which can."
_NONE = "Compare runs at two of its values instead."


class Obstacle(NamedTuple):
    names: Collection[str]
    role: str  # completes "it ..."
    for_coupled: bool  # whether finite differences are no help either


def _jumps_in(flow: Flow, place: str) -> Iterator[Obstacle]:
    for deciding in flow.jumps:
        if TIME in deciding:
            yield Obstacle(deciding, f"sets a time at which {place} switches", False)
        else:  # between whole counts a threshold changes nothing, so any other effect is all
            yield Obstacle(deciding - flow.smooth, f"is a threshold in {place}", True)


def _in_reactions(system: System) -> Iterator[Obstacle]:
    structure = system.structure
    for j, flow in law_flows(system).items():
        yield from _jumps_in(flow, f"'{structure.reactions[j]}'")
    for step in structure.reactions:
        means = [mean for _, mean in step.bursts]
        if step.delay is not None:
            yield Obstacle(structure.names_read(step.delay), f"is a delay in '{step}'", False)
        if means and (step.delay is not None or len(dict(step.bursts)) < len(means)):
            role = f"sizes a delayed or repeated burst in '{step}'"
            yield Obstacle(structure.names_read(*means), role, False)
        for flow in _formula_flows(system, means):
            yield from _jumps_in(flow, f"'{step}'")


def _formula_flows(system: System, formulas: list[Expression]) -> list[Flow]:
    return traced_flows(system, lambda scope: map(scope.number, formulas)) if formulas else []


def _in_events(system: System) -> Iterator[Obstacle]:
    structure, inputs = system.structure, {*system.stepped, *system.smooth}
    for event in structure.events:
        timing = structure.names_read(event.at, event.every, event.delay)
        yield Obstacle(timing, f"is an event time in {event!r}", False)
        conditions = [formula for formula in (event.when, event.priority) if formula is not None]
        for flow in _formula_flows(system, conditions):
            yield from _jumps_in(Flow(jumps=flow.jumps | {flow.smooth}), repr(event))
        for target, formula in (*event.set, *event.scales):
            read, nodes = structure.names_read(formula), structure.nodes([formula])
            draws = [node for node in nodes if type(node) is Call and node.function in RANDOM]
            if draws:
                yield Obstacle(read, f"is in a random assignment of {event!r}", False)
            elif target in structure.species_index:
                yield Obstacle(read, f"sets a count, a whole number, in {event!r}", True)
            else:
                yield from _jumps_in(_formula_flows(system, [formula])[0], repr(event))
                yield Obstacle(read & inputs, f"is an input that {event!r} reads", False)
            if event.delay is not None and event.values_at_trigger:
                yield Obstacle({target, *read}, f"is kept waiting by {event!r}", False)


@functools.lru_cache(maxsize=64)
def _obstacles(system: System) -> list[Obstacle]:
    return [own for own in (*_in_reactions(system), *_in_events(system)) if own.names]


def refuse(name: str, role: str, estimator: str, remedy: str) -> NoReturn:
    raise ModelError(f"The {estimator} estimator cannot see {name!r}: it {role}. {remedy}")


def check_seen(
    network: Network,
    system: System,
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
    found = [*starts, *_obstacles(system)]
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


def check_smooth(system: System) -> None:
    """Refuses a model in which a slightly different path can have a very different future."""
    structure = system.structure
    species, found = set(structure.species), []
    for j, flow in law_flows(system).items():
        if deciding := sorted(flow.deciding & species):
            found.append(f"'{structure.reactions[j]}', which jumps with {abridge(deciding)}")
    found += [f"the delay of '{structure.reactions[j]}'" for j in system.delayed]
    for event in structure.events:
        if species & (structure.names_read(*event.expressions()) | dict(event.set).keys()):
            found.append(f"{event!r}, which reads or sets a count")
    for cause in found:
        raise ModelError(
            f"The pathwise estimator cannot follow a path through {cause}. "
            "Leave out method= and estimator=, for the score of exact paths."
        )
