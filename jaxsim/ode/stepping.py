"""Adaptive steps from one stop to the next, which end early where something switches."""

import functools
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxsim.network.functions import Value
from jaxsim.network.inputs import Steps
from jaxsim.network.rates import Scope
from jaxsim.ode import linear
from jaxsim.ode.equations import Equations, Numbers
from jaxsim.ode.large import sparse_jacobian
from jaxsim.ode.lookout import Lookout
from jaxsim.ode.method import ODE
from jaxsim.ode.rosenbrock import Rodas5P
from jaxsim.ode.sensitivity import error_with_tangents
from jaxsim.ode.status import OK, STALLED, TOO_MANY_STEPS

_EPS = 2.0**-52
_MOST_STRAIN = 20


class Progress(NamedTuple):
    t: Value
    y: Any
    h: Value  # the step to try next
    peaks: Any  # the largest size that each variable has had
    steps: Value  # tried since the last saved time
    status: Value


class _Leg(NamedTuple):
    """What holds from one stop to the next."""

    numbers: Numbers
    earliest: Value
    latest: Value
    slack: Any  # how far below 0 rounding may leave each variable

    def inside(self, t: Value) -> Value:
        """Keeps a time off the ends, where rates may jump. Its derivative stays 1."""
        clipped = jnp.minimum(jnp.maximum(t, self.earliest), self.latest)
        return stop_gradient(clipped) + (t - stop_gradient(t))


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
    memory: Any  # the solver's own


def _where(condition: Value, chosen: Any, other: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)


def largest(tree: Any) -> Value:
    return functools.reduce(jnp.maximum, [jnp.max(x, initial=0.0) for x in jax.tree.leaves(tree)])


