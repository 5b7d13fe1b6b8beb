"""Traces a lane's code for the fused engine, with its memory accesses as primitives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep.builder import (
    Unsupported,
)
from jaxsim.lockstep.lane import Lanes, Scalar, State
from jaxsim.lockstep.program import Task
from jaxsim.lockstep.unstable import Jaxpr, Primitive

_LONGEST_ARRAY = 1024
_TOKEN = np.dtype(np.int8)


def _primitive(name: str) -> Callable[..., list[Scalar]]:
    primitive = Primitive(f"lane_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda *_, results, **__: [jax.core.ShapedArray((), dtype) for dtype in results]
    )
    return primitive.bind


PRIMITIVES = "size", "read", "write", "recall", "keep", "take", "count"
_size, _read, _write, _recall, _keep, _take, _count = map(_primitive, PRIMITIVES)
_rare = _primitive("rare")  # only marks a branch, and is never lowered


class _RecordingLanes(Lanes):
    """Leaves each access in the jaxpr as a primitive, and masks to the compiler."""

    branches = True

    def __init__(self, task: Task, lone: bool) -> None:
        self.task, self.lone, self.memory = task, lone, _TOKEN.type(0)
        with self.in_force():
            self.blanks, self.tree = jax.tree.flatten(task.blank_registers(self))
        self.dtypes = tuple(blank.dtype for blank in self.blanks for _ in range(blank.size))
        self.first_slots = np.cumsum([0, *(blank.size for blank in self.blanks)]).tolist()

    @property
    def burst(self) -> Scalar:  # type: ignore[override]
        return _size(name="burst", results=(np.dtype(np.int32),))[0]

    def size(self, name: str) -> Scalar:
        return _size(name=name, results=(np.dtype(np.int64),))[0]

    def read(self, name: str, index: Scalar, count: int) -> list[Scalar]:
        kind, dtype = self.task.buffers[name]
        return _read(self.memory, index, name=name, own=kind == "scratch", results=(dtype,) * count)

    def read_array(self, name: str, index: Scalar, count: int) -> jax.Array:
        if count > _LONGEST_ARRAY:
            raise Unsupported(f"an array of {count:,} numbers (its limit is {_LONGEST_ARRAY:,})")
        return jnp.stack(self.read(name, index, count))

    def write(
        self, name: str, index: Scalar, stride: Scalar, values: Sequence[Scalar], add: bool
    ) -> None:
        (self.memory,) = _write(
            self.memory, index, stride, *values, name=name, add=add, results=(_TOKEN,)
        )

    def recall(self) -> Any:
        cells = _recall(self.memory, results=self.dtypes)
        return jax.tree.unflatten(
            self.tree,
            (
                jnp.array(cells[first : first + blank.size], blank.dtype).reshape(blank.shape)
                if blank.ndim
                else cells[first]
                for blank, first in zip(self.blanks, self.first_slots, strict=False)
            ),
        )

    def keep(self, registers: Any, recalled: Any) -> None:
        cells: dict[int, Scalar] = {}
        leaves = jax.tree.leaves(registers), jax.tree.leaves(recalled)
        for new, old, blank, first in zip(*leaves, self.blanks, self.first_slots, strict=False):
            if new is not old:
                new = lax.convert_element_type(new, blank.dtype)
                cells |= enumerate(new.ravel() if blank.ndim else [new], start=first)
        (self.memory,) = _keep(self.memory, *cells.values(), slots=tuple(cells), results=(_TOKEN,))

    def take(self, amount: Scalar) -> Scalar:
        self.memory, ticket = _take(self.memory, amount, results=(_TOKEN, np.dtype(np.int64)))
        return ticket

    def count(self, condition: Scalar) -> Scalar:
        return _count(self.memory, condition, results=(np.dtype(np.int32),))[0]

    def when(
        self, condition: Scalar, body: Callable[[State], State], state: State, rare: bool
    ) -> State:
        def marked(carry: Any) -> Any:
            if rare:
                _rare(results=(_TOKEN,))
            return self.threaded(body)(carry)

        state, self.memory = lax.cond(condition, marked, lambda same: same, (state, self.memory))
        return state


@functools.lru_cache(maxsize=16)
def trace(task: Task, lone: bool) -> tuple[Jaxpr, tuple[np.dtype, ...]]:
    """A lane's jaxpr, which returns only a token, and the types of its registers."""
    lanes = _RecordingLanes(task, lone)

    def run() -> Any:
        task.run_lane()
        return lanes.memory

    with lanes.in_force():
        return jax.make_jaxpr(run)(), lanes.dtypes
