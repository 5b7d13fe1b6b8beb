"""The devices to run on, and the memory they have."""

import functools
import os
import time
from typing import Any

import jax
import numpy as np

from jaxsim.errors import ModelError, SimulationError
from jaxsim.lockstep.unstable import (
    backends_are_initialized,
    default_devices,
    gather_from_processes,
)

_forked_from_jax = False
_host_memory = (-1.0, 0)  # when it was last read, and what was free


def _note_fork() -> None:
    global _forked_from_jax
    _forked_from_jax = backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def devices() -> list[Any]:
    if _forked_from_jax:
        raise SimulationError(
            "This process was forked from one that had used JAX, which hangs after a fork. "
            "Start workers with multiprocessing.get_context('spawn'), or raise n instead: "
            "one call already uses every core."
        )
    return default_devices()


def local_device() -> Any:
    return next(device for device in devices() if device.process_index == jax.process_index())


def thread_count() -> int:
    """JAXSIM_THREADS, or else the cores that this process may use."""
    setting = os.environ.get("JAXSIM_THREADS")
    if setting is None:
        affinity = getattr(os, "sched_getaffinity", None)
        return len(affinity(0)) if affinity else os.cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise ModelError(f"JAXSIM_THREADS must be a positive whole number, not {setting!r}.")
    return int(setting)


def device_memory() -> int:
    """Bytes that new arrays could take on one device."""
    device = local_device()
    statistics = device.memory_stats() if device.platform != "cpu" else None
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    return host_memory()


def least_free_memory() -> int:
    """`device_memory`, as a figure that all processes of a distributed run agree on."""
    return _agreed_memory() if jax.process_count() > 1 else device_memory()


@functools.cache
def _agreed_memory() -> int:
    with jax.core.eval_context():
        return int(gather_from_processes(np.array([device_memory()])).min())


def host_memory() -> int:
    global _host_memory
    if time.monotonic() > _host_memory[0] + 0.1:  # reading it takes as long as a small run
        import psutil

        _host_memory = time.monotonic(), min(psutil.virtual_memory().available, _container_room())
    return _host_memory[1]


def _container_room() -> int:
    """The room under a cgroup's limit, which the host's figures do not show."""
    try:
        with open("/sys/fs/cgroup/memory.max") as limit, open("/sys/fs/cgroup/memory.stat") as use:
            return int(limit.read()) - int(dict(map(str.split, use))["anon"])
    except (OSError, ValueError, KeyError):
        return 1 << 62
