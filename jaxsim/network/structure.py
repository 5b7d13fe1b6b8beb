"""Everything about a network but its numbers: what compiled code is cached by."""

import dataclasses
import functools
import graphlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from jaxsim.errors import ModelError, suggest
from jaxsim.network.events import Event
from jaxsim.network.expression import (
    TIME,
    Call,
    Expression,
    Number,
    Symbol,
    linear_terms,
    names_in,
    substitute,
    walk,
)
from jaxsim.network.functions import RANDOM
from jaxsim.network.reaction import MAX_ORDER, Step, is_whole

Definitions = tuple[tuple[str, Expression], ...]
_BUILT_IN: dict[str, Expression] = {"t": TIME, "pi": Number(math.pi)}


@dataclasses.dataclass(frozen=True)
class Structure:
    species: tuple[str, ...]
    params: tuple[str, ...]
    reactions: tuple[Step, ...]
    observables: Definitions = ()  # each reads only those before it
    events: tuple[Event, ...] = ()
    derivatives: Definitions = ()  # d/dt of a species or parameter, added to what reactions do
    function: Callable[..., Any] | None = None  # all propensities at once, from `from_arrays`
    substance: str | None = None  # the unit of amounts, if it is known not to be molecules
    unlisted: Definitions = ()  # readable by name like observables, but not reported unasked
    nominal: tuple[tuple[str, float], ...] = ()  # a file's values for what coefficients read

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        # Strings hash differently in every process, so cached values must not travel.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(self.__getstate__().values()))

    @functools.cached_property
    def memo(self) -> dict[Any, Any]:
        """Room for what others derive from this structure, found without comparing it."""
        return {}

    @functools.cached_property
    def species_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.species)}

    @functools.cached_property
    def param_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.params)}

    @functools.cached_property
    def definitions(self) -> dict[str, Expression]:
        return dict((*self.observables, *self.unlisted))

    @functools.cached_property
    def names(self) -> dict[str, None]:
        """Every name that a formula may read, as an ordered set."""
        return dict.fromkeys((*self.species, *self.definitions, *self.params))

    @functools.cached_property
    def has_python(self) -> bool:
        """Whether some propensity is a Python function."""
        return bool(self.function) or any(step.function for step in self.reactions)

    @functools.cached_property
    def changing_params(self) -> tuple[str, ...]:
        """The parameters that events or derivatives change during a run."""
        changed = {target for event in self.events for target, _ in event.set}
        changed |= {target for target, _ in self.derivatives}
        return tuple(name for name in self.params if name in changed)

    @functools.cached_property
    def totals(self) -> dict[str, dict[str, float]]:
        """The observables that count molecules: sums of species with whole weights."""
        sums = {name: linear_terms(formula) for name, formula in self.observables}
        return {
            name: terms
            for name, terms in sums.items()
            if terms is not None
            and all(part in self.species_index and is_whole(by) for part, by in terms.items())
        }

    def leaves(self, expression: Expression) -> set[Expression]:
        """The species, parameters and time that a formula reads, through any observables."""
        return {
            node
            for node in self.nodes([expression])
            if (node.name not in self.definitions if isinstance(node, Symbol) else node == TIME)
        }

    def names_read(self, *formulas: Expression | None) -> set[str]:
        """The species and parameters that formulas read, through any observables."""
        read = {node.name for node in self.nodes(filter(None, formulas)) if type(node) is Symbol}
        return read - self.definitions.keys()

    def nodes(self, expressions: Iterable[Expression]) -> Iterator[Expression]:
        """Every node of these formulas and, once each, of the observables that they read."""
        waiting, opened = list(expressions), set()
        while waiting:
            for node in walk(waiting.pop()):
                yield node
                name = node.name if isinstance(node, Symbol) else ""
                if name in self.definitions and name not in opened:
                    opened.add(name)
                    waiting.append(self.definitions[name])

    def definitions_behind(self, expressions: Iterable[Expression]) -> dict[str, Expression]:
        """The observables that these formulas read, directly or not."""
        read = {node.name for node in self.nodes(expressions) if type(node) is Symbol}
        return {name: formula for name, formula in self.definitions.items() if name in read}

    def reads_counts(self, *formulas: Expression | None) -> bool:
        return any(name in self.species_index for name in self.names_read(*formulas))

    def is_constant(self, expression: Expression) -> bool:
        """Whether a formula is level, and no event can change it either."""
        is_set = not self.names_read(expression).isdisjoint(self.changing_params)
        return self.is_level(expression) and not is_set

    def is_level(self, expression: Expression) -> bool:
        """Whether a formula reads only parameters that have no derivative."""
        drifting = dict(self.derivatives)
        return all(
            isinstance(leaf, Symbol) and leaf.name in self.param_index and leaf.name not in drifting
            for leaf in self.leaves(expression)
        )

    def expressions(self) -> Iterator[Expression]:
        for part in (*self.reactions, *self.events):
            yield from part.expressions()  # type: ignore[attr-defined]
        yield from (formula for _, formula in (*self.observables, *self.derivatives))


