"""Events: assignments made at set times, or when a condition turns true."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxsim.errors import ModelError
from jaxsim.network.expression import Expression, Number, show
from jaxsim.network.parser import parse

Formula = str | float | Expression
_FORMULAS = ("at", "every", "when", "delay", "priority")
_FLAGS = (
    ("initially", False),
    ("persistent", True),
    ("values_at_trigger", False),
    ("shuffled", False),
)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Event:
    """Sets species or parameters `at` a time, `every` period, or `when` a condition turns true.

    All right-hand sides are worked out before any is assigned. With `delay`, the assignments are
    made that much later. Events due together run by falling `priority`, then in listed order.

    The other options are SBML's. `initially`: what the condition counts as just before the
    start, so by default one that holds at the start fires. `persistent`: whether a triggered event
    still runs if its condition has lapsed. `values_at_trigger`: whether the right-hand sides are
    worked out when it is triggered, rather than when it runs. `scales`: a factor for a target's new
    value, always worked out when the event runs (the compartment size of a concentration).
    `shuffled`: whether it takes a random place among such events of equal priority.

    >>> division = Event(every=30, set={"P": "binomial(P, 0.5)"})
    """

    at: Expression | None
    every: Expression | None
    when: Expression | None
    set: tuple[tuple[str, Expression], ...]
    delay: Expression | None
    priority: Expression | None
    initially: bool
    persistent: bool
    values_at_trigger: bool
    scales: tuple[tuple[str, Expression], ...]
    shuffled: bool
    name: str | None

    def __init__(
        self,
        *,
        set: Mapping[str, Formula],
        at: Formula | None = None,
        every: Formula | None = None,
        when: Formula | None = None,
        delay: Formula | None = None,
        priority: Formula | None = None,
        initially: bool = False,
        persistent: bool = True,
        values_at_trigger: bool = False,
        scales: Mapping[str, Formula] | None = None,
        shuffled: bool = False,
        name: str | None = None,
    ) -> None:
        if sum(timing is not None for timing in (at, every, when)) != 1:
            raise ModelError("An Event takes exactly one of at=, every= and when=.")
        if not isinstance(set, Mapping):
            raise ModelError("An Event's set= maps names to new values: set={'X': 50}.")
        if type(at) in (list, tuple):
            raise ModelError("An Event's at= is one time. Make an Event for each, or use every=.")
        formulas = zip(_FORMULAS, (at, every, when, delay, priority), strict=True)
        vars(self).update(
            {field: None if formula is None else parse(formula) for field, formula in formulas},
            set=tuple((target, parse(value)) for target, value in set.items()),
            initially=initially,
            persistent=persistent,
            values_at_trigger=values_at_trigger,
            scales=tuple((target, parse(by)) for target, by in (scales or {}).items()),
            shuffled=shuffled,
            name=name,
        )
        if isinstance(self.every, Number) and not self.every.value > 0:
            raise ModelError(f"An Event's period must be positive, not {show(self.every)}.")
        if isinstance(self.delay, Number) and not self.delay.value >= 0:
            raise ModelError(f"An Event's delay must be 0 or more, not {show(self.delay)}.")

    def _formulas(self) -> dict[str, Expression]:
        return {field: vars(self)[field] for field in _FORMULAS if vars(self)[field] is not None}

    def expressions(self) -> Iterator[Expression]:
        yield from self._formulas().values()
        yield from (value for _, value in (*self.set, *self.scales))

    def map(
        self, change: Callable[[Expression], Expression], renamed: Mapping[str, str] | None = None
    ) -> "Event":
        """The same event with `change` applied to each formula, and perhaps targets `renamed`."""
        changed: dict[str, Any] = {field: change(tree) for field, tree in self._formulas().items()}
        names = renamed or {}
        for field in ("set", "scales"):
            changed[field] = {names.get(name, name): change(by) for name, by in vars(self)[field]}
        return Event(**(vars(self) | changed))

    def __repr__(self) -> str:
        parts = [f"{field}={show(tree)!r}" for field, tree in self._formulas().items()]
        for field in ("set", "scales") if self.scales else ("set",):
            parts.append(f"{field}={ {name: show(value) for name, value in vars(self)[field]} }")
        parts += [f"{flag}={not usual}" for flag, usual in _FLAGS if vars(self)[flag] != usual]
        return f"Event({', '.join(parts)})"
