"""A user's function of one path: what it reads, and its values for every chain."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.readout import Column, Readout, columns_for
from jaxsim.ensemble.study import Study
from jaxsim.errors import ModelError
from jaxsim.inference.gradients.flows import flows, joined
from jaxsim.inference.gradients.parameters import Arrays
from jaxsim.inference.readings import Readings
from jaxsim.lockstep.unstable import opened
from jaxsim.network.functions import Value


class Path(Readings):
    """`path["P"]` has one value for each of `path.times`. So has `path["max(P)"]`."""

    def __init__(self, study: Study, read: Callable[[str], Value]) -> None:
        super().__init__(study.network.structure, read)
        self.times = study.times

    def __getitem__(self, name: str) -> Value:
        return self._read(name)


@dataclasses.dataclass(frozen=True, eq=False)
class PathFunction:
    """`call(paths, *captured)`, where `captured` are the arrays that it closed over."""

    call: Callable[..., Any]
    columns: tuple[Column, ...]
    example: Arrays

    def each(self, paths: Mapping[str, Value], captured: Any, chains: tuple[int, ...]) -> Any:
        """A pytree of arrays, each (points * chains, ...)."""
        rows = {name: path.reshape(-1, path.shape[-1]) for name, path in paths.items()}
        return jax.vmap(lambda path: self.call(path, *captured), axis_size=math.prod(chains))(rows)

    def check_smooth(self, captured: Any) -> None:
        closed = jax.make_jaxpr(lambda path: self.call(path, *captured))(self.example)
        for name in sorted(joined(flows(closed, sorted(self.example))).deciding):
            raise ModelError(
                f"f compares or rounds path[{name!r}], and the pathwise estimator would miss that "
                "jump. Smooth it (jax.nn.sigmoid), or leave out method= and estimator=."
            )

    def check_thresholds(self, captured: Any, moving: Collection[int]) -> None:
        """Refuses a gradient in one that a real-valued path is compared with."""
        reals = {name for name, path in self.example.items() if path.dtype.kind == "f"}
        if not (reals and moving):
            return
        closed = jax.make_jaxpr(self.call)(self.example, *captured)
        flow = joined(flows(closed, [*sorted(self.example), *range(len(captured))]))
        for jump in flow.jumps:
            if jump & reals and jump & set(moving) - flow.smooth:
                raise ModelError(
                    f"f compares path[{min(jump & reals)!r}] with a value that is differentiated, "
                    "and JAX would give that a gradient of 0. Smooth it (jax.nn.sigmoid)."
                )


def traced(f: Any, study: Study) -> tuple[PathFunction, list[Value]]:
    """Only the names that `f` reads are saved."""
    if not callable(f):
        raise ModelError('f must be a function of one path, such as lambda path: path["P"][-1].')
    readout, times = Readout(study.system(), ()), study.times.shape[-1]
    columns: dict[str, Column] = {}
    example: Arrays = {}

    def note(name: str) -> Value:
        (columns[name],) = columns_for(study.network, [name])
        example[name] = np.zeros(times, np.int64 if readout.is_count(columns[name]) else float)
        return jnp.asarray(example[name])

    def value(read: Callable[[str], Value]) -> Any:
        result = f(Path(study, read))
        if result is None:
            raise ModelError("f returned None. It must return a number, an array or a pytree.")
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), result)

    try:
        jax.make_jaxpr(lambda: value(note))()
        closed, shapes = jax.make_jaxpr(lambda path: value(path.__getitem__), return_shape=True)(
            example
        )
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise ModelError(
            "f is not a JAX function. Use jax.numpy in place of math or numpy, and jnp.where in "
            "place of if."
        ) from error
    # Not jax.closure_convert, which would leave a traced index or key behind.
    jaxpr, captured = opened(closed)

    def call(path: Arrays, *captured: Value) -> Any:
        leaves = jax.core.eval_jaxpr(jaxpr, captured, *jax.tree.leaves(path))
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return PathFunction(call, tuple(columns[name] for name in sorted(columns)), example), captured
