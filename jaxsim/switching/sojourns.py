"""Timing the stays of chains in two states, at one point of a sweep.

A stay that has begun is always run to its end, and whether one begins depends on the past alone.
So, by Wald's identity, their mean has no bias from censoring, whatever their distribution.
"""

import enum
from typing import NamedTuple

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.switching.legs import Ends, Order, Plan, Walkers

LOW, HIGH, BETWEEN = range(3)  # the set that a chain was last in
FEWEST = 16  # stays, for a rate
FEWEST_CHAINS = 32
# As fractions of the budget:
_FOR_PRECISION = 1 / 8  # no more is spent on a rate that has been found
_DEAREST_STAY = 1 / 100  # so that the fewest chains get through the three that they need
_PAUSE = 2.0**-15  # a long stay is cut into legs, or it would keep the other lanes waiting
_DRIFT = 3.0  # standard errors between the early stays and the late ones
_LIKENESS = 5.0  # standard errors, in the covariance of each chain's early and late stays


class Verdict(enum.IntEnum):
    """How a rate came out."""

    MEASURED = 0
    FROM_START = 1  # nothing comes back, so stays were timed from the start of the run
    TOO_FEW = 2
    ABSORBED = 3
    UNMIXED = 4  # chains keep to paces of their own


class Estimate(NamedTuple):
    rate: float
    standard_error: float
    transitions: int
    verdict: int


class _Stays(NamedTuple):
    chain: np.ndarray
    side: np.ndarray
    number: np.ndarray  # how many the chain had had before
    length: np.ndarray

    def take(self, rows: np.ndarray) -> "_Stays":
        return _Stays(*(column[rows] for column in self))

    def mean(self) -> tuple[float, float]:
        """And its standard error. One chain's stays may be correlated, but the chains are not."""
        counts = np.bincount(self.chain)
        chains = np.count_nonzero(counts)
        if len(self.chain) < FEWEST or chains < FEWEST / 2:
            return np.nan, np.nan
        mean = self.length.mean()
        residuals = np.bincount(self.chain, self.length) - mean * counts
        return mean, np.sqrt(residuals @ residuals * chains / (chains - 1)) / len(self.chain)

    def halves(self) -> tuple["_Stays", "_Stays", int]:
        """The early and the late ones, and the number at which those begin."""
        middle = int(np.median(self.number)) if len(self.number) > 20 * FEWEST else 0
        return self.take(self.number < middle), self.take(self.number >= middle), middle

    def lasting_spread(self) -> float:
        """The variance of the log of a stay that is due to which chain has it, if it is sure."""
        *halves, middle = self.take(self.length > 0).halves()
        size = self.chain.max(initial=0) + 1
        counts = np.array([np.bincount(own.chain, minlength=size) for own in halves])
        if not middle or (has_both := counts.all(0)).sum() < FEWEST:
            return 0.0
        sums = np.array([np.bincount(own.chain, np.log(own.length), size) for own in halves])
        (early, shared), (_, late) = np.cov(sums[:, has_both] / counts[:, has_both])
        return shared if shared > _LIKENESS * np.sqrt(early * late / has_both.sum()) else 0.0


