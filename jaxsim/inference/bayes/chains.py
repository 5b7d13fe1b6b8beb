"""Metropolis chains on a posterior, for a likelihood that is dear to evaluate.

Most proposals come straight from a cloud that imitates the posterior, and so cross it in one step.
The others are a random walk, which goes on where the cloud is wrong.
"""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtr

from jaxsim import metropolis
from jaxsim.inference.bayes.cloud import TAILS, Cloud, outermost
from jaxsim.inference.bayes.model import BayesModel
from jaxsim.inference.likelihood.likelihood import evaluated
from jaxsim.network.functions import Value

_LEAPS = 0.7  # the share of proposals from the cloud
_WIDTH = 0.5
_STAGES = 4  # of warm-up. After each but the last, the cloud is made anew from the draws


def _log_density(point: Value, *rest: Any) -> Value:
    """It takes the data and priors as arguments, so that new ones compile nothing."""
    *key, experiments, priors = rest
    # Leaks are not refused here, which would cut the posterior off unseen. They widen bounds.
    total = evaluated(experiments, priors.values(point), *key).total
    prior = priors.log_density(point)
    return jnp.where(prior > -np.inf, total + prior, -np.inf)


@jax.jit
def _propose(key: Value, x: Value, centres: Value, factor: Value, inverse: Value) -> tuple:
    """A point, and the log of Hastings's ratio. `factor` is the cloud's."""
    d = len(x)
    z = jax.random.normal(key, (d + TAILS + 3,))  # one draw, since each is slow to compile
    z, (kind, which, length) = z[:-3], ndtr(z[-3:])
    step = factor @ z[:d]
    leap = centres[(which * len(centres)).astype(int)] + step / jnp.sqrt((z[d:] ** 2).mean())
    walk = x + step * 2.38 / (_WIDTH * np.sqrt(d)) * 0.1 ** (length**2)

    def log_cloud(point: Value) -> Value:
        offsets = inverse @ (point - centres).T
        return logsumexp(-(TAILS + d) / 2 * jnp.log1p((offsets**2).sum(0) / TAILS))

    leaps = kind < _LEAPS
    return jnp.where(leaps, leap, walk), jnp.where(leaps, log_cloud(x) - log_cloud(leap), 0.0)


def sampled(
    model: BayesModel, cloud: Cloud, n: int, warmup: int, steps: int, thin: int, settings: Any
) -> metropolis.Chains:
    """In the priors' coordinates."""
    likelihood, cloud = model.likelihood, dataclasses.replace(cloud, width=_WIDTH)
    experiments = likelihood.experiments
    if settings["temperatures"] is None:  # hot chains stray too far to choose a solver for them
        experiments = likelihood.experiments_for(model.priors.values(outermost(cloud.centres)))

    def run(starts: Value, cloud: Cloud, warmup: int, steps: int, thin: int) -> metropolis.Chains:
        shape = cloud.centres, cloud.factor, np.linalg.inv(cloud.factor)
        with warnings.catch_warnings(action="ignore", category=metropolis.MixingWarning):
            return metropolis.sample(
                _log_density,
                starts,
                steps,
                seed=model.next_seed(),
                proposal=metropolis.Proposal(_propose, args=shape),
                warmup=warmup,
                thin=thin,
                args=(experiments, model.priors),
                noisy=likelihood.is_random,
                **settings,
            )

    starts, stage = np.resize(cloud.centres, (n, len(model.names))), warmup // _STAGES
    seen = [cloud.centres]
    for _ in range(_STAGES - 1 if stage else 0):
        draws = np.asarray(run(starts, cloud, 0, stage, 1).samples)
        seen.append(draws.reshape(-1, len(model.names)))
        starts, cloud = draws[:, -1], cloud.refitted(np.vstack(seen), model.random)
    return run(starts, cloud, warmup - (_STAGES - 1) * stage, steps, thin)
