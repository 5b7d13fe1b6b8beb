"""Runs a program for many chains: eagerly in resumable launches, or as one launch under jit."""

import collections
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.errors import ModelError
from jaxsim.lockstep import choice, resources, sharded
from jaxsim.lockstep.batch import UNBOUNDED, Batch, task_for
from jaxsim.lockstep.engine import Arrays, Engine
from jaxsim.lockstep.program import ABORTED, MAX_CHAINS, Output, Program
from jaxsim.lockstep.unstable import custom_vmap, is_tracing, platform_of

Explain = Callable[[np.ndarray], NoReturn]
Progress = Callable[[float], None]

_FEW_CHAINS_SECONDS = 0.05  # after this long, a few chains are worth a kernel of their own


class Results(NamedTuple):
    arrays: dict[str, Any]
    engine: str


class _Order(NamedTuple):
    outputs: tuple[tuple[str, Output], ...]
    jobs: int
    rows: int
    most: int  # the rows that lanes are provided for

    def batch(self, engine: Engine) -> Batch:
        memory = resources.least_free_memory() // 4 if engine.task.program.scratch else UNBOUNDED
        workers = engine.workers_for(self.jobs * self.most, resources.local_device(), memory)
        return Batch(engine, self.outputs, self.jobs, self.rows, workers)

    def wastes_lanes(self, engine: Engine) -> bool:
        """Whether the chains are so few that a kernel with fewer lanes would be faster."""
        fewest, chains = engine.task.program.fewest_lanes, self.jobs * self.most
        return engine.lanes > fewest and chains <= 2 * fewest * engine.most_workers(None)


def run(
    program: Program,
    inputs: Arrays,
    outputs: Mapping[str, Output],
    jobs: int,
    chains: int,
    *,
    engine: str = "auto",
    explain: Explain | None = None,
    progress: Progress | None = None,
    part_of: int = 0,
) -> Results:
    """Runs `chains` chains of each of `jobs` jobs.

    An input has the shape (jobs or 1, chains or 1, width), and an output (jobs, chains, width), or
    (jobs, 1, width) if summed. If a chain gives the launch up, `explain` gets its report, and
    raises. `progress` gets the fraction done, now and then. If these are some of `part_of` chains,
    they get the lanes that all would, so that nothing more is compiled.
    """
    if engine not in choice.ENGINES:
        raise ModelError(f"engine must be 'auto', 'fused' or 'vmap', not {engine!r}.")
    if jobs * chains > MAX_CHAINS:
        raise ModelError(f"One call runs at most {MAX_CHAINS:.0e} chains.")
    devices = resources.devices()
    platform = platform_of(devices[0])
    fault = _self_test(platform) if engine == "auto" else None
    chosen = choice.choose(task_for(program, inputs, outputs), platform, engine, fault)
    order = _Order(tuple(outputs.items()), jobs, chains, max(chains, part_of))
    if is_tracing():
        traced = _traced(chosen, order, explain)
        return Results(traced(jax.tree.map(_without_gradient, dict(inputs))), chosen.name)
    if len(devices) == 1 and platform == "cpu" and chosen.name == "fused":
        arrays, report = _on_host(chosen, inputs, order, progress)
    else:
        arrays, report = _in_batches(chosen, inputs, order, devices, progress)
    if report is not None and explain:
        explain(report)
    return Results(arrays, chosen.name)


# By the hash of a task, the time that its few chains have spent in a kernel made for many.
_wasted: dict[int, float] = collections.defaultdict(float)


def _on_host(
    engine: Any, inputs: Arrays, order: _Order, progress: Progress | None
) -> tuple[dict[str, Any], np.ndarray | None]:
    """The CPU's kernel on NumPy's arrays: XLA would have to compile for each new shape."""
    few, total = order.wastes_lanes(engine), order.jobs * order.rows
    if few and _wasted[hash(engine.task)] >= _FEW_CHAINS_SECONDS:
        engine, few = choice.fused(engine.task, "cpu", narrow=True), False
    batch = order.batch(engine)
    inputs = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
    memory = batch.memory(np)
    began = time.perf_counter()

    def going() -> bool:
        if progress:
            taken = min(int(memory["counter"][0]), total)
            progress((taken - engine.standing(memory["registers"])[1]) / total)
        return not few or time.perf_counter() < began + _FEW_CHAINS_SECONDS

    engine.run({**engine.fixed(inputs, batch.sizes(inputs, 0)), **memory}, batch.workers, going)
    aborted = memory["counter"][0] >= ABORTED
    if not aborted and not engine.standing(memory["registers"])[0]:
        _wasted[hash(engine.task)] = _FEW_CHAINS_SECONDS
        return _on_host(engine, inputs, order, progress)
    if few and (took := time.perf_counter() - began) > _FEW_CHAINS_SECONDS / 10:
        _wasted[hash(engine.task)] += took / 2  # a series of such calls is worth it too
    return batch.results(memory), memory["report"] if aborted else None


