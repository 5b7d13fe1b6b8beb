"""Finds bounds: solves, and moves out the limits through which too much was lost."""

import warnings
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

from jaxsim.master.problem import Problem
from jaxsim.master.space import Space, TooLarge
from jaxsim.master.timing import timing
from jaxsim.network.functions import Value

_FIRST_STATES = 4000
_MOST_ROUNDED = 100_000  # states. Beyond these, solving takes longer than compiling
_SCOUTING_CALLS = 3000
LONG = 1e9  # a time by which the mean field has shown its range


class Attempt(Protocol):
    @property
    def space(self) -> Space: ...

    @property
    def probabilities(self) -> Value: ...

    @property
    def leaks(self) -> Value:
        """The error that is due to each face."""


Found = TypeVar("Found", bound=Attempt)


def _wide(problem: Problem) -> int:
    """How many of the free species can take more than a few counts."""
    return int((problem.frame.ceiling[problem.frame.free] * problem.process.unit > 3).sum())


def around(problem: Problem, points: np.ndarray) -> np.ndarray:
    """Limits that hold these (species, n) points and Poisson noise about them."""
    low, high = points.min(1), points.max(1)
    free, unit = problem.frame.free, problem.process.unit
    room = _FIRST_STATES ** (1 / max(len(free), 1))
    least = np.clip(room, 2, 24 / unit)
    widths, skew = (7, 8 / unit) if _wide(problem) < 3 else (4, 0)
    low = low - np.maximum(widths * np.sqrt(low / unit), least)
    high = high + np.maximum(widths * np.sqrt(high / unit) + skew, least)
    low = np.where(low < high / 8, 0, low)
    is_small = problem.frame.ceiling <= 2 * room
    return problem.limits(
        np.where(is_small, 0, low), np.where(is_small, problem.frame.ceiling, high)
    )


def hull(problem: Problem, *boxes: np.ndarray) -> np.ndarray:
    return problem.limits(np.min(boxes, 0)[0], np.max(boxes, 0)[1])


def _rounded(problem: Problem, *boxes: np.ndarray) -> np.ndarray:
    """Their hull, widened to round numbers, so that like problems share what is compiled."""
    (low, high), free = hull(problem, *boxes), problem.frame.free
    widths = high[free] - low[free] + 1
    unit = np.ones(len(low))
    if widths.prod() < _MOST_ROUNDED:
        unit[free] = 2 ** np.clip(np.floor(np.log2(widths)) + 1 - 2 * _wide(problem), 0, 7)
    return problem.limits(np.floor(low / unit) * unit, np.ceil(high / unit) * unit)


def scouted(problem: Problem, t0: float, end: float) -> np.ndarray:
    """Points on the course of the mean field, as far as a little work takes it."""
    from scipy.integrate import LSODA

    process, numbers, start = problem.process, problem.numbers, problem.start
    points = [start.counts @ start.weights]

    def drift(t: float, x: np.ndarray) -> np.ndarray:
        return process.drift(np.maximum(x, 0)[:, None], numbers, np.float64(t))[:, 0]

    longest = float(end - t0) / 50 if timing(process, numbers).varies and end > t0 else np.inf
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        solver = LSODA(
            drift, float(t0), points[0], float(end), rtol=1e-3, atol=1e-2, max_step=longest
        )
        while (
            solver.status == "running"
            and solver.nfev < _SCOUTING_CALLS
            and not process.structure.events
        ):
            solver.step()
            x = np.maximum(solver.y, 0)
            if not x.max() < 1e12 or process.arrived(x[:, None], numbers)[0]:
                break
            points.append(x)
    return np.array(points).T


def _further(problem: Problem, found: Attempt, leaks: np.ndarray, goal: float) -> np.ndarray:
    """How far to move each limit, (2, species), if the tail is between Gaussian and exponential."""
    limits, space = found.space.limits, found.space
    rows = np.asarray(found.probabilities).reshape(-1, space.links.size)
    rows = rows[np.unique(np.linspace(0, len(rows) - 1, 12).round().astype(int))]
    mass = rows.sum(1)
    means = (space.counts @ rows.T)[:, mass > 0.5] / mass[mass > 0.5]
    means = np.column_stack([means, problem.start.counts @ problem.start.weights])
    distance = np.stack([means.min(1) - limits[0], limits[1] - means.max(1)])
    tails = leaks
    if np.ndim(found.probabilities) == 1 and mass[0] > 0.5:  # leaks at rest overstate the tails
        gaps = np.stack([space.counts - limits[0, :, None], limits[1, :, None] - space.counts])
        near = (gaps <= np.abs(distance[..., None]) / 20) @ rows[0]
        tails = np.clip(5 * near, 1e-4 * leaks, leaks)
    with np.errstate(all="ignore"):
        stretch = (1 + np.log(4 * leaks / goal) / -np.log(np.minimum(tails, 0.2))) ** 0.7 - 1
        width = limits[1] - limits[0] + 1
        wanted = np.where(tails > 0.1, np.inf, np.abs(distance) * stretch)
        return np.where(leaks > goal, np.ceil(np.clip(wanted, width / 10, 1.25 * width)), 0)


def grown(
    problem: Problem,
    attempt: Callable[[np.ndarray], Found],
    first: np.ndarray | None = None,
    scout: Callable[[], np.ndarray] | None = None,
    eagerly: bool = False,
) -> Found:
    """The first attempt that loses little enough through the faces that are ours to move.

    `scout` gives points that should be inside. In one dimension an attempt is cheaper than it, so
    unless `eagerly` it is asked only if the first is far off.
    """
    settings, free = problem.settings, problem.frame.free
    if settings.traced or problem.is_given[free].all():
        return attempt(problem.fixed_limits())
    counts = problem.start.counts
    limits = around(problem, counts)
    if counts.shape[1] > 1:  # a distribution has its noise already
        limits = hull(
            problem,
            around(problem, (counts @ problem.start.weights)[:, None]),
            np.stack([counts.min(1), counts.max(1)]),
        )
    if scout is not None and (eagerly or len(free) > 1):
        first, scout = around(problem, scout()), None
    found = attempt(_rounded(problem, limits, limits if first is None else first))
    budget = min(settings.tol, 0.01) / 2
    while True:
        leaks = np.asarray(found.leaks).reshape(-1, 2).T
        ours = np.where(problem.is_given, 0.0, leaks)
        spare = max(budget - (leaks - ours).sum(), budget / 4)
        if not ours.sum() > spare:
            return found
        limits = found.space.limits
        by = _further(problem, found, ours, spare / np.count_nonzero(ours)) * [[-1], [1]]
        del found  # so that two solutions are never held at once
        known = [limits]
        if scout is not None and ours.sum() > 0.9:
            known, scout = [limits, around(problem, scout())], None
        try:
            found = attempt(_rounded(problem, limits + by, *known))
        except TooLarge:
            if ours.sum() > 1e-4:
                raise
            found = attempt(hull(problem, limits + by / 2))  # nearly there, so less may do
