"""Closed moment equations in time and at rest, by the integrator of the rate equations."""

import dataclasses
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.scipy.linalg import lu_factor, lu_solve

from jaxsim.master.events import Schedule
from jaxsim.master.process import Process
from jaxsim.moments.closed import Closed
from jaxsim.moments.events import thinned
from jaxsim.moments.failures import IMPOSSIBLE, RESTLESS, Ending
from jaxsim.moments.monomials import mapped
from jaxsim.network.functions import Value
from jaxsim.network.rates import Scope
from jaxsim.ode import linear
from jaxsim.ode.course import Course, Memory, Place
from jaxsim.ode.equations import Numbers
from jaxsim.ode.lookout import Lookout
from jaxsim.ode.method import ODE
from jaxsim.ode.sensitivity import differentiable
from jaxsim.ode.status import OK
from jaxsim.ode.stepping import Progress, Stepper

_MOST_IMPLICIT = 600  # equations; past this, factorising costs more than explicit steps
_DECADES, _STEPS_A_DECADE = 30, 5000  # of time, in which a steady state must be reached


class _Stepper(Stepper):
    equations: Closed

    def _factorise(self, t: Value, y: Any, leg: Any, shift: Value) -> linear.Solve:
        jacobian = self.equations.jacobian(leg.inside(t), y, leg.numbers)
        sizes = _sizes(self.equations, y)  # unscaled, the highest moments would be every pivot
        solve = linear.dense(jacobian * sizes / sizes[:, None], shift)
        return lambda b: solve(b / sizes) * sizes

    def _floors(self, now: Progress, y1: Any) -> Any:
        if self.method.atol is not None:
            return super()._floors(now, y1)
        y = jnp.maximum(jnp.abs(now.y), jnp.abs(y1))
        return stop_gradient(self.method.rtol * self.equations.scales(y, now.peaks))

    def checked(self, now: Progress, t: Value, numbers: Numbers) -> Progress:
        faults = self.equations.faults(*stop_gradient((t, now.y, now.peaks, numbers)))
        wrong = (faults >= 0).any() | ~jnp.isfinite(now.y).all()
        return now._replace(status=jnp.where(wrong & (now.status == OK), IMPOSSIBLE, now.status))

    def _step(self, stop: Value, leg: Any, branches: Value, carry: Any) -> Any:
        carry = super()._step(stop, leg, branches, carry)
        return carry._replace(now=self.checked(carry.now, leg.inside(carry.now.t), leg.numbers))


def _sizes(equations: Closed, y: Value) -> Value:
    y = stop_gradient(jnp.abs(y))
    return y + equations.scales(y, y)


class _Course(Course):
    equations: Closed
    stepper: _Stepper

    def __init__(
        self, method: ODE, equations: Closed, given: Numbers, span: Value, sensitive: bool
    ) -> None:
        self.structure, self.given, self.equations = equations.structure, given, equations
        events_only = dataclasses.replace(self.structure, reactions=())
        self.schedule = Schedule(Process(events_only), given.extras)
        self.queue = self.schedule.queue
        self.lookout = Lookout(equations, self.queue.triggers, given.extras, sensitive)
        self.stepper = _Stepper(method, self.lookout, sensitive, span, np.float64(1))

    def begin(self, t0: Value, y: Value, memory: Memory | None = None) -> Place:
        peaks, h = stop_gradient(jnp.abs(y)), 1e-6 * self.stepper.span
        progress = Progress(t0, y, h, peaks, jnp.int64(0), jnp.int32(OK))
        numbers = self.given._replace(extras={}) if self.queue.events else None
        memory = memory or self.blank_memory(t0)
        return Place(progress, t0, numbers, memory, jnp.int32(0), jnp.asarray(False))

    def _settled(self, place: Place) -> Place:
        now, numbers, equations = place.progress, self._numbers(place), self.equations
        frame, names, count = equations.frame, self.schedule.thinned, len(numbers.values)
        values = jnp.append(numbers.values, np.ones(len(names)))

        def scope(amounts: Value, values: Value, t: Value) -> Scope:
            return Scope(self.schedule.structure, amounts, values, numbers.extras, t)

        def moved(mean: Value) -> tuple[Value, Any]:
            amounts = frame.amounts(mean, numbers.amounts)
            done = self.queue.settle(place.memory.events, amounts, values, now.t, scope)
            return frame.of(done.amounts), done

        slopes, done = jax.jacfwd(moved, has_aux=True)(now.y[: equations.size])
        mean, central = done.amounts, equations.central(now.y)
        if set(self.queue.targets) & set(self.structure.species):
            central = mapped(central, slopes, equations.model.order)
        for name, kept in zip(names, done.values[count:], strict=True):
            species = self.structure.species_index[name]
            variable = frame.free.index(species)
            central = thinned(equations.system.tracked, central, variable, mean[species], kept)
            mean = mean.at[species].multiply(kept)
        y, numbers = equations.packed(mean, central), numbers._replace(values=done.values[:count])
        peaks = stop_gradient(jnp.fmax(now.peaks, jnp.abs(y)))
        now = now._replace(y=y, peaks=peaks, status=jnp.where(now.status, now.status, done.status))
        return place._replace(
            progress=self.stepper.checked(now, now.t, numbers),
            numbers=numbers._replace(extras={}),
            memory=Memory(done.state, place.memory.tosses),
            event=done.event,
        )

    def ending(self, place: Place) -> Ending:
        now, numbers = stop_gradient((place.progress, self._numbers(place)))
        faults = self.equations.faults(now.t * (1 - 1e-15), now.y, now.peaks, numbers)
        return Ending(now.status, place.event, now.t, now.y, faults)


