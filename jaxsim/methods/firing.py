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


class _Packed(NamedTuple):
    """Changes as a word for each reaction, so that picking a word picks 32 changes.

    Shifted to the top of a float64, a 2-bit field reads 2, -2 or 0.
    """

    words: list[np.uint64]
    fields: list[list[tuple[int, float]]]  # the species that each moves, and by what multiple


@functools.lru_cache(maxsize=32)
def _packed_changes(system: System) -> list[_Packed]:
    index = system.structure.species_index
    signs: dict[tuple[int, float], np.ndarray] = {}  # by species and size of change
    for j, step in enumerate(system.structure.reactions):
        for name, by in immediate_change(step).items():
            blank = np.zeros(system.reaction_count, int)
            signs.setdefault((index[name], abs(by)), blank)[j] = np.sign(by)
    # Species that always move together, such as a free and a bound promoter, share a field.
    fields: dict[tuple[int, ...], list[tuple[int, float]]] = {}
    for (species, size), own in sorted(signs.items()):
        if own.any():
            first = own[own.nonzero()[0][0]]
            fields.setdefault(tuple(first * own), []).append((species, first * size / 2))
    codes = np.array([0, 1, 3], np.uint64)[
        np.array([*fields], int).reshape(-1, system.reaction_count)
    ]
    codes <<= (62 - 2 * (np.arange(len(codes), dtype=np.uint64) % 32))[:, None]
    moved = [*fields.values()]
    return [
        _Packed(list(codes[k : k + 32].sum(0)), moved[k : k + 32]) for k in range(0, len(codes), 32)
    ]


def change_tables(system: System) -> dict[str, np.ndarray]:
    return {f"changes.{k}": np.array(own.words) for k, own in enumerate(_packed_changes(system))}


def _changed(system: System, counts: Any, reaction: Chosen, go: Scalar) -> tuple[Scalar, ...]:
    counts = list(counts)
    for k, (words, fields) in enumerate(_packed_changes(system)):
        looked_up = reaction.number is not None
        word = Buffer(f"changes.{k}")[reaction.number] if looked_up else reaction.pick(words)
        word = lax.select(go, word, np.uint64(0))
        for place, moved in enumerate(fields):
            bits = (word << np.uint64(2 * place)) & np.uint64(3 << 62)
            twice = lax.bitcast_convert_type(bits, np.float64)
            for species, half in moved:
                counts[species] = multiply_add(twice, np.float64(half), counts[species])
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
