"""Windows of time in which nothing can be stepped over.

Interval arithmetic bounds every time-dependent rate and condition over a window. A window is
halved until those bounds are tight, and ends early if the counts make them loose again.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import Scalar, for_range, loop, select, when
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.system import NUMBERS, Position, Setting, System, Window
from jaxsim.network.expression import Expression
from jaxsim.network.intervals import Interval, enclose

Watched = Sequence[tuple[Expression, Scalar]]  # conditions, each with its truth at the last stop
_LENIENCE = 4.0  # how much looser bounds may grow before a window is cut short
_GOLDEN = (3 - 5**0.5) / 2


def blank_window(system: System) -> Window | None:
    zero = Interval(np.float64(0), np.float64(0))
    signals = (zero,) * len(system.laws.signals)
    return Window(zero, np.float64(0.5), np.False_, signals) if system.windowed else None


def _are_tight(
    kinetics: Kinetics, position: Position, slack: tuple[float, float], lenience: float
) -> Scalar:
    system, window = kinetics.system, kinetics.setting.window
    if not system.varying:
        return np.True_
    assert window is not None
    left = window.span.high - position.now

    def check(_: Scalar, rate: Interval, tight: Scalar) -> Scalar:
        allowed = slack[0] + slack[1] * jnp.maximum(rate.low, 0.0) * left
        return tight & ((rate.high - rate.low) * left <= lenience * allowed)

    return kinetics.for_each(system.counts(position), None, check, np.True_, only_varying=True)


def _are_straight(kinetics: Kinetics, now: Scalar, end: Scalar) -> Scalar:
    """Whether a leap can tell each rate from two points. A weak wave is tight over many periods."""

    def check(j: Scalar, rate: Interval, straight: Scalar) -> Scalar:
        def sampled(k: Scalar, carry: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
            """Just inside the ends, and then at two points that divide no period."""
            share = jnp.where(k < 2, 1e-6 + k * (1 - 2e-6), (k - 1) * _GOLDEN)
            found, (first, last, bend) = kinetics.propensity(j, now + share * (end - now)), carry
            first, last = jnp.where(k == 0, found, first), jnp.where(k <= 1, found, last)
            off = jnp.abs(first + share * (last - first) - found)
            return first, last, jnp.where((k > 1) & (off > bend), off, bend)

        bend = for_range(0, 4, sampled, (np.float64(0),) * 3)[2]
        allowed = 0.01 / (end - now) + 1e-3 * rate.high + 0.1 * (rate.high - rate.low)
        return straight & ~(bend > allowed)

    return kinetics.for_each(NUMBERS, None, check, np.True_, only_varying=True)


def _may_change(
    system: System, position: Position, setting: Setting, watched: Watched, stopped_at: Scalar
) -> Scalar:
    changes: Scalar = np.False_
    for condition, seen in watched:

        def truth(t: Scalar, condition: Expression = condition) -> Scalar:
            return jnp.asarray(system.scope(position, setting, t).truth(condition))

        if condition in system.laws.smooth_conditions:
            window: Any = setting.window
            rest = Interval(position.now, window.span.high)
            surely, maybe = enclose(
                truth, select(window.shortest, Interval(stopped_at, stopped_at), rest)
            )
            changes |= (surely != seen) | (maybe != seen)
        else:
            changes |= truth(stopped_at) != seen
    return changes


def calls_for_a_stop(
    kinetics: Kinetics,
    position: Position,
    slack: tuple[float, float],
    watched: Watched,
    stopped_at: Scalar,
) -> Scalar:
    """Whether, with these counts, a condition has changed or the window will no longer do."""
    system, setting = kinetics.system, kinetics.setting
    stop = _may_change(system, position, setting, watched, stopped_at)
    if setting.window is not None:
        stop |= ~(setting.window.shortest | _are_tight(kinetics, position, slack, _LENIENCE))
    return stop


def next_window(
    kinetics: Kinetics,
    position: Position,
    slack: tuple[float, float],
    watched: Watched,
    cap: Scalar,
    leaps_across: bool,
) -> tuple[Window, Scalar]:
    """A window from now to `cap` at most, and whether the propensities are possible at its end."""
    system, now = kinetics.system, position.now
    least = now + jnp.maximum(2.0**-50 * jnp.abs(now), 1e-200)

    def attempt(carry: tuple[Window, Scalar, Scalar, Scalar]) -> tuple[Any, ...]:
        length = carry[1]
        end = jnp.minimum(jnp.maximum(now + length, least), cap)
        span = Interval(now + 1e-300, end)  # a law may be 0/0 at t = 0
        signals = enclose(lambda t: kinetics.hoisted_parts(system.laws.signals, t), span)
        window = Window(span, length, end <= least, signals)
        trial = Kinetics(system, kinetics.setting._replace(window=window))
        # Closing in on where a law turns negative is what finds it out.
        possible = trial.for_each(
            system.counts(position),
            end,
            lambda _, rate, so_far: so_far & is_valid(rate.high),
            np.True_,
            only_varying=True,
        )
        fits = _are_tight(trial, position, slack, 1.0) & possible
        if leaps_across and system.varying:
            fits = when(fits, lambda _: _are_straight(trial, now, end), fits)
        fits &= ~_may_change(system, position, trial.setting, watched, now)
        return window, 0.5 * (end - now), fits | window.shortest, jnp.asarray(possible)

    previous: Any = kinetics.setting.window
    start = previous, jnp.minimum(2.0 * previous.length, 1e100), np.False_, np.True_
    window, _, _, possible = loop(lambda carry: ~carry[2], attempt, start)
    return window._replace(length=jnp.maximum(window.length, least - now)), possible
