"""Learns the Gaussian step during warm-up, in rounds, from what the first few chains saw.

First each axis gets its own length, which copes with any units. Then the step takes the shape of
the chains' recent spread, and the length that gives the best rate of acceptance.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from jaxsim.metropolis.launcher import Launcher, Stretch, Walkers, numpy_or_jax
from jaxsim.metropolis.looping import in_turn
from jaxsim.metropolis.walk import Moves, Plan, Walk
from jaxsim.network.functions import Value

TUNERS = 16  # a fixed number, so that a chain does not depend on how many others there are
RECORDS = 16  # of each tuner in a round
_AXIS_ROUNDS, _AXIS_CYCLES = 12, 4
_SHARES = np.array([1] * 16 + [2, 2, 4, 6])  # of the steps, for each round that learns the shape
_BEST_LENGTH = 2.38  # in a Gaussian target's standard deviations, over the root of its dimensions
# In many dimensions, a step of length l is accepted at the rate 2 Phi(-l / 2).
_RATES = np.linspace(0.002, 0.98, 200)
_LENGTHS = np.array([-2 * NormalDist().inv_cdf(rate / 2) for rate in _RATES])


def tune(
    launcher: Launcher, walk: Walk, walkers: Walkers, factors: Value, steps: int, guessed: bool
) -> tuple[Walkers, Value, int]:
    """Takes up to `steps` steps. Returns the chains, the new factors, and the steps it took."""
    xp, d = numpy_or_jax(), walk.dimensions

    def observe(walkers: Walkers, factors: Value, plan: Plan) -> tuple[Walkers, Stretch, Value]:
        before, ceiling = walkers, 1.0
        if walk.noisy:  # even a step of no length is often refused, and a shorter one is no cure
            still = Plan(plan.steps // 4 + 1, plan.steps, Moves.NONE)
            walkers, seen = launcher.run(walk, walkers, factors, still, RECORDS)
            ceiling = (seen.accepted[:, :TUNERS].mean(1, keepdims=True) + 0.1) / (still.steps + 0.1)
        walkers, seen = launcher.run(walk, walkers, factors, plan, RECORDS)
        tuners = Stretch(*(xp.asarray(array[:, :TUNERS]) for array in seen))
        strides = _strides(before, walkers, seen.accepted / (plan.steps * ceiling))
        return walkers._replace(strides=strides), tuners, ceiling

    def axis_round(carry: tuple[Walkers, Value], _: Any) -> Any:
        before, factors = carry
        plan = Plan(_AXIS_CYCLES * d, d, Moves.ONE_BY_ONE)
        walkers, seen, ceiling = observe(before, factors, plan)
        path = [before.points[:, :TUNERS, None, :d], seen.samples[:, :, :_AXIS_CYCLES]]
        moves = xp.diff(xp.concatenate(path, 2), axis=2)
        rate = (moves != 0).mean((1, 2), float) / ceiling
        # On a Gaussian, a step of s standard deviations is accepted at (2 / pi) arctan(2 / s).
        growth = _BEST_LENGTH / 2 * xp.tan(math.pi / 2 * xp.clip(rate, 0.01, 0.99))
        # On a slope half of all steps are accepted, however short, and all go the same way.
        one_way = abs(moves.sum(2)).sum(1) > 0.97 * abs(moves).sum((1, 2))
        growth = xp.where(one_way & (rate > 0.35), xp.maximum(growth, 8.0), growth)
        return (walkers, factors * (growth[..., None] if factors.ndim == 3 else growth)), None

    def shape_round(carry: tuple[Walkers, Value], thin: Value) -> Any:
        plan = Plan(RECORDS * thin, thin, Moves.ALL)
        walkers, seen, ceiling = observe(*carry, plan)
        seen = seen._replace(samples=seen.samples / carry[0].strides[:, :TUNERS, None, None])
        return (walkers, _reshaped(carry[1], seen, plan.steps * ceiling)), None

    taken, rounds = 0, min(_AXIS_ROUNDS, steps // (3 * _AXIS_CYCLES * d))
    if rounds and not guessed:
        carry = walkers, factors * math.sqrt(d)
        walkers, factors = in_turn(axis_round, carry, np.arange(rounds))[0]
        factors, taken = factors / math.sqrt(d), rounds * _AXIS_CYCLES * d
    units = (steps - taken) // RECORDS
    thins = _SHARES * max(units // int(_SHARES.sum()), 1)
    thins = thins[np.cumsum(thins) <= units]
    if len(thins):
        walkers, factors = in_turn(shape_round, (walkers, factors), thins)[0]
    return walkers, factors, taken + RECORDS * int(thins.sum())


def _strides(before: Walkers, after: Walkers, rates: Value) -> Value:
    """Longer steps for chains that are still climbing, lest the others' short ones strand them."""
    xp, d = numpy_or_jax(), before.points.shape[-1] - 1
    climbing = after.points[..., -1] - before.points[..., -1] > 5 + 3 * math.sqrt(d)
    change = xp.interp(rates, np.array([0.0, 0.1, 0.3, 0.5]), np.array([0.1, 0.4, 1.0, 3.0]))
    strides = before.strides * xp.where(climbing, change, xp.minimum(change, 0.5))
    return xp.maximum(strides / xp.maximum(strides[:, :TUNERS].min(1, keepdims=True), 1), 1)


def _reshaped(factors: Value, seen: Stretch, attempts: Value) -> Value:
    """New factors. All variances here are in units of the old step's."""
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
        return factors * lengths
    return (directions * lengths[:, None]) @ directions.mT @ factors
