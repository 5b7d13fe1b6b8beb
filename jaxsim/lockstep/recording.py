"""Traces a lane's code for the fused engine, with its memory accesses as primitives."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep.builder import Unsupported
from jaxsim.lockstep.lane import Lanes, Scalar, State
from jaxsim.lockstep.program import Task
from jaxsim.lockstep.unstable import Jaxpr, Primitive

_LONGEST_ARRAY = 1024
_HISTORY_BYTES = 1 << 17  # of a thread's stack
_TOKEN = np.dtype(np.int8)


def _primitive(name: str) -> Callable[..., list[Scalar]]:
    primitive = Primitive(f"lane_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda *_, results, **__: [jax.core.ShapedArray((), dtype) for dtype in results]
    )
    return primitive.bind


PRIMITIVES = "size", "read", "write", "recall", "keep", "take", "count", "note", "noted"
_size, _read, _write, _recall, _keep, _take, _count, _note, _noted = map(_primitive, PRIMITIVES)
_rare = _primitive("rare")  # only marks a branch, and is never lowered


def _cells(leaf: Any) -> list[Scalar]:
    return list(leaf.ravel()) if leaf.ndim else [leaf]


def _assembled(cells: Iterator[Scalar], like: Any) -> Any:
    own = [next(cells) for _ in range(like.size)]
    return jnp.array(own, like.dtype).reshape(like.shape) if like.ndim else own[0]


class _RecordingLanes(Lanes):
    """Leaves each access in the jaxpr as a primitive, and masks to the compiler."""

    is_ahead = False

    def __init__(self, task: Task, width: int) -> None:
        self.task, self.width, self.lone, self.memory = task, width, width == 1, _TOKEN.type(0)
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
        assert not self.is_ahead, f"a step that may be taken back writes to {name!r}"
        (self.memory,) = _write(
            self.memory, index, stride, *values, name=name, add=add, results=(_TOKEN,)
        )

    def recall(self) -> Any:
        cells = iter(_recall(self.memory, results=self.dtypes))
        return jax.tree.unflatten(self.tree, (_assembled(cells, blank) for blank in self.blanks))

    def keep(self, registers: Any, recalled: Any) -> None:
        cells: dict[int, Scalar] = {}
        leaves = jax.tree.leaves(registers), jax.tree.leaves(recalled)
        for new, old, blank, first in zip(*leaves, self.blanks, self.first_slots, strict=False):
            if new is not old:
                new = lax.convert_element_type(new, blank.dtype)
                cells |= enumerate(_cells(new), start=first)
        (self.memory,) = _keep(self.memory, *cells.values(), slots=tuple(cells), results=(_TOKEN,))

    def take(self, amount: Scalar) -> Scalar:
        self.memory, ticket = _take(self.memory, amount, results=(_TOKEN, np.dtype(np.int64)))
        return ticket

    def count(self, condition: Scalar) -> Scalar:
        return _count(self.memory, condition, results=(np.dtype(np.int32),))[0]

    def history_length(self, state: Any) -> int:
        row_bytes = self.width * sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        return 0 if self.lone else _HISTORY_BYTES // row_bytes

    def run_ahead(
        self, step: Callable[[Scalar, State], State], state: State, steps: Scalar, most: int
    ) -> Callable[[Scalar], State]:
        leaves, tree = jax.tree.flatten(state)
        changing: list[int] = []  # which leaves; the rest are not written down

        def note(k: Scalar, leaves: list[Any]) -> None:
            cells = [cell for place in changing for cell in _cells(leaves[place])]
            (self.memory,) = _note(self.memory, k, *cells, rows=most + 1, results=(_TOKEN,))

        def take(carry: tuple[Scalar, list[Any]]) -> tuple[Scalar, list[Any]]:
            k, old = carry
            new = jax.tree.leaves(step(k, jax.tree.unflatten(tree, old)))
            changing[:] = [place for place, leaf in enumerate(new) if leaf is not old[place]]
            note(k + 1, new)
            return k + 1, new

        self.is_ahead = True
        _, end = self.together(lambda carry: carry[0] < steps, take, (np.int64(0), leaves))
        self.is_ahead = False
        note(
            np.int64(0),
            [lax.convert_element_type(a, b.dtype) for a, b in zip(leaves, end, strict=True)],
        )
        dtypes = tuple(end[place].dtype for place in changing for _ in range(end[place].size))

        def after(k: Scalar) -> State:
            cells = iter(_noted(self.memory, k, results=dtypes))
            noted = {place: _assembled(cells, end[place]) for place in changing}
            return jax.tree.unflatten(
                tree, (noted.get(place, leaf) for place, leaf in enumerate(leaves))
            )

        return after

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
def trace(task: Task, width: int) -> tuple[Jaxpr, tuple[np.dtype, ...]]:
    """A lane's jaxpr, which returns only a token, and the types of its registers."""
    lanes = _RecordingLanes(task, width)

    def run() -> Any:
        task.run_lane()
        return lanes.memory

    with lanes.in_force():
        return jax.make_jaxpr(run)(), lanes.dtypes
