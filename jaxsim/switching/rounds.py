"""Rounds of splitting on a fixed ladder, in independent groups whose scatter is the error."""

from collections.abc import Generator

import numpy as np

from jaxsim.switching.coordinates import forecast
from jaxsim.switching.legs import Ends, Order
from jaxsim.switching.scouting import Ladder, scout
from jaxsim.switching.splitting import NO_ROULETTE, Arrivals, Climber, Rung, Starts

GROUPS = 40
_GROUP_SIZES = 16, 1 << 15
# Beyond this relative error, or this many times the variance that the rungs account for, a few
# lucky chains carry the estimate, and luckier ones may have gone unseen.
_MOST_ERROR, _MOST_EXCESS = 0.2, 30.0
_GOOD_EXCESS = 5.0  # up to which no other coordinate is worth trying


def best_ladder(
    climber: Climber, starts: Starts, hidden: list[int], end: float, gambles: bool
) -> Generator[Order, Ends, Ladder]:
    """Along the forecast if that does well, and else along the better of it and the coordinate."""
    plain, span, ladders = climber.slopes, end - starts.walkers.time[0], []
    if (slopes := (yield from forecast(climber, starts, hidden, end))) is not None:
        climber.slopes = slopes
        ladders.append((yield from scout(climber, starts, span, gambles)))
        variance, _ = yield from _tried(climber, starts, ladders[0], 32)
        if variance <= _GOOD_EXCESS * ladders[0].variance:
            return ladders[0]
    climber.slopes = plain
    ladders.append((yield from scout(climber, starts, span, gambles)))
    arrived = [ladder for ladder in ladders if ladder.log_found > -np.inf]
    if len(arrived) < 2:
        return (arrived or ladders)[-1]
    costs = []
    for ladder in arrived:
        costs.append(np.prod((yield from _tried(climber, starts, ladder, 256))))
    # A small round understates the variance of a poor coordinate, so the forecast gets the benefit.
    return arrived[int(costs[0] > 2 * costs[1])]


def _tried(
    climber: Climber, starts: Starts, ladder: Ladder, most: int
) -> Generator[Order, Ends, tuple[float, float]]:
    """The relative variance and the effort for one chain a rung, from a round of its own."""
    if ladder.log_found == -np.inf:
        return np.inf, np.inf
    size = int(np.clip(0.03 * climber.budget / (GROUPS * ladder.effort), _GROUP_SIZES[0], most))
    before = climber.effort
    found = yield from _round(climber, starts, ladder, size)
    variance = size * found.var() / found.mean() ** 2 if found.any() else np.inf
    return variance, (climber.effort - before) / (GROUPS * size)


def estimate(
    climber: Climber, starts: Starts, ladder: Ladder, rtol: float, fixed_size: int | None
) -> Generator[Order, Ends, tuple[float, float, bool]]:
    """The probability, its standard error and whether that can be trusted, from enough rounds."""
    if ladder.log_found == -np.inf:
        return 0.0, np.exp(ladder.log_missed), False
    sums, chains, scouting = np.zeros(GROUPS), 0, climber.effort
    wanted, cost = max(1.5 * ladder.variance, 10) / rtol**2 / GROUPS, GROUPS * ladder.effort
    while True:
        size = int(np.clip(min(wanted, (climber.budget - climber.effort) / cost), *_GROUP_SIZES))
        size = fixed_size or size
        sums += size * (yield from _round(climber, starts, ladder, size))
        chains += size
        estimates = sums / chains
        mean, error = estimates.mean(), estimates.std(ddof=1) / np.sqrt(GROUPS)
        cost = (climber.effort - scouting) / chains
        if fixed_size or 0 < mean >= error / rtol:
            break
        if climber.effort + 0.25 * cost * min(chains, _GROUP_SIZES[1]) > climber.budget:
            break
        wanted = (
            chains * np.clip(1.3 * (error / (rtol * mean)) ** 2 - 1, 0.5, 8) if mean else 8 * chains
        )
    unit = np.exp(ladder.log_found)
    trusted = min(_MOST_ERROR, np.sqrt(_MOST_EXCESS * max(ladder.variance, 10) / (GROUPS * chains)))
    return min(mean * unit, 1.0), (error if mean else 1.0) * unit, bool(error < trusted * mean)


def _round(
    climber: Climber, starts: Starts, ladder: Ladder, size: int
) -> Generator[Order, Ends, np.ndarray]:
    """The weight that each group brings to the target, in units of what the scouts found."""

    def banked(arrivals: Arrivals) -> np.ndarray:
        crowd, there = arrivals.crowd, arrivals.on_target
        weights = np.exp(crowd.log_weight[there] - ladder.log_found)
        return np.bincount(crowd.group[there], weights, GROUPS)

    climber.slopes = ladder.slopes
    arrivals = yield from climber.begin(starts, GROUPS)
    found, crowd = banked(arrivals), arrivals.onward()
    last = Rung(np.inf, ladder.rungs[-1].roulette if ladder.rungs else NO_ROULETTE)
    for place, rung in enumerate([*ladder.rungs, last]):
        climber.done = max(place / (len(ladder.rungs) + 1), climber.effort / climber.budget)
        below, waiting = crowd.parted(rung.level)
        if len(below.group):
            arrivals = yield from climber.climb(below, rung, ladder.hurry, int(size * rung.effort))
            found, crowd = found + banked(arrivals), arrivals.onward(waiting)
    return found
