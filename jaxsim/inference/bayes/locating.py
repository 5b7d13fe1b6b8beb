"""Finds where a posterior lies, and roughly its shape, so that chains can start there.

Each round draws from a cloud, and moves the cloud towards the posterior as far as the draws can
support: their importance weights are raised to a power that leaves a quarter of them effective.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.inference.bayes.cloud import Cloud, normalised
from jaxsim.inference.bayes.model import BayesModel
from jaxsim.inference.likelihood.failures import explain_failure

_WIDTH, _MOST_ROUNDS, _MOST_TRIES, _PATIENCE = 0.45, 60, 8, 3
_AS_GOOD, _FAR = 6.0, 6.0  # in the log-density of the posterior, and of the cloud
_CANDIDATES = 24  # for a second mode, in each dimension


def log_likelihoods(model: BayesModel, points: np.ndarray) -> np.ndarray:
    evaluate = model.likelihood.evaluate
    found = np.array([evaluate(x, model.next_seed()).total for x in model.priors.values(points)])
    return np.where(found < np.inf, found, -np.inf)


def _softened(log_weights: np.ndarray, effective: float) -> tuple[np.ndarray, float]:
    """The weights to the highest power that leaves so many effective, and that power."""
    power = 1.0
    while power > 1e-300 and (normalised(power * log_weights) ** 2).sum() * effective > 1:
        power *= 0.8
    return normalised(power * log_weights), power


def first_cloud(model: BayesModel) -> Cloud:
    """From the prior, and from about the network's own values, in case few points are possible."""
    count, d = 24 * (len(model.names) + 1), len(model.names)
    points, logs = np.zeros((0, d)), np.zeros(0)
    for attempt in range(_MOST_TRIES):
        near = model.guess + 0.5**attempt * model.random.normal(size=(count // 4, d))
        near = near[model.priors.log_density(near) > -np.inf]
        new = np.concatenate([model.from_prior(count), near if attempt else near[:0]])
        found = log_likelihoods(model, new)
        points, logs = (
            np.vstack([points, new[found > -np.inf]]),
            np.append(logs, found[found > -np.inf]),
        )
        if len(points) >= 2 * d + 6:
            break
    if len(points) <= d + 1:
        raise _no_possible_point(model)
    return Cloud.of(points, _softened(logs, len(points) / 3)[0], _WIDTH, model.random)


def _no_possible_point(model: BayesModel) -> Exception:
    likelihood, values = model.likelihood, model.priors.values(model.guess)
    found = likelihood.evaluate(values, 0)
    if likelihood.is_random or np.isfinite(found.total):
        return SimulationError(
            "The data were impossible at nearly all points tried. Narrow the priors, or give the "
            "network better values to start from. With via='particles', raise particles= or give "
            "the data a noise=."
        )
    return explain_failure(likelihood, values, found)


class _Climb(NamedTuple):
    cloud: Cloud
    level: float  # the typical log-density of the posterior there
    has_arrived: bool  # else it stalled, still wider than the posterior
    points: np.ndarray  # all that were tried on the way
    logs: np.ndarray


def _log_posterior(model: BayesModel, points: np.ndarray) -> np.ndarray:
    return log_likelihoods(model, points) + model.priors.log_density(points)


def _climbed(model: BayesModel, cloud: Cloud) -> _Climb:
    count, best, stalled, seen = 24 * (len(model.names) + 1), -np.inf, 0, []
    power = 0.0
    for _ in range(_MOST_ROUNDS):
        points = model.from_cloud(cloud, count)
        seen.append((points, logs := _log_posterior(model, points)))
        points, logs = points[logs > -np.inf], logs[logs > -np.inf]
        if len(points) < len(model.names) + 4:
            continue
        effective = max(min(count / 4, len(points) / 2), 2)
        weights, power = _softened(logs - cloud.log_density(points), effective)
        before, cloud = cloud, Cloud.of(points, weights, _WIDTH, model.random)
        if power < 1:  # or on a long slope it would shrink to a halt
            shift = cloud.centres.mean(0) - before.centres.mean(0)
            cloud = dataclasses.replace(cloud, covariance=cloud.covariance + np.outer(shift, shift))
        # Noise, or a curved ridge, keeps the power low for ever.
        level = weights @ logs
        best, stalled = (level, 0) if level > best + 0.5 else (best, stalled + 1)
        if power == 1 or stalled == _PATIENCE:
            break
    return _Climb(cloud, best, power == 1, *map(np.concatenate, zip(*seen, strict=True)))


def _beyond_a_valley(model: BayesModel, climb: _Climb) -> np.ndarray | None:
    """The best point tried that is far from the cloud, and better than the point half way."""
    cloud, points, logs = climb.cloud, climb.points, climb.logs
    is_far = cloud.log_density(points) < cloud.log_density(cloud.centres).min() - _FAR
    far = np.flatnonzero(is_far & (logs > -np.inf))
    far = far[np.argsort(-logs[far])[: _CANDIDATES * points.shape[1]]]
    halfway = (points[far] + cloud.centres[0]) / 2
    apart = far[_log_posterior(model, halfway) < logs[far] - 2] if far.size else far
    return points[apart[0]] if apart.size else None


def moved_to_posterior(model: BayesModel, cloud: Cloud) -> Cloud:
    """A cloud may drift to one of two modes by chance, so a promising point gets a climb too."""
    first = _climbed(model, cloud)
    if not first.has_arrived or (start := _beyond_a_valley(model, first)) is None:
        return first.cloud
    spread = np.diag((start - first.cloud.centres[0]) ** 2) / 25 + first.cloud.covariance
    second = _climbed(model, Cloud(start[None], spread, _WIDTH))
    if abs(first.level - second.level) > _AS_GOOD:
        return max(first, second, key=lambda climb: climb.level).cloud
    points = np.vstack([first.cloud.centres, second.cloud.centres])
    return Cloud.of(points, np.full(len(points), 1 / len(points)), _WIDTH, model.random)
