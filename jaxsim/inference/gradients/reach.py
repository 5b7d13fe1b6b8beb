"""How far a parameter must move to change a model thoroughly. Mostly that is by its own size."""

import functools

import numpy as np

from jaxsim.inference.gradients.parameters import Arrays, Parameter
from jaxsim.methods.laws import take_apart
from jaxsim.methods.system import System
from jaxsim.network import Network
from jaxsim.network.expression import Expression, Symbol
from jaxsim.network.functions import Value, array_module
from jaxsim.network.rates import Scope
from jaxsim.network.switches import switch_times

_STEEP = 5.0  # times faster than in proportion
_PROBE = 1e-6


@functools.lru_cache(maxsize=64)
def _factors(system: System) -> tuple[Expression, ...]:
    """The parts of rate laws that read parameters alone, such as 1 - efficacy."""
    parts = take_apart(system.structure, system.smooth, None, hoist_steady=True).steady
    return tuple(part for _, part in parts if system.structure.is_level(part))


def reach(
    system: System,
    network: Network,
    inputs: Arrays,
    parameter: Parameter,
    direction: Value,
    size: Value,
) -> Value:
    """`size`, or less if a factor of a rate is steep in it, or it is a time shortly before the end.

    `direction` is how fast each of the values moves with the parameter.
    """
    structure, moving = system.structure, {parameter.name, *parameter.followers}
    start, end = inputs["span"][..., 0], inputs["times"][..., -1]
    xp, size = array_module(inputs["values"], direction, start, end), size[..., 0]
    ahead = inputs["values"] + _PROBE * size[..., None] * direction
    scopes = [
        Scope(structure, (), xp.moveaxis(values, -1, 0), network.extras, start)
        for values in (inputs["values"], ahead)
    ]
    factors = [*_factors(system), *map(Symbol, moving)]
    times = [*switch_times(structure), *(event.at for event in structure.events if event.at)]
    found = size
    for formula, is_time in (*((x, False) for x in factors), *((x, True) for x in times)):
        if structure.names_read(formula) & moving:
            here, there = (scope.number(formula) for scope in scopes)
            room = end - here if is_time else _STEEP * abs(here)
            with np.errstate(all="ignore"):
                distance = room * _PROBE * size / abs(there - here)
            found = xp.where((distance > _PROBE * size) & (distance < found), distance, found)
    return found[..., None]
