"""Finds where a posterior lies, and roughly its shape, so that chains can start there.

Each round draws from a cloud, and moves the cloud towards the posterior as far as the draws can
support: their importance weights are raised to a power that leaves a quarter of them effective.
"""

import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.inference.bayes.cloud import Cloud, normalised
from jaxsim.inference.bayes.model import BayesModel
from jaxsim.inference.likelihood.failures import explain_failure

_WIDTH, _MOST_ROUNDS, _MOST_TRIES, _PATIENCE = 0.45, 60, 8, 3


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


def moved_to_posterior(model: BayesModel, cloud: Cloud) -> Cloud:
    count, best, stalled = 24 * (len(model.names) + 1), -np.inf, 0
    for _ in range(_MOST_ROUNDS):
        points = model.from_cloud(cloud, count)
        logs = log_likelihoods(model, points) + model.priors.log_density(points)
        points, logs = points[logs > -np.inf], logs[logs > -np.inf]
        if len(points) < len(model.names) + 4:
            continue
        effective = max(min(count / 4, len(points) / 2), 2)
        weights, power = _softened(logs - cloud.log_density(points), effective)
        cloud = Cloud.of(points, weights, _WIDTH, model.random)
        # Noise, or a curved ridge, keeps the power low for ever.
        level = weights @ logs
        best, stalled = (level, 0) if level > best + 0.5 else (best, stalled + 1)
        if power == 1 or stalled == _PATIENCE:
            break
    return cloud
