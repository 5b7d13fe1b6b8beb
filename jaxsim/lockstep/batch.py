"""The arrays of one launch, laid out as kernels expect them."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsim.lockstep.engine import Arrays, Engine
from jaxsim.lockstep.program import Output, Program, Task

UNBOUNDED = 1 << 62


def address(array: np.ndarray) -> int:
    """Of a contiguous array. `array.ctypes` is three times slower, so it is the second choice."""
    if array.size and array.flags.writeable:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    return array.ctypes.data


def task_for(program: Program, inputs: Arrays, outputs: Mapping[str, Output]) -> Task:
    arrays = [(name, "input", np.dtype(inputs[name].dtype)) for name in sorted(inputs)]
    arrays += [
        (name, "sum" if output.summed else "output", np.dtype(output.dtype))
        for name, output in sorted(outputs.items())
    ]
    return Task(program, tuple(arrays))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Batch:
    """`jobs` times `rows` chains on one device."""

    engine: Engine
    outputs: tuple[tuple[str, Output], ...]
    jobs: int
    rows: int
    workers: int

    def sizes(self, inputs: Arrays, budget: int, first: int = 0, rows: int | None = None) -> Any:
        """What the kernel takes at run time. `rows` may leave the last rows of each job unrun."""
        lanes = self.workers * self.engine.lanes
        turns = 4 if self.engine.task.program.has_short_chains else 256
        found = {
            "budget": budget,
            # Tickets are taken several at once, or short chains would queue for the counter.
            "chunk": min(max(self.jobs * self.rows // (turns * lanes), 1), 64),
            "jobs": self.jobs,
            "rows": self.rows if rows is None else rows,
            "first": first,
        }
        shapes = {name: array.shape for name, array in inputs.items()}
        for name, output in self.outputs:
            shapes[name] = self.jobs, 1 if output.summed else self.rows, output.width
        for name, (jobs, own_rows, width) in shapes.items():
            found[f"{name}.width"] = width
            found[f"{name}.row"] = width * (own_rows > 1)
            found[f"{name}.job"] = width * (self.rows if own_rows > 1 else 1) * (jobs > 1)
        return np.array([found[name] for name in self.engine.task.size_names], np.int64)

    def _shape(self, output: Output) -> tuple[int, int, int]:
        if output.summed:
            return self.engine.sum_copies(self.workers), self.jobs, output.width
        return self.jobs, self.rows, output.width

    def memory(self, xp: Any) -> Arrays:
        """A launch's first memory. With JAX, what need not be cleared is left as a shape."""
        blank = np.empty if xp is np else jax.ShapeDtypeStruct
        zeros = _aligned_zeros if xp is np else xp.zeros
        memory = jax.tree.map(
            lambda array: zeros(array.shape, array.dtype), _workspace(self.engine, self.workers)
        )
        for name, output in self.outputs:
            make = xp.zeros if output.summed or output.zeroed else blank
            memory[name] = make((math.prod(self._shape(output)),), output.dtype)
        return memory

    def results(self, memory: Arrays) -> dict[str, Any]:
        """Each output as (jobs, rows, width), or if summed as (jobs, 1, width)."""
        found = {}
        for name, output in self.outputs:
            array = memory[name].reshape(self._shape(output))
            found[name] = array.sum(0)[:, None] if output.summed else array
        return found


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On cache lines of their own, which vectors do not straddle and threads do not share."""
    size = math.prod(shape) * dtype.itemsize
    room = np.zeros(size + 128, np.uint8)
    start = -address(room) % 64
    return room[start : start + size].view(dtype).reshape(shape)


@functools.lru_cache(maxsize=128)
def _workspace(engine: Engine, workers: int) -> Arrays:
    return engine.workspace(workers)
