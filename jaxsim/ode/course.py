"""The time course of one set of numbers: steps, events and saves in turn."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input
from jaxsim.network.switches import just_after
from jaxsim.ode.equations import Equations, Memory, Numbers
from jaxsim.ode.linear import Algebra
from jaxsim.ode.lookout import Lookout
from jaxsim.ode.method import ODE
from jaxsim.ode.status import OK, Ending
from jaxsim.ode.stepping import Progress, Stepper

# The moments at which triggers turn are found numerically, and their errors add up: one that turns
# this soon after a saved time, relative to it, counts as at it.
_OVERTIME = 1e-10


class Job(NamedTuple):
    """What compiled code is cached by."""

    method: ODE
    equations: Equations
    names: tuple[str, ...] = ()  # for `Equations.report`

    def blank_memory(self, numbers: Numbers, t0: Value) -> Memory:
        """That of the events, before any has happened."""
        queue = self.equations.event_queue(int(self.method.max_pending))
        shuffles = any(event.shuffled for event in queue.events)
        events = queue.start(self.equations.plain_scope(numbers, t0))
        return Memory(events, jnp.int64(0) if shuffles else None)


class Start(NamedTuple):
    """For many rows, `amounts`, `values`, `y` and `memory` have a leading axis."""

    numbers: Numbers
    t0: Value
    y: Value | None = None  # if the numbers do not hold it
    memory: Memory | None = None  # to go on from an earlier run


class Last(NamedTuple):
    amounts: Value
    values: Value
    touched: Value  # whether each parameter that can change was set by an event, or has a rate
    memory: Memory
    ending: Ending


class Place(NamedTuple):
    progress: Progress
    due: Value
    numbers: Numbers | None  # carried only if events can change them
    touched: Value  # as in `Last`
    memory: Memory
    overtime: Value  # a trigger is about to turn that counts as at the saved time


class Course:
    """`span` is the length of the run. `sensitive` is for use under `jvp`."""

    def __init__(
        self, job: Job, algebra: Algebra, start: Start, span: Value, sensitive: bool
    ) -> None:
        self.job, self.algebra, self.start, self.given = job, algebra, start, start.numbers
        self.equations = equations = job.equations
        self.queue = equations.event_queue(int(job.method.max_pending))
        self.lookout = Lookout(equations, self.queue.triggers, self.given.extras, sensitive)
        self.y0 = algebra.prepared(equations.variables)(self.given) if start.y is None else start.y
        self.stepper = Stepper(job.method, algebra, self.lookout, span, self.y0)

    def _numbers(self, place: Place) -> Numbers:
        if place.numbers is None:
            return self.given
        return place.numbers._replace(extras=self.given.extras)

    def first(self) -> Place:
        given, t0, _, memory = self.start
        numbers = given._replace(extras={}) if self.queue.events else None
        memory = memory or self.job.blank_memory(given, t0)
        progress = self.stepper.first(t0, self.y0, given)
        structure = self.equations.structure
        touched = jnp.array([x in self.equations.places for x in structure.changing_params], bool)
        return Place(progress, t0, numbers, touched, memory, jnp.asarray(False))

    def _settled(self, place: Place) -> Place:
        now = place.progress
        settle = self.algebra.prepared(functools.partial(self.equations.after_events, self.queue))
        after = settle(now.t, now.y, self._numbers(place), place.memory)
        y, numbers, memory, status, event, assigned = after
        now = now._replace(
            y=y,
            peaks=jax.lax.stop_gradient(jnp.fmax(now.peaks, jnp.abs(y))),
            status=jnp.where(now.status, now.status, status),
            culprit=jnp.where(now.status, now.culprit, event),
        )
        now = self.stepper.checked(now, now.t, numbers)
        place = place._replace(touched=place.touched | jnp.array(assigned, bool), memory=memory)
        return place._replace(progress=now, numbers=numbers._replace(extras={}))

    def go_to(self, place: Place, time: Value) -> tuple[Place, Value]:
        """The place after everything up to a saved time, and what is reported there."""
        inputs = [extra for extra in self.given.extras.values() if isinstance(extra, Input)]
        later = time + _OVERTIME * jnp.abs(time)

        def is_due(place: Place) -> Value:
            return place.due <= jnp.where(place.overtime, later, just_after(time))

        def unfinished(place: Place) -> Value:
            more = (place.progress.t < time) | is_due(place) | place.overtime
            return more & (place.progress.status == OK)

        def leg(place: Place) -> Place:
            due, seen = is_due(place), self.queue.seen(place.memory.events)
            stop = jnp.where(due, place.due, jnp.where(place.overtime, later, time))
            progress = self.stepper.advance(place.progress, stop, self._numbers(place), seen)
            place = place._replace(progress=progress._replace(jumped=progress.jumped | due))
            place = self._settled(place) if self.queue.events else place
            t, y, numbers = place.progress.t, place.progress.y, self._numbers(place)
            meets = self.lookout.about_to_meet(t, y, numbers, later, self.algebra.rates)
            scope = self.equations.scope(t, y, numbers)
            event = self.queue.next_time(place.memory.events, scope)
            switch = self.lookout.next_stop(scope, inputs)
            due = jnp.where(event <= switch, event, switch)
            return place._replace(due=due, overtime=(time <= t) & (t < later) & meets)

        place = place._replace(progress=place.progress._replace(steps=jnp.int64(0)))
        place = jax.lax.while_loop(unfinished, leg, place)
        now = place.progress
        report = self.algebra.prepared(functools.partial(self.equations.report, self.job.names))
        row = report(now.t, now.y, self._numbers(place))
        return place, jnp.where(now.status == OK, row, jnp.nan)

    def last(self, place: Place) -> Last:
        end, numbers = place.progress, self._numbers(place)
        rates = self.algebra.rates(*jax.lax.stop_gradient((end.t, end.y, numbers)))
        ending = jax.lax.stop_gradient(Ending(end.status, end.culprit, end.t, end.y, rates))
        amounts, values, _ = self.algebra.prepared(self.equations.placed)(end.y, numbers)
        return Last(amounts, values, place.touched, place.memory, ending)
