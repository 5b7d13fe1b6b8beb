"""Learns the Gaussian step during warm-up, in rounds, from what the first few chains saw.

First each axis gets its own length, which copes with any units. Then the step takes the shape of
the chains' recent spread, and the length that gives the best rate of acceptance.
"""

import dataclasses
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxsim.lockstep.unstable import is_tracing
from jaxsim.metropolis.launcher import Launcher, Stretch, Walkers, numpy_or_jax
from jaxsim.metropolis.walk import Moves, Plan, Walk
from jaxsim.network.functions import Value

TUNERS = 16  # a fixed number, so that a chain does not depend on how many others there are
RECORDS = 16  # of each tuner in a round
_AXIS_ROUNDS, _AXIS_CYCLES = 12, 4
_SHORT = 36  # so many of the shortest rounds that learn the shape would use up all steps
_SLIGHT = 1.6  # a step that changes by less than this factor has settled
_BEST_LENGTH = 2.38  # in a Gaussian target's standard deviations, over the root of its dimensions
# In many dimensions, a step of length l is accepted at the rate 2 Phi(-l / 2).
_RATES = np.linspace(0.002, 0.98, 200)
_LENGTHS = np.array([-2 * NormalDist().inv_cdf(rate / 2) for rate in _RATES])


class _Round(NamedTuple):
    """Where tuning stands between two launches."""

    walkers: Walkers
    factors: Value
    taken: Value  # steps
    settled: Value  # whether the last round left the step much as it was
    thin: Value  # of the last round that learnt the shape


