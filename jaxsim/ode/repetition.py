"""Iterates a function of some equations for each row: in a fused kernel if few, else by XLA."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsim import lockstep
from jaxsim.errors import ModelError
from jaxsim.ode.equations import Equations
from jaxsim.ode.layout import Layout
from jaxsim.ode.linear import Algebra

# From one row and what all rows share, to that row's next value and a result.
Function = Callable[[Algebra, Any, Any], tuple[Any, Any]]
_KERNEL_VARIABLES = 16


@dataclasses.dataclass(frozen=True)
class _Program(lockstep.Program):
    function: Function
    equations: Equations
    own: Layout
    shared: Layout

    vectors, fewest_lanes = 1, 32  # a lone row is no faster in a kernel of its own

    @functools.cached_property
    def _traced(self) -> Callable[[Any, Any], Any]:
        from jaxsim.ode.small import Unrolled  # imports LLVM

        return jax.jit(functools.partial(self.function, Unrolled(self.equations)))

    @functools.cached_property
    def result(self) -> Layout | None:
        from jaxsim.lockstep.builder import Unsupported

        examples = self.own.example(), self.shared.example()
        with contextlib.suppress(Unsupported):
            return Layout.of(jax.eval_shape(self._traced, *examples)[1])
        return None

    def start(self, chain: lockstep.Chain) -> tuple:
        return np.int64(0), self.own.read(chain.buffer("own"))

    def advance(self, chain: lockstep.Chain, state: tuple) -> tuple[tuple, Any]:
        (written, own), results = state, chain.buffer("result")
        own, found = self._traced(own, self.shared.read(chain.buffer("shared")))
        results.write(written, list(entries := Layout.of(found).pack(found)))
        written += len(entries)
        return (written, own), written < results.width

    def finish(self, chain: lockstep.Chain, state: tuple) -> Any:
        return np.False_


_program = functools.lru_cache(maxsize=64)(_Program)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _by_xla(function: Function, equations: Equations, own: Any, shared: Any) -> Any:
    return jax.vmap(function, (None, 0, None))(Algebra(equations), own, shared)


def repeated(function: Function, equations: Equations, own: Any, shared: Any, count: int) -> Any:
    """The results as NumPy's arrays, of the shape (rows of `own`, count, ...). It is eager only."""
    program = _program(function, equations, Layout.of(own, 1), Layout.of(shared))
    if equations.size <= _KERNEL_VARIABLES and (result := program.result):
        rows = len(jax.tree.leaves(own)[0])
        arrays = {
            "own": program.own.pack(own, 1, rows),
            "shared": program.shared.pack(shared, 1, 1),
        }
        outputs = {"result": lockstep.Output(count * result.width, np.float64)}
        with contextlib.suppress(ModelError):  # it lacks a primitive or a device
            found = lockstep.run(program, arrays, outputs, 1, rows, engine="fused").arrays
            return result.unpack(np.asarray(found["result"]).reshape(rows, count, -1))
    results = []
    for _ in range(count):
        own, found = jax.tree.map(np.asarray, _by_xla(function, equations, own, shared))
        results.append(found)
    return jax.tree.map(lambda *turns: np.stack(turns, 1), *results)