class Stepper:
    """`span` is the length of the run, and `smallest` its least starting size that is not 0."""

    def __init__(
        self, method: ODE, lookout: Lookout, sensitive: bool, span: Value, smallest: Value
    ) -> None:
        self.method, self.lookout, self.sensitive = method, lookout, sensitive
        self.equations: Equations = lookout.equations
        self.span, self.smallest = stop_gradient(span), stop_gradient(smallest)
        self.term = diffrax.ODETerm(self._rates)
        self.solver: Any = method.solver or Rodas5P(self._factorise)

    def _read(self, y: Any, leg: _Leg) -> Any:
        if not self.equations.needs_sign:
            return y

        def lifted(value: Value, slack: Value) -> Value:
            return value - stop_gradient(jnp.where((value < 0) & (value > -slack), value, 0.0))

        return jax.tree.map(lifted, y, leg.slack)

    def _rates(self, t: Value, y: Any, leg: _Leg) -> Any:
        return self.equations.rates(leg.inside(t), self._read(y, leg), leg.numbers)

    def _factorise(self, t: Value, y: Any, leg: _Leg, shift: Value) -> linear.Solve:
        if isinstance(y, tuple):
            rates = functools.partial(self._rates, t, leg=leg)
            return linear.sparse(rates, y, self.equations.pattern, shift)
        point = leg.inside(t), self._read(y, leg), leg.numbers
        if large := sparse_jacobian(self.equations):
            return large.solver(*point, shift)
        return linear.dense(self.equations.jacobian(*point), shift)

    def _floors(self, now: Progress, y1: Any) -> Any:
        """The absolute tolerance of each variable."""
        if (atol := self.method.atol) is not None:
            return jax.tree.map(lambda peak: jnp.full_like(peak, atol), now.peaks)
        # A variable that starts at 0 has no size to go by, and may hold only rounding noise. So the
        # floor starts far below everything else, and rises when steps are getting nowhere.
        top = jnp.maximum(largest(now.peaks), largest(jax.tree.map(jnp.abs, y1)))
        effort = jnp.square(jnp.square(jnp.square(1.0 + now.steps / 100.0)))
        floor = jnp.minimum(1e-20 * effort * jnp.minimum(self.smallest, top), 1e-14 * top)
        floor = jnp.where(now.steps > 2000, 1e-14 * top, floor)
        # If all started at 0, even the largest may be noise as yet.
        crawling = now.h < jnp.where(now.steps > 500, 1e-6, 1e-10) * jnp.abs(now.t)
        unscaled = crawling & (self.smallest == jnp.inf)
        floor = jnp.where(unscaled, jnp.maximum(floor, jnp.minimum(1e-3 * top, 1e-14)), floor)
        return jax.tree.map(lambda peak: floor + 1e-10 * self.method.rtol * peak, now.peaks)

    def _error(self, now: Progress, y1: Any, estimate: Any, floors: Any) -> Value:
        """The worst error of a step, in units of the tolerance. Infinite if it gave no numbers."""

        def tolerance(floor: Value, before: Value, after: Value) -> Value:
            return floor + self.method.rtol * jnp.maximum(jnp.abs(before), jnp.abs(after)) + 1e-300

        scales = stop_gradient(jax.tree.map(tolerance, floors, now.y, y1))
        if self.sensitive:
            return error_with_tangents(estimate, y1, scales, self.method.rtol)

        def ratio(error: Value, scale: Value) -> Value:
            return jnp.where(jnp.isfinite(error + scale), jnp.abs(error) / scale, jnp.inf)

        return largest(jax.tree.map(ratio, estimate, scales))

    def _counted(self, now: Progress) -> Progress:
        status = jnp.where(now.steps >= self.method.max_steps, TOO_MANY_STEPS, now.status)
        return now._replace(steps=now.steps + 1, status=status)

    def _with_slack(self, leg: _Leg, now: Progress) -> _Leg:
        def slack(peak: Value, floor: Value) -> Value:
            return 100 * (floor + self.method.rtol * peak)

        floors = self._floors(now, now.y)
        return leg._replace(slack=stop_gradient(jax.tree.map(slack, now.peaks, floors)))

    def _scope(self, t: Value, y: Any, leg: _Leg) -> Scope:
        return self.equations.scope(leg.inside(t), y, leg.numbers)

    def _skips(self, now: Progress, t1: Value, y1: Any, leg: _Leg) -> Value:
        """Whether a step may have passed over something that its stages did not see."""
        ends = (leg.inside(now.t), now.y), (leg.inside(t1), y1)
        ends, numbers = stop_gradient((ends, leg.numbers))
        (start, y), (end, _) = ends
        extras = {name: x(start) if type(x) is Steps else x for name, x in numbers.extras.items()}
        level = numbers._replace(extras=extras)  # no step passes a change of Steps
        pulse = self.lookout.hides_pulse(lambda t: self.equations.scope(t, y, level), start, end)
        return (pulse | self.lookout.may_graze(ends, numbers)) & (end - start > 1e-10 * self.span)

    def _step(self, stop: Value, leg: _Leg, branches: Value, carry: _Carry) -> _Carry:
        now, search, strain, memory = carry
        least = stop_gradient(4 * _EPS * jnp.abs(now.t) + 1e-100 * self.span)
        h = jnp.maximum(now.h, least)
        if branches.size:
            gap = search.bound - stop_gradient(now.t)
            narrow = gap <= search.width * (least + 1e-3 * _EPS * self.span)
            h = jnp.where(narrow, gap, jnp.minimum(h, gap / 2))
        t1 = jnp.where(now.t + 1.01 * h >= stop, stop, now.t + h)
        taken = stop_gradient(t1 - now.t)
        y1, estimate, _, remembered, result = self.solver.step(
            self.term, now.t, t1, now.y, self._with_slack(leg, now), memory, False
        )
        floors = self._floors(now, y1)
        error = self._error(now, y1, estimate, floors)
        if self.method.solver is not None:
            error = jnp.where(result == diffrax.RESULTS.successful, error, jnp.inf)
        skips, finite = self._skips(now, t1, y1, leg), error < jnp.inf
        order = self.solver.error_order(self.term)
        growth = jnp.clip(0.85 * jnp.exp(-jnp.log(error + 1e-30) / order), 0.1, 6.0)
        next_h = taken * jnp.where(skips, jnp.minimum(growth, 0.5), growth)

        # A jump in a rate can defeat every step size, so the shortest is taken regardless. But not
        # for long, and not after ever shorter steps with ever larger values: that is a pole.
        forced = (taken <= 2 * least) & (error > 1)
        good = ((error <= 1) & ~skips) | (forced & finite)
        tiny = taken < 1e5 * least
        rises = jax.tree.map(
            lambda x, peak, floor: jnp.abs(x) - 1.001 * peak - 1e3 * floor, y1, now.peaks, floors
        )
        rushing = good & (growth < 1) & (largest(rises) > 0)
        strain = jnp.where(tiny, strain + (forced | rushing), 0)
        next_h = jnp.where(good & (growth > 1), jnp.maximum(next_h, now.h), next_h)

        if branches.size:
            turned = (self.lookout.branches(self._scope(t1, y1, leg)) != branches) & finite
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
        t, y, memory = _where(good, (t1, y1, remembered), (now.t, now.y, memory))
        peaks = jax.tree.map(lambda peak, x: jnp.maximum(peak, jnp.abs(x)), now.peaks, y)
        status = jnp.where(strain > _MOST_STRAIN, STALLED, now.status)
        after = Progress(t, y, next_h, stop_gradient(peaks), now.steps, status)
        return _Carry(self._counted(after), search, strain, memory)

    def advance(self, start: Progress, stop: Value, numbers: Numbers, seen: Any) -> Progress:
        """Goes to `stop`, or to just past the first switch. `seen` has the triggers' truths."""
        margins = [2 * _EPS * jnp.abs(t) + 1e-200 for t in (start.t, stop)]
        leg = _Leg(numbers, start.t + margins[0], stop - margins[1], None)
        own = self.lookout.branches(self._scope(start.t, start.y, leg))
        branches = jnp.concatenate([own[: len(self.lookout.switches)], jnp.array(seen, float)])
        if not self.equations.names and not branches.size:
            return self._counted(start._replace(t=stop))

        def unfinished(carry: _Carry) -> Value:
            return (carry.now.t < stop) & (carry.now.status == OK) & ~jnp.any(carry.search.turned)

        near_side = (start.t, start.y) if self.sensitive else None
        search = _Search(jnp.inf, 1.0, jnp.zeros(branches.size, bool), near_side)
        memory = self.solver.init(self.term, start.t, stop, start.y, self._with_slack(leg, start))
        step = functools.partial(self._step, stop, leg, branches)
        end, search, *_ = jax.lax.while_loop(unfinished, step, _Carry(start, search, 0, memory))
        return self._moving(end, search, leg) if branches.size and self.sensitive else end

    def _moving(self, end: Progress, search: _Search, leg: _Leg) -> Progress:
        """Gives the moment of a switch its derivative: it moves so as to keep its gap the same."""
        t, y = search.near_side
        slope = stop_gradient(self._rates(t, y, self._with_slack(leg, end)))
        gaps, closing = jax.jvp(
            lambda t, y: self.lookout.gaps(self._scope(t, y, leg)),
            (end.t, end.y),
            (jnp.float64(1), slope),
        )
        usable = search.turned & (closing != 0) & jnp.isfinite(closing) & jnp.isfinite(gaps)
        first = jnp.argmax(usable)
        shift = (stop_gradient(gaps) - gaps)[first] / stop_gradient(closing)[first]
        shift = jnp.where(usable[first], shift, 0.0)
        return end._replace(t=end.t + shift, y=end.y + jnp.where(usable[first], slope, 0.0) * shift)
