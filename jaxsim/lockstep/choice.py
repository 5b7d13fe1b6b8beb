"""Picks an engine for a task, and keeps the ones it has compiled."""

import dataclasses
import functools
import threading
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.errors import EngineWarning, ModelError
from jaxsim.lockstep.engine import Engine
from jaxsim.lockstep.lane import Scalar
from jaxsim.lockstep.program import Chain, Program, Task
from jaxsim.lockstep.vmapped import VmapEngine

ENGINES = ("auto", "fused", "vmap")
_compiling = threading.RLock()  # LLVM's context is shared, and two threads need not compile twice


@functools.lru_cache(maxsize=128)
def _fused(task: Task, platform: str, narrow: bool) -> Engine | str:
    """The compiled kernel, or what stands in its way."""
    from jaxsim.lockstep import cpu, gpu
    from jaxsim.lockstep.builder import Unsupported

    try:
        if platform == "cuda":
            engine = gpu.GpuEngine(task)
            _ = engine.function
            return engine
        if platform != "cpu":
            return f"a {platform} device"
        lanes = min(task.program.vectors * cpu.doubles_in_a_vector(), 32)
        return cpu.CpuEngine(task, task.program.fewest_lanes if narrow else max(lanes, 1))
    except Unsupported as obstacle:
        return str(obstacle)


def fused(task: Task, platform: str, narrow: bool = False) -> Engine | str:
    with _compiling:
        return _fused(task, platform, narrow)


@dataclasses.dataclass(frozen=True)
class SelfTest(Program):
    """Chain i writes the square root of i."""

    def start(self, chain: Chain) -> Scalar:
        return chain.number * 1.0

    def advance(self, chain: Chain, state: Scalar) -> tuple[Scalar, Scalar]:
        return jnp.sqrt(state), np.False_

    def finish(self, chain: Chain, state: Scalar) -> Scalar:
        chain.buffer("roots")[0] = state
        return np.False_


@functools.lru_cache(maxsize=128)
def _fall_back(task: Task, platform: str, obstacle: str) -> Engine:
    warnings.warn(
        f"The fused engine cannot handle {obstacle}, so this runs on the slower vmap engine. "
        "Pass engine='vmap' to choose that yourself.",
        EngineWarning,
        stacklevel=2,
    )
    return VmapEngine(task, platform)


def choose(task: Task, platform: str, wanted: Any, fault: str | None) -> Engine:
    """`fault` is what the self-test found wrong with fused kernels here, if anything."""
    if wanted == "vmap":
        return VmapEngine(task, platform)
    engine = fault or fused(task, platform)
    if not isinstance(engine, str):
        return engine
    if wanted == "fused":
        raise ModelError(f"The fused engine cannot handle {engine}. Use engine='auto' or 'vmap'.")
    return _fall_back(task, platform, engine)
