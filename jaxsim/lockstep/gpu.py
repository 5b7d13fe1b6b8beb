"""Runs a fused kernel on an NVIDIA GPU, one thread a lane."""

import ctypes
import functools
from typing import Any

import llvmlite.binding as llvm

from jaxsim.errors import SimulationError
from jaxsim.lockstep.builder import Unsupported
from jaxsim.lockstep.engine import Arrays
from jaxsim.lockstep.fused import FusedEngine
from jaxsim.lockstep.program import Task


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Unsupported("a GPU without cuda-bindings (install jaxsim's cuda extra)") from None
    return driver


def _checked(call: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), call)(*arguments)
    if status != 0:
        raise SimulationError(f"The CUDA driver's {call} failed: {status!r}. Try engine='vmap'.")
    return results[0] if results else None


def _block(workers: int) -> int:
    """Small blocks spread few chains over all multiprocessors."""
    return 32 if workers <= 8192 else 128


class GpuEngine(FusedEngine):
    platform = "cuda"

    def __init__(self, task: Task) -> None:
        # PTX for the oldest card we serve, a T4; the driver finishes it for the card at hand.
        target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
        machine = target.create_target_machine(cpu="sm_75", opt=3)
        super().__init__(task, 1, machine)
        self.first_budget = max(16, 2_000_000 // self.instructions)
        self.ptx = machine.emit_assembly(self.module)

    @functools.cached_property
    def function(self) -> Any:
        library = _checked("cuLibraryLoadData", self.ptx.encode(), None, None, 0, None, None, 0)
        return _driver().CUfunction(int(_checked("cuLibraryGetKernel", library, b"kernel")))

    def most_workers(self, device: Any) -> int:
        return 1024 * getattr(device, "core_count", 64)

    def workers_for(self, chains: int, device: Any, memory: int) -> int:
        workers = super().workers_for(chains, device, memory)
        return -(-workers // _block(workers)) * _block(workers)

    def launch_on_buffers(self, context: Any, buffers: Arrays, workers: int) -> None:
        addresses = [buffers[name].__cuda_array_interface__["data"][0] for name in self.arguments]
        parameters = tuple(addresses), (ctypes.c_void_p,) * len(addresses)
        grid, block = (workers // _block(workers), 1, 1), (_block(workers), 1, 1)
        _checked("cuLaunchKernel", self.function, *grid, *block, 0, context.stream, parameters, 0)