class Path(NamedTuple):
    y: Value  # (times, equations); NaN from where it fails
    values: Value  # (times, parameters)
    memory: Memory
    ending: Ending


def follow(
    method: ODE,
    equations: Closed,
    numbers: Numbers,
    y: Value,
    times: Value,
    t0: Value,
    memory: Memory | None = None,
) -> Path:
    if method.solver is None and len(y) > _MOST_IMPLICIT:
        method = dataclasses.replace(method, solver=diffrax.Tsit5())

    def run(inputs: tuple, sensitive: bool) -> Path:
        numbers, y, times, t0, memory = inputs
        course = _Course(method, equations, numbers, times[-1] - t0, sensitive)

        def save(place: Place, time: Value) -> tuple[Place, tuple[Value, Value]]:
            place, _ = course.go_to(time, place, ())
            # A factor, so that the derivatives of what failed are NaN too.
            sound = jnp.where(place.progress.status == OK, 1.0, jnp.nan)
            return place, (place.progress.y * sound, (place.numbers or numbers).values)

        last, saved = jax.lax.scan(save, course.begin(t0, y, memory), times)
        return Path(*saved, last.memory, course.ending(last))

    return differentiable(run)((numbers, y, times, t0, memory))


def blank_memory(equations: Closed, numbers: Numbers, t0: Value) -> Memory:
    """That of the events, before any has happened."""
    return _Course(ODE(), equations, numbers, np.float64(1), False).blank_memory(t0)


def _relaxed(method: ODE, equations: Closed, numbers: Numbers, y: Value) -> Ending:
    """Integrates for ten times as long, again and again, until nothing moves."""
    rates = jnp.abs(equations.couplings(0.0, numbers.amounts + 1, numbers)[1:])
    fastest = jnp.max(rates, initial=1e-300)
    slowest = jnp.min(jnp.where(rates > 1e-14 * fastest, rates, jnp.inf), initial=jnp.inf)
    first = jnp.where(fastest > 1e-300, 1 / fastest, 1.0)
    method = dataclasses.replace(method, max_steps=min(method.max_steps, _STEPS_A_DECADE))
    course = _Course(method, equations, numbers, 1e4 * first, False)

    def longer(carry: tuple) -> tuple:
        before, decade, _ = carry
        end = first * 10.0**decade
        now = course.stepper.advance(before._replace(steps=jnp.int64(0)), end, numbers, ())
        allowed = 100 * method.rtol * (jnp.abs(now.y) + equations.scales(now.y, now.peaks))
        still = (jnp.abs(now.y - before.y) <= allowed).all() & (end * slowest >= 100)
        return now, decade + 1, still

    def moving(carry: tuple) -> Value:
        return (carry[0].status == OK) & (carry[1] < _DECADES) & ~carry[2]

    start = course.begin(jnp.float64(0), y)
    now, _, still = jax.lax.while_loop(moving, longer, (start.progress, 0, False))
    status = jnp.where((now.status == OK) & ~still, RESTLESS, now.status)
    return course.ending(start._replace(progress=now._replace(status=status)))


def settle(
    method: ODE, equations: Closed, numbers: Numbers, y: Value
) -> tuple[Value, Value, Ending]:
    """The steady state that `y` goes to, and the scaled Jacobian there.

    Its derivatives are implicit. They are NaN if it is one of a continuum of steady states, since
    then the equations at rest do not say how it moves.
    """
    ending = _relaxed(method, equations, *stop_gradient((numbers, y)))
    sizes = _sizes(equations, ending.y)

    def rates(y: Value) -> Value:
        return equations.rates(0.0, y, numbers)

    def tangent_solve(slope: Any, b: Value) -> Value:
        matrix = jax.jacfwd(slope)(jnp.zeros(len(y))) * sizes
        rows = jnp.abs(matrix).max(1, initial=0.0)
        factors = lu_factor(matrix / rows[:, None])
        regular = jnp.abs(jnp.diag(factors[0])).min(initial=1.0) > 1e-14
        return lu_solve(factors, b / rows) * sizes * jnp.where(regular, 1.0, jnp.nan)

    y = jax.lax.custom_root(rates, ending.y, lambda _, y: y, tangent_solve)
    jacobian = jax.jacfwd(rates)(y) * sizes / sizes[:, None]
    return y * jnp.where(ending.status == OK, 1.0, jnp.nan), jacobian, ending
