"""Runs a course for each row of numbers: in vector lanes if the system is small, else by `vmap`."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsim.lockstep as lockstep
from jaxsim.errors import ModelError
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.network.structure import Structure
from jaxsim.ode.course import Course, Last, Memory, Place
from jaxsim.ode.equations import Equations, Numbers
from jaxsim.ode.method import ODE
from jaxsim.ode.sensitivity import differentiable, with_derivatives_of

# A fused kernel is written out in scalars, and takes longer to compile.
_FUSED_ROWS, _TRACED_ROWS, _FUSED_VARIABLES, _FUSED_NUMBERS = 2, 32, 24, 500
_BATCH_ENTRIES = 2**20  # of Jacobians held at once


class Job(NamedTuple):
    method: ODE
    structure: Structure
    names: tuple[str, ...]


class Inputs(NamedTuple):
    numbers: Numbers
    times: Value
    t0: Value
    memory: Memory | None


def by_name(memory: Memory) -> dict[str, Value]:
    return {f"events.{place}": leaf for place, leaf in enumerate(jax.tree.leaves(memory))}


def _row_shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)


def _restored(job: Job, numbers: Numbers, flat: dict[str, Value]) -> Memory | None:
    if not flat:
        return None
    row = Numbers(_row_shapes(numbers.amounts), _row_shapes(numbers.values), numbers.extras)
    blank = jax.eval_shape(lambda row: Course(*job[:2], row, 1.0).blank_memory(0.0), row)
    wanted = {name: (x.shape, x.dtype) for name, x in by_name(blank).items()}
    if wanted != {name: (x.shape[1:], x.dtype) for name, x in flat.items()}:
        raise ModelError(
            "This run cannot go on from one with other events, another method or another "
            "max_pending. Pass its last amounts as a dictionary instead."
        )
    return jax.tree.unflatten(jax.tree.structure(blank), [flat[name] for name in wanted])


def solve(job: Job, numbers: Numbers, times: Value, t0: Value, memory: dict) -> tuple[Value, Last]:
    """The saved values, (rows, names, times), and how each row ended."""
    inputs = Inputs(numbers, times, t0, _restored(job, numbers, memory))
    equations, general = Equations.of(job.structure), functools.partial(_mapped, job)
    if not (
        len(numbers.amounts) >= (_TRACED_ROWS if is_traced(inputs) else _FUSED_ROWS)
        and 0 < len(equations.names) <= _FUSED_VARIABLES
        and len(job.structure.names) + sum(map(np.size, jax.tree.leaves(numbers.extras)))
        <= _FUSED_NUMBERS
        and equations.bulk is None
        and job.method.solver is None
        and all(event.delay is None and not event.shuffled for event in job.structure.events)
    ):
        return general(inputs)

    def fast(inputs: Inputs) -> tuple[Value, Last]:
        try:
            return _fused(job, inputs)
        except ModelError:  # a primitive or device it lacks; a fault in the model comes up again
            return general(inputs)

    return with_derivatives_of(general, fast)(inputs) if is_traced(inputs) else fast(inputs)


def _follow(job: Job, inputs: Inputs, sensitive: bool) -> tuple[Value, Last]:
    numbers, times, t0, memory = inputs
    course = Course(job.method, job.structure, numbers, times[-1] - t0, sensitive=sensitive)
    last, saved = jax.lax.scan(
        lambda place, time: course.go_to(time, place, job.names), course.first(t0, memory), times
    )
    return saved.T, course.last(last)


@functools.partial(jax.jit, static_argnums=0)
def _mapped(job: Job, inputs: Inputs) -> tuple[Value, Last]:
    follow = differentiable(functools.partial(_follow, job))

    def one(row: tuple[Value, Value, Memory | None]) -> tuple[Value, Last]:
        numbers = Numbers(row[0], row[1], inputs.numbers.extras)
        return follow(inputs._replace(numbers=numbers, memory=row[2]))

    table, rows = (*inputs.numbers[:2], inputs.memory), len(inputs.numbers.amounts)
    size = len(Equations.of(job.structure).names)
    most = max(1, min(1024, _BATCH_ENTRIES // max(size, 1) ** 2))
    if rows == 1 or most == 1:
        return jax.lax.map(one, table)
    # Equal batches, filled up with the last row, so that one is compiled and not two.
    batches = -(-rows // most)
    order = np.minimum(np.arange(batches * -(-rows // batches)), rows - 1).reshape(batches, -1)
    results = jax.lax.map(jax.vmap(one), jax.tree.map(lambda column: column[order], table))
    return jax.tree.map(lambda x: x.reshape(order.size, *x.shape[2:])[:rows], results)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How a pytree lies in a flat row of floats."""

    tree: Any
    shapes: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, example: Any) -> "_Layout":
        leaves, tree = jax.tree.flatten(example)
        return cls(tree, tuple((leaf.shape, np.dtype(leaf.dtype)) for leaf in leaves))

    @property
    def width(self) -> int:
        return sum(math.prod(shape) for shape, _ in self.shapes)

    def pack(self, tree: Any, xp: Any, *rows: int) -> Value:
        pairs = zip(jax.tree.leaves(tree), self.shapes, strict=True)
        parts = [xp.reshape(leaf, (*rows, math.prod(shape))) for leaf, (shape, _) in pairs]
        return xp.concatenate([part.astype(float) for part in parts], -1)

    def unpack(self, flat: Value) -> Any:
        leaves, start = [], 0
        for shape, dtype in self.shapes:
            part = flat[..., start : (start := start + math.prod(shape))]
            leaves.append(part.reshape(*flat.shape[:-1], *shape).astype(dtype))
        return self.tree.unflatten(leaves)


