"""What chains remember of their events, handed on to a run with other events or another method."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network import Event
from jaxsim.network.event_queue import EventQueue, EventState, State
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.network.rates import Scope
from jaxsim.results.final import Final


def digest(*parts: Any) -> str:
    return f"{zlib.crc32(repr(parts).encode()):08x}"


def blank_shapes(queue: EventQueue) -> State:
    scope = Scope(queue.structure, (), np.ones(len(queue.structure.params)), {}, 0.0)
    return jax.eval_shape(lambda: queue.start(scope))


def _identity(event: Event) -> tuple[str, str]:
    """Of the whole event, and of its trigger alone."""
    return digest(vars(event)), digest(event.at, event.every, event.when)


@functools.lru_cache(maxsize=64)
def event_layout(structure: Any, slots: int) -> tuple[tuple[str, str], ...]:
    """For `Final.layout`: each event's identity, and the sizes of the arrays that it keeps."""
    sizes = (
        [str(leaf.size) for leaf in jax.tree.leaves(own)]
        for own in blank_shapes(EventQueue(structure, slots))
    )
    pairs = zip(structure.events, sizes, strict=True)
    return tuple(("event", " ".join([*_identity(event), *own])) for event, own in pairs)


def slots_in(final: Final | None) -> int:
    """The longest queue of a discrete method's events."""
    layout = final.layout if final is not None and "events" in final.memory else ()
    sizes = (size for kind, text in layout if kind == "event" for size in text.split()[2:])
    return max(map(int, sizes), default=0)


def _remembered(final: Final) -> list[tuple[list[str], list[Value]]]:
    """Each event's identity, and its arrays as (points, chains, size)."""
    found, leaves, entries = [], 0, 1
    for words in (text.split() for kind, text in final.layout if kind == "event"):
        arrays = []
        for size in map(int, words[2:]):
            if "events" in final.memory:
                array = final.memory["events"][..., entries : entries + size]
            else:  # the rate equations keep each apart
                array = final.memory[f"events.{leaves}"]
            arrays.append(array.reshape(-1, final.n, size))
            leaves, entries = leaves + 1, entries + size
        found.append((words[:2], arrays))
    return found


def _inherited(event: Event, arrays: list[Value]) -> list[Value]:
    """What an edited event keeps: when it was triggered, and when it is due."""
    if event.delay is not None and not event.values_at_trigger:
        return arrays[:2]
    if len(arrays) > 1 and not is_traced(arrays) and np.isfinite(arrays[1]).any():
        raise ModelError(
            f"{event!r} has the trigger of an event that the run left pending, and cannot take its "
            "place. Keep that event as it was until its delay is over."
        )
    return arrays[:1]


def carried_over(final: Final, queue: EventQueue, values: Value) -> State:
    """The state of the queue's events, with the leading axes (points, chains).

    An event goes on from the same one in the earlier run, or else from one that had its trigger
    and is now gone. So it does not run again at the time that it has just run. Others are new.
    """
    spare, matches = _remembered(final), {}
    for level in range(2):
        for place, event in enumerate(queue.events):
            alike = [k for k, own in enumerate(spare) if own[0][level] == _identity(event)[level]]
            if alike and place not in matches:
                arrays = spare.pop(alike[0])[1]
                matches[place] = _inherited(event, arrays) if level else arrays
    rows = np.broadcast_shapes(values.shape[:2], (int(np.prod(final.swept.shape)), final.n))

    def continued(place: int, fresh: EventState) -> EventState:
        leaves, shape = jax.tree.flatten(fresh)
        leaves = [jnp.broadcast_to(leaf, (*rows, *leaf.shape[2:])) for leaf in leaves]
        mark, *pending = matches.get(place, [leaves[0][..., None]])
        leaves[0] = jnp.broadcast_to(mark[..., 0], rows).astype(leaves[0].dtype)
        for number, old in enumerate(pending, start=1):  # methods differ in their room for these
            room = min(old.shape[-1], leaves[number].shape[-1])
            if number == 1 and not is_traced(old) and np.isfinite(old[..., room:]).any():
                raise ModelError(
                    f"{queue.events[place]!r} is pending more often than this method has room for."
                )
            leaves[number] = leaves[number].at[..., :room].set(old[..., :room])
        return jax.tree.unflatten(shape, leaves)

    def start(own: Value) -> State:
        return queue.start(Scope(queue.structure, (), own, {}, final.time))

    return tuple(map(continued, range(len(queue.events)), jax.vmap(jax.vmap(start))(values)))