@dataclasses.dataclass(frozen=True)
class Tuner:
    """Tunes in at most `budget` steps."""

    launcher: Launcher
    walk: Walk
    budget: int
    one_start: bool  # then no chain may depend on any but the tuners

    def tune(self, walkers: Walkers, factors: Value, guessed: bool) -> tuple[Walkers, Value, Value]:
        """Returns the chains, the new factors, and the steps it took."""
        d = self.walk.dimensions
        now = _Round(walkers, factors, np.int64(0), np.False_, np.int64(0))
        for_axes = min(_AXIS_ROUNDS * _AXIS_CYCLES * d, self.budget // 3)
        if not guessed:
            now = _repeat(
                lambda now: ~now.settled & (now.taken + _AXIS_CYCLES * d <= for_axes),
                self._axis_round,
                now,
            )
        now = _repeat(lambda now: now.taken + RECORDS <= self.budget, self._shape_round, now)
        return now[:3]

    def _observe(self, now: _Round, factors: Value, plan: Plan) -> tuple[_Round, Stretch, Value]:
        """Runs the chains. Also returns what the tuners saw, and the best rate of acceptance."""
        xp, walkers, ceiling = numpy_or_jax(), now.walkers, 1.0
        if self.walk.noisy:  # even a step of no length is often refused: a shorter one is no cure
            still = Plan(plan.steps // 4 + 1, plan.steps, Moves.NONE)
            walkers, seen = self.launcher.run(self.walk, walkers, factors, still, RECORDS)
            ceiling = (seen.accepted[:, :TUNERS].mean(1, keepdims=True) + 0.1) / (still.steps + 0.1)
        walkers, seen = self.launcher.run(self.walk, walkers, factors, plan, RECORDS)
        gain = walkers.points[..., -1] - now.walkers.points[..., -1]
        climbing = gain > 5 + 3 * math.sqrt(self.walk.dimensions)
        strides = _strides(walkers.strides, climbing, seen.accepted / (plan.steps * ceiling))
        walkers = walkers._replace(strides=strides)
        if self.one_start:  # starts that were spread on purpose are left to show where they lead
            walkers = _rescued(walkers, climbing, self.launcher.temperatures)
        now = now._replace(
            walkers=walkers,
            taken=now.taken + plan.steps,
            settled=~climbing[:, : TUNERS if self.one_start else None].any(),
        )
        return now, Stretch(*(xp.asarray(array[:, :TUNERS]) for array in seen)), ceiling

    def _axis_round(self, before: _Round) -> _Round:
        xp, d = numpy_or_jax(), self.walk.dimensions
        plan = Plan(_AXIS_CYCLES * d, d, Moves.ONE_BY_ONE)
        now, seen, ceiling = self._observe(before, before.factors * math.sqrt(d), plan)
        path = [before.walkers.points[:, :TUNERS, None, :d], seen.samples[:, :, :_AXIS_CYCLES]]
        moves = xp.diff(xp.concatenate(path, 2), axis=2)
        rate = (moves != 0).mean((1, 2), float) / ceiling
        # On a Gaussian, a step of s standard deviations is accepted at (2 / pi) arctan(2 / s).
        growth = _BEST_LENGTH / 2 * xp.tan(math.pi / 2 * xp.clip(rate, 0.01, 0.99))
        # On a slope half of all steps are accepted, however short, and all go the same way.
        one_way = abs(moves.sum(2)).sum(1) > 0.97 * abs(moves).sum((1, 2))
        growth = xp.where(one_way & (rate > 0.35), xp.maximum(growth, 8.0), growth)
        factors = now.factors * (growth[..., None] if now.factors.ndim == 3 else growth)
        return now._replace(factors=factors, settled=now.settled & _is_slight(growth))

    def _shape_round(self, before: _Round) -> _Round:
        """Short rounds move the step fastest, and long ones measure it best."""
        xp, left = numpy_or_jax(), (self.budget - before.taken) // RECORDS
        lengthens = before.settled | (2 * before.taken > self.budget)
        thin = xp.maximum(2 * before.thin * lengthens, max(self.budget // (_SHORT * RECORDS), 1))
        thin = xp.where(2 * thin > left, xp.maximum(left, 1), thin)  # vmap may overrun the budget
        plan = Plan(RECORDS * thin, thin, Moves.ALL)
        now, seen, ceiling = self._observe(before, before.factors, plan)
        seen = seen._replace(samples=seen.samples / before.walkers.strides[:, :TUNERS, None, None])
        factors, growth = _reshaped(now.factors, seen, plan.steps * ceiling)
        return now._replace(factors=factors, settled=now.settled & _is_slight(growth), thin=thin)


def _repeat(
    condition: Callable[[_Round], Value], body: Callable[[_Round], _Round], now: _Round
) -> _Round:
    """`lax.while_loop` under jit. Otherwise Python's, which compiles nothing and heeds Ctrl-C."""
    if is_tracing():
        return lax.while_loop(condition, body, now)
    while condition(now):
        now = body(now)
    return now


def _is_slight(growth: Value) -> Value:
    return ((growth > 1 / _SLIGHT) & (growth < _SLIGHT)).all()


def _strides(old: Value, climbing: Value, rates: Value) -> Value:
    """Longer steps for chains that are still climbing, lest the others' short ones strand them."""
    xp = numpy_or_jax()
    change = xp.interp(rates, np.array([0.0, 0.1, 0.3, 0.5]), np.array([0.1, 0.4, 1.0, 3.0]))
    strides = old * xp.where(climbing, change, xp.minimum(change, 0.5))
    return xp.maximum(strides / xp.maximum(strides[:, :TUNERS].min(1, keepdims=True), 1), 1)


def _rescued(walkers: Walkers, climbing: Value, temperatures: Value) -> Walkers:
    """Once most tuners have stopped climbing, moves chains that stalled far below to join them.

    A step that suits the bulk might never bring those in, and their spread would spoil it.
    """
    xp, (_, chains, width) = numpy_or_jax(), walkers.points.shape
    levels, half = walkers.points[..., -1] / temperatures[:, None], min(chains, TUNERS) // 2
    # So far below the median, a mode would have to be 150 times as wide every way to matter.
    floor = xp.sort(levels[:, :TUNERS])[:, -half, None] - 15 - 5 * (width - 1)
    stranded = (levels < floor) & ~climbing & (climbing[:, :TUNERS].sum(1, keepdims=True) < half)
    if not is_tracing() and not stranded.any():
        return walkers
    best = xp.argsort(-levels[:, :TUNERS], stable=True)
    moved = xp.take_along_axis(walkers.points, best[:, np.arange(chains) % half, None], 1)
    return walkers._replace(
        points=xp.where(stranded[..., None], moved, walkers.points),
        strides=xp.where(stranded, 1.0, walkers.strides),
    )


def _reshaped(factors: Value, seen: Stretch, attempts: Value) -> tuple[Value, Value]:
    """New factors, and their lengths. Those and all variances are in units of the old step."""
    xp, (rungs, _, _, d) = numpy_or_jax(), seen.samples.shape
    # About each chain's own mean, since chains in different modes say nothing of a good step.
    spread = (seen.samples - seen.samples.mean(2, keepdims=True)).reshape(rungs, -1, d)
    if factors.ndim == 3:
        spread = xp.linalg.solve(factors.mT, spread.mT)
        variances, directions = xp.linalg.eigh(spread @ spread.mT / spread.shape[-1])
    else:
        variances = ((spread / factors[:, None]) ** 2).mean(1)

    # Few moves give a noisy shape, so the old one keeps a share.
    moves = seen.accepted.sum(1, keepdims=True)
    trust = moves / (moves + 2.0 * d * (d if factors.ndim == 3 else 10) + 10)
    typical = xp.sort(variances)[:, (d - 1) // 2, None] + 1e-4 * variances.mean(1, keepdims=True)
    variances = trust * xp.maximum(variances, 0) + (1 - trust) * (typical + 1e-12)

    rate = seen.accepted.mean(1, keepdims=True) / attempts
    best_rate = 0.234 + 0.206 / d
    growth = xp.interp(best_rate, _RATES, _LENGTHS) / xp.interp(rate, _RATES, _LENGTHS)
    growth = xp.where(rate < best_rate / 4, xp.minimum(growth, 2 * rate / best_rate + 0.1), growth)
    scale = growth**2 * (1 / variances).mean(1, keepdims=True)
    # On a slope only the spread shows that steps are too short.
    scale = xp.where(rate > best_rate, xp.maximum(scale, _BEST_LENGTH**2 / d), scale)
    lengths = xp.sqrt(scale * variances)
    if factors.ndim == 2:
        return factors * lengths, lengths
    return (directions * lengths[:, None]) @ directions.mT @ factors, lengths
