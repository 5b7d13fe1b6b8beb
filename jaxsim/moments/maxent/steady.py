"""Steady states, found directly, and followed along a sweep."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.master import growth
from jaxsim.master.modes import may_die_out, stable_states
from jaxsim.master.problem import Problem
from jaxsim.master.process import Numbers, Process
from jaxsim.master.space import Space
from jaxsim.moments.maxent import newton
from jaxsim.moments.maxent.basis import Family
from jaxsim.moments.maxent.status import OTHER_STATES, SEVERAL_CLASSES, status_of
from jaxsim.moments.maxent.support import Attempt, Outcome, Support, classes, fitted, summary
from jaxsim.network.functions import Value

_TOL = 1e-4  # of the last Newton step, which leaves an error of about its square


class _Trail(NamedTuple):
    """The last three solutions of a sweep, as logs, and how many of them are of use."""

    logs: Value
    count: Value


def _guess(trail: _Trail) -> newton.Density:
    """Extrapolates, as if the points were evenly spaced."""
    weights = np.array([[0, 0, 1], [0, 0, 1], [0, -1, 2], [1, -3, 3]], float)
    ahead = jnp.tensordot(jnp.asarray(weights)[trail.count], trail.logs, 1)
    return newton.Density(*jnp.exp(jnp.clip(ahead, trail.logs[-1] - 2, trail.logs[-1] + 2)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _followed(
    process: Process, family: Family, support: Support, labels: Value, able: Value, table: Numbers
) -> tuple[dict[str, Value], Outcome]:
    reached, graph = labels > -2, support.graph(labels >= 0)
    several = jnp.any((labels >= 0) & (labels != labels.max()))

    def point(trail: _Trail, values: Value) -> tuple[_Trail, Any]:
        rates, wrong = support.rates(process, reached, Numbers(values, table.extras), 0.0)
        differs = jnp.any(reached & ((rates > 0) != able))
        balance = newton.Balance(rates * graph.live, 0.0, jnp.zeros(len(labels)))
        fixed = jax.lax.stop_gradient(balance)

        def again(carry: tuple[newton.Iterate, Value]) -> tuple[newton.Iterate, Value]:
            start, tries = carry
            cold = (tries > 0) | (trail.count == 0)
            start = jax.lax.cond(
                cold, lambda: newton.flat(graph, fixed.rates, family), lambda: start
            )
            return newton.converge(graph, fixed, family, _TOL, start, cold), tries + 1 + cold

        found, tries = jax.lax.while_loop(
            lambda carry: ~carry[0].done & (carry[1] < 2) & ~several,
            again,
            (newton.warm(graph, _guess(trail), family), 0),
        )
        p = newton.differentiated(graph, balance, found)[1]
        leaks = jnp.where(found.done, support.leaks(graph, fixed.rates, p), 0.0)
        status = status_of(found.done, wrong.any(), leaks)
        status = jnp.where(several, SEVERAL_CLASSES, jnp.where(differs, OTHER_STATES, status))

        # The unused polynomials get eigenvalues of minus infinity, in effect.
        missing = 0, math.comb(len(graph.x) + family.order, family.order) - len(found.used)
        used, jacobian = jnp.pad(found.used, missing), jnp.pad(found.jacobian, missing)
        jacobian = jnp.where(used & used[:, None], jacobian, jnp.diag(jnp.where(used, 0, -jnp.inf)))
        fields = summary(support.counts, p, family.order) | {"values": values}
        fields["jacobian"] = jacobian[1:, 1:]
        logs = jnp.concatenate([trail.logs[1:], jnp.log(jnp.array(found.density))[None]])
        count = jnp.where(tries > 1, 1, jnp.minimum(trail.count + 1, 3)) * found.done
        outcome = Outcome(status, jnp.int32(0), jnp.float64(jnp.inf), leaks)
        return _Trail(jnp.nan_to_num(logs), count), (fields, jax.lax.stop_gradient(outcome))

    first = _Trail(jnp.zeros((3, 2, len(labels))), jnp.int64(0))
    return jax.lax.scan(point, first, table.values)[1]


def _turning_points(problem: Problem) -> np.ndarray | None:
    """For one free species: the counts between which its drift turns from up to down."""
    (free,), weights, start = problem.frame.free, problem.frame.weights, problem.start.counts[:, :1]
    own = np.unique(np.minimum(np.geomspace(1, 1e7, 2000).round() - 1, problem.frame.ceiling[free]))
    counts = start + weights * (own - start[free])
    counts = counts[:, (counts >= 0).all(0)]
    with np.errstate(all="ignore"):
        rising = problem.process.drift(counts, problem.numbers, np.float64(0))[free] > 0
    turns = np.flatnonzero(np.append(True, rising[:-1]) & ~rising)
    return counts[:, np.append(np.maximum(turns - 1, 0), turns)] if turns.size else None


def first_limits(problems: list[Problem]) -> np.ndarray:
    """About every stable state of the rate equations, since no edge tells of a basin beyond it."""
    boxes = []
    for problem in problems:
        modes = _turning_points(problem) if len(problem.frame.free) == 1 else stable_states(problem)
        points = growth.scouted(problem, 0.0, growth.LONG)[:, -1:] if modes is None else modes
        low, high = growth.around(problem, points)
        if len(problem.frame.free) == 1:  # where states are cheap, and a second attempt is not
            spread = 4 * np.sqrt(points.max(1))
            low, high = low - spread, np.maximum(high + spread, 120)
        if may_die_out(problem, points):
            ceiling = problem.frame.ceiling
            low, high = 0 * low, np.where(np.isfinite(ceiling), ceiling, high)
        boxes.append(problem.limits(low, high))
    return growth.hull(problems[0], *boxes)


def settle(
    problem: Problem, order: int, values: Value, ends: list[Problem], most: float | None
) -> Attempt:
    """At each row of `values`, on one support, which is first sized for the problems in `ends`."""

    def solve(process: Process, space: Space, support: Support, family: Family) -> Any:
        middle = Numbers(values[len(values) // 2], problem.numbers.extras)
        rates = support.rates(process, support.live, middle, np.float64(0))[0]
        # A trimmed support may have lost the start.
        sources = (support.start > 0) | (support.live & (support.start.sum() == 0))
        labels = classes(support, rates, sources)
        table = Numbers(values, problem.numbers.extras)
        return _followed(process, family, support, labels, rates > 0, table)

    is_fixed = problem.settings.traced or problem.is_given[problem.frame.free].all()
    return fitted(problem, order, solve, None if is_fixed else first_limits(ends), most)
