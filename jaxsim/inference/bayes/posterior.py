"""`posterior`: Metropolis chains on the likelihood, or on an unbiased estimate of it."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsim.ensemble.study import whole_number
from jaxsim.errors import SimulationError
from jaxsim.inference.bayes import locating
from jaxsim.inference.bayes.chains import sampled
from jaxsim.inference.bayes.cloud import Cloud
from jaxsim.inference.bayes.model import BayesModel
from jaxsim.inference.bayes.results import Posterior
from jaxsim.inference.likelihood.likelihood import MOST_WIDENINGS
from jaxsim.network import Network

_NOISE = 1.0  # the variance of an estimated log-likelihood that gives most for the work
_MOST_FAILED = 0.02


def posterior(
    net: Network,
    data: Any,
    priors: Mapping[str, Any],
    via: str | None = None,
    *,
    seed: Any = None,
    n: int = 4,
    steps: int | None = None,
    warmup: int | None = None,
    thin: int = 1,
    temperatures: Any = None,
    params: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Posterior:
    """Draws of the parameters in `priors`, given `data`. Takes `log_likelihood`'s arguments too.

    Args:
        priors: a `Uniform`, a `LogUniform` or a NumPyro distribution for each name.
        via: "master" (the default), "moments", "ode", or "particles" for particle marginal chains.
        seed: a whole number or a JAX key.
        n: the number of chains.
        steps: of each chain; for d parameters, by default 300 (d + 1) via "master", and else
            500 (d + 1).
        warmup: further steps, not kept; by default half as many.
        thin, temperatures: as in `js.metropolis.sample`.
        params: values to use in place of the network's.

    >>> cells = js.Snapshots({"X": [8, 12, 10, 6]}, columns="X")
    >>> priors = {"k": js.LogUniform(1, 100)}
    >>> found = js.posterior(js.models.birth_death(), cells, priors, seed=0)
    >>> round(found.params["k"])
    9
    """
    model = BayesModel(net, data, priors, seed, via, params, options)
    noisy, n = model.likelihood.is_random, whole_number(n, "n", 1)
    if steps is None:
        steps = (300 if model.likelihood.via == "master" else 500) * (len(model.names) + 1)
    steps, thin = whole_number(steps, "steps", 1), whole_number(thin, "thin", 1)
    warmup = whole_number(steps // 2 if warmup is None else warmup, "warmup", 0)
    settings = {"temperatures": temperatures, "progress": progress}

    cloud = locating.moved_to_posterior(model, locating.first_cloud(model))
    for _ in range(MOST_WIDENINGS):
        if model.widen_for(cloud.centres):
            cloud = locating.moved_to_posterior(model, cloud)
            continue
        if noisy and options.get("particles") is None:
            _choose_particles(model, cloud)
        chains = sampled(model, cloud, n, warmup, steps, thin, settings)
        points = np.asarray(chains.samples)
        if not model.widen_for(points.reshape(-1, len(model.names))):
            break
    else:
        raise SimulationError(
            "The posterior keeps outgrowing the master equation's bounds. Narrow the priors, or "
            "use via='moments'."
        )

    samples = model.priors.values(points)
    found = Posterior(
        samples=samples,
        acceptance=np.asarray(chains.acceptance),
        nan_proposals=np.asarray(chains.nan_proposals),
        swap_acceptance=np.asarray(chains.swap_acceptance),
        proposal_covariance=None,
        origin=model.origin(
            samples, dataclasses.replace(chains.method, warmup=warmup), chains.engine
        ),
        names=model.names,
        priors=tuple(map(repr, model.priors.laws)),
        via=model.likelihood.via,
        particles=model.likelihood.experiments[0].route.n if noisy else None,  # type: ignore[attr-defined]
    )
    found.warn_unless_mixed()
    if (failed := found.nan_proposals.mean() / steps) > _MOST_FAILED:
        warnings.warn(
            f"The model failed at {failed:.0%} of the points proposed, and the posterior leaves "
            "them out. Keep the priors to values at which it can be solved.",
            RuntimeWarning,
            stacklevel=2,
        )
    return found


def _choose_particles(model: BayesModel, cloud: Cloud) -> None:
    """More cost more, and fewer leave a chain stuck on a lucky estimate."""
    middle = np.median(cloud.centres, 0)
    centre = cloud.centres[np.argmin(((cloud.centres - middle) ** 2).sum(1))]
    logs = model.log_likelihoods(np.tile(centre, (24, 1)))
    variance = logs.var(ddof=1) if np.isfinite(logs).all() else 4 * _NOISE
    factor = 2.0 ** np.clip(np.ceil(np.log2(variance / _NOISE + 1e-9)), -3, 4)
    for i, part in enumerate(model.likelihood.parts):
        n = part.experiment.route.n  # type: ignore[attr-defined]
        model.likelihood.parts[i] = part.with_route(n=max(int(n * factor), 2))
