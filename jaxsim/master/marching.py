"""The master equation with rates that change in time, and with events.

Between known times, level rates take one exponential, and others take adaptive steps.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.master.events import NEGLIGIBLE, Schedule
from jaxsim.master.exponential import exponential, jumps_worth_a_stiff_step, stiff_method
from jaxsim.master.process import Numbers, Process
from jaxsim.master.smooth import Stretch, Trial, by_magnus, by_series
from jaxsim.master.space import Space
from jaxsim.master.stepping import allowance, loop
from jaxsim.master.timing import smooth_moves
from jaxsim.network import Steps
from jaxsim.network.functions import Value
from jaxsim.network.switches import beyond, just_after

# revise(index, counts, live, p, values, t) gives the distribution to go on from after a saved time.
Revise = jax.tree_util.Partial | None

BAD_RATE, TOO_MANY_STEPS = -2, -3
MOST_STEPS = 1_000_000
FEWEST_STIFF = 100  # Magnus steps: a run that costs less than these does not try them


class Fault(NamedTuple):
    status: Value  # 0, one of the two above, or a Schedule's
    culprit: Value  # a state or an event
    time: Value
    values: Value


def fault_at(p: Value, unsound: Value, time: Value, values: Value) -> Fault:
    mass = jnp.where(unsound, p, 0.0)
    status = jnp.where(mass.sum() > NEGLIGIBLE, jnp.int32(BAD_RATE), jnp.int32(0))
    return lax.stop_gradient(Fault(status, jnp.argmax(mass).astype(np.int32), time, values))


def _first(old: Fault, new: Fault) -> Fault:
    return jax.tree.map(lambda a, b: jnp.where(old.status != 0, a, b), old, lax.stop_gradient(new))


class _March(NamedTuple):
    t: Value
    p: Value
    values: Value
    queued: Any
    due: Value  # the next known time
    wish: Value  # the length of the next adaptive step
    retry: Value  # when next to try a step long enough for the stiff method
    error: Value
    steps: Value
    fault: Fault


class _Marcher:
    def __init__(
        self,
        process: Process,
        method: str | None,
        space: Space,
        extras: Any,
        span: tuple[Value, Value],
        accuracy: Value,
    ) -> None:
        self.process, self.method, self.space, self.extras = process, method, space, extras
        (self.t0, self.end), self.accuracy = lax.stop_gradient(span), accuracy
        self.schedule = Schedule(process, extras)

    def _rates(self, numbers: Numbers, t: Value) -> tuple[Value, Value]:
        return self.process.rates(self.space.counts, self.space.live, numbers, t)

    def _allowed(self, s: _March, length: Value) -> Value:
        return lax.stop_gradient(
            allowance(self.accuracy - s.error, length, self.end - s.t, s.steps)
        )

    def level_step(self, s: _March, stop: Value) -> _March:
        middle, gap = (s.t + stop) / 2, jnp.where(stop >= s.t, stop - s.t, 0.0)
        rates, unsound = self._rates(Numbers(s.values, self.extras), middle)
        p, error = exponential(
            self.method, self.space.links, rates, s.p, gap[None], self._allowed(s, gap) / 2
        )
        fault = _first(s.fault, fault_at(p[0], unsound, middle, s.values))
        return s._replace(
            t=jnp.where(stop >= s.t, stop, s.t), p=p[0], error=s.error + error[0], fault=fault
        )

    def _planned(self, s: _March) -> tuple[_March, Value]:
        """And the length from which a Magnus step pays. Series stay shorter, so now and then the
        step is made that long, to see if the rates allow it."""
        if self.method is not None:
            return s, jnp.inf
        values, extras, t = lax.stop_gradient((s.values, self.extras, s.t))
        fastest = self._rates(Numbers(values, extras), beyond(t))[0].sum(0).max()
        length = jumps_worth_a_stiff_step(self.space.links) / fastest
        length = jnp.where(FEWEST_STIFF * length < self.end - self.t0, length, jnp.inf)
        tries = (t >= s.retry) & (s.wish < length) & jnp.isfinite(length)
        wish, retry = (
            jnp.where(tries, 2 * length, s.wish),
            jnp.where(tries, t + 4 * length, s.retry),
        )
        return s._replace(wish=wish, retry=retry), length

    def _trial(self, stretch: Stretch, p: Value, is_stiff: Value) -> Trial:
        links = self.space.links
        series = functools.partial(by_series, smooth_moves(self.process, dict(self.extras)))
        if self.method == "uniformization":
            return series(stretch, p)
        magnus = functools.partial(by_magnus, self.method or stiff_method(links, True))
        if self.method is not None:
            return magnus(stretch, p)

        # Under vmap both branches run, so the one that is not wanted is given no time to cover.
        def branch(step: Any, wanted: Value) -> Trial:
            return step(stretch._replace(length=stretch.length * wanted), p)

        stiff = jax.checkpoint(functools.partial(branch, magnus))
        return lax.cond(is_stiff, lambda: stiff(is_stiff), lambda: branch(series, ~is_stiff))

    def smooth_step(self, s: _March, stop: Value) -> _March:
        s, worthwhile = self._planned(s)
        end = jnp.where(
            s.t + 1.05 * s.wish >= stop, jnp.where(stop >= s.t, stop, s.t), s.t + s.wish
        )
        length, allowed = end - s.t, self._allowed(s, end - s.t)
        # Just inside the step, so that a switch at either end is seen from the right side.
        inset = lax.stop_gradient(
            jnp.minimum(beyond(jnp.abs(end) + length) - (jnp.abs(end) + length), length / 2)
        )
        middle = s.t + length / 2
        held = {name: x(middle) if isinstance(x, Steps) else x for name, x in self.extras.items()}
        numbers, first = Numbers(s.values, held), s.t + inset
        stretch = Stretch(self.process, self.space, numbers, first, end - inset, length, allowed)
        trial, h = self._trial(stretch, s.p, length > worthwhile), lax.stop_gradient(length)
        good = trial.good | (h <= 8 * inset)
        wish = h * trial.factor
        wish = jnp.where(good & (end >= stop), jnp.maximum(wish, s.wish), wish)
        fault = _first(s.fault, fault_at(trial.p, trial.unsound, trial.when, s.values))
        taken = s._replace(t=end, p=trial.p, error=s.error + trial.error, fault=fault)
        kept = jax.tree.map(lambda a, b: jnp.where(good, a, b), taken, s)
        return kept._replace(wish=lax.stop_gradient(jnp.maximum(wish, 4 * inset)))

    def settle(self, s: _March) -> _March:
        if self.process.structure.events:
            done = self.schedule.settle(self.space, s.p, s.values, s.queued, s.t)
            fault = _first(s.fault, Fault(done.status, done.event, s.t, s.values))
            s = s._replace(
                p=done.p,
                values=done.values,
                queued=done.queued,
                error=s.error + done.error,
                fault=fault,
            )
        return s._replace(due=self.schedule.next_time(s.queued, s.values, s.t))


def march(
    process: Process,
    method: str | None,
    smooth: bool,
    space: Space,
    numbers: Numbers,
    p: Value,
    times: Value,
    t0: Value,
    accuracy: Value,
    *,
    revise: Revise = None,
) -> tuple[Value, Value, Value, Fault]:
    """The distribution, its error and the parameters at each time, and what went wrong."""
    marcher = _Marcher(process, method, space, numbers.extras, (t0, times[-1]), accuracy)
    advance = marcher.smooth_step if smooth else marcher.level_step

    def reach(s: _March, stop: tuple) -> tuple[_March, tuple]:
        index, save = stop

        def going(s: _March) -> Value:
            return ((s.t < save) | (s.due <= just_after(save))) & (s.fault.status == 0)

        def step(s: _March) -> _March:
            s = advance(s, jnp.where(s.due <= just_after(save), s.due, save))
            s = lax.cond(s.t >= s.due, marcher.settle, lambda same: same, s)
            status = jnp.int32(TOO_MANY_STEPS) * (s.steps > MOST_STEPS + len(times))
            return s._replace(
                steps=s.steps + 1, fault=_first(s.fault, Fault(status, jnp.int32(0), s.t, s.values))
            )

        s = loop(going, step, s, len(p) * len(times))
        saved = s.p, s.error, s.values
        if revise is not None:
            s = s._replace(p=revise(index, space.counts, space.live, s.p, s.values, s.t))
        return s, saved

    wish = lax.stop_gradient(times[-1] - t0) / 256 + 1e-100
    queued, zero = marcher.schedule.start(numbers.values, t0), jnp.float64(0)
    fine = fault_at(p, False, t0, numbers.values)
    first = _March(t0, p, numbers.values, queued, t0, wish, t0, zero, jnp.int64(0), fine)
    last, (saved, errors, values) = lax.scan(reach, first, (jnp.arange(len(times)), times))
    return saved, lax.stop_gradient(errors), values, last.fault
