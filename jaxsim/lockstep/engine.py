"""What the two engines have in common."""

import abc
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsim.lockstep.lane import Scalar
from jaxsim.lockstep.program import Task

Arrays = Mapping[str, Any]


def allocated(memory: Arrays) -> dict[str, Any]:
    """Memory with zeros for the arrays that were left as shapes."""

    def filled(array: Any) -> Any:
        is_shape = isinstance(array, jax.ShapeDtypeStruct)
        return jax.numpy.zeros(array.shape, array.dtype) if is_shape else array

    return jax.tree.map(filled, dict(memory))


class Engine(abc.ABC):
    """Runs a task's lanes, `lanes` to a worker, for one launch at a time."""

    name: str
    task: Task
    platform: str
    first_budget: int  # rounds in a launch, before any has been timed
    lanes = 1

    @abc.abstractmethod
    def most_workers(self, device: Any) -> int: ...

    def workers_for(self, chains: int, device: Any, memory: int) -> int:
        """Enough workers for the chains, within the device and `memory` bytes of scratch."""
        scratch = self.task.program.scratch.values()
        each = self.lanes * sum(size * np.dtype(dtype).itemsize for size, dtype in scratch)
        return max(
            1, min(-(-chains // self.lanes), self.most_workers(device), memory // (each + 1))
        )

    def sum_copies(self, workers: int) -> int:
        """How many copies of a summed output the workers add to."""
        return 1

    def workspace(self, workers: int) -> Mapping[str, jax.ShapeDtypeStruct]:
        """The arrays that lanes keep between launches, all zero at first."""
        scratch = {
            name: jax.ShapeDtypeStruct((workers, size * self.lanes), dtype)
            for name, (size, dtype) in self.task.program.scratch.items()
        }
        return {
            **scratch,
            "counter": jax.ShapeDtypeStruct((1,), np.int64),
            "report": jax.ShapeDtypeStruct((self.task.program.report_width,), np.float64),
        }

    def fixed(self, inputs: Arrays, sizes: Any) -> Arrays:
        """The arrays that a launch only reads, all flat."""
        flat = {name: array.reshape(-1) for name, array in inputs.items()}
        return {"sizes": sizes, **flat, **self.task.program.tables}

    @abc.abstractmethod
    def launch(self, fixed: Arrays, memory: Arrays, workers: int) -> Arrays:
        """One launch, in JAX. A shape in place of an array in `memory` asks for a new one."""

    @abc.abstractmethod
    def standing(self, registers: Any) -> tuple[Scalar, Scalar]:
        """Whether all lanes have retired, and how many chains they hold unfinished."""