def bind(expression: Expression, known: Collection[str], place: str, random: bool = False) -> Any:
    """Checks a formula's names. `t` and `pi` get their meaning, unless the model has its own."""
    unknown = [name for name in names_in(expression) if name not in known]
    for name in unknown:
        if name not in _BUILT_IN:
            raise ModelError(
                f"{place}: {name!r} is not a species, parameter or observable. "
                f"{suggest(name, known)} A new parameter needs a value in params=."
            )
    for node in () if random else walk(expression):
        if isinstance(node, Call) and node.function in RANDOM:
            raise ModelError(f"{place}: only an event can assign the random {node.function}(...).")
    if not unknown:
        return expression
    return substitute(expression, {name: _BUILT_IN[name] for name in unknown})


def bind_reaction(step: Step, known: Collection[str], place: str) -> Step:
    if step.constant is not None:
        reactants = dict(step.reactants)
        for name in names_in(step.constant):
            if name in reactants:
                whole = step._replace(constant=None, law=step.constant)
                raise ModelError(
                    f"{place}: the constant after '@' names the reactant {name!r}, which mass "
                    f"action already multiplies by. If it is the whole propensity write '{whole}'; "
                    "if not, add the reactants there as factors."
                )
        if sum(order for order in reactants.values() if isinstance(order, float)) > MAX_ORDER:
            raise ModelError(
                f"{place}: mass action takes at most {MAX_ORDER} reactant molecules. "
                "Write the whole propensity after ';'."
            )
    return step.map(lambda formula: bind(formula, known, place))


def bind_events(events: Event | Iterable[Event], structure: Structure) -> tuple[Event, ...]:
    bound = []
    for event in events if isinstance(events, Iterable) else [events]:
        if not isinstance(event, Event):
            raise ModelError(f"events= takes js.Event objects, not {type(event).__name__}.")
        place = repr(event)
        settable = [*structure.species, *structure.params]
        for target, _ in event.set:
            if target not in structure.names or target in structure.definitions:
                raise ModelError(
                    f"{place} sets {target!r}, which is not a species or parameter. "
                    + suggest(target, settable)
                )
        for formula in (event.at, event.every, event.when, event.priority):
            if formula is not None:
                bind(formula, structure.names, place)
        event = event.map(functools.partial(bind, known=structure.names, place=place, random=True))
        if not all(structure.is_level(time) for time in (event.at, event.every) if time):
            raise ModelError(
                f"{place}: at= and every= may read only parameters that stay level between "
                "events. For a condition on species or time, use when=."
            )
        bound.append(event)
    return tuple(bound)


def in_dependency_order(definitions: Mapping[str, Expression]) -> Definitions:
    """The definitions, in their given order unless one reads a later one."""
    position = {name: index for index, name in enumerate(definitions)}
    reads = {
        name: [part for part in names_in(formula) if part in definitions]
        for name, formula in definitions.items()
    }
    if all(position[part] < position[name] for name, parts in reads.items() for part in parts):
        return tuple(definitions.items())
    try:
        order = list(graphlib.TopologicalSorter(reads).static_order())
    except graphlib.CycleError as cycle:
        circle = " -> ".join(cycle.args[1])
        raise ModelError(f"These are defined in terms of each other: {circle}.") from None
    return tuple((name, definitions[name]) for name in order)
