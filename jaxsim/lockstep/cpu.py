"""Runs a fused kernel in a CPU's vector lanes, on all its cores."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from jaxsim.lockstep.batch import UNBOUNDED, address
from jaxsim.lockstep.engine import Arrays
from jaxsim.lockstep.fused import FusedEngine
from jaxsim.lockstep.llvm_code import host_machine, loaded
from jaxsim.lockstep.program import ABORTED, Task
from jaxsim.lockstep.resources import thread_count
from jaxsim.lockstep.threads import on_threads

_LAUNCH_SECONDS = 0.02  # short enough for Ctrl-C, long enough that relaunching is free


@functools.cache
def doubles_in_a_vector() -> int:
    features = llvm.get_host_cpu_features()
    return 8 if features.get("avx512f") else 4 if features.get("avx") else 2


class CpuEngine(FusedEngine):
    platform = "cpu"

    def __init__(self, task: Task, lanes: int) -> None:
        machine = host_machine(2)
        super().__init__(task, lanes, machine)
        self.first_budget = max(1, 100_000 // self.instructions)
        kinds = *[ctypes.c_void_p] * len(self.arguments), ctypes.c_int64
        self._kernel = loaded(self.module, machine, kinds)

    def most_workers(self, device: Any) -> int:
        return thread_count()

    def sum_copies(self, workers: int) -> int:
        return workers

    def launch_on_buffers(self, context: Any, buffers: Arrays, workers: int) -> None:
        arrays = {name: buffer.__array__() for name, buffer in buffers.items()}
        if arrays["sizes"][0] < UNBOUNDED:
            deadline = time.perf_counter() + 10 * _LAUNCH_SECONDS
            self.run(arrays, workers, lambda: time.perf_counter() < deadline)
            return
        # Under jit there is no progress to show, and Python between launches would hold up
        # short jobs, so the first launch is long.
        arrays["sizes"] = arrays["sizes"].copy()
        arrays["sizes"][0] = 100 * self.first_budget
        on_threads(functools.partial(self._kernel, *self._addresses(arrays)), workers)
        if not arrays["registers"][:, 0].all():
            self.run(arrays, workers, lambda: True)

    def _addresses(self, arrays: Arrays) -> list[int]:
        return [address(arrays[name]) for name in self.arguments]

    def run(self, arrays: Arrays, workers: int, going: Callable[[], bool]) -> None:
        """Launches until the queue is done or `going`, which this thread calls often, says stop."""
        addresses, stopping = self._addresses(arrays)[1:], threading.Event()

        def check() -> None:
            if not going():
                stopping.set()

        def work(worker: int) -> None:
            sizes = arrays["sizes"].copy()
            sizes[0] = self.first_budget
            retired = arrays["registers"][worker, 0]
            while not (stopping.is_set() or arrays["counter"][0] >= ABORTED):
                began = time.perf_counter()
                self._kernel(sizes.ctypes.data, *addresses, worker)  # releases the GIL
                if retired.all():
                    return
                took = time.perf_counter() - began
                sizes[0] = max(1, sizes[0] * min(4.0, _LAUNCH_SECONDS / max(took, 1e-6)))
                if worker == 0:
                    check()

        on_threads(work, workers, check, stopping.set)
