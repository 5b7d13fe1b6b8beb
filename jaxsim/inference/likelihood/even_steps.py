"""The master equation with rates that vary in time, in a fixed number of steps.

The adaptive solver holds the error of every state, hidden and fast ones too, and its gradient has
to retrace each step that it tried. A likelihood needs far fewer steps. So a fit searches with
these, and checks the result against the adaptive solver.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.master.exponential import exponential
from jaxsim.master.links import summed
from jaxsim.master.marching import Revise
from jaxsim.master.problem import Problem
from jaxsim.master.transient import Course
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input
from jaxsim.network.switches import switch_times

# The commutator-free Magnus step of order 4: two exponentials of the rates at two Gauss points.
_NODES = 0.5 + np.array([-1, 1]) * 3**0.5 / 6
_WEIGHTS = 0.5 + np.array([[1, -1], [-1, 1]]) * 3**0.5 / 3


def _grid(problem: Problem, times: Value, t0: Value, steps: int) -> tuple[Value, Value]:
    """Even steps cut at `times` and wherever a rate jumps or bends, and the places of `times`."""
    scope = problem.process.scope((), problem.numbers, t0)
    knots = [own.times for own in problem.numbers.extras.values() if isinstance(own, Input)]
    knots += [jnp.atleast_1d(scope.number(t)) for t in switch_times(problem.process.structure)]
    ends = jnp.append(t0, times)
    inner = ends[:-1, None] + jnp.diff(ends)[:, None] * np.arange(1, steps) / steps
    others = jnp.clip(jnp.concatenate([inner.ravel(), *knots]), t0, times[-1])
    order = jnp.argsort(jnp.concatenate([times, others]))
    return jnp.concatenate([times, others])[order], jnp.argsort(order)[: len(times)]


def evolve_evenly(problem: Problem, times: Value, t0: Value, steps: int, revise: Revise) -> Course:
    """With `steps` from each time to the next. The error is 0, or inf if a rate is impossible."""
    process, space, p = problem.space(problem.fixed_limits())
    numbers, (grid, places) = problem.numbers, _grid(problem, times, t0, steps)
    begins = jnp.append(t0, grid[:-1])

    def half_step(p: Value, part: tuple) -> tuple[Value, tuple]:
        begin, length, weights, saving = part
        (early, unsound), (late, _) = (
            process.rates(space.counts, space.live, numbers, begin + node * length)
            for node in _NODES
        )
        rates = weights[0] * early + weights[1] * late
        rates = jnp.where(rates < 0, 0.0, rates)
        p = exponential(None, space.links, rates, p, length[None] / 2, 1e-8, True)[0][0]
        found = p, unsound @ p
        if revise is not None:
            revised = revise(saving, space.counts, space.live, p, numbers.values, begin + length)
            p = jnp.where(saving >= 0, revised, p)
        return p, found

    saving = jnp.full(2 * len(grid), -1).at[2 * places + 1].set(np.arange(len(times)))
    parts = begins.repeat(2), (grid - begins).repeat(2), np.tile(_WEIGHTS, (len(grid), 1)), saving
    saved, stranded = jax.lax.scan(half_step, p, parts)[1]
    saved = saved[2 * places + 1]
    leaks = summed(np.maximum(space.face, 0), saved[-1] * (space.face >= 0), space.limits.size)
    error = jnp.where(stranded.max() > 1e-12, np.inf, np.zeros(len(times)))
    values = jnp.tile(numbers.values, (len(times), 1))
    return Course(
        space,
        jnp.where(space.live & (saved >= 0), saved, 0.0),
        error,
        None,
        jax.lax.stop_gradient(leaks),
        values,
    )
