"""The maximum-entropy closure in time, by backward differences of up to third order.

An implicit step needs only the moments of what came before, and its result always has a density.
So it starts as well from a point, or from whatever an event leaves, as from any other law.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxsim.lockstep import select
from jaxsim.master import growth
from jaxsim.master.events import Schedule
from jaxsim.master.problem import Problem
from jaxsim.master.process import Numbers, Process
from jaxsim.master.space import Space
from jaxsim.master.timing import timing
from jaxsim.master.transient import blind_spots
from jaxsim.moments.maxent import newton
from jaxsim.moments.maxent.basis import Family
from jaxsim.moments.maxent.status import CUT_OFF, UNSOLVED, status_of
from jaxsim.moments.maxent.support import Attempt, Outcome, Support, classes, fitted, summary
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import Steps
from jaxsim.network.switches import just_after
from jaxsim.ode.bdf import lagrange, pushed
from jaxsim.ode.equations import Equations
from jaxsim.ode.lookout import Lookout
from jaxsim.ode.method import ODE
from jaxsim.ode.sensitivity import along_each, differentiable
from jaxsim.results.indexing import summed

_KEPT = 4  # past densities
_FIRST_FIRINGS = 0.02  # expected in a first step, which is of first order and has no error estimate
_NEWTON_TOL = 1e-4


class _Run(NamedTuple):
    times: Value  # (_KEPT,), the newest last
    ps: Value
    slacks: Value
    count: Value  # how many of them are solutions since the last jump
    h: Value
    misses: Value  # Newton failures in a row
    steps: Value
    due: Value
    values: Value
    queued: Any
    outcome: Outcome


class _Marcher:
    def __init__(
        self,
        process: Process,
        family: Family,
        method: ODE,
        support: Support,
        space: Any,
        extras: Any,
    ) -> None:
        self.process, self.family, self.method = process, family, method
        self.support, self.space, self.extras = support, space, extras
        self.graph, self.schedule = support.graph(support.live), Schedule(process, extras)
        self.lookout = Lookout(Equations.of(process.structure), (), extras, False)
        self.tol = min(
            3e3 * method.rtol, 1e-2
        )  # the estimate is far above the error in the moments

    def _rates(self, run: _Run, t: Value) -> tuple[Value, Value]:
        numbers = Numbers(run.values, self.extras)
        return self.support.rates(self.process, self.graph.live, numbers, t)

    def _hides_pulse(self, run: _Run, start: Value, end: Value) -> Value:
        level = {name: x(start) if type(x) is Steps else x for name, x in self.extras.items()}
        mean, numbers = stop_gradient((self.support.counts @ run.ps[-1], (run.values, level)))
        return self.lookout.hides_pulse(
            lambda t, _: self.process.scope(mean, Numbers(*numbers), t), ((start, 0), (end, 0))
        )

    def _implicit(self, run: _Run, t: Value, rates: Value) -> newton.Balance:
        last, count = run.ps[-1], jnp.clip(run.count, 1, 3)
        weights = lagrange(run.times, count, t) / (t - run.times)
        target = weights @ run.ps / weights.sum()
        # In a tail that is falling fast the combination may be negative, and have no density.
        short = jnp.maximum(last - target, last / 2 + 1e-100)
        target = jnp.where(target >= last / 2, target, last * (last / short) / 4)
        rates += stop_gradient(1e-10 * weights.sum()) * self.graph.walk[:, None]
        return newton.Balance(rates, weights.sum(), target)

    def _guess(self, run: _Run, t: Value) -> newton.Density:
        weights = lagrange(run.times, jnp.clip(run.count, 1, 3), t)
        logs = jnp.log(jnp.stack([run.ps, run.slacks]) + 1e-300)
        ahead = jnp.clip(weights @ logs, logs[:, -1] - 3, logs[:, -1] + 3)
        return newton.Density(*jnp.where(self.graph.live, jnp.exp(ahead), 1.0))

    def _error(self, run: _Run, t: Value, p: Value, pace: Value) -> Value:
        """In the means and variances, from how far `p` is from its prediction."""
        count = jnp.clip(run.count, 1, _KEPT)
        change = p - lagrange(run.times, count, t) @ run.ps
        x = self.graph.x - (self.graph.x @ p)[:, None]
        x /= jnp.sqrt(x**2 @ p + 1e-3)[:, None]
        worst = jnp.abs(jnp.append(x @ change, x**2 @ change)).max(initial=0.0)
        error = worst / (pace * (t - run.times[_KEPT - count]) * self.tol)
        return jnp.where(count > 1, error, 0.3)

    def step(self, run: _Run, end: Value) -> _Run:
        now, last, stop = run.times[-1], run.ps[-1], jnp.where(run.due < end, run.due, end)
        left = stop_gradient(stop - now)
        least = stop_gradient(1e-13 * (jnp.abs(now) + jnp.abs(stop)))
        h = jnp.maximum(run.h, least)
        lands, h = h >= left, jnp.where(h >= left, left, jnp.minimum(h, left / 2))
        t = jnp.where(lands, stop, now + h)
        inside = t - stop_gradient(jnp.minimum(least / 10, h / 2))  # a rate may jump at the stop
        rates, wrong = self._rates(run, inside)

        firings = stop_gradient(h * rates.sum(0) @ last)
        hasty = (run.count <= 1) & (firings > 2 * _FIRST_FIRINGS)
        hasty |= self._hides_pulse(run, *stop_gradient((now + least / 10, inside)))
        hasty &= h > least
        idle = (run.count == 0) & (firings < 1e-9) | (h <= 2 * least) & (firings < 1e-3)
        balance, cold = self._implicit(run, t, rates), (run.count == 0) | (run.misses > 2)
        start = select(
            cold,
            newton.around(self.graph, balance.target, self.family),
            newton.warm(self.graph, self._guess(run, t), self.family),
        )
        start = start._replace(done=hasty | idle)
        found = newton.converge(self.graph, balance, self.family, _NEWTON_TOL, start, cold)
        p = jnp.where(idle, last, newton.differentiated(self.graph, balance, found)[0])

        error = jnp.where(idle, 0.0, stop_gradient(self._error(run, t, p, balance.pace)))
        good = found.done & ~hasty & ((error <= 1) | (h <= least))
        factor = jnp.clip(0.85 * error ** (-1 / jnp.clip(run.count, 2, _KEPT)), 0.3, 1.6)
        factor = jnp.where((found.steps > 8) & ~cold, jnp.minimum(factor, 1.1), factor)
        factor = jnp.where(idle, 4.0, jnp.where(run.count == 0, 0.3, factor))
        factor = jnp.where(found.done, factor, 0.3)
        slower = jnp.where(run.count <= 1, _FIRST_FIRINGS / (firings + 1e-300), 1.0)
        factor = jnp.where(hasty, jnp.clip(slower, 1e-3, 0.5), factor)

        leaks = good * stop_gradient(self.support.leaks(self.graph, rates, p))
        solved = (found.done | (run.misses < 5)) & (run.steps < self.method.max_steps // 50)
        bad = good & (stop_gradient(p) @ wrong > 1e-6)
        # The run goes on past a leak, so that one attempt shows every limit that is too tight.
        outcome = self._noted(run, status_of(solved, bad, leaks), leaks, t)
        slack = jnp.where(idle, run.slacks[-1], found.density.slack)
        moved = run._replace(
            times=pushed(run.times, t),
            ps=pushed(run.ps, p),
            slacks=pushed(run.slacks, slack),
            count=jnp.where(idle, jnp.minimum(run.count, 1), jnp.minimum(run.count + 1, _KEPT)),
        )
        return select(good, moved, run)._replace(
            h=jnp.where(idle & ~hasty, jnp.maximum(h * factor, run.h), h * factor),
            misses=jnp.where(found.done, run.misses * ~good, run.misses + 1),
            steps=run.steps + 1,
            outcome=outcome,
        )

    def _noted(self, run: _Run, status: Value, leaks: Value, t: Value, event: Value = 0) -> Outcome:
        before = run.outcome._replace(leaks=jnp.maximum(run.outcome.leaks, leaks))
        is_new = (before.status == 0) | ((before.status == CUT_OFF) & (status == UNSOLVED))
        after = Outcome(jnp.int32(status), jnp.int32(event), stop_gradient(t), before.leaks)
        return select(is_new & (status != 0), after, before)

    def settle(self, run: _Run) -> _Run:
        """Runs the events that are due, and starts afresh if anything has jumped."""
        now, p, after, support = run.times[-1], run.ps[-1], run, self.support
        if self.space is not None:
            whole = summed(support.places, p, self.space.links.size)
            done = self.schedule.settle(self.space, whole, run.values, run.queued, now)
            p, sinks = done.p[support.places] * support.live, done.p[-2 * len(support.counts) :]
            leaks = stop_gradient(jnp.append(sinks, jnp.abs(1 - p.sum() - sinks.sum())))
            status = jnp.where(done.status, done.status, status_of(True, False, leaks))
            p = jnp.where(p.sum() > 0, jnp.maximum(p, 0) / (p.sum() + 1e-300), run.ps[-1])
            outcome = self._noted(run, status, leaks, now, done.event)
            after = run._replace(values=done.values, queued=done.queued, outcome=outcome)
        nudge = 1e-14 * jnp.abs(now) + 1e-300
        before, rates = self._rates(run, now - nudge)[0], self._rates(after, now + nudge)[0]
        jumped = jnp.any(jnp.abs(rates - before) > 1e-6 * rates)
        count = jnp.where(jumped, jnp.minimum(run.count, 1), run.count)
        return after._replace(
            ps=run.ps.at[-1].set(p),
            count=jnp.where(jnp.abs(p - run.ps[-1]).sum() > 1e-10, 0, count),
            due=self.schedule.next_time(after.queued, after.values, now),
        )

    def reach(self, end: Value, run: _Run, time: Value) -> tuple[_Run, dict[str, Value]]:
        def is_due(run: _Run) -> Value:
            return run.due <= just_after(time)

        def unfinished(run: _Run) -> Value:
            sound = (run.outcome.status == 0) | (run.outcome.status == CUT_OFF)
            return sound & ((run.times[-1] < time) | is_due(run))

        def advance(run: _Run) -> _Run:
            stop = jnp.where(is_due(run), run.due, end)
            return jax.lax.cond(
                run.due <= run.times[-1], self.settle, lambda run: self.step(run, stop), run
            )

        run = jax.lax.while_loop(unfinished, advance, run._replace(steps=jnp.int64(0)))
        count = jnp.maximum(run.count, jnp.where(time < run.times[-1], 2, 1))
        count = jnp.where(just_after(time) >= run.times[-1], jnp.maximum(run.count, 1), count)
        p = jnp.maximum(lagrange(run.times, count, time) @ run.ps, 0)
        failed = (run.outcome.status != 0) & (run.outcome.status != CUT_OFF)
        p *= jnp.where(failed, jnp.nan, 1 / p.sum())
        return run, summary(self.support.counts, p, self.family.order) | {"values": run.values}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _marched(process: Process, family: Family, method: ODE, *inputs: Any) -> tuple[dict, Outcome]:
    support, space, numbers, times, t0 = inputs

    def run(inputs: tuple) -> tuple[dict, Outcome]:
        mixture, numbers, times, t0, (support, space) = inputs
        marcher = _Marcher(process, family, method, support, space, numbers.extras)
        p = mixture * support.live
        leaks = jnp.zeros(2 * len(support.counts) + 1)
        leaks = leaks.at[-1].set(stop_gradient(jnp.nan_to_num(1 - p.sum(), nan=1.0)))
        first = _Run(
            t0 - np.arange(_KEPT, dtype=float)[::-1],
            jnp.tile(p / p.sum(), (_KEPT, 1)),
            jnp.ones((_KEPT, len(p))),
            jnp.int64(0),
            stop_gradient(times[-1] - t0) / 100,
            jnp.int64(0),
            jnp.int64(0),
            t0,
            numbers.values,
            marcher.schedule.start(numbers.values, t0),
            Outcome(status_of(True, False, leaks), jnp.int32(0), stop_gradient(t0), leaks),
        )
        last, fields = jax.lax.scan(functools.partial(marcher.reach, times[-1]), first, times)
        return fields, last.outcome

    lattice = stop_gradient((support, space))
    return differentiable(run, along_each(run))((support.start, numbers, times, t0, lattice))


def evolve(
    problem: Problem, order: int, method: ODE, times: Value, t0: Value, most: float | None
) -> Attempt:
    numbers, has_events = problem.numbers, bool(problem.process.structure.events)

    def solve(process: Process, space: Space, support: Support, family: Family) -> Any:
        if not has_events and not timing(process, numbers).varies:
            # A state that only a rate constant of 0 keeps out of reach counts for a derivative.
            values = numbers.values
            values = array_module(values).where(
                (values == 0) & problem.settings.traced, 1.0, values
            )
            rates = support.rates(process, support.live, numbers._replace(values=values), t0)[0]
            support = support._replace(live=classes(support, rates, support.start > 0) > -2)
        inputs = support, space if has_events else None, numbers, times, t0
        fields, outcome = _marched(process, family, method, *inputs)
        if problem.settings.traced:
            blind = blind_spots(problem)
            fields = {name: x + blind for name, x in fields.items()}
        return jax.tree.map(lambda x: x[None], (fields, outcome))

    scout = functools.partial(growth.scouted, problem, t0, times[-1])
    return fitted(problem, order, solve, None, most, scout)