class Census:
    def __init__(self, starts: Walkers, rtol: float, budget: float, are_alike: bool) -> None:
        """`are_alike` unless the chains were given parameters of their own."""
        n = len(starts.time)
        self.starts = self.walkers = starts
        self.rtol, self.budget, self.are_alike = rtol, budget, are_alike
        self.fewest_exits = 0.5 / rtol**2  # fewer can look precise by luck, or lack the long stays
        self.side, self.number = np.full(n, BETWEEN), np.zeros(n, int)
        self.since, self.moving = np.zeros(n), np.zeros(n, bool)
        self.chains = min(n, max(FEWEST_CHAINS, n // 16))  # more join if stays prove cheap
        self.effort, self.exits = np.zeros(3), np.zeros(3, int)
        self.verdicts = np.full(3, Verdict.MEASURED)
        self.warmup = 1  # a chain's first stay does not begin with a crossing
        self.firings = 0.0
        self._log: list[_Stays] = []
        self._next_look = 0.0

    @property
    def live(self) -> np.ndarray:
        """Whether each side is still being timed."""
        return self.verdicts < Verdict.TOO_FEW

    @property
    def spent(self) -> float:
        return self.effort[self.live].sum() / (_FOR_PRECISION * self.budget)

    def plan(self) -> Plan:
        """Returns each field of an `Estimate`, for up and then down, and the firings."""
        while True:
            while not self._has_enough():
                self._send_off()
                yield from self._go()
                if self.live[:2].sum() == 1:
                    self.verdicts[self.live.argmax()] = Verdict.FROM_START
            self.moving &= self.side != BETWEEN
            while self.moving.any():
                yield from self._go()
            has_drifted, unmixed = self._drop_drift(), self._unmixed()
            if not (has_drifted or unmixed) or self.spent > 1 or self.effort.sum() > self.budget:
                break
            self.fewest_exits = 2 * self.exits[:2].max() if unmixed else self.fewest_exits
        self.verdicts[unmixed] = Verdict.UNMIXED
        return *np.ravel([self._estimate(LOW), self._estimate(HIGH)], "F"), self.firings

    def _send_off(self) -> None:
        """Lets every chain begin its next stay. One on a side that is given up starts again."""
        timed = self.live[:2]
        if self.exits[:2][timed].min() >= FEWEST / 2:
            cycle = (self.effort[:2][timed] / self.exits[:2][timed]).sum()
            affordable = int(_FOR_PRECISION * self.budget / (4 * cycle))
            self.chains = min(max(self.chains, affordable), len(self.side))
        if (stuck := np.flatnonzero(~self.live[self.side])).size:
            self.walkers = self.walkers.updated(stuck, self.starts.take(stuck))
            self.side[stuck], self.number[stuck] = BETWEEN, 0
        self.moving[: self.chains] = True

    def _go(self) -> Plan:
        chains = np.flatnonzero(self.moving)
        side = self.side[chains]
        done = max(self.spent, self.exits[:2].sum() * self.rtol**2 / 2.5)
        ends: Ends = yield Order(self.walkers.take(chains), (side,), _PAUSE * self.budget, done)
        in_low, in_high, _ = ends.readings != 0
        if (in_low & in_high).any():
            raise ModelError(
                "low= and high= both hold in a state that was reached. Leave a gap between them, "
                "as in low='X < 20', high='X > 60'."
            )
        self.walkers = self.walkers.updated(chains, ends.walkers)
        self.firings += ends.firings
        self.effort += np.bincount(side, ends.effort, 3)
        self.exits += np.bincount(side[ends.passed], minlength=3)

        crossed, now = chains[ends.passed], ends.walkers.time[ends.passed]
        stays = _Stays(crossed, self.side[crossed], self.number[crossed], now - self.since[crossed])
        self._log.append(stays)
        self.number[crossed] += stays.side != BETWEEN
        self.side[crossed] = np.where(in_low[ends.passed], LOW, HIGH)
        self.since[crossed], self.moving[crossed] = now, False

        dear = self.effort > (self.exits + 3) * _DEAREST_STAY * self.budget
        if self.effort.sum() > self.budget:
            dear[self.side[self.moving]] = True
        self.verdicts[dear & self.live] = Verdict.TOO_FEW
        self.verdicts[side[ends.expired & (side != BETWEEN)]] = Verdict.ABSORBED
        self.moving &= self.live[self.side]
        if (ended := chains[ends.expired & (side == BETWEEN)]).size:
            self.walkers = self.walkers.updated(ended, self.starts.take(ended))

    def _stays(self, side: int | np.integer) -> _Stays:
        self._log = [_Stays(*map(np.concatenate, zip(*self._log, strict=True)))]
        log = self._log[0]
        from_start = self.verdicts[side] == Verdict.FROM_START
        return log.take(
            (log.side == side) & (log.number == 0 if from_start else log.number >= self.warmup)
        )

    def _has_enough(self) -> bool:
        sides = np.flatnonzero(self.live[:2])
        if not sides.size or not self.live[BETWEEN] or self.effort.sum() > self.budget:
            return True
        if self.effort.sum() <= self._next_look:
            return False
        self._next_look = self.effort.sum() + 0.1 * self.effort[self.live].sum()
        mean, error = np.array([self._stays(side).mean() for side in sides]).T
        if sides.size == 1 and not self.exits[sides[0]] and sides[0] not in self.side:
            return self.exits[BETWEEN] >= 4 * len(self.side)  # the start never leads there
        if self.spent > 1:
            return sides.size == 1 or not np.isnan(mean).any()
        return (error <= self.rtol * mean).all() and self.exits[sides].min() >= self.fewest_exits

    def _unmixed(self) -> list[int]:
        """Both sides, if a hidden variable outlasts the run. Chains that it hurries would count
        for too little, since all are given about as many stays."""
        sides = np.flatnonzero(self.verdicts[:2] == Verdict.MEASURED).tolist()
        spreads = (self._stays(side).lasting_spread() for side in sides)
        return sides if self.are_alike and max(spreads, default=0.0) > self.rtol else []

    def _drop_drift(self) -> bool:
        """Leaves out the early stays if they still remember the start."""
        for side in np.flatnonzero(self.verdicts[:2] == Verdict.MEASURED):
            early, late, middle = self._stays(side).halves()
            (first, first_error), (second, second_error) = early.mean(), late.mean()
            if abs(first - second) > _DRIFT * np.hypot(first_error, second_error):
                self.warmup = middle
                return True
        return False

    def _estimate(self, side: int) -> Estimate:
        stays, verdict = self._stays(side), self.verdicts[side]
        mean, error = stays.mean()
        if not (self.live[side] and mean > 0):
            return Estimate(np.nan, np.nan, self.exits[side], max(verdict, Verdict.TOO_FEW))
        rate = mean / (mean**2 + error**2)  # 1 / mean would be too high by its relative variance
        return Estimate(rate, rate * error / mean, len(stays.length), verdict)
