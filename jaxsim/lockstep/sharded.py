"""Launches through XLA until all chains are done, with an equal share of them on each device."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsim.lockstep.batch import Batch
from jaxsim.lockstep.engine import Arrays, Engine, allocated
from jaxsim.lockstep.program import ABORTED
from jaxsim.lockstep.unstable import gather_from_processes

_AXIS = "devices"
_LAUNCH_SECONDS = 0.25
_BY_DEVICE, _BY_ROW, _SHARED = PartitionSpec(_AXIS), PartitionSpec(None, _AXIS), PartitionSpec()


@functools.lru_cache(maxsize=64)
def _launcher(
    engine: Engine, workers: int, mesh: Mesh, own: frozenset[str], names: frozenset[str]
) -> Any:
    """A function from sizes, inputs and memory to new memory and how things stand."""

    def launch(sizes: Any, inputs: Arrays, memory: Arrays) -> tuple[Arrays, Any]:
        fixed = jax.tree.map(jnp.asarray, engine.fixed(inputs, sizes[0]))
        memory = engine.launch(fixed, memory, workers)
        retired, unfinished = engine.standing(memory["registers"])
        counter, size = (
            memory["counter"][0],
            dict(zip(engine.task.size_names, sizes[0], strict=True)),
        )
        done = jnp.minimum(counter, size["jobs"] * size["rows"]) - unfinished
        standing = jnp.stack([~retired, counter >= ABORTED, done])
        return memory, standing if mesh.size == 1 else lax.psum(standing, _AXIS)

    specs = _BY_DEVICE, {name: _BY_ROW if name in own else _SHARED for name in names}, _BY_DEVICE
    return jax.jit(_on(mesh, launch, specs, (_BY_DEVICE, _SHARED)), donate_argnums=2)


@functools.lru_cache(maxsize=64)
def _allocator(batch: Batch, mesh: Mesh) -> Any:
    return jax.jit(_on(mesh, lambda: allocated(batch.memory(jnp)), (), _BY_DEVICE))


@functools.lru_cache(maxsize=64)
def _collector(batch: Batch, mesh: Mesh) -> Any:
    sums = {name for name, output in batch.outputs if output.summed}

    def collect(memory: Arrays) -> Arrays:
        results = batch.results(memory)
        return results | {name: lax.psum(results[name], _AXIS) for name in sums if mesh.size > 1}

    specs = {name: _SHARED if name in sums else _BY_ROW for name, _ in batch.outputs}
    # Reshaping a donated array is free.
    return jax.jit(_on(mesh, collect, (_BY_DEVICE,), specs), donate_argnums=() if sums else 0)


def _on(mesh: Mesh, function: Any, in_specs: Any, out_specs: Any) -> Any:
    if mesh.size == 1:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def run(
    batch: Batch,
    inputs: Arrays,
    rows: range,
    devices: Sequence[Any],
    progress: Callable[[float], None] | None,
) -> tuple[dict[str, Any], np.ndarray | None]:
    """The outputs, and the report of a chain that gave up. `batch` is one device's share."""
    chains = len(rows)
    mesh = Mesh(np.array(devices), (_AXIS,))
    own = frozenset(name for name, array in inputs.items() if array.shape[1] > 1)
    padding = (0, 0), (0, batch.rows * mesh.size - chains), (0, 0)

    def place(array: Any, spec: PartitionSpec) -> Any:
        if spec == _BY_ROW and padding[1][1]:
            array = np.pad(array, padding)
        if mesh.size == 1:
            return array
        array = np.asarray(array)
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    firsts = range(0, batch.rows * mesh.size, batch.rows)
    shares = [(rows.start + first, min(max(chains - first, 0), batch.rows)) for first in firsts]
    sizes = np.stack([batch.sizes(inputs, batch.engine.first_budget, *share) for share in shares])
    placed = {name: place(x, _BY_ROW if name in own else _SHARED) for name, x in inputs.items()}
    launch, memory = (
        _launcher(batch.engine, batch.workers, mesh, own, frozenset(inputs)),
        _allocator(batch, mesh)(),
    )
    while True:
        began = time.perf_counter()
        memory, standing = launch(place(sizes.copy(), _BY_DEVICE), placed, memory)
        running, aborted, done = np.asarray(standing)
        if aborted or not running:
            break
        speedup = np.clip(_LAUNCH_SECONDS / (time.perf_counter() - began), 0.5, 4.0)
        sizes[:, 0] = max(1, sizes[0, 0] * speedup)
        if progress:
            progress(min(done / (batch.jobs * chains), 1.0))
    if aborted:
        reports = _whole(memory["report"]).reshape(mesh.size, -1)
        return {}, reports[np.argmax(_whole(memory["counter"]))]
    outputs = {name: memory[name] for name, _ in batch.outputs}
    if mesh.size == 1 and batch.engine.platform == "cpu":
        return batch.results(jax.tree.map(np.asarray, outputs)), None
    results = _collector(batch, mesh)(outputs)
    if mesh.size > 1:
        results = {name: _whole(array)[:, :chains] for name, array in results.items()}
    return results, None


def _whole(array: jax.Array) -> np.ndarray:
    local = array.is_fully_addressable or array.is_fully_replicated
    return np.asarray(array if local else gather_from_processes(array))
