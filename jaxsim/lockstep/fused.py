"""The fused engine, as far as it is the same on a CPU and a GPU."""

import abc
from collections.abc import Mapping
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np

from jaxsim.lockstep.engine import Arrays, Engine
from jaxsim.lockstep.kernel import Kernel, argument_names
from jaxsim.lockstep.lane import Scalar
from jaxsim.lockstep.llvm_code import parsed
from jaxsim.lockstep.program import Task
from jaxsim.lockstep.unstable import buffer_callback

# The code arrives vectorised and inlined, so higher levels only take longer.
_OPTIMISATION_LEVEL = 1


class FusedEngine(Engine):
    name = "fused"

    def __init__(self, task: Task, lanes: int, machine: llvm.TargetMachine) -> None:
        self.task, self.lanes = task, lanes
        self.arguments = argument_names(task)
        kernel = Kernel(task, lanes, gpu=self.platform == "cuda")
        self.slots = kernel.slots
        self.instructions = sum(len(block.instructions) for block in kernel.b.function.blocks)
        self.module = parsed(kernel.module, machine)
        options = llvm.create_pipeline_tuning_options(speed_level=_OPTIMISATION_LEVEL)
        options.loop_unrolling, options.slp_vectorization = False, True
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(self.module, passes)

    def workspace(self, workers: int) -> Mapping[str, jax.ShapeDtypeStruct]:
        registers = jax.ShapeDtypeStruct((workers, self.slots, self.lanes), np.int64)
        return {**super().workspace(workers), "registers": registers}

    def standing(self, registers: Any) -> tuple[Scalar, Scalar]:
        return registers[:, 0].all(), registers[:, 1].view(np.float64).sum()

    @abc.abstractmethod
    def launch_on_buffers(self, context: Any, buffers: Arrays, workers: int) -> None:
        """One launch, on XLA's own buffers."""

    def launch(self, fixed: Arrays, memory: Arrays, workers: int) -> Arrays:
        given = {name: x for name, x in memory.items() if not isinstance(x, jax.ShapeDtypeStruct)}
        written, read = list(memory), list(fixed)

        def callback(context: Any, results: list[Any], *operands: Any) -> None:
            buffers = dict(zip(written + read, [*results, *operands], strict=False))
            self.launch_on_buffers(context, buffers, workers)

        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in memory.values()]
        aliases = {len(read) + place: written.index(name) for place, name in enumerate(given)}
        call = buffer_callback(callback, shapes, input_output_aliases=aliases)
        return dict(zip(written, call(*fixed.values(), *given.values()), strict=True))
