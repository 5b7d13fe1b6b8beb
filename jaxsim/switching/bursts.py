"""Cuts geometric bursts into pieces, so that a chain can be copied in the middle of one.

A geometric number of geometric pieces adds up to a geometric size. So a burst makes one piece and
raises a flag, and two reactions too fast to take any time make another piece or lower the flag.
"""

import dataclasses
from collections.abc import Iterator

from jaxsim.network.expression import (
    ZERO,
    Expression,
    Number,
    Symbol,
    call,
    product,
    substitute,
    total,
)
from jaxsim.network.reaction import Step
from jaxsim.network.structure import Structure

_PIECES = 8.0  # on average
_AT_ONCE = 1e100


def in_pieces(
    structure: Structure, target: Expression, height: Expression
) -> tuple[Structure, Expression, Expression]:
    """The larger network, the target between its bursts, and the height with their pieces."""
    reactions, meanings = list(structure.reactions), dict[str, Expression]()
    triggers = [event.when for event in structure.events if event.when is not None]
    for j, step in enumerate(structure.reactions):
        read = set(structure.nodes(mean for _, mean in step.bursts))
        changed, made = (set(map(Symbol, own)) for own in (step.change(), dict(step.bursts)))
        # These would notice that a burst is half done.
        if not step.bursts or read & changed or (changed | made) & set(structure.nodes(triggers)):
            continue
        flags = [f"~bursting {j}.{k}" for k in range(len(step.bursts))]
        pieces = []
        for flag, (name, mean) in zip(flags, step.bursts, strict=True):
            place = name
            if read & made:  # the mean must not change on the way, so the pieces wait apart
                place = f"{flag} {name}"
                meanings[name] = total([meanings.get(name, Symbol(name)), Symbol(place)])
                reactions += _handing_over(place, name, _none_of(flags))
            pieces.append((place, product(Number(1 / _PIECES), mean)))
            up, again = ((flag, 1.0),), Number((_PIECES - 1) * _AT_ONCE)
            reactions += [Step(up, up, again, bursts=(pieces[-1],)), Step(up, (), Number(_AT_ONCE))]
        products = *step.products, *((flag, 1.0) for flag in flags)
        reactions[j] = step._replace(products=products, bursts=tuple(pieces))
    added = reactions[len(structure.reactions) :]
    if not (extra := list(dict.fromkeys(step.reactants[0][0] for step in added))):
        return structure, target, height
    for name, formula in structure.definitions_behind([height]).items():
        meanings[name] = substitute(formula, meanings)
    species = *structure.species, *extra
    larger = dataclasses.replace(structure, species=species, reactions=tuple(reactions))
    return larger, call("and", target, _none_of(extra)), substitute(height, meanings)


def _none_of(species: list[str]) -> Expression:
    return call("eq", total(map(Symbol, species)), ZERO)


def _handing_over(source: str, species: str, is_over: Expression) -> Iterator[Step]:
    for size in (1.0, 8.0, 64.0, 512.0, 4096.0):
        law = call("where", is_over, Number(size * _AT_ONCE), ZERO)
        yield Step(((source, size),), ((species, size),), law=law)
