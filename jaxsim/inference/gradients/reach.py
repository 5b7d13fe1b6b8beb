"""How far a parameter must move to change a model thoroughly. Mostly that is by its own size."""

import functools
from collections.abc import Iterator

import numpy as np

from jaxsim.inference.gradients.parameters import Arrays, Parameter
from jaxsim.network import Network
from jaxsim.network.expression import Call, Expression, Symbol
from jaxsim.network.functions import RANDOM, Value, array_module
from jaxsim.network.rates import Scope
from jaxsim.network.reaction import Step
from jaxsim.network.structure import Structure
from jaxsim.network.switches import switch_times

_STEEP = 5.0  # times faster than in proportion
_PROBE = 1e-9
_UNITS = 0.5 ** np.arange(100)
_MOMENTS = np.arange(1, 257) * (5**0.5 - 1) / 2 % 1  # shares of the run, which divide no period


@functools.lru_cache(maxsize=64)
def _factors(structure: Structure) -> tuple[Expression, ...]:
    """The factors of rates, and of the counts that events set, which read no count."""

    def within(node: Expression) -> Iterator[Expression]:
        is_draw = any(type(x) is Call and x.function in RANDOM for x in structure.nodes([node]))
        if not (is_draw or structure.reads_counts(node)):
            yield node
        elif type(node) is Call and node.function in {"mul", "div", "where", *RANDOM}:
            yield from (part for argument in node.arguments for part in within(argument))
        elif type(node) is Symbol and node.name in structure.definitions:
            yield from within(structure.definitions[node.name])

    formulas = [formula for step in structure.reactions for formula in step.expressions()]
    settings = (rule for event in structure.events for rule in event.set)
    formulas += [formula for name, formula in settings if name in structure.species_index]
    return tuple(dict.fromkeys(part for formula in formulas for part in within(formula)))


def _scopes(network: Network, values: Value, extras: dict, t: Value) -> Iterator[Scope]:
    """At first, and after each event in turn."""
    structure, own = network.structure, [values[..., i, None] for i in range(values.shape[-1])]
    yield (scope := Scope(structure, (), own, extras, t))
    for event in structure.events:
        changes = {
            structure.param_index[name]: scope.number(formula)
            for name, formula in event.set
            if name in structure.param_index and not structure.reads_counts(formula)
        }
        if changes:
            own = [changes.get(*pair) for pair in enumerate(own)]
            yield (scope := Scope(structure, (), own, extras, t))


def _unit(network: Network, inputs: Arrays, direction: Value, moving: set[str]) -> Value:
    """For a value of 0, which has no size: 1, or as much as would make a reaction matter."""
    structure, span = network.structure, inputs["times"][..., -1:] - inputs["span"][..., :1]
    xp = array_module(inputs["values"], inputs["amounts"], direction, span)
    counts = xp.moveaxis(xp.maximum(inputs["amounts"], 2.0)[..., None], -2, 0)
    values = inputs["values"][..., None] + direction[..., None] * np.append(0, _UNITS)
    t = inputs["span"][..., :1] + span * _MOMENTS[0]
    scope = Scope(structure, counts, xp.moveaxis(values, -2, 0), network.extras, t)
    written = {j: step for j, step in enumerate(structure.reactions) if step.law or step.constant}

    @functools.cache
    def firings(j: int) -> Value:
        return scope.flux(written[j], j) * span * np.ones(len(_UNITS) + 1)

    def used(step: Step) -> set[str]:
        return {name for name, by in step.change().items() if by < 0}

    is_mild = True
    for j, step in written.items():
        if structure.names_read(*step.expressions()) & moving:
            # Beside a few firings, it may do as much as those that take the same species away.
            supplies = [scope[name] for name in sorted(used(step))]
            most = functools.reduce(xp.minimum, supplies) if supplies else 3.0
            species = used(step) or {*step.change(), *dict(step.bursts)}
            rivals = (k for k, other in written.items() if k == j or used(other) & species)
            most = most + sum(firings(k)[..., :1] for k in rivals)
            is_mild = is_mild & ~(abs(firings(j)[..., 1:] - firings(j)[..., :1]) > most)
    return xp.where(is_mild, _UNITS, _UNITS[-1]).max(-1, keepdims=True)


def reach(
    network: Network,
    inputs: Arrays,
    parameter: Parameter,
    direction: Value,
    size: Value,
) -> Value:
    """`size`, or less if a factor of a rate is steep in it, or it is a time shortly before another.

    `direction` is how fast each of the values moves with the parameter.
    """
    structure, moving = network.structure, {parameter.name, *parameter.followers}
    start, end = inputs["span"][..., :1], inputs["times"][..., -1:]
    xp = array_module(inputs["values"], inputs["amounts"], size, direction, start, end)
    if parameter.buffer == "values":
        with np.errstate(all="ignore"):
            size = xp.where(
                parameter.of(inputs) == 0, _unit(network, inputs, direction, moving), size
            )
    step = _PROBE * size
    t, values = start + (end - start) * _MOMENTS, inputs["values"]
    pairs: list[tuple[Value, dict]]
    if parameter.buffer == "values":
        pairs = [(values, {}), (values + step * direction, {})]
    else:  # each value of an input stands in for all of it
        levels, t = parameter.of(inputs), (start + end) / 2
        pairs = [(values, {parameter.name: levels + by}) for by in (0.0, step)]
    scopes = [[*_scopes(network, values, {**network.extras, **own}, t)] for values, own in pairs]

    def total(each: Value) -> Value:
        return xp.nansum(each, -1, keepdims=True) if parameter.buffer == "values" else each

    def distances() -> Iterator[Value]:
        for factor in (x for x in _factors(structure) if structure.names_read(x) & moving):
            for pair in zip(*scopes, strict=True):
                here, there = (scope.number(factor) for scope in pair)
                change = xp.where(here == 0, 0.0, abs(there - here))
                # Each moment counts by how much it changes.
                yield _STEEP * step * total(change) / total(change**2 / abs(here))
        times = [*switch_times(structure), *(event.at for event in structure.events if event.at)]
        for time in (x for x in times if structure.names_read(x) & moving):
            here, there = (own[0].number(time) for own in scopes)
            for other in (end, *map(scopes[0][0].number, times)):
                room = end - here if other is end else _STEEP * abs(other - here)
                yield room * step / abs(there - here)

    found = size
    with np.errstate(all="ignore"):
        for distance in distances():
            found = xp.where((distance > 100 * step) & (distance < found), distance, found)
    return found
