"""A network as a jump process: its moves, and their rates at many states at once."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network.expression import Expression
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.network.rates import Scope
from jaxsim.network.reaction import Step
from jaxsim.network.structure import Structure


class Numbers(NamedTuple):
    values: Value
    extras: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Process:
    """Compiled code is cached by this. Counts have the shape (species, states)."""

    structure: Structure
    walls: tuple[tuple[int, float, float], ...] = ()  # reflecting: species, lowest, highest
    passage: Expression | None = None  # where this holds, nothing more happens
    longest: tuple[int, ...] = ()  # for each burst, the size that stands for all from there up

    def __post_init__(self) -> None:
        for step in self.structure.reactions:
            if step.delay is not None:
                raise ModelError(
                    f"'{step}' has a delay, so the counts alone do not fix what happens next and "
                    "there is no master equation. Use js.simulate or js.statistics."
                )
            if len(step.bursts) > 1:
                raise ModelError(
                    f"'{step}' has several bursts, and the master equation takes one a reaction. "
                    "Use js.simulate or js.statistics."
                )

    @property
    def unit(self) -> float:
        """The amount that one step of the lattice stands for."""
        return 1.0

    def _vector(self, change: Mapping[str, float]) -> tuple[int, ...]:
        return tuple(int(change.get(name, 0)) for name in self.structure.species)

    @functools.cached_property
    def _plain(self) -> np.ndarray:
        """(reactions, species): the changes, apart from bursts."""
        rows = [self._vector(step.change()) for step in self.structure.reactions]
        return np.array(rows, int).reshape(-1, len(self.structure.species))

    @functools.cached_property
    def groups(self) -> dict[tuple[int, ...], list[int]]:
        """The reactions without a burst, by their net change."""
        found: dict[tuple[int, ...], list[int]] = {}
        for index, step in enumerate(self.structure.reactions):
            if step.change() and not step.bursts:
                found.setdefault(self._vector(step.change()), []).append(index)
        return found

    @functools.cached_property
    def bursts(self) -> list[tuple[int, Step]]:
        return [(index, step) for index, step in enumerate(self.structure.reactions) if step.bursts]

    @functools.cached_property
    def changes(self) -> np.ndarray:
        """(moves, species). A network in which nothing changes gets one idle move."""
        rows = [np.array(list(self.groups), int).reshape(-1, len(self.structure.species))]
        for (_, step), most in zip(self.bursts, self.longest, strict=True):
            one = self._vector({step.bursts[0][0]: 1})
            rows.append(self._vector(step.change()) + np.outer(np.arange(most + 1), one))
        found = np.concatenate(rows)
        return found if len(found) else np.zeros((1, found.shape[1]), int)

    @functools.cached_property
    def makers(self) -> list[list[int]]:
        """For each move, the reactions that its rate is made of."""
        pairs = zip(self.bursts, self.longest, strict=True)
        sizes = [[index] for (index, _), most in pairs for _ in range(most + 1)]
        return [*self.groups.values(), *sizes]

    @functools.cached_property
    def directions(self) -> np.ndarray:
        """Every change of the counts is a sum of these rows, each taken 0 or more times."""
        species = self.structure.species_index
        assigned = {name for event in self.structure.events for name, _ in event.set}
        made = [self._vector({step.bursts[0][0]: 1}) for _, step in self.bursts]
        either = [
            self._vector({name: by}) for name in species if name in assigned for by in (1, -1)
        ]
        return np.array([*self._plain, *made, *either], int).reshape(-1, len(species))

    def scope(self, counts: Value, numbers: Numbers, t: Value) -> Scope:
        return Scope(self.structure, counts, *numbers, t)

    def _law(self, scope: Scope, step: Step, index: int) -> Value:
        return scope.propensity(step, index)

    def propensities(self, counts: Value, numbers: Numbers, t: Value) -> list[Value]:
        """Of each reaction at each state."""
        steps = self.structure.reactions

        def at(counts: Value) -> list[Value]:
            scope = self.scope(counts, numbers, t)
            with np.errstate(all="ignore"):
                return [self._law(scope, step, index) for index, step in enumerate(steps)]

        if not self.structure.has_python:
            return [rate + np.zeros(counts.shape[1]) for rate in at(counts)]
        found = jax.vmap(at, 1)(counts)  # a Python function expects one state
        return found if is_traced(found) else [np.asarray(rate) for rate in found]

    def arrived(self, counts: Value, numbers: Numbers) -> Value:
        nowhere = np.zeros(counts.shape[1], bool)
        if self.passage is None:
            return nowhere
        return self.scope(counts, numbers, np.float64(0)).truth(self.passage) | nowhere

    def _by_move(self, counts: Value, rates: list[Value], scope: Scope) -> Value:
        xp = array_module(counts, *rates)
        totals: list[Value] = [sum(rates[index] for index in own) for own in self.groups.values()]
        rows = [total[None] for total in totals]
        for (index, step), most in zip(self.bursts, self.longest, strict=True):
            mean = scope.number(step.bursts[0][1]) + np.zeros(1)
            xp = array_module(mean, *rates)
            more = xp.where(mean >= 0, mean / (1 + mean), np.nan)
            powers = xp.cumprod(xp.broadcast_to(more, (most, *more.shape)), 0)
            at_least = xp.concatenate([xp.ones_like(more)[None], powers])
            rows.append(xp.concatenate([at_least[:-1] * (1 - more), powers[-1:]]) * rates[index])
        return array_module(*rows).concatenate(rows) if rows else xp.zeros((1, counts.shape[1]))

    def raw_rates(self, counts: Value, numbers: Numbers, t: Value) -> tuple[Value, Value]:
        """The rate of each move, and the least propensity at each state, both unchecked."""
        rates = self.propensities(counts, numbers, t)
        xp, least = array_module(*rates), np.zeros(counts.shape[1])
        for step, rate in zip(self.structure.reactions, rates, strict=True):
            if step.constant is None or self.structure.reads_counts(step.constant):
                # Compiled, 1 - 0.02*50 is a little below 0.
                rate = rate + 1e-13 * xp.where(rate < np.inf, rate, 0.0).max(initial=0.0)
            least = xp.minimum(least, rate)
        return self._by_move(counts, rates, self.scope(counts, numbers, t)), least

    def drift(self, counts: np.ndarray, numbers: Numbers, t: Value) -> np.ndarray:
        """The expected change of the counts in unit time."""
        scope = self.scope(counts, numbers, t)
        rates = np.maximum(self.propensities(counts, numbers, t), 0).reshape(-1, counts.shape[1])
        change = self._plain.T @ rates
        for step, rate in zip(self.structure.reactions, rates, strict=True):
            for name, mean in step.bursts:
                change[self.structure.species_index[name]] += scope.number(mean) * rate
        return change / self.unit

    def is_walled(self, counts: Value, changes: np.ndarray) -> Value:
        """Whether each move from each state would cross a reflecting wall."""
        blocked = np.zeros((len(changes), 1), bool)
        for species, low, high in self.walls:
            after = counts[species] + changes[:, species, None]
            blocked = blocked | (after < low) | (after > high)
        return blocked

    def rates(self, counts: Value, live: Value, numbers: Numbers, t: Value) -> tuple[Value, Value]:
        """The rates that count, and the states where some propensity is impossible.

        Those states hold on to what reaches them: they are at fault only if anything does.
        """
        with np.errstate(all="ignore"):
            rates, least = self.raw_rates(counts, numbers, t)
        live = live & ~self.arrived(counts, numbers)
        xp = array_module(rates, live)
        sound = (least >= 0) & xp.isfinite(rates).all(0)
        moving = self.changes.any(1, keepdims=True) & ~self.is_walled(counts, self.changes)
        return xp.where(live & sound & moving & (rates >= 0), rates, 0.0), live & ~sound

    def explain(self, state: np.ndarray, numbers: Numbers, t: float) -> str:
        """What is wrong at a state that `rates` has marked."""
        names = self.structure.species
        place = ", ".join(
            f"{name} = {x * self.unit:g}" for name, x in zip(names, state, strict=True)
        )
        rates = self.propensities(state[:, None], numbers, np.float64(t))
        for step, rate in zip(self.structure.reactions, rates, strict=True):
            if not 0 <= rate[0] < np.inf:
                return (
                    f"The propensity of '{step}' is {rate[0]:g} at {place}, which can be reached "
                    f"by t = {t:g}. A propensity must be finite, and 0 or more."
                )
        return f"A propensity or burst size is negative or not finite at {place}, by t = {t:g}."
