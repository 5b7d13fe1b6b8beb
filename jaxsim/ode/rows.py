"""Runs a course for each row of numbers: in a fused kernel if the system is small, else by XLA.

XLA dispatches each operation of a loop on its own, which for a small system is most of the cost.
"""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.ode import factors
from jaxsim.ode.bdf import BDF
from jaxsim.ode.course import Course, Job, Last, Start
from jaxsim.ode.large import algebra_for
from jaxsim.ode.linear import Algebra
from jaxsim.ode.sensitivity import along_each, differentiable, with_derivatives_of
from jaxsim.ode.stepping import solver_for
from jaxsim.ode.ties import timing_params, untied

_KERNEL_VARIABLES, _KERNEL_NUMBERS = 48, 500
_BATCH_ENTRIES = 2**20  # of Jacobians held at once

Row = tuple[Start, Value]  # and the saved times


def _may_fuse(job: Job, start: Start) -> bool:
    structure, extras = job.equations.structure, jax.tree.leaves(start.numbers.extras)
    return (
        0 < job.equations.size <= _KERNEL_VARIABLES
        and len(structure.names) + sum(map(np.size, extras)) <= _KERNEL_NUMBERS
        and job.method.solver is None
        and all(event.delay is None and not event.shuffled for event in structure.events)
    )


def _own(start: Start) -> tuple:
    """The parts of which each row has its own."""
    return *start.numbers[:2], start.y, start.memory


def _with_own(start: Start, own: tuple) -> Start:
    numbers = start.numbers._replace(amounts=own[0], values=own[1])
    return Start(numbers, start.t0, *own[2:])


def _as_table(start: Start) -> Start:
    return _with_own(start, jax.tree.map(lambda x: x[None], _own(start)))


def _algebra(job: Job) -> Algebra:
    return algebra_for(job.equations) if job.method.solver is None else Algebra(job.equations)


def _by_xla(job: Job, sensitive: bool, row: Row) -> tuple[Value, Last]:
    start, times = row
    course = Course(job, _algebra(job), start, times[-1] - start.t0, sensitive)
    last, saved = jax.lax.scan(course.go_to, course.first(), times)
    return saved.T, course.last(last)


def solve_one(job: Job, start: Start, times: Value) -> tuple[Value, Last]:
    """`solve` for a start with no axis of rows, under `jit`."""
    plain = functools.partial(_by_xla, job, False)
    sloped = along_each(functools.partial(_by_xla, job, True))
    ties: tuple = ()
    if (is_timing := timing_params(job.equations.structure)).any():
        none, never = jax.tree.map(lambda x: np.zeros(np.shape(x), bool), (start, times))
        marks = none._replace(numbers=none.numbers._replace(values=is_timing))
        ties = (marks, never), functools.partial(untied, is_timing)
    if not _may_fuse(job, start):
        return differentiable(plain, sloped, *ties)((start, times))
    from jaxsim.ode import kernel  # imports LLVM

    # A kernel may lack a primitive, a device or room. A fault in the model comes up again in XLA.
    def fused(row: Row) -> tuple[Value, Last]:
        with contextlib.suppress(ModelError):
            return jax.tree.map(lambda x: x[0], kernel.solve(job, _as_table(row[0]), row[1]))
        return plain(row)

    def fused_slopes(pair: tuple[Row, Row]) -> Any:
        (start, times), (directions, d_times) = pair
        if d_times is None:
            with contextlib.suppress(ModelError):
                return kernel.sloped(job, _as_table(start), times, directions)
        return sloped(*pair)

    first_order = with_derivatives_of(lambda pair: sloped(*pair), fused_slopes)
    return differentiable(fused, lambda *pair: first_order(pair), *ties)((start, times))


@functools.partial(jax.jit, static_argnums=0)
def _mapped(job: Job, start: Start, times: Value) -> tuple[Value, Last]:
    def one(own: tuple) -> tuple[Value, Last]:
        return solve_one(job, _with_own(start, own), times)

    rows, most = len(start.numbers.amounts), _BATCH_ENTRIES // max(job.equations.size, 1) ** 2
    if not _may_fuse(job, start):
        in_turn = isinstance(solver_for(job.method, _algebra(job)), BDF)
        most = 1 if in_turn else min(most, 1024)  # rows in a batch wait for the slowest
    if rows == 1 or most <= 1:
        return jax.lax.map(one, _own(start))
    # Equal batches, filled up with the last row, so that one is compiled and not two.
    batches = -(-rows // most)
    order = np.minimum(np.arange(batches * -(-rows // batches)), rows - 1).reshape(batches, -1)
    results = jax.lax.map(jax.vmap(one), jax.tree.map(lambda column: column[order], _own(start)))
    return jax.tree.map(lambda x: x.reshape(order.size, *x.shape[2:])[:rows], results)


def solve(job: Job, start: Start, times: Value) -> tuple[Value, Last]:
    """What is reported, (rows, values, times), which is NaN from where a row fails; and the end."""
    if _may_fuse(job, start) and not is_traced(start, times):
        from jaxsim.ode import kernel

        with contextlib.suppress(ModelError):
            return kernel.solve(job, start, times)
    results = _mapped(job, start, times)
    if not is_traced(results):
        results = jax.device_get(results)  # or each slice of it would be compiled
        factors.forget()
    return results
