"""The reference engine: a lane's code under `jax.vmap`, compiled by XLA."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep.engine import Arrays, Engine, allocated
from jaxsim.lockstep.lane import Lanes, Scalar, State, select
from jaxsim.lockstep.program import Task

_AXIS = "lanes"


class _MaskedLanes(Lanes):
    """Every lane runs every branch, and a mask says whose writes count."""

    burst = 16
    lone = False

    def __init__(self, task: Task, fixed: Arrays, memory: Arrays) -> None:
        self.task, self.fixed, self.memory = task, fixed, memory
        self.mask: Scalar = np.True_

    def size(self, name: str) -> Scalar:
        return self.fixed["sizes"][self.task.size_names.index(name)]

    def read(self, name: str, index: Scalar, count: int) -> list[Scalar]:
        return list(self.read_array(name, index, count))

    def read_array(self, name: str, index: Scalar, count: int) -> jax.Array:
        array = self.memory[name] if name in self.memory else self.fixed[name]
        if not array.size:
            return jnp.zeros(count, array.dtype)
        return array.at[index + np.arange(count)].get(mode="clip")

    def write(
        self, name: str, index: Scalar, stride: Scalar, values: Sequence[Scalar], add: bool
    ) -> None:
        array = self.memory[name]
        places = jnp.where(self.mask, index + stride * np.arange(len(values)), array.size)
        entries = jnp.stack([jnp.asarray(value).astype(array.dtype) for value in values])
        if self.task.buffers[name][0] != "scratch":
            # Gathered from all lanes, the update leaves the array unbatched and so uncopied.
            places, entries = lax.all_gather((places, entries), _AXIS)
        target = array.at[places]
        updated = target.add(entries, mode="drop") if add else target.set(entries, mode="drop")
        self.memory = {**self.memory, name: updated}

    def recall(self) -> Any:
        return self.memory["registers"]

    def keep(self, registers: Any, recalled: Any) -> None:
        self.memory = {**self.memory, "registers": select(self.mask, registers, recalled)}

    def take(self, amount: Scalar) -> Scalar:
        amounts = lax.all_gather(jnp.where(self.mask, amount, 0), _AXIS)
        after = self.memory["counter"] + jnp.cumsum(amounts)
        self.memory = {**self.memory, "counter": after[-1:]}
        return (after - amounts)[lax.axis_index(_AXIS)]

    def count(self, condition: Scalar) -> Scalar:
        running = jnp.asarray(self.mask & condition, np.int32)
        return lax.all_gather(running, _AXIS).sum(dtype=np.int32)

    def when(
        self, condition: Scalar, body: Callable[[State], State], state: State, rare: bool = False
    ) -> State:
        outer = self.mask
        self.mask = outer & condition
        changed = body(state)
        self.mask = outer
        return select(condition, changed, state)

    def loop(
        self, condition: Callable[[State], Scalar], body: Callable[[State], State], state: State
    ) -> State:
        def step(carry: tuple[State, Scalar]) -> tuple[State, Scalar]:
            state = self.when(carry[1], body, carry[0])
            return state, condition(state)

        return self.together(lambda c: self.count(c[1]) > 0, step, (state, condition(state)))[0]


@dataclasses.dataclass(frozen=True)
class VmapEngine(Engine):
    name = "vmap"
    first_budget = 16
    task: Task
    platform: str

    def most_workers(self, device: Any) -> int:
        return 512 if self.platform == "cpu" else 1 << 17

    def workers_for(self, chains: int, device: Any, memory: int) -> int:
        # A power of two, so that few shapes are ever compiled.
        return 1 << (super().workers_for(chains, device, memory) - 1).bit_length()

    def workspace(self, workers: int) -> Mapping[str, jax.ShapeDtypeStruct]:
        def blank() -> Any:
            arrays = {name: jnp.zeros(1, dtype) for name, (_, dtype) in self.task.buffers.items()}
            sizes = jnp.zeros(len(self.task.size_names), np.int64)
            lanes = _MaskedLanes(self.task, {"sizes": sizes}, arrays)
            with lanes.in_force():
                return self.task.blank_registers(lanes)

        registers = jax.eval_shape(jax.vmap(blank, axis_name=_AXIS, axis_size=workers))
        return {**super().workspace(workers), "registers": registers}

    def launch(self, fixed: Arrays, memory: Arrays, workers: int) -> Arrays:
        memory = allocated(memory)
        own = "registers", *self.task.program.scratch
        axes = {name: 0 if name in own else None for name in memory}

        def lane(memory: Arrays) -> Arrays:
            lanes = _MaskedLanes(self.task, fixed, memory)
            with lanes.in_force():
                self.task.run_lane()
            return lanes.memory

        return jax.vmap(lane, (axes,), axes, _AXIS)(memory)

    def standing(self, registers: Any) -> tuple[Scalar, Scalar]:
        return registers.retired.all(), registers.unfinished.sum()
