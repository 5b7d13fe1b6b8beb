"""A model, its data and priors: what both kinds of posterior start from."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsim.errors import ModelError, SimulationError
from jaxsim.inference.bayes.cloud import Cloud, outermost
from jaxsim.inference.bayes.priors import Priors
from jaxsim.inference.likelihood.failures import check_free, describe
from jaxsim.inference.likelihood.likelihood import Likelihood
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.metropolis.arguments import checked_key
from jaxsim.network import Network
from jaxsim.network.arguments import check_network
from jaxsim.network.overrides import named
from jaxsim.results.result import Origin, Sweep


class BayesModel:
    """Its points are in the coordinates of `Priors`."""

    def __init__(
        self,
        net: Network,
        data: Any,
        priors: Any,
        seed: Any,
        via: str | None,
        params: Mapping[str, Any] | None,
        options: Mapping[str, Any],
    ) -> None:
        if is_tracing():
            raise ModelError(
                "A posterior cannot be found under jit, vmap or grad. There, give "
                "js.log_likelihood to js.metropolis.sample."
            )
        self.priors, self.key = Priors.of(priors), checked_key(seed)
        self.names, self.random = tuple(priors), np.random.default_rng(self.key)
        params = dict(named(params, "params"))
        for name in self.names & check_network(net).extras.keys():
            raise ModelError(
                f"{name!r} is an input or a pytree, and a prior is for one number. Scale it by a "
                "plain parameter, or give js.log_likelihood to NumPyro."
            )
        own = {**net.initial, **net.params, **params}
        guess: Any = [own.get(name) for name in self.names]
        guess = np.array([x if isinstance(x, int | float | np.number) else np.nan for x in guess])
        is_inside = (guess > self.priors.low) & (guess < self.priors.high)
        guess = np.where(is_inside, guess, self.priors.quantiles(np.full(len(guess), 0.5)))
        self.guess, start = self.priors.points(guess), zip(self.names, guess, strict=True)
        params |= dict(start)
        if via not in ("ode", "moments"):  # so that a free count is refused for what it is
            params |= {name: round(params[name]) for name in self.names if name in net.species}
        self.likelihood = Likelihood(net, data, self.names, via, params, options)
        check_free(self.likelihood)
        self.likelihood.find_bounds(self.likelihood.start)

    def next_seed(self) -> int:
        return int(self.random.integers(2**62))

    def log_likelihoods(self, points: np.ndarray) -> np.ndarray:
        evaluate = self.likelihood.evaluate
        found = np.array([evaluate(x, self.next_seed()).total for x in self.priors.values(points)])
        return np.where(found < np.inf, found, -np.inf)

    def log_posterior(self, points: np.ndarray) -> np.ndarray:
        return self.log_likelihoods(points) + self.priors.log_density(points)

    def from_prior(self, count: int) -> np.ndarray:
        shares = self.random.random((count, len(self.names)))
        return self.priors.points(self.priors.quantiles(shares))

    def from_cloud(self, cloud: Cloud, count: int) -> np.ndarray:
        """Draws that the priors allow."""
        points = np.zeros((0, len(self.names)))
        while len(points) < count:
            new = cloud.draw(count, self.random)
            points = np.vstack([points, new[self.priors.log_density(new) > -np.inf]])
        return points[:count]

    def widen_for(self, points: np.ndarray) -> bool:
        """Makes the master equation's bounds hold the model at some points. True if they moved."""
        likelihood, moved = self.likelihood, False
        if not likelihood.has_bounds:
            return False
        tried = np.vstack([outermost(points), points[:: len(points) // 32 + 1]])
        for values in self.priors.values(tried):
            if likelihood.explain_leak(likelihood.evaluate(values, 0)):
                found, widened = likelihood.evaluate_widening(values)
                if fault := likelihood.explain_leak(found):
                    raise SimulationError(f"At {describe(likelihood, values)}: {fault}")
                moved |= widened
        return moved

    def origin(self, samples: np.ndarray, method: Any, engine: str) -> Origin:
        medians = dict(zip(self.names, np.median(samples, (0, 1)), strict=True))
        network = self.likelihood.network.with_values(medians)
        return Origin(network, Sweep((), ()), self.likelihood.t0, self.key, method, engine)
