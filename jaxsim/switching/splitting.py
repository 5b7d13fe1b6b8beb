"""Weighted chains that are copied at each level of a coordinate.

Every step keeps the expected weight of each path, so the weight that reaches the target has the
right mean whatever the levels, the hurry and the roulette are. Those only set its variance.
"""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsim.errors import ModelError, SimulationError
from jaxsim.switching.legs import Ends, Order, Walkers, joined

ABREAST = 1 << 16  # chains in a launch
_MOST_STARTS = 1600  # for a group
_UNDERFLOW = -690.0
_LONGEST_LEG = 1 / 200  # of the budget


class Starts(NamedTuple):
    walkers: Walkers
    probabilities: np.ndarray


class Crowd(NamedTuple):
    """Chains in order of their group. Groups never mix, so each gives an independent estimate."""

    walkers: Walkers
    log_weight: np.ndarray
    group: np.ndarray
    height: np.ndarray  # the coordinate

    def take(self, rows: np.ndarray) -> "Crowd":
        return Crowd(self.walkers.take(rows), *(column[rows] for column in self[1:]))

    def parted(self, level: float) -> tuple["Crowd", "Crowd"]:
        """Those that have yet to exceed a level, and the rest."""
        above = self.height > level
        below = self.take(np.flatnonzero(~above)) if above.any() else self
        return below, self.take(np.flatnonzero(above))

    def promise(self, hurry: float) -> np.ndarray:
        """The log of each chain's claim to be copied: the earlier it came, the better."""
        return self.log_weight - hurry * self.walkers.time


class Roulette(NamedTuple):
    """A chain that falls back to `floors[i]` goes on with `chances[i]`, and gains weight if so."""

    floors: np.ndarray  # rising
    chances: np.ndarray  # rising, with a last one of 1


NO_ROULETTE = Roulette(np.zeros(0), np.ones(1))


class Rung(NamedTuple):
    level: float  # to be exceeded: on whole numbers, that leaves no doubt about ties
    roulette: Roulette
    effort: float = 1.0  # how many more attempts it needs than an easy one


class Arrivals(NamedTuple):
    crowd: Crowd
    on_target: np.ndarray
    duration: np.ndarray
    chance: np.ndarray  # of surviving the roulette, as each has

    def onward(self, waiting: Crowd | None = None) -> Crowd:
        """Those still short of the target, with those that were above the level already."""
        crowd = self.crowd.take(np.flatnonzero(~self.on_target))
        return _together([crowd, waiting])[0] if waiting and len(waiting.group) else crowd


def _together(crowds: Sequence[Crowd]) -> tuple[Crowd, np.ndarray]:
    """One crowd, and the order that its chains were put in."""
    walkers, *columns = zip(*crowds, strict=True)
    crowd = Crowd(joined(walkers), *map(np.concatenate, columns))
    order = np.argsort(crowd.group, kind="stable")
    return crowd.take(order), order


def merged(parts: list[Arrivals]) -> Arrivals:
    if len(parts) == 1:
        return parts[0]
    crowds, *columns = zip(*parts, strict=True)
    crowd, order = _together(crowds)
    return Arrivals(crowd, *(np.concatenate(column)[order] for column in columns))


def log_total(logs: np.ndarray) -> float:
    return logs.max() + np.log(np.exp(logs - logs.max()).sum()) if logs.size else -np.inf


