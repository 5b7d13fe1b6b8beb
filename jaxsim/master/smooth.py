"""One step of the master equation with rates that vary smoothly."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

from jaxsim.master import expansion, lookout
from jaxsim.master.events import NEGLIGIBLE
from jaxsim.master.exponential import exponential
from jaxsim.master.process import Numbers, Process
from jaxsim.master.space import Space
from jaxsim.network.functions import Value

# Weights of five even samples: the whole step's two exponentials, then its halves' four.
_HALF = np.array([[3, 4, -1], [-1, 4, 3]]) / 24
_STAGES = np.zeros((6, 5))
_STAGES[:2, ::2], _STAGES[2:4, :3], _STAGES[4:, 2:] = 2 * _HALF, _HALF, _HALF

_KEPT = expansion.DEGREE + 1
_NODES = (chebyshev.chebpts2(_KEPT + 2) + 1) / 2
_TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(2 * _NODES - 1, _KEPT + 1))
_TO_POWERS = np.zeros((_KEPT, _KEPT))
for _k in range(_KEPT):
    _TO_POWERS[: _k + 1, _k] = Chebyshev.basis(_k, (0, 1)).convert(kind=Polynomial).coef
_FITTED = chebyshev.chebvander(2 * lookout.SHARES - 1, _KEPT - 1) @ _TO_CHEBYSHEV[:_KEPT]


class Stretch(NamedTuple):
    """The time that a step covers. Rates are read from `first` to `last`, just inside it."""

    process: Process
    space: Space
    numbers: Numbers
    first: Value
    last: Value
    length: Value
    allowed: Value  # the error that the step may make

    def times(self, shares: np.ndarray) -> Value:
        return self.first + (self.last - self.first) * shares

    def rates(self, shares: np.ndarray) -> tuple[Value, Value]:
        def at(t: Value) -> tuple[Value, Value]:
            return self.process.rates(self.space.counts, self.space.live, self.numbers, t)

        return jax.vmap(at)(self.times(shares))

    def watch(self, p: Value, shares: np.ndarray) -> lookout.Watch:
        numbers, p, times = lax.stop_gradient((self.numbers, p, self.times(shares)))
        return lookout.watch(self.process, self.space, numbers, p, times, self.allowed)


class Trial(NamedTuple):
    p: Value
    error: Value
    good: Value
    factor: Value  # by which to change the length
    unsound: Value  # the states whose rates are impossible,
    when: Value  # at this time


def _worst(unsound: Value, p: Value, times: Value) -> tuple[Value, Value]:
    worst = jnp.argmax(unsound @ lax.stop_gradient(p))
    return unsound[worst], lax.stop_gradient(times[worst])


def by_series(varying: tuple[int, ...], stretch: Stretch, p: Value) -> Trial:
    """Solves exactly for polynomials that fit the rates of the `varying` moves.

    Rates that are out by d, in sum over the moves from any one state, move the solution by at most
    2 d in unit time. Here d is the size of the two Chebyshev terms that the fit leaves out, or
    what it misses of the lookout's close samples if that is more.
    """
    links, (samples, unsound) = stretch.space.links, stretch.rates(_NODES)
    samples = jnp.where(unsound.any(0), 0.0, samples * stretch.length)
    moves = np.array(varying)
    parts = jnp.tensordot(_TO_CHEBYSHEV, samples[:, moves] - samples[0, moves], 1)
    powers = jnp.tensordot(_TO_POWERS, parts[:_KEPT], 1)
    level = samples[0].at[moves].add(powers[0])
    h, samples, parts = lax.stop_gradient((stretch.length, samples, parts))
    jumps = samples.sum(1).max()
    after, left_out = expansion.expanded(
        links, varying, level, powers[1:], p, jumps, stretch.allowed
    )

    watch = stretch.watch(p, _NODES)
    fitted = watch.few[0] + jnp.tensordot(_FITTED, watch.few - watch.few[0], 1)
    missed = h * watch.total(jnp.abs(watch.close - fitted).mean(0))
    misfit = 2 * jnp.maximum(jnp.abs(parts[_KEPT:]).sum((0, 1)).max(), missed)
    allowed = jnp.maximum(stretch.allowed, 1e-13 + 4e-15 * jumps)
    error = jnp.nan_to_num(misfit + left_out, nan=jnp.inf, posinf=jnp.inf)
    # A state that turns unsound is held for the whole step, so find the moment if that matters.
    early = lax.stop_gradient(after) @ (unsound.any(0) & ~unsound[0]) > NEGLIGIBLE

    ratio = (
        jnp.where(error <= allowed, misfit, jnp.where(jnp.isinf(left_out), misfit, error)) / allowed
    )
    factor = jnp.clip(0.85 * ratio ** (-1 / _KEPT), 0.2, jnp.where(watch.hidden | early, 0.4, 3.0))
    factor = jnp.minimum(jnp.nan_to_num(factor, nan=0.2), 0.9 * expansion.most_jumps(links) / jumps)
    good = (error <= allowed) & ~watch.hidden & ~early
    return Trial(after, error, good, factor, *_worst(unsound, after, stretch.times(_NODES)))


def by_magnus(method: str, stretch: Stretch, p: Value) -> Trial:
    """For stiff rates: the commutator-free Magnus method of order 4 (Blanes and Moan).

    That is two exponentials of averaged rates, and so keeps mass and positivity. A step is checked
    against two of half the length, which are kept.
    """
    shares, allowed = np.linspace(0, 1, 5), stretch.allowed
    samples, unsound = stretch.rates(shares)

    def stage(before: Value, part: tuple) -> tuple[Value, tuple]:
        rates, restarts = part
        before, gaps = jnp.where(restarts, p, before), stretch.length[None]
        after, error = exponential(
            method, stretch.space.links, rates, before, gaps, allowed / 8, True
        )
        return after[0], (after[0], error[0])

    means = jnp.tensordot(_STAGES, samples, 1)
    parts = jnp.where(means < 0, 0.0, means), np.arange(6) == 2
    fine, (stages, errors) = lax.scan(stage, p, parts)
    h, errors, difference = lax.stop_gradient(
        (stretch.length, errors, jnp.abs(fine - stages[1]).sum())
    )
    watch = stretch.watch(p, shares)
    missed = h * watch.total(jnp.abs(_simpson(watch.close) - _simpson(watch.few)))
    # The halves' own error is a 15th of the difference, but as much as it when stiff.
    estimate = jnp.maximum(difference, 4 * missed)
    ratio = estimate / jnp.maximum(allowed, errors.sum())
    factor = jnp.clip(0.85 * ratio**-0.2, 0.2, jnp.where(watch.hidden, 0.4, 3.0))
    error, good = estimate + errors[2:].sum(), (ratio <= 1) & ~watch.hidden
    return Trial(fine, error, good, factor, *_worst(unsound, fine, stretch.times(shares)))


def _simpson(samples: Value) -> Value:
    """The mean over time."""
    return (samples[:-2:2] + 4 * samples[1::2] + samples[2::2]).mean(0) / 6
