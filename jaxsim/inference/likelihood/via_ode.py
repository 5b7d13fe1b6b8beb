"""The likelihood of noisy measurements about the solution of the rate equations."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import ode
from jaxsim.errors import ModelError
from jaxsim.inference.likelihood.experiment import Experiment, Read
from jaxsim.inference.likelihood.noise import Noiseless, Poisson
from jaxsim.inference.likelihood.route import Route, Terms
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.ode.equations import Equations, numbers_of


def _long_times(model: Network) -> Value:
    """By the first of two, a model must have come to rest. An implicit solver takes few steps."""
    equations, numbers = Equations.of(model.structure), jax.lax.stop_gradient(numbers_of(model))
    decays = abs(jnp.diag(equations.jacobian(0.0, equations.variables(numbers) + 1, numbers)))
    slowest = jnp.min(decays, where=decays > 0, initial=np.inf)
    return jnp.clip(100 / slowest, 1e8, 1e14) * np.array([0.37, 1.0])


def _settled(amounts: Value) -> Value:
    """The second row, which is NaN unless it agrees with the first."""
    early, late = amounts
    is_still = jnp.abs(late - early).max() <= 1e-5 * jnp.abs(late).max() + 1e-12
    return jnp.where(is_still, late, np.nan)


def integrator(options: Mapping[str, Any]) -> ode.ODE:
    method = options.get("method", ode.ODE(max_steps=100_000))
    if not isinstance(method, ode.ODE):
        raise ModelError(f"With via='ode' or 'moments', method= takes js.ODE(...), not {method!r}.")
    return method


@dataclasses.dataclass(frozen=True)
class RateEquations(Route):
    method: ode.ODE
    options = ("method",)

    @classmethod
    def attached(cls, experiment: Experiment, options: Mapping[str, Any]) -> Experiment:
        """Cells without a noise law are Poisson, as they are in a network of first-order steps."""
        is_bare = [isinstance(noise, Noiseless) for noise in experiment.noises]
        if experiment.followed and any(is_bare):
            raise ModelError(
                "The rate equations have no noise of their own, so via='ode' needs the "
                "TimeCourse's noise=. For least squares, pass noise=js.Normal('sigma') and make "
                "'sigma' free."
            )
        pairs = zip(is_bare, experiment.noises, strict=True)
        noises = tuple(Poisson() if bare else noise for bare, noise in pairs)
        return experiment.replace(route=cls(integrator(options)), noises=noises)

    def _course(
        self, network: Network, amounts: Value, times: Value, t0: Value, names: tuple[str, ...]
    ) -> Value:
        """(names, times)."""
        numbers = network.values[None], amounts[None]
        return ode.integrate(self.method, network, *numbers, times, t0, names, None, "flag").saved[
            0
        ]

    def _solved(self, series: Experiment, times: Value) -> dict[str, Value]:
        network, start, amounts = series.network, series.start, series.network.amounts
        if series.starts_at_rest:
            model = series.resting_model()
            late = self._course(model, model.amounts, _long_times(model), 0.0, model.species)
            amounts = _settled(late.T)
        elif start is not None:
            amounts = series.start_moments()[0]
        saved = self._course(network, amounts, times, series.t0, series.names_read)
        return dict(zip(series.names_read, saved, strict=True))

    def terms(self, series: Experiment, key: Value, floor: Value | None) -> Terms:
        rows = series.rows
        course = {name: x[rows.at] for name, x in self._solved(series, rows.times).items()}
        for name, noise in zip(series.names, series.noises, strict=True):
            if noise.is_count:  # a solution that decays ends as rounding noise of either sign
                course[name] = jnp.maximum(course[name], 0.0) + (0.0 if floor is None else floor)
        return Terms(series.log_weight(rows.values, course.__getitem__))

    def draws(self, series: Experiment, times: Value, n: int, key: Value) -> Read:
        course = self._solved(series, times)
        return lambda name: np.broadcast_to(course[name], (n, len(times)))
