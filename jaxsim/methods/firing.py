"""What a reaction does when it fires."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep import Buffer, Scalar, samplers, when
from jaxsim.lockstep.elementary import multiply_add
from jaxsim.lockstep.heap import Heap
from jaxsim.methods.system import NUMBERS, Position, Setting, System, for_each_entry
from jaxsim.methods.tables import immediate_change
from jaxsim.results.status import Status

DELAYS = Heap("delays")  # keyed by the time each delayed reaction ends


class Pending(NamedTuple):
    count: Scalar
    due: Scalar
    room: Scalar


class Chosen(NamedTuple):
    """A reaction of an unrolled system: for each but the first, whether it is that one or later."""

    masks: tuple[Scalar, ...]
    number: Scalar = None  # if given, its changes are looked up in `change_tables`

    def pick(self, values: Sequence[Any]) -> Scalar:
        picked = previous = values[0]
        for mask, value in zip(self.masks, values[1:], strict=True):
            if not _same_constant(value, previous):
                picked = lax.select(mask, value, picked)
            previous = value
        return picked


def _same_constant(a: Any, b: Any) -> bool:
    return isinstance(a, np.generic) and isinstance(b, np.generic) and a == b


def index_of(reaction: Chosen | Scalar) -> Scalar:
    if isinstance(reaction, Chosen):
        if reaction.number is not None:
            return reaction.number
        return reaction.pick(list(np.arange(len(reaction.masks) + 1)))
    return reaction


def failing(position: Position, condition: Scalar, status: Status) -> Position:
    first = condition & (position.fault == Status.OK)
    return position._replace(fault=jnp.where(first, np.int32(status), position.fault))


@functools.lru_cache(maxsize=32)
def _packed_changes(system: System) -> list[tuple[list[np.uint64], list[tuple[int, float]]]]:
    """Every reaction's changes as words of 2-bit fields, one for each species and size of change.

    Shifted to the top of a float64, a field reads 2, -2 or 0. So picking a word picks 32 changes.
    """
    index = system.structure.species_index
    changes = [immediate_change(step) for step in system.structure.reactions]
    fields = sorted({(index[name], abs(by)) for own in changes for name, by in own.items() if by})
    packed = []
    for first in range(0, len(fields), 32):
        shift = {field: 62 - 2 * place for place, field in enumerate(fields[first : first + 32])}
        words = [
            sum(
                (1 if by > 0 else 3) << shift[index[name], abs(by)]
                for name, by in own.items()
                if (index[name], abs(by)) in shift
            )
            for own in changes
        ]
        packed.append((list(np.array(words, np.uint64)), list(shift)))
    return packed


def change_tables(system: System) -> dict[str, np.ndarray]:
    return {f"changes.{k}": np.array(words) for k, (words, _) in enumerate(_packed_changes(system))}


def _changed(system: System, counts: Any, reaction: Chosen, go: Scalar) -> tuple[Scalar, ...]:
    counts = list(counts)
    for k, (words, fields) in enumerate(_packed_changes(system)):
        looked_up = reaction.number is not None
        word = Buffer(f"changes.{k}")[reaction.number] if looked_up else reaction.pick(words)
        word = lax.select(go, word, np.uint64(0))
        for place, (species, size) in enumerate(fields):
            bits = (word << np.uint64(2 * place)) & np.uint64(3 << 62)
            twice = lax.bitcast_convert_type(bits, np.float64)
            counts[species] = multiply_add(twice, np.float64(size / 2), counts[species])
    return tuple(counts)


def change_by(j: Scalar, times: Scalar) -> None:
    """Applies reaction `j` of a tabled system a number of times."""
    for_each_entry("changes", j, lambda species, by, _: NUMBERS.add(species, [by * times]))


def fire(
    system: System, setting: Setting, position: Position, reaction: Chosen | Scalar, go: Scalar
) -> Position:
    """Where `go` holds, one firing at `position.now`."""
    before = position
    for j in (*system.delayed, *system.bursting):
        act = functools.partial(_delay if j in system.delayed else _burst, system, setting, j)
        position = when(go & (index_of(reaction) == j), act, position, rare=j in system.delayed)
    if isinstance(reaction, Chosen):
        position = position._replace(counts=_changed(system, position.counts, reaction, go))
    elif width := system.tables.width:  # no branch on the reaction, which could not be predicted
        weights = Buffer("padded.weight").read(width * reaction, width)
        for species, by in zip(
            Buffer("padded").read(width * reaction, width), weights, strict=True
        ):
            NUMBERS.add(species, [by * go])
    else:
        when(go, lambda _: change_by(reaction, 1.0), None)
    return position._replace(firings=before.firings + jnp.where(go, 1.0, 0.0))


def _added(system: System, position: Position, gains: Mapping[str, Scalar]) -> Position:
    counts, index = system.counts(position), system.structure.species_index
    changes = {index[name]: counts[index[name]] + gain for name, gain in gains.items()}
    return position._replace(counts=system.assigned(counts, changes))


def _burst(system: System, setting: Setting, j: int, position: Position) -> Position:
    scope = system.scope(position, setting)
    bursts = system.structure.reactions[j].bursts
    for name, mean in [(name, scope.number(mean)) for name, mean in bursts]:
        stream, size = samplers.geometric(position.stream, jnp.asarray(mean, float))
        position = failing(position._replace(stream=stream), ~(size < np.inf), Status.BAD_COUNT)
        position = _added(system, position, {name: size})
    return position


def _delay(system: System, setting: Setting, j: int, position: Position) -> Position:
    formula: Any = system.structure.reactions[j].delay
    delay = jnp.asarray(system.scope(position, setting).number(formula))
    position = failing(position, ~(delay >= 0), Status.BAD_DELAY)
    position = failing(
        position, position.pending.count >= position.pending.room, Status.TOO_MANY_PENDING
    )

    def push(pending: Pending) -> Pending:
        DELAYS.rise(pending.count, position.now + delay, np.int64(j))
        return Pending(pending.count + 1, DELAYS.keys[0], pending.room)

    return position._replace(pending=when(position.fault == Status.OK, push, position.pending))


def arrive(system: System, setting: Setting, position: Position) -> Position:
    """Ends the delayed reaction that is due first."""
    finished, left = DELAYS.items[0], position.pending.count - 1
    DELAYS.sink(np.int64(0), DELAYS.keys[left], DELAYS.items[left], left)
    due = jnp.where(left > 0, DELAYS.keys[0], np.inf)
    position = position._replace(pending=position.pending._replace(count=left, due=due))

    def gain(j: int, position: Position) -> Position:
        change = system.structure.reactions[j].change()
        position = _burst(system, setting, j, position)
        return _added(system, position, {name: by for name, by in change.items() if by > 0})

    for j in system.delayed:
        position = when(finished == j, functools.partial(gain, j), position)
    return position


def is_special(j: Scalar) -> Scalar:
    """Whether a reaction of a tabled system has a delay or a burst, and so fires one at a time."""
    return Buffer("special")[j] != 0
