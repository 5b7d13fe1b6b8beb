"""Where probability may gather in the long run, which a stationary state space must cover."""

import functools

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.master.problem import Problem
from jaxsim.network.structure import Structure
from jaxsim.ode.balance import Balance, is_stable, numbers_of
from jaxsim.ode.steady import Search

_FAR = 300  # molecules


@functools.lru_cache(maxsize=64)
def is_linear(structure: Structure) -> bool:
    """Then there is one basin, and growing towards the probability finds it."""
    return all(
        step.constant is not None
        and all(map(structure.is_level, step.expressions()))
        and sum(order for _, order in step.reactants) <= 1  # type: ignore[misc]
        for step in structure.reactions
    )


def stable_states(problem: Problem) -> np.ndarray | None:
    """(species, states), in steps of the lattice; None if there are none or no need to look."""
    structure, frame = problem.process.structure, problem.frame
    covered = (
        np.isfinite(frame.ceiling[frame.free]).all()
        and np.prod(frame.ceiling[frame.free] + 1) < 1e5
    )
    if covered and not problem.is_given.any():
        return np.stack([0 * frame.ceiling, frame.ceiling], 1)
    if is_linear(structure):
        return None
    mean = problem.start.counts @ problem.start.weights * problem.process.unit
    network = problem.network.replace(initial=dict(zip(problem.species, mean, strict=True)))
    try:
        search = Search(Balance(network))
        steady = search.run(numbers_of(network))
    except ModelError:  # they form a continuum, or nothing changes
        return None
    points = []
    for y, eigenvalues in steady:
        if is_stable(eigenvalues):
            state = dict(zip(search.balance.equations.names, y, strict=True))
            points.append(
                [state.get(name, x) for name, x in zip(problem.species, mean, strict=True)]
            )
    return np.array(points).T / problem.process.unit if points else None


def started_near_rest(problem: Problem) -> Problem:
    """A linear network forgets the counts that decay, so they need not climb up from the start."""
    process, start, free = problem.process, problem.start, np.isinf(problem.frame.ceiling)
    is_open = free.any() and not (problem.settings.traced or problem.is_given.any())
    if not (is_open and start.counts.shape[1] == 1 and is_linear(process.structure)):
        return problem
    probes = start.counts + np.column_stack([0.0 * free, np.eye(len(free))[:, free]])
    drifts = process.drift(probes, problem.numbers, np.float64(0))[free]
    slopes = drifts[:, 1:] - drifts[:, :1]
    if not np.isfinite(drifts).all():
        return problem
    if np.linalg.eigvals(slopes).real.max() > -1e-9 * np.abs(slopes).max() - 1e-300:
        return problem
    shift = np.round(np.linalg.solve(slopes, -drifts[:, 0]))
    if np.abs(shift).max() * process.unit < _FAR:
        return problem
    counts = start.counts.copy()
    counts[free, 0] = np.maximum(counts[free, 0] + shift, 0)
    return Problem(problem.network, problem.settings, lambda _: start._replace(counts=counts))


def may_die_out(problem: Problem, points: np.ndarray) -> bool:
    """Whether nothing makes a species once it is gone, or makes any once all are."""
    count, state = len(points), points.max(1, keepdims=True) + 1
    absent = np.column_stack([np.eye(count, dtype=bool), np.isinf(problem.frame.ceiling)])
    with np.errstate(all="ignore"):
        drift = problem.process.drift(np.where(absent, 0.0, state), problem.numbers, np.float64(0))
    return bool(np.any(absent.any(0) & ((drift == 0) | ~absent).all(0)))


def resting_places(problem: Problem) -> np.ndarray | None:
    """The stable states, and the far corners if the counts may die out, however seldom."""
    points, ceiling = stable_states(problem), problem.frame.ceiling
    if points is None or not may_die_out(problem, points):
        return points
    corners = np.zeros(len(points)), np.where(np.isfinite(ceiling), ceiling, 0.0)
    return np.column_stack([points, *corners])