@dataclasses.dataclass(frozen=True)
class _Program(lockstep.Program):
    """One row. Its state is how many times it has saved, its inputs, and its place."""

    job: Job
    own: _Layout  # amounts, values and memory
    shared: _Layout  # extras, t0 and the length of the run

    @property
    def vectors(self) -> int:
        return 1

    def _course(self, given: tuple) -> Course:
        (amounts, values, _), (extras, _, span) = given
        return Course(*self.job[:2], Numbers(amounts, values, extras), span, scalars=True)

    def start(self, chain: lockstep.Chain) -> tuple[Value, tuple, Place]:
        given = tuple(
            layout.unpack(chain.buffer(name).read_array(0, layout.width))
            for name, layout in (("own", self.own), ("shared", self.shared))
        )
        return jnp.int64(0), given, self._course(given).first(given[1][1], given[0][2])

    def advance(self, chain: lockstep.Chain, state: Any) -> tuple[Any, Value]:
        (count, given, place), times = state, chain.buffer("times")
        place, row = self._course(given).go_to(times[count], place, self.job.names)
        chain.buffer("saved").write(count, list(row), stride=times.width)
        return (count + 1, given, place), count + 1 < times.width

    def finish(self, chain: lockstep.Chain, state: Any) -> Value:
        last = self._course(state[1]).last(state[2])
        chain.buffer("last").write(0, list(self.ending.pack(last, jnp)))
        return np.False_

    @functools.cached_property
    def ending(self) -> _Layout:
        def last(*flat: Value) -> Last:
            given = self.own.unpack(flat[0]), self.shared.unpack(flat[1])
            course = self._course(given)
            return course.last(course.first(given[1][1], given[0][2]))

        return _Layout.of(
            jax.eval_shape(last, np.zeros(self.own.width), np.zeros(self.shared.width))
        )


_program = functools.lru_cache(maxsize=64)(_Program)


def _fused(job: Job, inputs: Inputs) -> tuple[Value, Last]:
    (amounts, values, extras), times, t0, memory = inputs
    xp, rows = jnp if is_traced(inputs) else np, len(amounts)
    own, shared = (amounts, values, memory), (extras, t0, times[-1] - t0)
    program = _program(job, _Layout.of(_row_shapes(own)), _Layout.of(shared))
    arrays = {
        "own": program.own.pack(own, xp, rows)[None],
        "shared": program.shared.pack(shared, xp)[None, None],
        "times": times[None, None],
    }
    outputs = {
        "saved": lockstep.Output(len(job.names) * len(times), np.float64),
        "last": lockstep.Output(program.ending.width, np.float64),
    }
    results = lockstep.run(program, arrays, outputs, 1, rows, engine="fused").arrays
    saved = results["saved"].reshape(rows, len(job.names), len(times))
    return saved, program.ending.unpack(results["last"][0])
