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
    Starts,
    log_total,
    merged,
)

_AIM, _TOO_STEEP = 0.45, 0.15  # the effective fraction of the attempts that get to a level
_FEWEST_ARRIVALS = 30
_SCOUTS = 256, 2048
_MOST_TRIALS, _MOST_RUNGS = 10, 3000
_SHARE = 0.4  # of the budget
_SAFE_FALL, _LEAST_CHANCE = 8.0, 0.02  # roulette begins where prospects are this many times worse


class _Durations(NamedTuple):
    """How long one rung took the chains that climbed it."""

    times: np.ndarray
    log_weights: np.ndarray
    fresh: float  # the share of them that began the run here, and so skipped the rungs below


class Ladder(NamedTuple):
    rungs: list[Rung]
    slopes: np.ndarray
    hurry: float  # copies go to chains in proportion to exp(-hurry * time)
    variance: float  # of the estimate, relative and for one chain a rung, if the coordinate is good
    effort: float  # for one chain a rung
    log_found: float  # the weight that got to the target
    log_missed: float  # the weight of one attempt where the scouts came to a halt
    durations: list[_Durations]


def scout(
    climber: Climber, starts: Starts, span: float, gambles: bool
) -> Generator[Order, Ends, Ladder]:
    """Tries again, with more hurry or more patience, until a ladder reaches the target."""
    hurry, size, patience = 0.0, _SCOUTS[0], 1 << 12
    best = None
    for _ in range(_MOST_TRIALS):
        ladder = yield from _Trial(climber, hurry, size, patience, gambles).run(starts)
        has_arrived = ladder.log_found > -np.inf
        best = ladder if has_arrived or best is None or best.log_found == -np.inf else best
        hurry, spread = _hurry_for(ladder.durations, span)
        is_settled = abs(hurry - ladder.hurry) * spread < 0.5
        if is_settled and (has_arrived or ladder.log_missed < climber.log_least or patience > 1e7):
            break
        if climber.effort + size * ladder.effort > _SHARE * climber.budget:
            break
        patience *= 64 if is_settled else 1
        size = int(np.clip(0.03 * climber.budget / ladder.effort, *_SCOUTS))
    assert best is not None
    return best


class _Step(NamedTuple):
    """Some attempts at one rung."""

    rung: Rung
    arrivals: Arrivals
    waiting: Crowd  # above the level from the outset
    attempts: int
    fraction: float  # of the crowd's promise that is left, discounted for uneven weights


