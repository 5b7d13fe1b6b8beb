"""The distribution in time, on one state space."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.master import growth, marching
from jaxsim.master.events import Schedule
from jaxsim.master.exponential import MOST_DENSE, exponential, jumps_worth_a_stiff_step, work
from jaxsim.master.marching import Fault, Revise
from jaxsim.master.problem import Problem
from jaxsim.master.process import Numbers, Process
from jaxsim.master.space import Space, TooLarge
from jaxsim.master.starts import unseen
from jaxsim.master.timing import Timing, check_events, timing, without_gradient
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.results.indexing import summed
from jaxsim.results.room import check_room


class Course(NamedTuple):
    space: Space
    probabilities: Value  # (times, states), and 0 outside the bounds
    error: Value  # (times,)
    arrived: Value  # (times,)
    leaks: Value
    values: Value  # (times, parameters)


def _accounts(
    saved: Value, errors: Value, face: Value, arrived: Value, faces: int, emptied: bool = False
) -> tuple:
    """If `emptied`, what had left the bounds was thrown away after each time."""
    lost = (face >= 0) & ~arrived
    leaks = summed(jnp.maximum(face, 0), (saved.sum(0) if emptied else saved[-1]) * lost, faces)
    tallies = saved @ jnp.stack([lost, arrived], 1).astype(float)
    missing = jnp.maximum(tallies[:, 0], 0.0)
    errors = jax.lax.stop_gradient(errors + (missing.cumsum() if emptied else missing))
    # Implicit steps can leave a little below 0. Not `maximum`, which halves the gradient at 0.
    # The zero waits for the tallies, which lets XLA overwrite `saved` and halves the memory.
    zero = 0.0 * jax.lax.stop_gradient(tallies[:, :1])
    kept = jnp.where((face >= 0) | (saved < 0), zero, saved)
    return kept, errors, tallies[:, 1], jax.lax.stop_gradient(leaks)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _level(
    method: str | None,
    faces: int,
    links: Value,
    rates: Value,
    marks: tuple,
    p: Value,
    times: Value,
    t0: Value,
    accuracy: Value,
    values: Value,
) -> tuple:
    face, arrived, unsound = marks
    saved, errors = exponential(method, links, rates, p, jnp.diff(times, prepend=t0), accuracy)
    fault = marching.fault_at(saved[-1], unsound, times[-1], values)
    values = jnp.broadcast_to(values, (len(times), len(values)))
    return *_accounts(saved, errors, face, arrived, faces), values, fault


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _changing(
    process: Process,
    method: str | None,
    smooth: bool,
    space: Space,
    numbers: Numbers,
    arrived: Value,
    *rest: Value,
    revise: Revise,
) -> tuple:
    saved, errors, values, fault = marching.march(
        process, method, smooth, space, numbers, *rest, revise=revise
    )
    marks = space.face, arrived, space.limits.size
    return *_accounts(saved, errors, *marks, revise is not None), values, fault


def _choose(problem: Problem, space: Space, jumps: float, gaps: int, level: bool) -> str | None:
    """The method, where it can be told beforehand."""
    asked, size = problem.settings.method, space.links.size
    if asked == "dense" and size > MOST_DENSE:
        raise TooLarge(
            f"method='dense' takes {MOST_DENSE:,} states at most, and there are {size:,}."
        )
    if is_traced(jumps):
        return asked
    costs = work(space.links, jumps, gaps)
    method = asked or min(costs, key=costs.__getitem__)
    if not is_traced(space):
        problem.check_work(space, costs[method])
    return method if level else asked


def _is_mild(process: Process, space: Space, numbers: Numbers, t0: Value, end: Value) -> bool:
    """Whether rates that vary are far from stiff, so that nothing else need be compiled."""
    if process.structure.events or is_traced(space, numbers, t0, end):
        return False
    times = np.linspace(t0, end, 9)
    rates = (process.rates(space.counts, space.live, numbers, t)[0] for t in times)
    fastest = [each.sum(0).max() for each in rates]
    most = marching.FEWEST_STIFF * jumps_worth_a_stiff_step(space.links)
    return not is_traced(fastest) and max(fastest) * (end - t0) < most


def _explain(problem: Problem, process: Process, space: Space, fault: Fault) -> str:
    status, culprit, t = int(fault.status), int(fault.culprit), float(fault.time)
    if status == marching.BAD_RATE:
        return process.explain(
            space.counts[:, culprit], Numbers(fault.values, problem.numbers.extras), t
        )
    if status == marching.TOO_MANY_STEPS:
        return (
            f"At t = {t:g}, {marching.MOST_STEPS:,} steps and events were not enough. "
            "Raise tol=, or stop sooner."
        )
    return f"At t = {t:g}, {Schedule(process, problem.numbers.extras).explain(status, culprit)}"


def blind_spots(problem: Problem) -> Value:
    structure, (values, extras) = problem.process.structure, problem.numbers
    hidden = without_gradient(structure)
    in_events = structure.names_read(
        *(part for event in structure.events for part in event.expressions())
    )
    places = np.array([name in hidden for name in structure.params], bool)
    parts = [
        values[places],
        *jax.tree.leaves([extras[name] for name in extras if name in hidden | in_events]),
    ]
    return sum(unseen(part) for part in parts if part.size and is_traced(part))


def _attempt(
    problem: Problem, kind: Timing, times: Value, t0: Value, revise: Revise, limits: np.ndarray
) -> Course:
    settings, numbers = problem.settings, problem.numbers
    process, space, p = problem.space(limits)
    what = f"{space.links.size:,} states at {len(times):,} times"
    check_room(8.0 * space.links.size * len(times), what, "Save fewer times.", False, TooLarge)
    accuracy = min(settings.tol, 1e-5) / 4
    arrived = process.arrived(space.counts, numbers) & space.is_state
    rates, unsound = process.rates(space.counts, space.live, numbers, t0)
    level = not (kind.varies or process.structure.events or revise)
    method = _choose(problem, space, rates.sum(0).max() * (times[-1] - t0), len(times), level)
    if method is None and kind.smooth and _is_mild(process, space, numbers, t0, times[-1]):
        method = "uniformization"
    if level:
        marks = space.face, arrived, unsound
        found = _level(
            method, limits.size, space.links, rates, marks, p, times, t0, accuracy, numbers.values
        )
    else:
        p = p * (1 + blind_spots(problem))
        found = _changing(
            process,
            method,
            kind.smooth,
            space,
            numbers,
            arrived,
            p,
            times,
            t0,
            accuracy,
            revise=revise,
        )
    *arrays, fault = found if is_traced(found) else jax.tree.map(np.asarray, found)
    course = Course(space, *arrays)
    if is_traced(fault) or settings.on_failure == "flag":
        xp = array_module(fault.status, times, t0)
        failed = (fault.status != 0) | (xp.diff(times, prepend=t0) < 0).any()
        return course._replace(error=xp.where(failed, np.inf, course.error))
    if fault.status:
        raise SimulationError(_explain(problem, process, space, fault))
    return course


def evolve(problem: Problem, times: Value, t0: Value, revise: Revise = None) -> Course:
    """On a space that is large enough. The error includes the start's own.

    `revise` must give 0 outside the bounds. The error is then the sum of those between the times.
    """
    check_events(problem.process.structure, dict(problem.numbers.extras))
    kind = timing(problem.process, problem.numbers)
    attempt = functools.partial(_attempt, problem, kind, times, t0, revise)
    scout = functools.partial(growth.scouted, problem, t0, times[-1])
    is_dear = kind.varies or problem.process.unit < 1  # even in one dimension
    course = growth.grown(problem, attempt, scout=scout, eagerly=is_dear)
    results = course.probabilities, course.arrived
    probabilities, arrived = problem.held_to_tol(results, course.error[-1], course.leaks)
    return course._replace(
        probabilities=probabilities, arrived=arrived, error=course.error + problem.start.error
    )
