"""Small trial runs that lay out the levels. Nothing that they find enters the estimate."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from jaxsim.switching.legs import Ends, Order
from jaxsim.switching.splitting import (
    NO_ROULETTE,
    Arrivals,
    Climber,
    Crowd,
    Roulette,
    Rung,
    log_total,
    merged,
)

_AIM, _TOO_STEEP = 0.45, 0.15  # the effective fraction of the attempts that get to a level
_FEWEST_ARRIVALS = 30
_SCOUTS = 256, 2048
_MOST_TRIALS, _MOST_RUNGS = 10, 3000
_SHARE = 0.4  # of the budget
_UNDERFLOW = -690.0
_SAFE_FALL, _LEAST_CHANCE = 8.0, 0.02  # roulette begins where prospects are this many times worse


class Ladder(NamedTuple):
    rungs: list[Rung]
    slopes: np.ndarray
    hurry: float  # copies go to chains in proportion to exp(-hurry * time)
    variance: float  # of the estimate, relative and for one chain a rung, if the coordinate is good
    effort: float  # for one chain a rung
    log_found: float  # the weight that got to the target
    log_missed: float  # the weight of one attempt where the scouts came to a halt
    durations: list[tuple[np.ndarray, np.ndarray]]  # of each rung's arrivals, with log weights


def scout(
    climber: Climber, start: Crowd, span: float, gambles: bool
) -> Generator[Order, Ends, Ladder]:
    """Tries again, with more hurry or more patience, until a ladder reaches the target."""
    hurry, size, patience = 0.0, _SCOUTS[0], 1 << 12
    best = None
    for _ in range(_MOST_TRIALS):
        ladder = yield from _Trial(climber, hurry, size, patience, gambles).run(start)
        has_arrived = ladder.log_found > -np.inf
        best = ladder if has_arrived or best is None or best.log_found == -np.inf else best
        hurry, spread = _hurry_for(ladder.durations, span)
        is_settled = abs(hurry - ladder.hurry) * spread < 0.5
        if is_settled and (has_arrived or ladder.log_missed < _UNDERFLOW or patience > 1e7):
            break
        if climber.effort + size * ladder.effort > _SHARE * climber.budget:
            break
        patience *= 64 if is_settled else 1
        size = int(np.clip(0.03 * climber.budget / ladder.effort, *_SCOUTS))
    assert best is not None
    return best


class _Trial:
    def __init__(
        self, climber: Climber, hurry: float, size: int, patience: int, gambles: bool
    ) -> None:
        self.climber, self.hurry, self.size = climber, hurry, size
        self.patience, self.gambles = patience, gambles
        self.log_found = -np.inf

    def run(self, crowd: Crowd) -> Generator[Order, Ends, Ladder]:
        rungs, durations, gains = [], [], []
        bases: list[float] = []
        prospects: list[float] = []
        variance = effort = step = 0.0
        rung = Rung(-np.inf, NO_ROULETTE)
        arrivals = yield from self.climber.climb(crowd, rung, 0.0, self.size)
        log_missed = 0.0
        while True:
            gains.append(log_total(arrivals.crowd.log_weight[arrivals.on_target]))
            self.log_found = np.logaddexp(self.log_found, gains[-1])
            crowd = arrivals.crowd.take(np.flatnonzero(~arrivals.on_target))
            left = log_total(crowd.log_weight)
            if left <= max(self.log_found - 4, _UNDERFLOW) or len(rungs) == _MOST_RUNGS:
                break
            if rungs and self._is_spent():
                break
            bases.append(arrivals.height[~arrivals.on_target].min())
            prospects.append(-log_total(crowd.promise(self.hurry)))
            roulette = _roulette(bases, prospects) if self.gambles else NO_ROULETTE
            rung, arrivals, attempts, cost = yield from self._next(crowd, bases[-1], step, roulette)
            log_missed = left - np.log(attempts)
            fraction = _effective(arrivals.crowd.promise(self.hurry)) / attempts
            if not fraction:
                break
            # Chains that are left over once the target is found matter less.
            stake = np.exp(min(0.0, left - self.log_found))
            rungs.append(rung._replace(effort=max(1.0, stake * 0.3 / fraction)))
            variance += (1 / fraction - 1) / rungs[-1].effort
            effort += cost * rungs[-1].effort
            durations.append((arrivals.duration, -np.log(arrivals.chance)))
            ratio = np.clip(np.log(_AIM) / np.log(min(fraction, 0.999)), 0.3, 2.0)
            gain = np.median(arrivals.height) - bases[-1]
            step = max(0.0, (rung.level - bases[-1]) * ratio + max(gain, 0.0) * (ratio - 1) / 2)
        if self.log_found > -np.inf:
            durations = durations[: np.argmax(gains)]
        log_missed = left if -np.inf < left <= _UNDERFLOW else log_missed
        return Ladder(
            rungs,
            self.climber.slopes,
            self.hurry,
            variance,
            effort + 1e3,
            self.log_found,
            log_missed,
            durations,
        )

    def _is_spent(self) -> bool:
        return self.climber.effort > _SHARE * self.climber.budget

    def _next(
        self, crowd: Crowd, base: float, step: float, roulette: Roulette
    ) -> Generator[Order, Ends, tuple[Rung, Arrivals, int, float]]:
        """A rung that enough chains reach, those chains, the attempts made, and each one's cost."""
        climber, hurry, attempts = self.climber, self.hurry, self.size
        for shorter in (step / 3, step / 9, 0.0, None):
            rung, before = Rung(base + step, roulette), climber.effort
            arrivals = yield from climber.climb(crowd, rung, hurry, attempts)
            promise = arrivals.crowd.promise(hurry)
            if _effective(promise) < 0.6 * _effective(promise + np.log(arrivals.chance)):
                # Chains that fall back often recover here, so none should be lost.
                return (yield from self._next(crowd, base, step, NO_ROULETTE))
            if shorter is None or not step or _effective(promise) >= _TOO_STEEP * attempts:
                break
            step = shorter
        left = log_total(crowd.log_weight)
        while (
            _effective(arrivals.crowd.promise(hurry)) < _FEWEST_ARRIVALS
            and attempts < self.patience
            and left - np.log(attempts) > self.log_found - 6
            and not self._is_spent()
        ):
            more = yield from climber.climb(crowd, rung, hurry, attempts)
            arrivals, attempts = merged([arrivals, more]), 2 * attempts
            arrivals.crowd.log_weight[:] -= np.log(2)
        return rung, arrivals, attempts, (climber.effort - before) / attempts


