"""Finds where a posterior lies, and roughly its shape, so that chains can start there.

Each round draws from a cloud, and moves the cloud towards the posterior as far as the draws can
support: their importance weights are raised to a power that leaves a quarter of them effective.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.inference.bayes.cloud import Cloud, normalised
from jaxsim.inference.bayes.model import BayesModel
from jaxsim.inference.bayes.peaks import is_beyond_valleys, loneliest, summits, swapped
from jaxsim.inference.likelihood.failures import explain_failure

_WIDTH, _MOST_ROUNDS, _MOST_TRIES, _PATIENCE = 0.45, 60, 8, 3
_AS_GOOD = 8.0  # in the log of a mode's mass
_EARLY_ROUNDS, _MOST_MODES = 3, 8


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
        found = model.log_likelihoods(new)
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
    peak: np.ndarray  # the best point of the last round
    early: tuple[np.ndarray, ...]  # the points of the first rounds, and their log-densities

    @property
    def log_mass(self) -> float:
        return self.level + np.linalg.slogdet(self.cloud.covariance)[1] / 2


def _climbed(model: BayesModel, cloud: Cloud) -> _Climb:
    count, best, stalled, seen = 24 * (len(model.names) + 1), -np.inf, 0, []
    power, peak = 0.0, cloud.centres[0]
    for _ in range(_MOST_ROUNDS):
        points = model.from_cloud(cloud, count)
        seen.append((points, logs := model.log_posterior(points)))
        points, logs = points[logs > -np.inf], logs[logs > -np.inf]
        if len(points) < len(model.names) + 4:
            continue
        effective, peak = max(min(count / 4, len(points) / 2), 2), points[logs.argmax()]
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
    early = tuple(map(np.concatenate, zip(*seen[:_EARLY_ROUNDS], strict=True)))
    return _Climb(cloud, best, power == 1, peak, early)


def _climbed_apart(
    model: BayesModel, start: np.ndarray, other: np.ndarray, scale: np.ndarray
) -> _Climb:
    """From a cloud so small that it stays on its own side of the valley."""
    gap = np.linalg.norm((start - other) / scale) * scale
    return _climbed(model, Cloud(start[None], np.diag(gap**2) / 100, _WIDTH))


def moved_to_posterior(model: BayesModel, cloud: Cloud) -> Cloud:
    """A cloud drifts to one of several modes by chance, so the others get climbs of their own."""
    climbs, scale = [first := _climbed(model, cloud)], np.sqrt(cloud.covariance.diagonal())
    least = first.level - _AS_GOOD * len(scale)
    for climb in itertools.islice(climbs, _MOST_MODES):  # which grows meanwhile
        lonely = [loneliest(first.peak, *first.early)] if climb is first else []
        starts = np.vstack([swapped(model, climb.peak), *lonely])
        for start in summits(model, starts, first.level, scale):
            peaks = np.array([own.peak for own in climbs])
            if is_beyond_valleys(model, start, peaks):
                nearest = peaks[np.argmin(abs((peaks - start) / scale).max(1))]
                other = _climbed_apart(model, start, nearest, scale)
                if other.level >= least and is_beyond_valleys(model, other.peak, peaks):
                    climbs.append(other)
    if len(climbs) > 1 and not first.has_arrived:  # it may lie across both
        climbs[0] = _climbed_apart(model, first.peak, climbs[1].peak, scale)
    least = max(climb.log_mass for climb in climbs) - _AS_GOOD
    clouds = [climb.cloud for climb in climbs if climb.log_mass >= least]
    return Cloud.joined(clouds, model.random) if clouds[1:] else clouds[0]
