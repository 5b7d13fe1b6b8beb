"""How chains are put away at the end of a run, and taken up again."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxsim.ensemble.event_memory import blank_shapes, carried_over, digest, event_layout
from jaxsim.ensemble.state import State
from jaxsim.errors import ModelError
from jaxsim.lockstep import Chain, Output, Scalar, for_range, select
from jaxsim.lockstep.random import Stream, stream_for
from jaxsim.methods.firing import DELAYS, Pending
from jaxsim.methods.method import Exact, Method
from jaxsim.methods.system import System
from jaxsim.network.functions import Value, array_module
from jaxsim.results.final import Final
from jaxsim.results.status import Status
from jaxsim.version import DRAWS_SINCE

Arrays = dict[str, Value]


class Resumed(NamedTuple):
    clock: Scalar  # the time of the last firing
    stream: Stream
    undisturbed: Scalar
    fault: Scalar
    pending: Pending | None


def read(system: System, chain: Chain, max_pending: int) -> Resumed:
    """In the kernel: what `inputs` gave."""
    clock, undisturbed, reseeded, failed = chain.buffer("resumed").read(0, 4)
    fresh = stream_for(chain.buffer("key").read(0, 2), chain.buffer("place")[1] + chain.number)
    kept = chain.buffer("resumed.stream").read(0, 4)
    stream = Stream(*(jnp.where(reseeded > 0, a ^ b, b) for a, b in zip(fresh, kept, strict=True)))
    fault = jnp.where(failed > 0, np.int32(Status.SOLVER_FAILED), np.int32(Status.OK))
    if not system.delayed:
        return Resumed(clock, stream, undisturbed > 0, fault, None)
    row = chain.buffer("resumed.pending")
    count = row[0].astype(np.int64)
    whole = (count <= max_pending) & (2 * count < row.width)
    count = jnp.where(whole, count, 0)
    for_range(0, count, lambda k, _: DELAYS.put(k, *row.read(1 + 2 * k, 2)))
    pending = Pending(count, jnp.where(count > 0, DELAYS.keys[0], np.inf), np.int64(max_pending))
    fault = jnp.where(whole, fault, np.int32(Status.TOO_MANY_PENDING))
    return Resumed(clock, stream, undisturbed > 0, fault, pending)


def read_events(chain: Chain, fresh: Any) -> Any:
    """The state of the events that was put away, if there is one."""
    flat, restored = ravel_pytree(fresh)
    present, *entries = chain.buffer("resumed.events").read(0, 1 + len(flat))
    return select(present > 0, restored(jnp.stack(entries).astype(flat.dtype)), fresh)


def write(system: System, chain: Chain, state: State) -> None:
    """In the kernel: fills in `outputs`."""
    position, structure = state.position, system.structure
    if system.tabled:
        system.for_each_species(position, lambda i, x, _: chain.buffer("final").write(i, [x]), None)
    else:
        chain.buffer("final").write(0, position.counts)
    values = system.values(state.setting)
    changed = [values[structure.param_index[name]] for name in structure.changing_params]
    chain.buffer("final").write(system.species_count, [*changed, position.now])
    chain.buffer("stream").write(0, position.stream)
    if structure.events:
        chain.buffer("events").write(0, [1.0, *ravel_pytree(state.events)[0]])
    if state.touched:
        chain.buffer("touched").write(0, state.touched)
    if system.delayed:
        row, count = chain.buffer("pending"), position.pending.count
        row[0] = count
        kept = jnp.minimum(count, (row.width - 1) >> 1)
        for_range(0, kept, lambda k, _: row.write(1 + 2 * k, [DELAYS.keys[k], DELAYS.items[k]]))


@functools.lru_cache(maxsize=64)
def _event_width(system: System) -> int:
    return 1 + sum(leaf.size for leaf in jax.tree.leaves(blank_shapes(system.queue)))


def outputs(system: System, pending_room: int) -> dict[str, Output]:
    structure = system.structure
    found = {
        "final": Output(system.species_count + len(structure.changing_params) + 1, np.float64),
        "stream": Output(4, np.uint32),
    }
    if structure.events:
        found["events"] = Output(_event_width(system), np.float64)
    if structure.changing_params:
        found["touched"] = Output(len(structure.changing_params), np.int8)
    if system.delayed:
        found["pending"] = Output(1 + 2 * pending_room, np.float64, zeroed=True)
    return found


@functools.lru_cache(maxsize=64)
def layout(system: System) -> tuple[tuple[str, str], ...]:
    """What the parts of a chain's memory must match for another run to use them."""
    structure = system.structure
    delayed = [
        (j, str(structure.reactions[j]._replace(constant=None, law=None))) for j in system.delayed
    ]
    whole = ("events", digest(structure.events)), ("pending", digest(delayed))
    return *whole, *event_layout(structure, system.event_slots)


