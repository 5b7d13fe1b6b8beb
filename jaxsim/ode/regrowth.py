"""The variables that may fall ever so low and still grow back, as an infection or a tumour does.

However small they are, their size decides when that happens, so they need a relative tolerance.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxsim.network.expression import Call, Expression, Symbol
from jaxsim.network.structure import Structure


class _Flow(NamedTuple):
    """A reaction or a derivative."""

    made: set[str]
    changed: set[str]
    factors: list[Expression]  # of its rate, as far as they are known


def _flows(structure: Structure) -> Iterator[_Flow]:
    for name, rate in structure.derivatives:
        yield _Flow({name}, {name}, [rate])
    for step in structure.reactions:
        sides, bursts = (*step.reactants, *step.products), dict(step.bursts)
        if step.reversible or not all(type(count) is float for _, count in sides):
            change = dict.fromkeys(dict(sides), 1.0)
        else:
            change = step.change()
        made = {name for name, by in change.items() if by > 0}.union(bursts)
        factors = [step.law] if step.law else [Symbol(name) for name, _ in step.reactants]
        yield _Flow(made, {*change, *bursts}, [*factors, *filter(None, [step.constant])])


def _has_factor(structure: Structure, node: Expression, name: str) -> bool:
    match node:
        case Symbol(own) if own in structure.definitions:
            return _has_factor(structure, structure.definitions[own], name)
        case Call("mul", parts):
            return any(_has_factor(structure, part, name) for part in parts)
        case Call("add", parts):
            return all(_has_factor(structure, part, name) for part in parts)
        case Call("div" | "neg", (first, *_)):
            return _has_factor(structure, first, name)
    return node == Symbol(name)


def _cancels(structure: Structure, node: Expression, variables: Collection[str]) -> bool:
    """Whether it is like 1 - exp(-X) or log(1 + X), which lose a small X to rounding."""
    match node:
        case Call("log" | "log2" | "log10", (Call("add", _),)):
            inner = [node]
        case Call("add", parts) if any(getattr(part, "function", "") == "neg" for part in parts):
            calls = (x for x in structure.nodes(parts) if isinstance(x, Call))
            inner = [x for x in calls if x.function not in ("add", "neg", "mul", "div")]
        case _:
            return False
    return not structure.names_read(*inner).isdisjoint(variables)


def regrowing(
    structure: Structure, variables: Collection[str], inferred: Collection[str] = ()
) -> set[str]:
    """Those that lead to a cycle of making each other, less those whose rates carry noise from
    larger numbers. The `inferred` species do, since they are what is left of a total."""
    found, links = set(variables), []
    for made, changed, factors in _flows(structure):
        links.append((read := structure.names_read(*factors), made))
        nodes = structure.nodes(factors)
        if not read.isdisjoint(inferred) or any(_cancels(structure, x, variables) for x in nodes):
            found -= {x for x in changed if not any(_has_factor(structure, f, x) for f in factors)}
    while idle := found.difference(*(read for read, made in links if not made.isdisjoint(found))):
        found -= idle
    return found
