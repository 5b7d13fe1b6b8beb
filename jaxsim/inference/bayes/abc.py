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

import numpy as np

from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.study import check_room, whole_number
from jaxsim.errors import ModelError, SimulationError
from jaxsim.inference.bayes import distances
from jaxsim.inference.bayes.cloud import Cloud, normalised, resampled
from jaxsim.inference.bayes.model import BayesModel
from jaxsim.inference.bayes.results import ApproximatePosterior
from jaxsim.inference.bayes.simulator import Simulator
from jaxsim.inference.likelihood.measurements import Measurements
from jaxsim.network import Network

_WIDTH = 0.7
_LEAST_EFFORT, _MOST_EFFORT = 4, 64  # simulations for each point that is kept
_WIDENING = 0.1  # of a variance by the tolerance, at which the default distance is near enough


class _Generation(NamedTuple):
    points: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray  # from the data: the learnt summaries, or the user's distance
    tolerance: float
    failed: float  # the share of simulations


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
    >>> priors = {"k": js.LogUniform(1, 100)}
    >>> found = js.abc(js.models.birth_death(), cells, priors, seed=0)
    >>> round(found.params["k"])
    9
    """
    if via not in (None, "particles"):
        raise ModelError(f"abc only simulates. For via={via!r}, use js.posterior.")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):  # type: ignore[operator]
        raise ModelError(f"tolerance must be a number of 0 or more, not {tolerance!r}.")
    n = whole_number(n, "n", 1)
    options = {"particles": 1, "max_firings": 1e6} | options
    model = BayesModel(net, data, priors, seed, "particles", params, options)
    tables, is_list = model.likelihood.tables, not isinstance(data, Measurements)
    own = None if distance is None else distances.OwnDistance(distance, tables, is_list)
    simulator, d = Simulator(model, own), len(model.names)

    # A regression needs many more simulations than features, and a cloud than dimensions.
    few = max(250, 80 * d, 8 * simulator.observed.shape[1])
    kept = max(n, few)
    budget = 400 * kept if max_simulations is None else max_simulations
    budget = whole_number(budget, "max_simulations", _LEAST_EFFORT * (few + kept))
    size = (
        24.0
        * (budget if tolerance else min(_MOST_EFFORT * kept, budget))
        * (simulator.observed.shape[1] + d)
    )
    check_room(size, "The summaries of a generation", "Pass a smaller n=, or your own distance=.")
    goal = tolerance if tolerance is not None else 0.0 if own else math.sqrt(_WIDENING * (d + 2))
    most_effort = _MOST_EFFORT if tolerance is None else math.inf
    with progress_bar(progress, kept) as report:
        simulator.report = report and (lambda count: report(count / budget))
        generations, finished = _run(simulator, few, kept, goal, most_effort, budget)

    last = generations[-1]
    points = last.points
    if own is None:  # what the tolerance let through is taken out again (Beaumont and others, 2002)
        moved = points - last.offsets @ distances.regression(last.offsets, points, last.weights)
        points = np.where(model.priors.log_density(moved)[:, None] > -np.inf, moved, points)
    chosen = resampled(last.weights, n, model.random)
    samples = model.priors.values(points[chosen])[None]
    repeats = np.unique(last.points[chosen], axis=0, return_counts=True)[1]
    found = ApproximatePosterior(
        samples=samples,
        ess=np.full(d, 1 / ((repeats / n) ** 2).sum()),
        tolerances=np.array([generation.tolerance for generation in generations]),
        origin=model.origin(samples, "abc", "lockstep"),
        names=model.names,
        priors=tuple(map(repr, model.priors.laws)),
        simulations=simulator.count,
        converged=finished,
    )
    _warn(found, last, is_far=own is None and last.tolerance**2 > 4 * (d + 2))
    return found


def _run(
    simulator: Simulator, few: int, kept: int, goal: float, most_effort: float, budget: int
) -> tuple[list[_Generation], bool]:
    """Generations keep `few` until the last. Also returns whether the budget sufficed."""
    random, effort, size = simulator.model.random, _LEAST_EFFORT, few
    generations = [last := _generation(simulator, None, effort * size, size)]
    cloud, is_spent = Cloud.of(last.points, last.weights, _WIDTH, random), False
    while True:
        if simulator.count + effort * (size + kept) > budget:
            effort, size = min(effort, (budget - simulator.count) // kept), kept
            is_spent = True
        before, last = last, _generation(simulator, cloud, effort * size, size)
        generations.append(last)
        old, cloud = cloud, Cloud.of(last.points, last.weights, _WIDTH, random)
        is_stalled = _is_stalled(old, cloud, before.tolerance, last.tolerance)
        is_near = last.tolerance <= goal or (is_stalled and effort >= most_effort)
        is_last, nearest = is_near and size == kept, np.argmin((last.offsets**2).sum(1))
        if simulator.model.widen_for(last.points if is_last else last.points[nearest, None]):
            is_near, is_last, effort, size = False, False, _LEAST_EFFORT, few
        if is_last or is_spent or simulator.count + _LEAST_EFFORT * kept > budget:
            return generations, is_last
        if is_near:
            size = kept
        elif is_stalled:
            effort *= 2


def _is_stalled(before: Cloud, after: Cloud, old_tolerance: float, tolerance: float) -> bool:
    shrinking = np.linalg.eigvals(np.linalg.solve(before.covariance, after.covariance)).real.min()
    return tolerance >= 0.8 * old_tolerance and shrinking > 0.6


def _generation(simulator: Simulator, cloud: Cloud | None, count: int, kept: int) -> _Generation:
    model, distinct = simulator.model, count // simulator.repeats
    points = model.from_prior(distinct) if cloud is None else model.from_cloud(cloud, distinct)
    points, gaps = points.repeat(simulator.repeats, 0), simulator.gaps(points)
    failed = float(np.isnan(gaps).any(1).mean())
    sound = np.isfinite(gaps).all(1)
    if sound.sum() < 4 * len(model.names) + 4:
        raise SimulationError(
            f"Only {sound.sum()} of {count:,} simulations gave a finite distance. Narrow the "
            "priors, raise max_firings=, or let distance= allow for missing values, which are NaN."
        )
    points, gaps = points[sound], gaps[sound]
    if not simulator.distance:
        alike = distances.like_the_data(gaps, kept)
        points, gaps = points[alike], gaps[alike]
    offsets = gaps if simulator.distance else distances.learnt_offsets(points, gaps)
    lengths = offsets[:, 0] if simulator.distance else np.linalg.norm(offsets, axis=1)
    if lengths.min() < 0:
        raise ModelError(f"A distance cannot be negative, and one was {lengths.min():g}.")
    tolerance = float(np.sort(lengths)[:kept][-1])
    points, offsets = points[lengths <= tolerance], offsets[lengths <= tolerance]
    logs = np.zeros(len(points))
    if cloud is not None:
        logs = model.priors.log_density(points) - cloud.log_density(points)
    return _Generation(points, normalised(logs), offsets, tolerance, failed)


def _warn(found: ApproximatePosterior, last: _Generation, is_far: bool) -> None:
    faults = []
    if not found.converged:
        faults.append(
            f"abc stopped at a tolerance of {last.tolerance:.3g} after {found.simulations:,} "
            "simulations, so its draws may be too wide. Raise max_simulations=."
        )
    elif is_far:
        faults.append(
            f"The nearest simulations are still {last.tolerance:.3g} standard deviations from the "
            "data, so the draws mean little. Check the model, and widen the priors."
        )
    if last.failed > 0.05:
        faults.append(
            f"{last.failed:.0%} of the last simulations failed or gave no distance, and the draws "
            "leave their parameters out. Raise max_firings=, or narrow the priors."
        )
    for fault in faults:
        warnings.warn(fault, RuntimeWarning, stacklevel=3)
