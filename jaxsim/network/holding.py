"""A network whose clock has been stopped."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxsim.network.expression import TIME, Expression, Symbol, rewrite
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import Input
from jaxsim.network.network import Network
from jaxsim.network.structure import Definitions, Structure

_CLOCK = "(held time)"  # a parameter, so that a new time compiles nothing


@dataclasses.dataclass(frozen=True)
class _Held:
    function: Callable[..., Any]

    def __call__(self, x: Any, p: Any, t: Value) -> Any:
        return self.function(x, p, p[_CLOCK])


@functools.lru_cache(maxsize=64)
def _stopped(structure: Structure) -> Structure | None:
    """None if nothing can read the time."""
    if not structure.has_python and TIME not in structure.nodes(structure.expressions()):
        return None

    def held(formula: Expression) -> Expression:
        return rewrite(formula, lambda node: Symbol(_CLOCK) if node == TIME else node)

    def all_held(definitions: Definitions) -> Definitions:
        return tuple((name, held(formula)) for name, formula in definitions)

    return dataclasses.replace(
        structure,
        params=(*structure.params, _CLOCK),
        reactions=tuple(
            step.map(held)._replace(function=step.function and _Held(step.function))
            for step in structure.reactions
        ),
        observables=all_held(structure.observables),
        unlisted=all_held(structure.unlisted),
        derivatives=all_held(structure.derivatives),
        function=structure.function and _Held(structure.function),
    )


def held_at(network: Network, t: Value) -> Network:
    """The network whose rates and inputs always are what they were at `t`, which may be traced.

    If formulas read the time, it has one more parameter, after the others.
    """
    levels = {name: x(t) for name, x in network.extras.items() if isinstance(x, Input)}
    network = network.replace(params=levels) if levels else network
    structure = _stopped(network.structure)
    if structure is None:
        return network
    (values, *others), static = network.tree_flatten()
    values = array_module(values, t).append(values, t)
    return network.tree_unflatten((structure, *static[1:]), (values, *others))