@functools.lru_cache(maxsize=64)
def _signature(system: System, method: Method) -> int:
    """Tells apart the models and methods whose next firing outlasts a run; 0 for the rest."""
    if system.windowed or (isinstance(method, Exact) and not method.keeps_proposals(system)):
        return 0
    structure = system.structure
    parts = structure.reactions, structure.definitions, structure.events, method, DRAWS_SINCE
    return 1 + int(digest(*parts), 16)


def fingerprint(system: System, method: Method, values: Value, extras: Any) -> Value:
    """A hash of all that the next firing depends on besides the chain, for each row of `values`."""
    leaves = jax.tree.leaves(dict(extras))
    xp = array_module(values, *leaves)

    def hashed(numbers: Value, salt: int) -> Value:
        bits = (
            xp.ascontiguousarray(numbers).view(np.uint64) if xp is np else numbers.view(np.uint64)
        )
        weights = np.arange(salt, salt + bits.shape[-1], dtype=np.uint64) * np.uint64(
            0x9E3779B97F4A7C16
        )
        return ((bits ^ (bits >> np.uint64(31))) * (weights + np.uint64(1))).sum(-1, keepdims=True)

    steady = [name not in system.structure.changing_params for name in system.structure.params]
    total = hashed(xp.where(np.array(steady, bool), values, 0.0), 1)
    for place, leaf in enumerate(leaves, start=1):
        total = total + hashed(xp.ravel(xp.asarray(leaf)), place << 32)
    return total + np.uint64(_signature(system, method))


def _events_of(final: Final, system: System, values: Value) -> Value:
    """The input that `read_events` takes."""
    kept = final.memory.get("events")
    same = layout(system)[0] in final.layout
    # Events may read alike, but keep other things while pending.
    if kept is not None and same and kept.shape[-1] == _event_width(system):
        return kept.reshape(-1, final.n, kept.shape[-1])
    leaves = jax.tree.leaves(carried_over(final, system.queue, values))
    columns = [leaf.reshape(*leaf.shape[:2], -1) for leaf in leaves]
    return jnp.concatenate([jnp.ones_like(columns[0]), *columns], -1, dtype=float)


def inputs(
    system: System,
    method: Method,
    final: Final | None,
    t0: Value,
    key: Value,
    first_chain: Value,
    grid: Any,
    n: int,
    extras: Any,
) -> Arrays:
    """What `read` needs, for new chains or for those of `final`."""
    xp = array_module(t0, key, first_chain, grid.values, *jax.tree.leaves((final, dict(extras))))
    found = {
        "resumed": array_module(t0).stack([t0, 1.0, 1.0, 0.0]).reshape(1, 1, 4),
        "resumed.stream": np.zeros((1, 1, 4), np.uint32),
    }
    if system.structure.events:
        found["resumed.events"] = np.zeros((1, 1, _event_width(system)))
    if system.delayed:
        found["resumed.pending"] = np.zeros((1, 1, 1))
    if final is not None and system.structure.events:
        found["resumed.events"] = _events_of(final, system, grid.values)
    if final is None or "stream" not in final.memory:
        return found

    def rows(array: Value) -> Value:
        return array.reshape(max(1, int(np.prod(final.swept.shape))), final.n, array.shape[-1])

    memory = {name: rows(array) for name, array in final.memory.items()}
    if "pending" in memory and layout(system)[1] not in final.layout:
        raise ModelError(
            "The run left delayed reactions under way that this network does not have."
        )
    found |= {f"resumed.{name}": memory[name] for name in ("stream", "pending") if name in memory}
    # Copies of one chain must part ways, and so must a chain that is given another seed or number.
    copied = memory["stream"].shape[:2] != (len(grid.values), n)
    reseeded = (final.key != key).any() | (final.first_chain != first_chain) | copied
    same = memory["fingerprint"] == fingerprint(system, method, grid.values, extras)
    index = system.structure.param_index
    for place, name in enumerate(final.changing):
        if name in index:
            same = same & (rows(final.changed)[..., [place]] == grid.values[..., [index[name]]])
    undisturbed = same & ~reseeded & (_signature(system, method) != 0)
    clock = xp.where(undisturbed, memory["clock"], t0)
    columns = xp.broadcast_arrays(clock, undisturbed, reseeded, memory["status"])
    return found | {"resumed": xp.concatenate(columns, -1, dtype=float)}
