"""Adaptive steps from one stop to the next, which end early where something switches."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxsim.lockstep import select
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Steps
from jaxsim.ode.bdf import BDF
from jaxsim.ode.equations import Numbers
from jaxsim.ode.leg import Leg, Solver
from jaxsim.ode.linear import Algebra
from jaxsim.ode.lookout import Lookout
from jaxsim.ode.method import ODE
from jaxsim.ode.rosenbrock import Rodas5P
from jaxsim.ode.sensitivity import error_with_tangents, worst
from jaxsim.ode.status import IMPOSSIBLE, OK, STALLED, TOO_MANY_STEPS

_EPS = 2.0**-52
_UNDERFLOW, _LONGEST_TROUGH = 1e-280, 200_000
_MOST_STRAIN = 20
_MANY_VARIABLES, _MOST_DENSE = 40, 1000


class Progress(NamedTuple):
    t: Value
    y: Value
    h: Value  # the step to try next
    peaks: Value  # the largest size that each variable has had
    steps: Value  # tried since the last saved time
    in_trough: Value  # steps in a row in which a variable that may regrow was low
    status: Value
    culprit: Value  # the event at fault, or what `Equations.fault` found
    jumped: Value  # whether the variables or the rates may have, at `t`
    memory: Any  # the solver's own


class _Search(NamedTuple):
    """The bisection for a switch, which lies before `bound`."""

    bound: Value
    width: Value  # how narrowly it is to be placed
    turned: Value  # which branches have changed, once it is found
    near_side: Any  # the time and variables just before it, if derivatives are wanted


class _Carry(NamedTuple):
    now: Progress
    search: _Search
    strain: Value  # how many of the last, very short steps were in trouble


def solver_for(method: ODE, algebra: Algebra) -> Solver:
    size = algebra.equations.size
    if method.solver is not None or (size > _MOST_DENSE and not algebra.equations.has_pattern):
        from jaxsim.ode.borrowed import Borrowed  # imports diffrax, which is slow

        return Borrowed(method.solver)
    # A GPU wants many rows at once, and those would all have to factorise whenever one does.
    reuses = size > _MANY_VARIABLES and not algebra.in_kernel and jax.default_backend() == "cpu"
    return BDF() if reuses else Rodas5P()


def _largest(x: Value) -> Value:
    return jnp.max(x, initial=0.0)


class Stepper:
    """`span` is the length of the run, and `y` its start."""

    def __init__(
        self, method: ODE, algebra: Algebra, lookout: Lookout, span: Value, y: Value
    ) -> None:
        self.method, self.algebra, self.lookout = method, algebra, lookout
        self.solver, self.sensitive = solver_for(method, algebra), lookout.sensitive
        self.span, sizes = stop_gradient((span, jnp.abs(y)))
        self.smallest = jnp.min(jnp.where(sizes > 0, sizes, jnp.inf), initial=jnp.inf)

    def first(self, t: Value, y: Value, numbers: Numbers) -> Progress:
        memory = self.solver.begin(Leg(self.algebra, numbers, t, t), t, y, None, True)
        counts = jnp.int64(0), jnp.int64(0), jnp.int32(OK), jnp.int32(0)
        peaks = stop_gradient(jnp.abs(y))
        return Progress(t, y, 1e-6 * self.span, peaks, *counts, jnp.asarray(True), memory)

    def _floors(self, now: Progress, sizes: Value) -> Value:
        """The absolute tolerance of each variable."""
        if self.method.atol is not None:
            return jnp.full_like(sizes, self.method.atol)
        floors = self._usual_floors(now, sizes)
        if not self.algebra.equations.may_regrow.any():
            return floors
        relative = 100 * self.method.rtol * sizes + _UNDERFLOW
        return jnp.where(self._are_low(now) & (relative < floors), relative, floors)

    def _are_low(self, now: Progress) -> Value:
        """Which variables are in a trough that they may grow back from."""
        y, is_worth_it = stop_gradient(now.y), now.in_trough < _LONGEST_TROUGH
        return self.algebra.equations.may_regrow & (y > 0) & (y < 1e-6 * now.peaks) & is_worth_it

    def _usual_floors(self, now: Progress, sizes: Value) -> Value:
        if (scales := self.algebra.scales(sizes, now.peaks)) is not None:
            return self.method.rtol * scales
        # A variable that starts at 0 has no size to go by, and may hold only rounding noise. So the
        # floor starts far below everything else, and rises when steps are getting nowhere.
        top = _largest(jnp.maximum(now.peaks, sizes))
        effort = (1.0 + now.steps / 100.0) ** 8
        floor = jnp.minimum(1e-20 * effort * jnp.minimum(self.smallest, top), 1e-14 * top)
        floor = jnp.where(now.steps > 2000, 1e-14 * top, floor)
        # If all started at 0, even the largest may be noise as yet.
        crawling = now.h < jnp.where(now.steps > 500, 1e-6, 1e-10) * jnp.abs(now.t)
        unscaled = crawling & (self.smallest == jnp.inf)
        floor = jnp.where(unscaled, jnp.maximum(floor, jnp.minimum(1e-3 * top, 1e-14)), floor)
        return floor + 1e-10 * self.method.rtol * now.peaks

    def _norm(self, now: Progress, change: Value, y1: Value) -> Value:
        rtol, sizes = self.method.rtol, stop_gradient(jnp.maximum(jnp.abs(now.y), jnp.abs(y1)))
        scales = self._floors(now, sizes) + rtol * sizes + 1e-300
        if self.sensitive:
            return error_with_tangents(change, y1, scales, rtol, not self.algebra.in_kernel)
        return worst(change, scales)

    def _with_slack(self, leg: Leg, now: Progress) -> tuple[Leg, Value]:
        floors = self._floors(now, stop_gradient(jnp.abs(now.y)))
        return leg._replace(slack=100 * (floors + self.method.rtol * now.peaks)), floors

    def checked(self, now: Progress, t: Value, numbers: Numbers) -> Progress:
        """With a status, if the equations say that the variables are impossible."""
        fault = self.algebra.fault(*stop_gradient((t, now.y, now.peaks, numbers)))
        if fault is None:
            return now
        failed = now._replace(status=jnp.int32(IMPOSSIBLE), culprit=fault)
        return select((fault >= 0) & (now.status == OK), failed, now)

    def _counted(self, now: Progress) -> Progress:
        status = jnp.where(now.steps >= self.method.max_steps, TOO_MANY_STEPS, now.status)
        if self.method.atol is None and self.algebra.equations.may_regrow.any():
            # So long a trough is rounding noise, and troughs are then given up for good.
            goes_on = self._are_low(now).any() | (now.in_trough >= _LONGEST_TROUGH)
            now = now._replace(in_trough=jnp.where(goes_on, now.in_trough + 1, 0))
        return now._replace(steps=now.steps + 1, status=status)

    def _skips(self, now: Progress, t1: Value, y1: Value, leg: Leg) -> Value:
        """Whether a step may have passed over something that its stages did not see."""
        ends = (leg.inside(now.t), now.y), (leg.inside(t1), y1)
        ends, numbers = stop_gradient((ends, leg.numbers))
        (start, _), (end, _) = ends
        extras = {name: x(start) if type(x) is Steps else x for name, x in numbers.extras.items()}
        level = numbers._replace(extras=extras)  # no step passes a change of Steps
        scope = functools.partial(self.algebra.equations.scope, numbers=level)
        pulse = self.lookout.hides_pulse(scope, ends)
        pulse |= self.lookout.passes_window(*(scope(*each) for each in ends))
        grazes = self.lookout.may_graze(ends, numbers, self.algebra.rates)
        return (pulse | grazes) & (end - start > 1e-10 * self.span)

    def _step(self, stop: Value, leg: Leg, branches: Value, carry: _Carry) -> _Carry:
        now, search, strain = carry
        least = stop_gradient(4 * _EPS * jnp.abs(now.t) + 1e-100 * self.span)
        h, left = jnp.maximum(now.h, least), stop_gradient(stop - now.t)
        h = jnp.where(left < 8 * h, left / jnp.ceil(0.99 * left / h), h)  # even steps to the stop
        if branches.size:
            gap = search.bound - stop_gradient(now.t)
            narrow = gap <= search.width * (least + 1e-3 * _EPS * self.span)
            h = jnp.where(narrow, gap, jnp.minimum(h, gap / 2))
        t1 = jnp.where(now.t + 1.01 * h >= stop, stop, now.t + h)
        taken, (leg, floors) = stop_gradient(t1 - now.t), self._with_slack(leg, now)
        norm = functools.partial(self._norm, now)
        y1, error, growth, *memories = self.solver.step(leg, now.t, t1, now.y, now.memory, norm)
        skips, finite = self._skips(now, t1, y1, leg), error < jnp.inf
        next_h = taken * jnp.where(skips, jnp.minimum(growth, 0.5), growth)

        # A jump in a rate can defeat every step size, so the shortest is taken regardless. But not
        # for long, and not after ever shorter steps with ever larger values: that is a pole.
        forced = (taken <= 2 * least) & (error > 1)
        if self.lookout.may_miss_jumps:  # stages on both sides of one may cancel, and never pass it
            y1 = jnp.where(forced, now.y + (t1 - now.t) * leg.rates(now.t, now.y), y1)
        good = ((error <= 1) & ~skips) | (forced & finite)
        rises = _largest(jnp.abs(y1) - 1.001 * now.peaks - 1e3 * floors) > 0
        strain = jnp.where(taken < 1e5 * least, strain + (forced | good & (growth < 1) & rises), 0)
        next_h = jnp.where(good & (growth > 1), jnp.maximum(next_h, now.h), next_h)

        if branches.size:
            turned = (self.lookout.branches(leg.scope(t1, y1)) != branches) & finite
            crossed = jnp.any(turned)
            good, next_h = jnp.where(crossed, narrow, good), jnp.where(narrow, now.h, next_h)
            # Steps too short to move `y` never get there, so a miss widens the next search.
            missed = narrow & ~crossed
            search = _Search(
                jnp.where(crossed, stop_gradient(t1), jnp.where(missed, jnp.inf, search.bound)),
                jnp.where(missed, 4 * search.width, search.width),
                turned & narrow,
                (now.t, now.y) if self.sensitive else None,
            )
        t, y, memory = select(good, (t1, y1, memories[0]), (now.t, now.y, memories[1]))
        peaks = stop_gradient(jnp.maximum(now.peaks, jnp.abs(y)))
        status = jnp.where(strain > _MOST_STRAIN, STALLED, now.status)
        now = now._replace(t=t, y=y, h=next_h, peaks=peaks, status=status, memory=memory)
        return _Carry(self.checked(self._counted(now), leg.inside(t), leg.numbers), search, strain)

    def advance(self, start: Progress, stop: Value, numbers: Numbers, seen: Any) -> Progress:
        """Goes to `stop`, or to just past the first switch. `seen` has the triggers' truths."""
        margins = [2 * _EPS * jnp.abs(t) + 1e-200 for t in (start.t, stop)]
        leg = Leg(self.algebra, numbers, start.t + margins[0], stop - margins[1])
        own = self.lookout.branches(leg.scope(start.t, start.y))
        branches = jnp.concatenate([own[: len(own) - len(seen)], jnp.array(seen, float)])
        if not start.y.size and not branches.size:
            return self._counted(start._replace(t=stop))

        def unfinished(carry: _Carry) -> Value:
            return (carry.now.t < stop) & (carry.now.status == OK) & ~jnp.any(carry.search.turned)

        near_side = (start.t, start.y) if self.sensitive else None
        search = _Search(jnp.inf, 1.0, jnp.zeros(branches.size, bool), near_side)
        lenient = self._with_slack(leg, start)[0]
        memory = self.solver.begin(lenient, start.t, start.y, start.memory, start.jumped)
        step = functools.partial(self._step, stop, leg, branches)
        carry = _Carry(start._replace(memory=memory), search, 0)
        end, search, _ = jax.lax.while_loop(unfinished, step, carry)
        end = end._replace(jumped=jnp.any(search.turned))
        return self._moving(end, search, leg) if branches.size and self.sensitive else end

    def _moving(self, end: Progress, search: _Search, leg: Leg) -> Progress:
        """Gives the moment of a switch its derivative: it moves so as to keep its gap the same."""
        slope = stop_gradient(self._with_slack(leg, end)[0].rates(*search.near_side))
        gaps, closing = jax.jvp(
            lambda t, y: self.lookout.gaps(leg.scope(t, y)), (end.t, end.y), (jnp.float64(1), slope)
        )
        usable = search.turned & (closing != 0) & jnp.isfinite(closing) & jnp.isfinite(gaps)
        # Where t % tau wraps, t % tau < d turns too, but its gap leaps and tells nothing.
        leaps = abs(gaps - self.lookout.gaps(leg.scope(*search.near_side))) / abs(closing)
        first = jnp.argmin(jnp.where(usable, stop_gradient(leaps), jnp.inf))
        shift = (stop_gradient(gaps) - gaps)[first] / stop_gradient(closing)[first]
        shift = jnp.where(usable[first], shift, 0.0)
        return end._replace(t=end.t + shift, y=end.y + jnp.where(usable[first], slope, 0.0) * shift)