def _in_batches(
    engine: Engine, inputs: Arrays, order: _Order, devices: Sequence[Any], progress: Progress | None
) -> tuple[dict[str, Any], np.ndarray | None]:
    """Through XLA: at once if the outputs fit the devices, else in turns into host memory."""
    own = {name: output for name, output in order.outputs if not output.summed}
    row_bytes = sum(x.shape[2] * x.dtype.itemsize for x in inputs.values() if x.shape[1] > 1)
    row_bytes += sum(output.width * np.dtype(output.dtype).itemsize for output in own.values())
    room = len(devices) * resources.least_free_memory() // 2
    length = min(order.rows, max(1, room // max(order.jobs * row_bytes, 1)))
    most = order.most if length == order.rows else length
    share = order._replace(rows=-(-length // len(devices)), most=-(-most // len(devices)))
    batch = share.batch(engine)
    if length == order.rows:
        return sharded.run(batch, inputs, range(length), devices, progress)
    gathered = {
        name: np.zeros((order.jobs, order.rows if name in own else 1, output.width), output.dtype)
        for name, output in order.outputs
    }
    for first in range(0, order.rows, length):
        rows = range(first, min(first + length, order.rows))
        part = {name: rows_of(array, rows) for name, array in inputs.items()}
        arrays, report = sharded.run(
            batch, part, rows, devices, share_of(progress, rows, order.rows)
        )
        if report is not None:
            return arrays, report
        for name in gathered:
            place = slice(rows.start, rows.stop) if name in own else slice(None)
            gathered[name][:, place] += np.asarray(arrays.pop(name))[:, : len(rows)]
    return gathered, None


def rows_of(array: Any, rows: range) -> Any:
    """An input for some of the chains."""
    return array[:, rows.start : rows.stop] if array.shape[1] > 1 else array


def share_of(progress: Progress | None, rows: range, total: int) -> Progress | None:
    """Reports the progress of some chains as that of all."""
    return progress and (lambda fraction: progress((rows.start + fraction * len(rows)) / total))


def _traced(engine: Engine, order: _Order, explain: Explain | None) -> Callable[[Arrays], Any]:
    jobs = order.jobs

    @custom_vmap
    def launch(inputs: Arrays) -> dict[str, Any]:
        few = order.wastes_lanes(engine)
        chosen: Any = choice.fused(engine.task, "cpu", narrow=True) if few else engine
        batch = order.batch(chosen)
        fixed = chosen.fixed(inputs, batch.sizes(inputs, UNBOUNDED))
        memory = chosen.launch(jax.tree.map(jnp.asarray, fixed), batch.memory(jnp), batch.workers)
        results = batch.results(memory)
        if explain is None:
            return results

        def fail(results: Arrays) -> Arrays:
            return jax.pure_callback(
                lambda report: explain(np.asarray(report)), results, memory["report"]
            )

        return lax.cond(memory["counter"][0] >= ABORTED, fail, lambda same: same, results)

    @launch.def_vmap
    def fold_into_jobs(size: int, batched: list[Arrays], inputs: Arrays) -> tuple[Any, Any]:
        def folded(array: Any, is_batched: bool) -> Any:
            if not is_batched and len(array) == 1:
                return array
            tail = array.shape[-2:]
            return jnp.broadcast_to(array, (size, jobs, *tail)).reshape(size * jobs, *tail)

        all_at_once = _traced(engine, order._replace(jobs=size * jobs), explain)
        results = all_at_once(jax.tree.map(folded, inputs, batched[0]))
        unfolded = {name: x.reshape(size, jobs, *x.shape[1:]) for name, x in results.items()}
        return unfolded, dict.fromkeys(unfolded, True)

    return launch


@jax.custom_jvp
def _refuse_gradient(array: Any) -> Any:
    return array


@_refuse_gradient.defjvp
def _(primals: Any, tangents: Any) -> NoReturn:
    raise ModelError(
        "A sampled path has no gradient: counts jump, so the answer would be a misleading 0. "
        "Differentiate an expectation instead: for a network, use js.expect or js.sensitivity."
    )


def _without_gradient(array: Any) -> Any:
    return _refuse_gradient(array) if array.dtype.kind == "f" else array


@functools.cache
def _self_test(platform: str) -> str | None:
    """What is wrong with fused kernels on this machine, if anything."""
    try:
        with jax.core.eval_context():
            outputs = {"roots": Output(1, np.float64, zeroed=True)}
            roots = run(choice.SelfTest(), {}, outputs, 1, 70, engine="fused").arrays["roots"]
            right = np.allclose(np.ravel(roots), np.sqrt(np.arange(70)), rtol=1e-12)
    except Exception as error:  # whatever it is, the other engine may still work
        return f"this machine ({error})"
    return None if right else "this machine (its self-test gave wrong values)"