class _Trial:
    def __init__(
        self, climber: Climber, hurry: float, size: int, patience: int, gambles: bool
    ) -> None:
        self.climber, self.hurry, self.size = climber, hurry, size
        self.patience, self.gambles = patience, gambles
        self.log_found = -np.inf
        self.gains: list[float] = []  # to `log_found`, at the start and then at each rung
        self.cost = 0.0  # of one attempt, when last made

    def run(self, starts: Starts) -> Generator[Order, Ends, Ladder]:
        arrivals = yield from self.climber.begin(starts, 1)
        crowd = self._bank(arrivals)
        rungs: list[Rung] = []
        least = self.climber.log_least
        durations, bases, prospects = [], [], []
        variance, effort, stride, log_missed = 0.0, 1e3, 0.0, 0.0
        while (left := log_total(crowd.log_weight)) > max(self.log_found - 4, least):
            if len(rungs) == _MOST_RUNGS or (rungs and self._is_spent()):
                break
            bases.append(crowd.height.min())
            prospects.append(-log_total(crowd.promise(self.hurry)))
            roulette = _roulette(bases, prospects) if self.gambles else NO_ROULETTE
            step = yield from self._next(crowd, stride, roulette)
            log_missed = left - np.log(step.attempts)
            if not step.fraction:
                break
            stake = np.exp(min(0.0, left - self.log_found))  # less, once the target is found
            rungs.append(step.rung._replace(effort=max(1.0, stake * 0.3 / step.fraction)))
            variance += (1 / step.fraction - 1) / rungs[-1].effort
            effort += self.cost * rungs[-1].effort
            durations.append(self._durations(step, starts.walkers.time[0]))
            crowd, stride = self._bank(step.arrivals, step.waiting), _stride(step, bases[-1])
        durations = durations[: np.argmax(self.gains) if self.log_found > -np.inf else None]
        log_missed = left if -np.inf < left <= least else log_missed
        found = self.log_found, log_missed, [own for own in durations if own.times.size]
        return Ladder(rungs, self.climber.slopes, self.hurry, variance, effort, *found)

    def _durations(self, step: _Step, start: float) -> _Durations:
        """Chains that had jumped past the level count as taking no time."""
        times, crowd = step.arrivals.duration, step.arrivals.crowd
        if not times.size:
            return _Durations(times, times, 0.0)
        promise, spared = crowd.promise(self.hurry), log_total(step.waiting.promise(self.hurry))
        is_fresh = times == crowd.walkers.time - start
        fresh = np.exp(log_total(promise[is_fresh]) - np.logaddexp(log_total(promise), spared))
        log_weights = promise + self.hurry * times
        if spared > -np.inf:
            log_weights = np.append(log_weights, np.full(times.size, spared - np.log(times.size)))
            times = np.append(times, np.zeros(times.size))
        return _Durations(times, log_weights - log_weights.max(), fresh)

    def _bank(self, arrivals: Arrivals, waiting: Crowd | None = None) -> Crowd:
        self.gains.append(log_total(arrivals.crowd.log_weight[arrivals.on_target]))
        self.log_found = np.logaddexp(self.log_found, self.gains[-1])
        return arrivals.onward(waiting)

    def _is_spent(self) -> bool:
        return self.climber.effort > _SHARE * self.climber.budget

    def _next(
        self, crowd: Crowd, stride: float, roulette: Roulette
    ) -> Generator[Order, Ends, _Step]:
        """A rung that enough chains reach: a nearer one if need be, or else with more attempts."""
        for own in dict.fromkeys([stride, stride / 3, stride / 9, 0.0]):
            step = yield from self._try(crowd, Rung(crowd.height.min() + own, roulette))
            promise = step.arrivals.crowd.promise(self.hurry)
            if _effective(promise) < 0.6 * _effective(promise + np.log(step.arrivals.chance)):
                # Chains that fall back often recover here, so none should be lost.
                return (yield from self._next(crowd, own, NO_ROULETTE))
            if step.fraction >= _TOO_STEEP:
                break
        while (
            step.fraction * step.attempts < _FEWEST_ARRIVALS
            and step.attempts < self.patience
            and log_total(crowd.log_weight) - np.log(step.attempts)
            > max(self.log_found - 6, self.climber.log_least)
            and not self._is_spent()
        ):
            step = yield from self._try(crowd, step.rung, step)
        return step

    def _try(
        self, crowd: Crowd, rung: Rung, earlier: _Step | None = None
    ) -> Generator[Order, Ends, _Step]:
        """Attempts at a rung; given `earlier` ones, as many again, and then all of them."""
        climber, hurry, attempts = (
            self.climber,
            self.hurry,
            earlier.attempts if earlier else self.size,
        )
        (below, waiting), before = crowd.parted(rung.level), climber.effort
        arrivals = yield from climber.climb(below, rung, hurry, attempts)
        self.cost = (climber.effort - before) / attempts
        if earlier:
            arrivals, attempts = merged([earlier.arrivals, arrivals]), 2 * attempts
            arrivals.crowd.log_weight[:] -= np.log(2)
        spared = np.exp(log_total(waiting.promise(hurry)) - log_total(crowd.promise(hurry)))
        arrived = _effective(arrivals.crowd.promise(hurry)) / attempts
        return _Step(rung, arrivals, waiting, attempts, spared + (1 - spared) * arrived)


def _stride(step: _Step, base: float) -> float:
    """How far above the lowest chain to put the next level. At 0, any rise at all gets there."""
    ratio = np.clip(np.log(_AIM) / np.log(min(step.fraction, 0.999)), 0.3, 2.0)
    heights = step.arrivals.crowd.height
    gain = max(np.median(heights if heights.size else step.waiting.height) - base, 0.0)
    return max(0.0, (step.rung.level - base) * ratio + gain * (ratio - 1) / 2)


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


def _hurry_for(durations: list[_Durations], span: float) -> tuple[float, float]:
    """The hurry with which the whole climb takes `span` on average, and the spread of that time.

    If time is short, the chains that matter are early at every level, long before any runs out of
    time. Large deviations theory says that the same exponential tilt picks them out at all levels.
    """
    if not durations:
        return 0.0, 0.0
    sizes = np.array([len(own.times) for own in durations])
    firsts, rung = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    times = np.concatenate([own.times for own in durations])
    log_weights = np.concatenate([own.log_weights for own in durations])
    climbed = np.cumprod([1.0] + [1 - own.fresh for own in durations[:0:-1]])[::-1]
    waits = times - np.minimum.reduceat(times, firsts)[rung]

    def tilted(hurry: float) -> tuple[bool, float]:
        weights = np.exp(log_weights - hurry * waits)
        weights /= np.add.reduceat(weights, firsts)[rung]
        means = np.add.reduceat(weights * times, firsts)
        is_sampled = (np.add.reduceat(weights**2, firsts) <= np.maximum(0.1, 3 / sizes)).all()
        return is_sampled and climbed @ means > span, np.sqrt(weights @ (times - means[rung]) ** 2)

    if not tilted(0.0)[0]:
        return 0.0, tilted(0.0)[1]
    low, high = 0.1 / span, 1e9 / span
    for _ in range(14):
        middle = np.sqrt(low * high)
        low, high = (middle, high) if tilted(middle)[0] else (low, middle)
    return low, tilted(low)[1]
