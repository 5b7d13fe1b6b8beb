"""A model, its data and priors: what both kinds of posterior start from."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsim.errors import ModelError, SimulationError
from jaxsim.inference.bayes import priors as laws
from jaxsim.inference.fitting.diagnosis import check_free
from jaxsim.inference.fitting.likelihood import Likelihood
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.metropolis.arguments import checked_key
from jaxsim.network import Network
from jaxsim.network.arguments import check_network
from jaxsim.network.functions import Value
from jaxsim.network.network import named
from jaxsim.results.result import Origin, Sweep


@dataclasses.dataclass(frozen=True)
class Compilable:
    """`work(likelihood, values, *key)` as a function of coordinates, a key if any, and `numbers`.

    It equals any that differs only in those numbers, so new data and priors compile nothing.
    """

    work: Callable[..., Any]
    structure: Any
    likelihood: Likelihood = dataclasses.field(compare=False)

    def __call__(self, coordinates: Value, *rest: Any) -> Any:
        *key, (experiments, priors) = rest
        likelihood = copy.copy(self.likelihood)
        likelihood.parts = [
            dataclasses.replace(part, placed=part.placed._replace(experiment=experiment))
            for part, experiment in zip(likelihood.parts, experiments, strict=True)
        ]
        return self.work(likelihood, coordinates, laws.values_at(priors, coordinates), *key)


class Question:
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
        given, self.key = laws.checked(priors), checked_key(seed)
        self.names, self.priors = tuple(given), list(given.values())
        self.random = np.random.default_rng(self.key)
        params = dict(named(params, "params"))
        own = {**check_network(net).initial, **net.params, **params}
        guesses = [own.get(name) for name in self.names]
        guesses = [x if isinstance(x, int | float | np.number) else np.nan for x in guesses]
        self.guess = laws.coordinates_of(self.priors, np.array(guesses, float))
        start = zip(self.names, self.values(self.guess), strict=True)
        params |= {name: value for name, value in start if name not in net.extras}
        self.likelihood = Likelihood(net, data, self.names, via, params, **options)
        check_free(self.likelihood, None)

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        return laws.values_at(self.priors, coordinates)

    def next_seed(self) -> int:
        return int(self.random.integers(2**62))

    def from_prior(self, count: int) -> np.ndarray:
        return self.random.logistic(size=(count, len(self.names)))

    def compilable(self, work: Callable[..., Any]) -> tuple[Compilable, Any]:
        """And its numbers."""
        parts = self.likelihood.parts
        numbers = [part.placed.experiment for part in parts], self.priors
        structure = tuple(part.route for part in parts), jax.tree.structure(numbers)
        return Compilable(work, structure, self.likelihood), numbers

    def widen_for(self, coordinates: np.ndarray) -> bool:
        """Makes the master equation's bounds hold the model at some points. True if they moved."""
        likelihood, moved = self.likelihood, False
        if not any(part.master for part in likelihood.parts):
            return False
        extremes = itertools.chain(coordinates.argmin(0), coordinates.argmax(0))
        spread = range(0, len(coordinates), len(coordinates) // 32 + 1)
        for values in self.values(coordinates[list(dict.fromkeys([*extremes, *spread]))]):
            if likelihood.leak_fault(likelihood.evaluate(values, 0)):
                moved |= likelihood.cover(values)
                if fault := likelihood.leak_fault(likelihood.evaluate(values, 0)):
                    raise SimulationError(f"At {self.describe(values)}: {fault}")
        return moved

    def describe(self, values: np.ndarray) -> str:
        return ", ".join(f"{name} = {x:.4g}" for name, x in zip(self.names, values, strict=True))

    def origin(self, samples: np.ndarray, method: Any, engine: str) -> Origin:
        medians = dict(zip(self.names, np.median(samples, (0, 1)), strict=True))
        network = self.likelihood.network.with_values(medians)
        return Origin(network, Sweep((), ()), self.likelihood.t0, self.key, method, engine)
