"""The numbers that a gradient is taken in, and where they lie among a kernel's inputs."""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.methods.system import System
from jaxsim.network import Event, Network
from jaxsim.network.expression import (
    ONE,
    ZERO,
    Expression,
    Number,
    Symbol,
    call,
    negative,
    product,
    rewrite,
    total,
)
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import unflattened
from jaxsim.network.structure import Structure

Arrays = dict[str, Value]
_PROBE = 1e-5  # relative step of the central difference that carries a slope through an event


class Parameter(NamedTuple):
    """One number, the values of an input, or the entries of a pytree."""

    name: str
    buffer: str  # the kernel's input that holds it
    start: int
    size: int
    followers: tuple[str, ...]  # the parameters that formulas set from it, at the start or later

    def of(self, inputs: Mapping[str, Value]) -> Value:
        return inputs[self.buffer][..., self.start : self.start + self.size]

    def slope_name(self, follower: str) -> str:
        return f"~d{follower}/d{self.name}"

    @property
    def probe_name(self) -> str:
        return f"~d{self.name}"


def _followers(network: Network, name: str, varied: Collection[str]) -> tuple[str, ...]:
    structure = network.structure
    rules = [rule for rule in network.assigned if rule[0] not in varied]
    rules += [rule for event in structure.events for rule in (*event.set, *event.scales)]
    reads = [(target, structure.names_read(formula)) for target, formula in rules]
    reads = [(target, read) for target, read in reads if target in structure.param_index]
    found = {name}
    while more := {target for target, read in reads if read & found} - found:
        found |= more
    if name not in structure.changing_params:
        found.remove(name)
    return tuple(sorted(found))


def located(
    network: Network, system: System, names: Iterable[str], varied: Collection[str]
) -> tuple[Parameter, ...]:
    """`varied` are the names in sweep= and per_chain=, which follow no formula at the start."""
    places = {name: ("values", index, 1) for name, index in network.structure.param_index.items()}
    for number, name in enumerate((*system.stepped, *system.smooth)):
        size = network.extras[name].values.size
        places[name] = f"input.{number}", size, size
    start = 0
    for own in system.trees:
        places[own.name] = "trees", start, sum(map(math.prod, own.shapes))
        start += places[own.name][2]
    return tuple(
        Parameter(name, *places[name], _followers(network, name, varied)) for name in names
    )


def first_slopes(
    network: Network, inputs: Arrays, parameter: Parameter, varied: Collection[str]
) -> Arrays:
    """How fast each follower's starting value moves with a plain parameter."""
    structure = network.structure
    assigned = dict(network.assigned).keys() - {*varied, parameter.name}
    slopes: Arrays = {name: np.float64(name == parameter.name) for name in parameter.followers}
    if assigned.isdisjoint(parameter.followers):
        return slopes
    given = {name: inputs["values"][..., i] for name, i in structure.param_index.items()}
    given |= {name: inputs["amounts"][..., i] for name, i in structure.species_index.items()}
    given = {name: x for name, x in given.items() if name not in {*assigned, *network.extras}}

    def derived(value: Value) -> Arrays:
        found = network.starting_values(given | {parameter.name: value})
        return {name: found[name] for name in assigned & set(parameter.followers)}

    value = given[parameter.name]
    return slopes | jax.jvp(derived, (value,), (np.ones(value.shape),))[1]


def shifted(tree: Any, entries: Value) -> Any:
    return jax.tree.map(operator.add, tree, unflattened(tree, entries))


def appended(rows: Value, columns: Iterable[Value]) -> Value:
    """An input with more entries in each row."""
    parts = [rows, *(array_module(column).asarray(column)[..., None] for column in columns)]
    xp, lead = array_module(*parts), np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return xp.concatenate([xp.broadcast_to(x, (*lead, x.shape[-1])) for x in parts], -1)


def slope_inputs(
    network: Network, inputs: Arrays, parameters: Iterable[Parameter], varied: Collection[str]
) -> Arrays:
    """The inputs of the system from `with_slopes`."""
    columns = []
    for parameter in parameters:
        if parameter.followers:
            size = abs(parameter.of(inputs)[..., 0])
            slopes = first_slopes(network, inputs, parameter, varied)
            columns += [
                _PROBE * (size + (size == 0)),
                *(slopes[name] for name in parameter.followers),
            ]
    return inputs | {"values": appended(inputs["values"], columns)} if columns else inputs


def _slope(structure: Structure, parameter: Parameter, formula: Expression) -> Expression:
    """The derivative of an event's assignment, as a formula."""
    rates: dict[str, Expression] = {parameter.name: ONE}
    rates |= {name: Symbol(parameter.slope_name(name)) for name in parameter.followers}
    if structure.names_read(formula).isdisjoint(rates):
        return ZERO
    probe = Symbol(parameter.probe_name)

    def moved(step: Expression, node: Any) -> Expression:
        name = node.name if isinstance(node, Symbol) else None
        if name in structure.definitions:
            return rewrite(structure.definitions[name], functools.partial(moved, step))
        return total([node, product(step, rates[name])]) if name in rates else node

    high, low = (rewrite(formula, functools.partial(moved, by)) for by in (probe, negative(probe)))
    return call("div", total([high, negative(low)]), product(Number(2.0), probe))


@functools.lru_cache(maxsize=64)
def with_slopes(system: System, parameters: tuple[Parameter, ...]) -> System:
    """The system with the followers' slopes as further parameters, which events keep right."""
    structure, leading = (
        system.structure,
        [parameter for parameter in parameters if parameter.followers],
    )
    if not leading:
        return system

    def extended(event: Event) -> Event:
        scales = dict(event.scales)
        slopes = {
            parameter.slope_name(name): _slope(
                structure, parameter, product(value, scales.get(name, ONE))
            )
            for parameter in leading
            for name, value in event.set
            if name in parameter.followers
        }
        fields: Any = vars(event) | {"set": dict(event.set) | slopes, "scales": scales}
        return Event(**fields)

    names = [
        name
        for parameter in leading
        for name in (parameter.probe_name, *map(parameter.slope_name, parameter.followers))
    ]
    events = tuple(map(extended, structure.events))
    larger = dataclasses.replace(structure, params=(*structure.params, *names), events=events)
    return dataclasses.replace(system, structure=larger)
