"""The time course of one set of numbers: steps, events and saves in turn."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.event_queue import EventQueue, State
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure
from jaxsim.network.switches import just_after
from jaxsim.ode.equations import Equations, Numbers
from jaxsim.ode.lookout import Lookout
from jaxsim.ode.method import ODE
from jaxsim.ode.status import OK, Ending
from jaxsim.ode.stepping import Progress, Stepper

# The moments at which triggers turn are found numerically, and their errors add up: one that turns
# this soon after a saved time, relative to it, counts as at it.
_OVERTIME = 1e-10


class Memory(NamedTuple):
    events: State
    tosses: Value | None  # how many ties between events have been drawn for


class Last(NamedTuple):
    amounts: Value
    values: Value
    memory: Memory
    ending: Ending


class Place(NamedTuple):
    progress: Progress
    due: Value
    numbers: Numbers | None  # carried only if events can change them
    memory: Memory
    event: Value
    overtime: Value  # a trigger is about to turn that counts as at the saved time


def _toss(count: Value) -> tuple[Value, Value]:
    """A fixed sequence of uniforms: the method has no seed, yet SBML breaks ties at random."""
    return count + 1, jax.random.uniform(jax.random.key(count))


def _read(structure: Structure, names: tuple[str, ...], numbers: Numbers, t: Value) -> Value:
    """Species, and long sums of them, are gathered, so that thousands compile as fast as a few."""
    index, scope = structure.species_index, Scope(structure, *numbers, t)
    totals = {name: structure.totals[name] for name in names if name in structure.totals}
    counted = [name for name in names if name in index]
    others = [name for name in names if name not in index]
    amounts = jnp.asarray(numbers.amounts)

    def value(name: str) -> Value:
        if len(totals.get(name, ())) < 10:
            return scope[name]
        places = np.array([index[part] for part in totals[name]])
        return amounts[places] @ np.array(list(totals[name].values()))

    gathered = amounts[np.array([index[name] for name in counted], int)]
    found = jnp.concatenate([gathered, jnp.array([value(name) for name in others], float)])
    position = {name: place for place, name in enumerate((*counted, *others))}
    return found[np.array([position[name] for name in names], int)]


class Course:
    """With `scalars`, the variables are a tuple. `sensitive` is for use under `jvp`."""

    def __init__(
        self,
        method: ODE,
        structure: Structure,
        given: Numbers,
        span: Value,
        scalars: bool = False,
        sensitive: bool = False,
    ) -> None:
        self.structure, self.given, self.scalars = structure, given, scalars
        self.equations = Equations.of(structure)
        self.queue = EventQueue(structure, int(method.max_pending))
        self.lookout = Lookout(self.equations, self.queue.triggers, given.extras, sensitive)
        sizes = jnp.abs(self.equations.variables(given))
        smallest = jnp.min(jnp.where(sizes > 0, sizes, jnp.inf), initial=jnp.inf)
        self.stepper = Stepper(method, self.lookout, sensitive, span, smallest)

    def _variables(self, numbers: Numbers) -> Any:
        y = self.equations.variables(numbers)
        return tuple(y) if self.scalars else y

    def _scope(self, amounts: Value, values: Value, t: Value) -> Scope:
        return Scope(self.structure, amounts, values, self.given.extras, t)

    def _numbers(self, place: Place) -> Numbers:
        if place.numbers is None:
            return self.given
        return place.numbers._replace(extras=self.given.extras)

    def blank_memory(self, t0: Value) -> Memory:
        shuffles = any(event.shuffled for event in self.queue.events)
        events = self.queue.start(self._scope(self.given.amounts, self.given.values, t0))
        return Memory(events, jnp.int64(0) if shuffles else None)

    def first(self, t0: Value, memory: Memory | None) -> Place:
        y = self._variables(self.given)
        peaks = jax.lax.stop_gradient(jax.tree.map(jnp.abs, y))
        progress = Progress(t0, y, 1e-6 * self.stepper.span, peaks, jnp.int64(0), jnp.int32(OK))
        numbers = self.given._replace(extras={}) if self.queue.events else None
        return Place(
            progress, t0, numbers, memory or self.blank_memory(t0), jnp.int32(0), jnp.asarray(False)
        )

    def _settled(self, place: Place) -> Place:
        now, (events, tosses) = place.progress, place.memory
        amounts, values, _ = self.equations.placed(now.y, self._numbers(place))
        events, amounts, values, tosses, status, event = self.queue.settle(
            events, amounts, values, now.t, self._scope, tosses, toss=_toss
        )
        numbers, status = Numbers(amounts, values, {}), jnp.where(now.status, now.status, status)
        now = now._replace(y=self._variables(numbers), status=status)
        return Place(now, place.due, numbers, Memory(events, tosses), event, place.overtime)

    def go_to(self, time: Value, place: Place, names: tuple[str, ...]) -> tuple[Place, Value]:
        """The place after everything up to a saved time, and the values of `names` there."""
        inputs = [extra for extra in self.given.extras.values() if isinstance(extra, Input)]

        later = time + _OVERTIME * jnp.abs(time)

        def is_due(place: Place) -> Value:
            return place.due <= jnp.where(place.overtime, later, just_after(time))

        def unfinished(place: Place) -> Value:
            more = (place.progress.t < time) | is_due(place) | place.overtime
            return more & (place.progress.status == OK)

        def leg(place: Place) -> Place:
            stop = jnp.where(is_due(place), place.due, jnp.where(place.overtime, later, time))
            seen = self.queue.seen(place.memory.events)
            progress = self.stepper.advance(place.progress, stop, self._numbers(place), seen)
            place = place._replace(progress=progress)
            place = self._settled(place) if self.queue.events else place
            t, y, numbers = place.progress.t, place.progress.y, self._numbers(place)
            scope = self.equations.scope(t, y, numbers)
            overtime = (time <= t) & (t < later) & self.lookout.about_to_meet(t, y, numbers, later)
            event = self.queue.next_time(place.memory.events, scope)
            switch = self.lookout.next_stop(scope, inputs)
            return place._replace(due=jnp.where(event <= switch, event, switch), overtime=overtime)

        place = place._replace(progress=place.progress._replace(steps=jnp.int64(0)))
        place = jax.lax.while_loop(unfinished, leg, place)
        now = place.progress
        row = _read(
            self.structure, names, self.equations.placed(now.y, self._numbers(place)), now.t
        )
        return place, jnp.where(now.status == OK, row, jnp.nan)

    def last(self, place: Place) -> Last:
        end, numbers = place.progress, self._numbers(place)
        y = jnp.asarray(end.y, float)
        ending = Ending(end.status, place.event, end.t, y, self.equations.rates(end.t, y, numbers))
        amounts, values, _ = self.equations.placed(y, numbers)
        return Last(amounts, values, place.memory, jax.lax.stop_gradient(ending))
