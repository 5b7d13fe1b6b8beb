"""`abc`: a posterior from simulations alone, by sequential Monte Carlo.

Each generation simulates points drawn about the last one's, keeps the nearest to the data, and
weighs them by prior over proposal (Beaumont and others, 2009). When the distances stop falling, it
simulates more for each that it keeps.
"""

import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.study import check_room, whole_number
from jaxsim.errors import ModelError, SimulationError
from jaxsim.inference.bayes import distances
from jaxsim.inference.bayes.cloud import Cloud, normalised, resampled
from jaxsim.inference.bayes.priors import log_prior
from jaxsim.inference.bayes.question import Question
from jaxsim.inference.bayes.results import ApproximatePosterior
from jaxsim.inference.fitting.data import Measurements
from jaxsim.network import Network

_WIDTH = 0.7
_LEAST_EFFORT, _MOST_EFFORT = 4, 64  # simulations for each point that is kept
_WIDENING = 0.1  # of a variance by the tolerance, at which the default distance is near enough
_NUMBERS_A_BATCH, _LARGEST_BATCH = 2**20, 1024


class _Generation(NamedTuple):
    points: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray  # from the data: the learnt summaries, or the user's distance
    tolerance: float
    failed: float  # the share of simulations


class _Simulator:
    def __init__(self, question: Question, distance: distances.OwnDistance | None) -> None:
        self.question, self.distance, self.count = question, distance, 0
        self.tables = question.likelihood.tables
        numbers = sum(table.values.size * _times(table) for table in self.tables)
        self.batch = min(max(_NUMBERS_A_BATCH // numbers, 1), _LARGEST_BATCH)
        self.observed = self._summarised([table.values[None] for table in self.tables])
        self._compile()

    def _compile(self) -> None:
        likelihood = self.question.likelihood
        self._simulate = jax.jit(jax.vmap(lambda values, key: likelihood.simulate(values, key)))

    def widen_for(self, points: np.ndarray) -> bool:
        """A stationary start needs bounds that hold it."""
        if moved := self.question.widen_for(points):
            self._compile()
        return moved

    def _summarised(self, simulated: list[np.ndarray]) -> np.ndarray:
        if self.distance:
            return self.distance(simulated)[:, None]
        return distances.features(self.tables, simulated)

    def gaps(self, points: np.ndarray) -> np.ndarray:
        """The features of each point's simulation less the data's, or the user's distance."""
        values = self.question.values(np.resize(points, (self.batch, points.shape[1])))
        keys = self.question.random.integers(2**32, size=(self.batch, 2), dtype=np.uint32)
        simulated = [np.asarray(table) for table in self._simulate(values, keys)]
        failed = np.zeros(self.batch, bool)
        for table, own in zip(self.tables, simulated, strict=True):
            failed |= (~np.isfinite(own) & ~np.isnan(table.values)).any((1, 2))
        self.count += len(points)
        with np.errstate(all="ignore"):
            gaps = self._summarised(simulated) - (0.0 if self.distance else self.observed)
        return np.where(failed[:, None], np.nan, gaps)[: len(points)]


def _times(table: Measurements) -> int:
    """At how many times each row's system is saved."""
    return 1 if table.followed else len(np.unique(table.times))


def abc(
    net: Network,
    data: Any,
    priors: Mapping[str, Any],
    via: str | None = None,
    *,
    seed: Any = None,
    distance: Any = None,
    n: int = 1000,
    tolerance: float | None = None,
    max_simulations: float | None = None,
    params: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> ApproximatePosterior:
    """Draws of the parameters in `priors` under which simulations come close to `data`.

    Args:
        priors: a `Uniform`, a `LogUniform` or a NumPyro distribution for each name.
        seed: a whole number or a JAX key.
        distance: `distance(simulated, observed)` returns one number. Each is an array with the
            table's rows, and a second axis if several columns were measured; or, if `data` is a
            list, a list of such. By default it is learnt from the simulations.
        n: the number of draws.
        tolerance: the distance at which to stop; by default, where a lower one gains little.
        max_simulations: of the whole data set; by default 400 n.
        params: values to use in place of the network's.
        initial, t0, method, max_firings, bounds: as in `log_likelihood`.

    >>> cells = js.Snapshots({"t": [9] * 4, "X": [8, 12, 10, 6]}, time="t", columns="X")
    >>> found = js.abc(js.models.birth_death(), cells, {"k": js.LogUniform(1, 100)}, seed=0)
    >>> round(float(found.mean("k")))
    9
    """
    if via not in (None, "particles"):
        raise ModelError(f"abc only simulates. For via={via!r}, use js.posterior.")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):  # type: ignore[operator]
        raise ModelError(f"tolerance must be a number of 0 or more, not {tolerance!r}.")
    n = whole_number(n, "n", 1)
    options = {"particles": 1, "max_firings": 1e6} | options
    question = Question(net, data, priors, seed, "particles", params, options)
    tables, is_list = question.likelihood.tables, not isinstance(data, Measurements)
    own = None if distance is None else distances.OwnDistance(distance, tables, is_list)
    simulator, d = _Simulator(question, own), len(question.names)

    # A regression needs many more simulations than features, and a cloud than dimensions.
    kept = max(n, 50 * d, 8 * simulator.observed.shape[1])
    budget = 400 * kept if max_simulations is None else max_simulations
    budget = whole_number(budget, "max_simulations", _LEAST_EFFORT * kept)
    size = 24.0 * min(_MOST_EFFORT * kept, budget) * (simulator.observed.shape[1] + d)
    check_room(size, "The summaries of a generation", "Pass a smaller n=, or your own distance=.")
    goal = tolerance if tolerance is not None else 0.0 if own else math.sqrt(_WIDENING * (d + 2))
    with progress_bar(progress, kept) as report:
        last, tolerances, finished = _generations(simulator, kept, goal, budget, report)

    points = last.points
    if own is None:  # what the tolerance let through is taken out again (Beaumont and others, 2002)
        points = points - last.offsets @ distances.regression(last.offsets, points, last.weights)
    chosen = resampled(last.weights, n, question.random)
    samples = question.values(points[chosen])[None]
    found = ApproximatePosterior(
        samples=samples,
        ess=np.full(d, 1 / ((np.bincount(chosen) / n) ** 2).sum()),
        tolerances=np.array(tolerances),
        origin=question.origin(samples, "abc", "lockstep"),
        names=question.names,
        priors=tuple(map(repr, question.priors)),
        simulations=simulator.count,
        converged=last.tolerance <= goal or (finished and tolerance is None),
    )
    _warn(found, last)
    return found


def _generations(
    simulator: _Simulator, kept: int, goal: float, budget: int, report: Any
) -> tuple[_Generation, list[float], bool]:
    """The last generation, each one's tolerance, and whether they ended within the budget."""
    random, cloud, effort = simulator.question.random, None, _LEAST_EFFORT
    tolerances: list[float] = []
    while True:
        last = _generation(simulator, cloud, effort * kept, kept, budget, report)
        before, cloud = cloud, Cloud.of(last.points, last.weights, _WIDTH, random)
        if before is not None and _is_stalled(before, cloud, tolerances[-1], last.tolerance):
            effort *= 2
        tolerances.append(last.tolerance)
        is_done = before is not None and (last.tolerance <= goal or effort > _MOST_EFFORT)
        nearest = np.argmin((last.offsets**2).sum(1))
        if simulator.widen_for(last.points if is_done else last.points[nearest, None]):
            is_done, effort = False, _LEAST_EFFORT
        if is_done or simulator.count + effort * kept > budget:
            return last, tolerances, is_done


def _is_stalled(before: Cloud, after: Cloud, old_tolerance: float, tolerance: float) -> bool:
    shrinking = np.linalg.eigvals(np.linalg.solve(before.covariance, after.covariance)).real.min()
    return tolerance >= 0.8 * old_tolerance and shrinking > 0.6


def _generation(
    simulator: _Simulator, cloud: Cloud | None, count: int, kept: int, budget: int, report: Any
) -> _Generation:
    question, parts = simulator.question, []
    points = question.from_prior(count) if cloud is None else cloud.draw(count, question.random)
    for first in range(0, count, simulator.batch):
        parts.append(simulator.gaps(points[first : first + simulator.batch]))
        if report:
            report(simulator.count / budget)
    gaps = np.concatenate(parts)
    sound = np.isfinite(gaps).all(1)
    if sound.sum() < 4 * len(question.names) + 4:
        raise SimulationError(
            f"Only {sound.sum()} of {count:,} simulations gave a finite distance. Narrow the "
            "priors, raise max_firings=, or let distance= allow for missing values, which are NaN."
        )
    points, gaps = points[sound], gaps[sound]
    offsets = gaps if simulator.distance else distances.learnt_offsets(points, gaps)
    lengths = offsets[:, 0] if simulator.distance else np.linalg.norm(offsets, axis=1)
    if lengths.min() < 0:
        raise ModelError(f"A distance cannot be negative, and one was {lengths.min():g}.")
    tolerance = float(np.sort(lengths)[:kept][-1])
    points, offsets = points[lengths <= tolerance], offsets[lengths <= tolerance]
    logs = np.zeros(len(points)) if cloud is None else log_prior(points) - cloud.log_density(points)
    failed = np.isnan(np.concatenate(parts)).any(1).mean()
    return _Generation(points, normalised(logs), offsets, tolerance, float(failed))


def _warn(found: ApproximatePosterior, last: _Generation) -> None:
    faults = []
    if not found.converged:
        faults.append(
            f"abc stopped at a tolerance of {last.tolerance:.3g} after {found.simulations:,} "
            "simulations, so its draws may be too wide. Raise max_simulations= or narrow the priors."
        )
    if last.failed > 0.05:
        faults.append(
            f"{last.failed:.0%} of the last simulations failed or gave no distance, and the draws "
            "leave their parameters out. Raise max_firings=, or narrow the priors."
        )
    for fault in faults:
        warnings.warn(fault, RuntimeWarning, stacklevel=3)
