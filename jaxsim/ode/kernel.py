"""Courses as a fused kernel, in which each row, or each direction of a derivative, has a lane."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsim.lockstep as lockstep
from jaxsim.network.functions import Value
from jaxsim.ode.course import Course, Job, Last, Start
from jaxsim.ode.layout import Layout
from jaxsim.ode.sensitivity import floats_of, forward
from jaxsim.ode.small import Unrolled
from jaxsim.ode.status import Ending


@dataclasses.dataclass(frozen=True)
class _Program(lockstep.Program):
    """One row. Its state is how many times it has saved, what it was given, and its place.

    The last two are each a pair of values and, if it has a `direction`, their tangents.
    """

    job: Job
    own: Layout  # amounts, values, y and memory
    shared: Layout  # extras, t0 and the length of the run
    direction: Layout | None  # of a `Start`

    vectors, fewest_lanes = 1, 32  # a lone row is no faster in a kernel of its own

    def _apply(self, function: Callable, given: tuple, place: tuple = (None, None)) -> tuple:
        """`function(course, place)`, and its tangents."""

        def run(inputs: tuple) -> Any:
            (start, span), place = inputs
            sensitive = self.direction is not None
            return function(Course(self.job, self._algebra, start, span, sensitive), place)

        if self.direction is None:
            return run((given[0], place[0])), None
        return forward(run, (given[0], place[0]), ((given[1], None), place[1]))

    @functools.cached_property
    def _algebra(self) -> Unrolled:
        return Unrolled(self.job.equations)

    def _given(self, own: tuple, shared: tuple) -> tuple[Start, Value]:
        (numbers, y, memory), (extras, t0, span) = own, shared
        return Start(numbers._replace(extras=extras), t0, y, memory), span

    def start(self, chain: lockstep.Chain) -> tuple:
        own, shared = self.own.read(chain.buffer("own")), self.shared.read(chain.buffer("shared"))
        tangents = self.direction and self.direction.read(chain.buffer("direction"))
        given = self._given(own, shared), tangents
        return jnp.int64(0), given, self._apply(lambda course, _: course.first(), given)

    def advance(self, chain: lockstep.Chain, state: Any) -> tuple[Any, Value]:
        (count, given, place), times = state, chain.buffer("times")
        time = times[count]
        (there, row), slopes = self._apply(lambda course, at: course.go_to(at, time), given, place)
        tangents, slope = slopes or (None, ())
        chain.buffer("saved").write(count, [*row, *slope], stride=times.width)
        return (count + 1, given, (there, tangents)), count + 1 < times.width

    def finish(self, chain: lockstep.Chain, state: Any) -> Value:
        last = self._apply(Course.last, *state[1:])
        chain.buffer("last").write(0, list(self.results[1].pack(last)))
        return np.False_

    @functools.cached_property
    def results(self) -> tuple[int, Layout]:
        """How many numbers are saved at each time, and the layout of the last results."""

        def shapes(start: Start) -> tuple[Value, Last]:
            (numbers, t0, *_), y = start, jnp.zeros(self.job.equations.size)
            ending = Ending(np.int32(0), np.int32(0), t0, y, y)
            row = self.job.equations.report(self.job.names, t0, y, numbers)
            touched = np.zeros(len(self.job.equations.structure.changing_params), bool)
            return row, Last(*numbers[:2], touched, self.job.blank_memory(numbers, t0), ending)

        start = self._given(self.own.example(), self.shared.example())[0]
        row, last = jax.eval_shape(shapes, start)
        return row.size, Layout.of((last, self.direction and floats_of(last)))


_program = functools.lru_cache(maxsize=64)(_Program)


def _run(job: Job, start: Start, times: Value, directions: Start | None) -> tuple[Any, Any]:
    """The saved values and the last results, with an axis of directions and one of rows."""
    numbers, rows = start.numbers, len(start.numbers.amounts)
    own = numbers._replace(extras={}), start.y, start.memory
    shared = numbers.extras, start.t0, times[-1] - start.t0
    direction = directions and Layout.of(directions, 1)
    program = _program(job, Layout.of(own, 1), Layout.of(shared), direction)
    arrays = {
        "own": program.own.pack(own, 1, rows),
        "shared": program.shared.pack(shared, 1, 1),
        "times": times[None, None],
    }
    jobs, (width, ending) = 1, program.results
    if direction:
        jobs, width = len(jax.tree.leaves(directions)[0]), 2 * width
        arrays["direction"] = direction.pack(directions, jobs, 1)
    outputs = {
        "saved": lockstep.Output(width * len(times), np.float64),
        "last": lockstep.Output(ending.width, np.float64),
    }
    results = lockstep.run(program, arrays, outputs, jobs, rows, engine="fused").arrays
    return results["saved"].reshape(jobs, rows, width, len(times)), ending.unpack(results["last"])


def solve(job: Job, start: Start, times: Value) -> tuple[Value, Last]:
    """For many rows. Raises a ModelError if the kernel lacks a primitive, a device or room."""
    saved, (last, _) = _run(job, start, times, None)
    return jax.tree.map(lambda x: x[0], (saved, last))


def sloped(job: Job, start: Start, times: Value, directions: Start) -> tuple[Any, Any]:
    """For one row, which keeps its axis in `start` alone."""
    if start.y is not None and directions.y is None:  # one kernel, for a scan's first turn too
        count = len(jax.tree.leaves(directions)[0])
        directions = directions._replace(y=jnp.zeros((count, job.equations.size)))
    saved, (last, d_last) = jax.tree.map(lambda x: x[:, 0], _run(job, start, times, directions))
    saved, d_saved = jnp.split(saved, 2, axis=1)
    # Each direction takes its own steps, and the failure of any is that of the row.
    chosen = jnp.argmax(last.ending.status != 0)
    return jax.tree.map(lambda x: x[chosen], (saved, last)), (d_saved, d_last)
