"""What the code for one lane can do beyond plain JAX: use memory, and branch around it.

Memory is updated in place and never passes through `lax.cond` or `lax.while_loop`, which under
vmap would copy it. Code that writes memory therefore branches with `when` and `loop`.
"""

import abc
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Scalar = Any  # one number, usually traced
State = TypeVar("State")


class Lanes(abc.ABC):
    """An engine's side of the bargain, in force while a lane's code is traced."""

    memory: Any  # threaded through branches and loops, to keep accesses in order
    burst: int  # the most steps that `until_stalled` takes
    lone: bool  # whether a lane has no others to keep in step with

    @abc.abstractmethod
    def size(self, name: str) -> Scalar:
        """A whole number that is fixed for a launch."""

    @abc.abstractmethod
    def read(self, name: str, index: Scalar, count: int) -> list[Scalar]: ...

    @abc.abstractmethod
    def read_array(self, name: str, index: Scalar, count: int) -> jax.Array: ...

    @abc.abstractmethod
    def write(
        self, name: str, index: Scalar, stride: Scalar, values: Sequence[Scalar], add: bool
    ) -> None: ...

    @abc.abstractmethod
    def recall(self) -> Any:
        """The lane's registers: a pytree that lasts from launch to launch."""

    @abc.abstractmethod
    def keep(self, registers: Any, recalled: Any) -> None:
        """Stores the leaves of `registers` that are not those of `recalled`."""

    @abc.abstractmethod
    def take(self, amount: Scalar) -> Scalar:
        """Advances the counter that all lanes share, and returns where it stood."""

    @abc.abstractmethod
    def count(self, condition: Scalar) -> Scalar:
        """How many of the running lanes meet a condition: the same number in each."""

    @abc.abstractmethod
    def when(
        self, condition: Scalar, body: Callable[[State], State], state: State, rare: bool
    ) -> State: ...

    def loop(
        self, condition: Callable[[State], Scalar], body: Callable[[State], State], state: State
    ) -> State:
        return self.together(condition, body, state)

    def together(
        self, condition: Callable[[State], Scalar], body: Callable[[State], State], state: State
    ) -> State:
        """`loop`, for a condition that is the same in every lane and so needs no masks."""
        test = self.threaded(condition)
        state, self.memory = lax.while_loop(
            lambda carry: test(carry)[0], self.threaded(body), (state, self.memory)
        )
        return state

    def history_length(self, state: Any) -> int:
        """How many steps of this state `run_ahead` has room for. Only a CPU's vectors have any."""
        return 0

    def run_ahead(
        self, step: Callable[[Scalar, State], State], state: State, steps: Scalar, most: int
    ) -> Callable[[Scalar], State]:
        """Takes `step(k, state)` for each k below `steps`, in all lanes and with no masks.

        `steps` is the same in all lanes, and `most` at most. Returns a function from k to the state
        after k steps. Where k differs between lanes, call that under `when(..., rare=True)`. A step
        must write no memory.
        """
        raise NotImplementedError

    def threaded(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`function`, taking and returning memory beside its state."""

        def run(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            outer = self.memory
            state, self.memory = carry
            result = function(state), self.memory
            self.memory = outer
            return result

        return run

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[Lanes] = contextvars.ContextVar("lanes")
current = _current.get


def select(condition: Scalar, chosen: State, otherwise: State) -> State:
    """`jnp.where` over pytrees."""
    if isinstance(condition, bool | np.bool_):
        return chosen if condition else otherwise

    def pick(a: Scalar, b: Scalar) -> Scalar:
        return b if a is b else jnp.where(condition, a, b)

    return jax.tree.map(pick, chosen, otherwise)


def when(
    condition: Scalar, body: Callable[[State], State], state: State, rare: bool = False
) -> State:
    """`body(state)` where the condition holds, and `state` elsewhere.

    If it is `rare` for several lanes to meet it at once, each is seen to in turn by scalar code.
    """
    if isinstance(condition, bool | np.bool_):
        return body(state) if condition else state
    lanes = _current.get(None)
    if lanes is None:
        return lax.cond(condition, body, lambda same: same, state)
    return lanes.when(condition, body, state, rare)


def only_if(condition: Scalar, action: Callable[[], Any], rare: bool = False) -> None:
    """`when`, for an action that does nothing but write memory."""

    def body(nothing: None) -> None:
        action()

    when(condition, body, None, rare)


def loop(
    condition: Callable[[State], Scalar], body: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop`, for a body that may write memory."""
    lanes = _current.get(None)
    return (lax.while_loop if lanes is None else lanes.loop)(condition, body, state)


def for_range(
    start: Scalar, stop: Scalar, body: Callable[[Scalar, State], State], state: Any = None
) -> State:
    """`lax.fori_loop`, for a body that may write memory."""
    return loop(
        lambda carry: carry[0] < stop,
        lambda carry: (carry[0] + 1, body(*carry)),
        (as_index(start), state),
    )[1]


def until_stalled(
    step: Callable[[State], tuple[State, Scalar]], state: State, most: int
) -> tuple[State, Scalar]:
    """Repeats `state, moving = step(state)` until a pause is worth it, or `most` times.

    A lane that has stopped moving takes its steps in vain, and they must leave its state alone.
    Seeing to such lanes costs the others about a step: they pause once that much is wasted.
    """
    lanes = current()
    patience, steps = lanes.count(np.True_), jnp.minimum(lanes.burst, np.int32(most))

    def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, _, taken, wasted = carry
        state, moving = step(state)
        return state, moving, taken + 1, wasted + lanes.count(~moving)

    start = state, np.True_, np.int32(0), np.int32(0)
    return lanes.together(lambda c: (c[2] < steps) & (c[3] < patience), body, start)[:2]


def as_index(value: Scalar) -> Scalar:
    if isinstance(value, int | np.integer):
        return np.int64(value)
    return lax.convert_element_type(value, np.int64)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A stretch of memory. Indices are not checked, and a stored value takes the buffer's type."""

    name: str
    start: Scalar = 0

    def _at(self, index: Scalar) -> Scalar:
        index = as_index(index)
        return index if isinstance(self.start, int) and not self.start else self.start + index

    def __getitem__(self, index: Scalar) -> Scalar:
        return self.read(index, 1)[0]

    def __setitem__(self, index: Scalar, value: Scalar) -> None:
        self.write(index, [value])

    def read(self, index: Scalar, count: int) -> list[Scalar]:
        return current().read(self.name, self._at(index), count) if count else []

    def read_array(self, index: Scalar, count: int) -> jax.Array:
        return current().read_array(self.name, self._at(index), count) if count else jnp.zeros(0)

    def write(self, index: Scalar, values: Sequence[Scalar], stride: Scalar = 1) -> None:
        if len(values):
            current().write(self.name, self._at(index), as_index(stride), values, add=False)

    def add(self, index: Scalar, values: Sequence[Scalar], stride: Scalar = 1) -> None:
        if len(values):
            current().write(self.name, self._at(index), as_index(stride), values, add=True)

    @property
    def width(self) -> Scalar:
        """The length of one chain's row of an input or output."""
        return current().size(f"{self.name}.width")