class Climber:
    """Sends crowds up from rung to rung, at one point of a sweep, and counts the cost."""

    def __init__(
        self, random: np.random.Generator, route: int, slopes: np.ndarray, budget: float
    ) -> None:
        self.random, self.route, self.budget = random, route, budget
        self.slopes = slopes  # the weights of the terms that make up the coordinate
        self.effort = self.firings = self.done = 0.0
        self.log_least = _UNDERFLOW  # of a probability that is worth finding

    def begin(self, starts: Starts, groups: int) -> Generator[Order, Ends, Arrivals]:
        """Gives each group every start, however unlikely: the event may depend on those."""
        walkers, weights = starts
        rows = np.tile(np.arange(len(weights)), groups)
        if len(weights) > _MOST_STARTS:
            flattened = weights**0.25 / np.sum(weights**0.25)
            rows = self.random.choice(len(weights), groups * _MOST_STARTS, p=flattened)
            weights = weights / flattened / _MOST_STARTS
        group = np.arange(len(rows)) * groups // len(rows)
        crowd = Crowd(walkers.take(rows), np.log(weights[rows]), group, np.zeros(len(rows)))
        return (yield from self._attempt(crowd, Rung(-np.inf, NO_ROULETTE)))

    def climb(
        self, crowd: Crowd, rung: Rung, hurry: float, attempts: int
    ) -> Generator[Order, Ends, Arrivals]:
        """Makes at least `attempts` copies in each group, and returns those that get there."""
        groups = 1 + int(np.count_nonzero(np.diff(crowd.group)))
        turns = -(-attempts * groups // ABREAST)
        parts = []
        for _ in range(turns):
            copies = self._resampled(crowd, hurry, -(-attempts // turns))
            copies = copies._replace(log_weight=copies.log_weight - np.log(turns))
            parts.append((yield from self._attempt(copies, rung)))
        return merged(parts)

    def go(
        self, walkers: Walkers, level: float = np.inf, floor: Any = -np.inf, until: float = np.inf
    ) -> Generator[Order, Ends, Ends]:
        dials = level, floor, self.route, *self.slopes
        ends = yield Order(walkers, dials, _LONGEST_LEG * self.budget, self.done, until)
        self.effort += ends.effort.sum()
        self.firings += ends.firings
        if not (ends.passed | ends.expired).all():
            time = ends.walkers.time[~(ends.passed | ends.expired)].min()
            raise SimulationError(
                f"One path had taken 1/{1 / _LONGEST_LEG:.0f} of budget = {self.budget:g} by t = "
                f"{time:.6g}, and splitting needs thousands. Raise budget=, or shorten t_max."
            )
        return ends

    def _resampled(self, crowd: Crowd, hurry: float, size: int) -> Crowd:
        """Systematic resampling, within each group."""
        firsts = np.flatnonzero(np.diff(crowd.group, prepend=-1))
        sizes = np.diff(firsts, append=len(crowd.group))
        promise = crowd.promise(hurry)
        promise -= np.repeat(np.maximum.reduceat(promise, firsts), sizes)
        claims = np.exp(promise)
        totals = np.repeat(np.add.reduceat(claims, firsts), sizes)
        running = np.cumsum(claims / totals) - np.repeat(np.arange(len(firsts)), sizes)
        shifts = np.repeat(self.random.random(len(firsts)), sizes)
        so_far = np.clip(np.floor(size * running + shifts), 0, size).astype(int)
        so_far[firsts + sizes - 1] = size
        copies = np.diff(so_far, prepend=0)
        copies[firsts] = so_far[firsts]
        shared = crowd._replace(log_weight=crowd.log_weight - promise + np.log(totals / size))
        return shared.take(np.repeat(np.arange(len(copies)), copies))

    def _attempt(self, crowd: Crowd, rung: Rung) -> Generator[Order, Ends, Arrivals]:
        floors, chances = rung.roulette
        luck = self.random.random(len(crowd.group))
        fatal = np.append(-np.inf, floors)[np.searchsorted(chances, luck)]
        ends = yield from self.go(crowd.walkers, rung.level, fatal)
        rows = np.flatnonzero(ends.passed & (ends.readings[1] >= 0))
        if not (np.isfinite(ends.readings[0]) | (ends.readings[1] != 0)).all():
            raise ModelError(
                "The coordinate is infinite or NaN in a state that was reached. Give a coordinate= "
                "that is always a number, such as 'log(1 + X)' in place of 'log(X)'."
            )
        chance = chances[np.searchsorted(floors, ends.readings[2, rows])]
        survives = luck[rows] <= chance
        rows, chance = rows[survives], chance[survives]
        walkers, log_weight = ends.walkers.take(rows), crowd.log_weight[rows] - np.log(chance)
        return Arrivals(
            Crowd(walkers, log_weight, crowd.group[rows], ends.readings[0, rows]),
            ends.readings[1, rows] != 0,
            walkers.time - crowd.walkers.time[rows],
            chance,
        )
