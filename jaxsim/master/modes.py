"""Where probability may gather in the long run, which a stationary state space must cover."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.master.problem import Problem
from jaxsim.network import Network
from jaxsim.network.structure import Structure
from jaxsim.ode.balance import Balance, is_stable, numbers_of
from jaxsim.ode.steady import Continuum, Search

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


class _Steady(NamedTuple):
    """Steady states of the rate equations, as (species, states) in steps of the lattice."""

    stable: np.ndarray
    unstable: np.ndarray


def _settled(problem: Problem, network: Network, states: np.ndarray) -> Network:
    """At one of a continuum of states, without the reactions that are knocked out or run dry."""
    spent = ~states.any(1)
    known = zip(
        problem.species, states[:, 0], spent | (problem.frame.ceiling < np.inf), strict=True
    )
    network = network.replace(initial={name: x for name, x, is_bounded in known if is_bounded})
    counts = np.random.default_rng(0).uniform(1, 9, (len(spent), 8)) * 10 ** np.arange(8)
    rates = network.propensities(counts.T * ~spent).T
    steps = zip(network.structure.reactions, rates, strict=True)
    kept = tuple(step for step, rate in steps if np.any(rate))
    return network.restructured(dataclasses.replace(network.structure, reactions=kept))


def _searched(problem: Problem, network: Network, is_degenerate: bool = False) -> _Steady:
    balance = Balance(network)

    def as_points(steady: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        states = [dict(zip(balance.equations.names, y, strict=True)) for y, _ in steady]
        rows = [[(network.initial | state)[name] for name in problem.species] for state in states]
        return np.reshape(rows, (-1, len(problem.species))).T / problem.process.unit

    try:
        steady = Search(balance).run(numbers_of(network))
    except Continuum as continuum:  # what still moves along it may yet have several basins
        fewer = _settled(problem, network, as_points(continuum.found) * problem.process.unit)
        if network.structure.function or len(fewer.reactions) == len(network.reactions):
            raise
        return _searched(problem, fewer, True)
    points, stable = as_points(steady), np.array([is_stable(own) for _, own in steady], bool)
    if is_degenerate or not stable.any():
        stable = np.array([(own.real <= 1e-9 * abs(own).max(initial=0)).all() for _, own in steady])
        stable = stable.astype(bool) & (stable.sum() > 1)  # growing finds a lone one more cheaply
    return _Steady(points[:, stable], points[:, ~stable])


def _steady_states(problem: Problem) -> _Steady | None:
    """None if none is stable, or there is no need to look."""
    structure, frame = problem.process.structure, problem.frame
    covered = (
        np.isfinite(frame.ceiling[frame.free]).all()
        and np.prod(frame.ceiling[frame.free] + 1) < 1e5
    )
    if covered and not problem.is_given.any():
        corners = np.stack([0 * frame.ceiling, frame.ceiling], 1)
        return _Steady(corners, corners[:, :0])
    if is_linear(structure):
        return None
    mean = problem.start.counts @ problem.start.weights * problem.process.unit
    network = problem.network.replace(initial=dict(zip(problem.species, mean, strict=True)))
    try:
        found = _searched(problem, network)
    except ModelError:  # they form a continuum, or nothing changes
        return None
    return found if found.stable.size else None


def stable_states(problem: Problem) -> np.ndarray | None:
    found = _steady_states(problem)
    return None if found is None else found.stable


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


def may_die_out(problem: Problem, points: np.ndarray, *groups: np.ndarray) -> bool:
    """Whether nothing makes a species once it is gone, or makes any once all are.

    Each of `groups` marks more species to try taking away together.
    """
    count, state = len(points), points.max(1, keepdims=True) + 1
    absent = np.column_stack([np.eye(count, dtype=bool), np.isinf(problem.frame.ceiling), *groups])
    with np.errstate(all="ignore"):
        drift = problem.process.drift(np.where(absent, 0.0, state), problem.numbers, np.float64(0))
    return bool(np.any(absent.any(0) & ((drift == 0) | ~absent).all(0)))


def resting_places(problem: Problem) -> np.ndarray | None:
    """The stable states, and where else the counts may end up, however seldom they set out."""
    if (found := _steady_states(problem)) is None:
        return None
    points, ceiling, free = found.stable, problem.frame.ceiling, problem.frame.free
    if may_die_out(problem, points, *(found.unstable == 0).T):
        corners = np.zeros(len(points)), np.where(np.isfinite(ceiling), ceiling, 0.0)
        return np.column_stack([points, *corners])
    if len(free) == 1 and np.isinf(ceiling[free[0]]):  # past its last barrier, a count runs away
        beyond = found.unstable[:, found.unstable[free[0]] > points[free[0]].max()]
        return np.column_stack([points, np.where(np.isinf(ceiling)[:, None], 4 * beyond, beyond)])
    return points
