"""The time course of one set of numbers: steps, events and saves in turn."""

from collections.abc import Mapping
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


class Memory(NamedTuple):
    events: State
    tosses: Value | None  # how many ties between events have been drawn for


class Course(NamedTuple):
    saved: Value  # (names, times)
    amounts: Value
    values: Value
    memory: Memory
    ending: Ending


class _Place(NamedTuple):
    progress: Progress
    due: Value
    numbers: Numbers | None  # carried only if events can change them
    memory: Memory
    event: Value


def _toss(count: Value) -> tuple[Value, Value]:
    """A fixed sequence of uniforms: the method has no seed, yet SBML breaks ties at random."""
    return count + 1, jax.random.uniform(jax.random.key(count))


def first_memory(queue: EventQueue, scope: Scope) -> Memory:
    shuffles = any(event.shuffled for event in queue.events)
    return Memory(queue.start(scope), jnp.int64(0) if shuffles else None)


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


def follow(
    method: ODE,
    structure: Structure,
    names: tuple[str, ...],
    scalars: bool,
    inputs: tuple[Numbers, Value, Value, Memory | None],
    sensitive: bool,
) -> Course:
    """With `scalars`, the variables are a tuple. `sensitive` is for use under `jvp`."""
    given, times, t0, memory = inputs
    equations, queue = Equations.of(structure), EventQueue(structure, int(method.max_pending))
    lookout = Lookout(equations, queue.triggers, sensitive)
    extras: Mapping[str, Any] = given.extras
    courses = [extra for extra in extras.values() if isinstance(extra, Input)]

    def variables(numbers: Numbers) -> Any:
        y = equations.variables(numbers)
        return tuple(y) if scalars and not sensitive else y

    def make_scope(amounts: Value, values: Value, t: Value) -> Scope:
        return Scope(structure, amounts, values, extras, t)

    def numbers_at(place: _Place) -> Numbers:
        return given if place.numbers is None else place.numbers._replace(extras=extras)

    sizes = jnp.abs(equations.variables(given))
    smallest = jnp.min(jnp.where(sizes > 0, sizes, jnp.inf), initial=jnp.inf)
    stepper = Stepper(method, lookout, sensitive, times[-1] - t0, smallest)

    def settled(place: _Place) -> _Place:
        now, (events, tosses) = place.progress, place.memory
        amounts, values, _ = equations.placed(now.y, numbers_at(place))
        events, amounts, values, tosses, status, event = queue.settle(
            events, amounts, values, now.t, make_scope, tosses, toss=_toss
        )
        numbers, running = Numbers(amounts, values, {}), now.status == OK
        now = now._replace(y=variables(numbers), status=jnp.where(running, status, now.status))
        return _Place(now, place.due, numbers, Memory(events, tosses), event)

    def to_saved_time(place: _Place, time: Value) -> tuple[_Place, Value]:
        def is_due(place: _Place) -> Value:
            return place.due <= just_after(time)

        def unfinished(place: _Place) -> Value:
            return ((place.progress.t < time) | is_due(place)) & (place.progress.status == OK)

        def leg(place: _Place) -> _Place:
            stop, seen = jnp.where(is_due(place), place.due, time), queue.seen(place.memory.events)
            place = place._replace(
                progress=stepper.advance(place.progress, stop, numbers_at(place), seen)
            )
            place = settled(place) if queue.events else place
            scope = equations.scope(place.progress.t, place.progress.y, numbers_at(place))
            event, switch = (
                queue.next_time(place.memory.events, scope),
                lookout.next_stop(scope, courses),
            )
            return place._replace(due=jnp.where(event <= switch, event, switch))

        place = place._replace(progress=place.progress._replace(steps=jnp.int64(0)))
        place = jax.lax.while_loop(unfinished, leg, place)
        now = place.progress
        # Inputs are read at the time reached, which may be a rounding error past the saved one.
        row = _read(structure, names, equations.placed(now.y, numbers_at(place)), now.t)
        return place, jnp.where(now.status == OK, row, jnp.nan)

    y = variables(given)
    peaks = jax.lax.stop_gradient(jax.tree.map(jnp.abs, y))
    first = _Place(
        Progress(t0, y, 1e-6 * stepper.span, peaks, jnp.int64(0), jnp.int32(OK)),
        t0,
        given._replace(extras={}) if queue.events else None,
        memory or first_memory(queue, make_scope(given.amounts, given.values, t0)),
        jnp.int32(0),
    )
    last, saved = jax.lax.scan(to_saved_time, first, times)
    end, numbers = last.progress, numbers_at(last)
    y = jnp.asarray(end.y, float)
    ending = Ending(end.status, last.event, end.t, y, equations.rates(end.t, y, numbers))
    amounts, values, _ = equations.placed(y, numbers)
    return Course(saved.T, amounts, values, last.memory, jax.lax.stop_gradient(ending))