def _effective(log_weights: np.ndarray) -> float:
    """How many equal weights these are worth."""
    if not log_weights.size:
        return 0.0
    return np.exp(2 * log_total(log_weights) - log_total(2 * log_weights))


def _roulette(bases: list[float], prospects: list[float]) -> Roulette:
    """The rarer a level is, the better the prospects of a chain that stands on it."""
    fall = np.minimum.accumulate(prospects[::-1])[::-1] - prospects[-1]
    chances = np.maximum(np.sqrt(_SAFE_FALL * np.exp(fall)), _LEAST_CHANCE)
    return Roulette(np.array(bases)[chances < 1], np.append(chances[chances < 1], 1.0))


def _hurry_for(durations: list[tuple[np.ndarray, np.ndarray]], span: float) -> tuple[float, float]:
    """The hurry with which the whole climb takes `span` on average, and the spread of that time.

    If time is short, the chains that matter are early at every level, long before any runs out of
    time. Large deviations theory says that the same exponential tilt picks them out at all levels.
    """
    if not durations:
        return 0.0, 0.0
    sizes = np.array([len(times) for times, _ in durations])
    firsts, rung = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    times, log_weights = map(np.concatenate, zip(*durations, strict=True))
    waits = times - np.minimum.reduceat(times, firsts)[rung]

    def tilted(hurry: float) -> tuple[bool, float]:
        weights = np.exp(log_weights - hurry * waits)
        weights /= np.add.reduceat(weights, firsts)[rung]
        means = np.add.reduceat(weights * times, firsts)
        is_sampled = (np.add.reduceat(weights**2, firsts) <= np.maximum(0.1, 3 / sizes)).all()
        return is_sampled and means.sum() > span, np.sqrt(weights @ (times - means[rung]) ** 2)

    if not tilted(0.0)[0]:
        return 0.0, tilted(0.0)[1]
    low, high = 0.1 / span, 1e9 / span
    for _ in range(14):
        middle = np.sqrt(low * high)
        low, high = (middle, high) if tilted(middle)[0] else (low, middle)
    return low, tilted(low)[1]
