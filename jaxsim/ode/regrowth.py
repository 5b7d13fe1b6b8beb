"""The variables that may fall ever so low and still grow back, as an infection or a tumour does.

However small they are, their size decides when that happens, so they need a relative tolerance.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxsim.network.expression import ZERO, Call, Expression, Symbol
from jaxsim.network.structure import Structure


class _Source(NamedTuple):
    """A reaction or a derivative."""

    made: set[str]
    read: set[str]
    factors: list[Expression]  # of its rate, as far as they are known


def _sources(structure: Structure) -> Iterator[_Source]:
    for name, rate in structure.derivatives:
        yield _Source({name}, structure.names_read(rate), [rate])
    for step in structure.reactions:
        sides, taken = (*step.reactants, *step.products), [name for name, _ in step.reactants]
        if step.reversible or not all(type(count) is float for _, count in sides):
            made = {name for name, _ in sides}
        else:
            made = {name for name, by in step.change().items() if by > 0}
        made.update(name for name, _ in step.bursts)
        factors = [step.law] if step.law is not None else [*map(Symbol, taken)]
        factors += [] if step.constant is None else [step.constant]
        yield _Source(made, structure.names_read(*factors), factors)


def _vanishes(structure: Structure, node: Expression, absent: Collection[str]) -> bool:
    """Whether a formula is plainly 0 when all of some variables are."""
    match node:
        case Symbol(name) if name in structure.definitions:
            return _vanishes(structure, structure.definitions[name], absent)
        case Symbol(name):
            return name in absent
        case Call("mul" | "min", parts):
            return any(_vanishes(structure, part, absent) for part in parts)
        case Call("add" | "max", parts) | Call("where", (_, *parts)):
            return all(_vanishes(structure, part, absent) for part in parts)
        case Call("div" | "neg" | "pow" | "hill" | "sqrt" | "tanh" | "log1p", (first, *_)):
            return _vanishes(structure, first, absent)
    return node == ZERO


def regrowing(structure: Structure, variables: Collection[str]) -> set[str]:
    """Those that only each other make, and that lead to a cycle of such making.

    Their rates are in proportion to them, and so carry no rounding noise from larger amounts.
    """
    sources, found = list(_sources(structure)), set(variables)
    while supplied := {
        name
        for made, _, factors in sources
        if not made.isdisjoint(found) and not any(_vanishes(structure, x, found) for x in factors)
        for name in made
    }:
        found -= supplied
    while idle := found.difference(
        *(own.read for own in sources if not own.made.isdisjoint(found))
    ):
        found -= idle
    return found
