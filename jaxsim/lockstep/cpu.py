"""Runs a fused kernel in a CPU's vector lanes, on all its cores."""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from jaxsim.lockstep.batch import UNBOUNDED
from jaxsim.lockstep.engine import Arrays
from jaxsim.lockstep.fused import FusedEngine
from jaxsim.lockstep.program import ABORTED, Task
from jaxsim.lockstep.resources import thread_count

_LAUNCH_SECONDS = 0.02  # short enough for Ctrl-C, long enough that relaunching is free


@functools.cache
def doubles_in_a_vector() -> int:
    features = llvm.get_host_cpu_features()
    return 8 if features.get("avx512f") else 4 if features.get("avx") else 2


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    # Threads start on demand; there are spares for calls from several threads at once.
    return futures.ThreadPoolExecutor(4 * max(os.cpu_count() or 1, 16), "jaxsim")


class CpuEngine(FusedEngine):
    platform = "cpu"

    def __init__(self, task: Task, lanes: int) -> None:
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, jit=True
        )
        super().__init__(task, lanes, machine)
        self.first_budget = max(1, 100_000 // self.instructions)
        self._code = llvm.create_mcjit_compiler(self.module, machine)
        self._code.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(self.arguments), ctypes.c_int64)
        self._kernel = signature(self._code.get_function_address("kernel"))

    def most_workers(self, device: Any) -> int:
        return thread_count()

    def sum_copies(self, workers: int) -> int:
        return workers

    def launch_on_buffers(self, context: Any, buffers: Arrays, workers: int) -> None:
        arrays = {name: np.asarray(buffer) for name, buffer in buffers.items()}
        bounded = arrays["sizes"][0] < UNBOUNDED
        deadline = time.perf_counter() + 10 * _LAUNCH_SECONDS
        self.run(arrays, workers, lambda: not bounded or time.perf_counter() < deadline)

    def run(self, arrays: Arrays, workers: int, going: Callable[[], bool]) -> None:
        """Launches until the queue is done or `going`, which this thread calls often, says stop."""
        addresses = [arrays[name].ctypes.data for name in self.arguments[1:]]
        stopping = threading.Event()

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
                if worker == 0 and not going():
                    stopping.set()

        helpers: list[futures.Future[None]] = []
        try:
            helpers.extend(_pool().submit(work, worker) for worker in range(1, workers))
            work(0)
            while helpers and futures.wait(helpers, 5 * _LAUNCH_SECONDS).not_done:
                if not going():
                    stopping.set()
        finally:
            # The buffers may be freed once we return, so no worker may outlast us.
            stopping.set()
            _join(helpers)


def _join(helpers: list[futures.Future[None]]) -> None:
    try:
        for helper in helpers:
            helper.result()
    except KeyboardInterrupt:
        _join(helpers)
        raise
