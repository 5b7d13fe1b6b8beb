"""Tells what is left of a total, such as `Etot - C`, from a net rate that has the same shape."""

import collections
from collections.abc import Iterator, Set

from jaxsim.network.expression import ONE, Call, Expression, Number, Symbol, names_in
from jaxsim.network.structure import Structure


def _terms(node: Expression, adds: bool = True) -> Iterator[tuple[bool, Expression]]:
    match node:
        case Call("add", terms):
            for term in terms:
                yield from _terms(term, adds)
        case Call("neg", (inner,)):
            yield from _terms(inner, not adds)
        case _:
            yield adds, node


def _divisors(structure: Structure) -> dict[str, set[Expression]]:
    """What the laws divide each name by. If that is always the same, it is a compartment."""
    if "divisors" not in structure.memo:
        found = collections.defaultdict(set)
        nodes = structure.nodes(step.law for step in structure.reactions if step.law)
        for node in (node for node in nodes if isinstance(node, Call)):
            for place, part in enumerate(node.arguments):
                if isinstance(part, Symbol):
                    is_divided = node.function == "div" and not place
                    found[part.name].add(node.arguments[1] if is_divided else ONE)
        structure.memo["divisors"] = found
    return structure.memo["divisors"]


def _is_amount(structure: Structure, term: Expression) -> bool:
    """Whether it is a species or a whole multiple of one, with no rate constant."""
    match term:
        case Symbol(name):
            return name in structure.species_index
        case Call("mul", (Number(times), rest) | (rest, Number(times))):
            return float(times).is_integer() and times > 0 and _is_amount(structure, rest)
        case Call("div", (Symbol(name), size)):
            return name in structure.species_index and _divisors(structure)[name] == {size}
    return False


def taken_from_total(structure: Structure, node: Expression) -> bool:
    """Whether it is a difference, in which only amounts are taken away."""
    taken = [term for adds, term in _terms(node) if not adds]
    return bool(taken) and all(_is_amount(structure, term) for term in taken)


def is_remainder(structure: Structure, definition: Expression, involved: Set[str]) -> bool:
    """Whether a name stands for such a difference, from a total that is not among `involved`."""
    factors: tuple[Expression, ...] = (definition,)
    if isinstance(definition, Call) and definition.function == "mul":  # by a compartment's size
        factors = definition.arguments
    for factor in factors:
        if taken_from_total(structure, factor) and {*names_in(definition)} == {*names_in(factor)}:
            added = (term for adds, term in _terms(factor) if adds)
            return involved.isdisjoint(structure.names_read(*added))
    return False
