"""Checks the parts of a model against each other, and joins them into a Structure."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.network.events import Event, Formula
from jaxsim.network.expression import Symbol
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.network.overrides import named
from jaxsim.network.parser import parse
from jaxsim.network.reaction import Step
from jaxsim.network.structure import (
    Structure,
    bind,
    bind_events,
    bind_reaction,
    in_dependency_order,
)


def assembled(
    placed: Sequence[tuple[str, Step]],
    species: Iterable[str],
    function: Callable[..., Any] | None,
    params: Mapping[str, Any],
    initial: Mapping[str, Any],
    observables: Mapping[str, Formula] | None,
    events: Event | Iterable[Event] | None,
    derivatives: Mapping[str, Formula] | None,
) -> Structure:
    """`placed` has each reaction with words for where it was written."""
    defined = {name: parse(text) for name, text in named(observables, "observables").items()}
    changing = {name: parse(text) for name, text in named(derivatives, "derivatives").items()}
    reacting = dict.fromkeys(species)
    inert = [name for name in initial if name not in reacting]
    for name in params.keys() & reacting.keys():
        raise ModelError(
            f"{name!r} is both a species and a parameter. "
            "Give its count in initial=, or rename one."
        )
    known: dict[str, str] = {}
    kinds = {"a species": (*reacting, *inert), "a parameter": params, "an observable": defined}
    for kind, names in kinds.items():
        for name in names:
            if known.setdefault(name, kind) != kind:
                raise ModelError(f"{name!r} is both {known[name]} and {kind}. Rename one.")
    if not placed and not changing and not events:
        raise ModelError("The network has no reactions. Write one a line: 'A + B -> C @ k'.")
    for name in changing:
        if name not in known or name in defined:
            raise ModelError(f"derivatives= names {name!r}: not a species or parameter.")
    structure = Structure(
        species=(*reacting, *inert),
        params=tuple(params),
        reactions=tuple(bind_reaction(step, known, place) for place, step in placed),
        observables=in_dependency_order(
            {name: bind(tree, known, f"Observable {name!r}") for name, tree in defined.items()}
        ),
        derivatives=tuple(
            (name, bind(tree, known, f"Derivative of {name!r}")) for name, tree in changing.items()
        ),
        function=function,
    )
    structure = dataclasses.replace(structure, events=bind_events(events or (), structure))
    _refuse_unused(inert, structure)
    return structure


def from_matrix(
    stoichiometry: Any, species: Sequence[str] | None
) -> tuple[list[str], list[tuple[str, Step]]]:
    """The species, and a reaction with no rate for each column."""
    matrix = as_floats(stoichiometry, "The stoichiometry")
    if is_traced(matrix) or matrix.ndim != 2 or not np.isfinite(matrix).all():
        raise ModelError("The stoichiometry is a fixed, finite matrix: species by reactions.")
    names = [f"X{row}" for row in range(len(matrix))] if species is None else list(species)
    if len(set(names)) != len(matrix) or len(names) != len(matrix):
        raise ModelError(
            f"The stoichiometry has {len(matrix)} rows, so it needs that many distinct species "
            f"and not {names}. Rows are species and columns are reactions."
        )

    def side(column: np.ndarray) -> tuple[tuple[str, float], ...]:
        return tuple((names[row], float(column[row])) for row in np.flatnonzero(column > 0))

    placed = [("", Step(side(-column), side(column))) for column in matrix.T]
    return names, placed


def _refuse_unused(inert: Sequence[str], structure: Structure) -> None:
    """A name in `initial` that nothing reads or changes is most likely mistyped."""
    if any(step.function for step in structure.reactions):
        return
    changed = {name for event in structure.events for name, _ in event.set}
    changed |= {name for name, _ in structure.derivatives}
    read = set(structure.nodes(structure.expressions())) if inert else ()
    for name in inert:
        if name not in changed and Symbol(name) not in read:
            others = [species for species in structure.species if species != name]
            raise ModelError(f"initial= names {name!r}, which is unused. {suggest(name, others)}")
