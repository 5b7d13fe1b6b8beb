"""A Gaussian likelihood from the linear-noise approximation. A time course is Kalman-filtered."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import moments
from jaxsim.errors import ModelError
from jaxsim.inference.likelihood.experiment import Experiment, Read
from jaxsim.inference.likelihood.route import Route, Terms
from jaxsim.inference.likelihood.via_ode import integrator
from jaxsim.network.expression import Symbol
from jaxsim.network.functions import Value
from jaxsim.ode import ODE

_SHARPEST = 1 / (2 * np.pi)  # the variance at which a certain count has a probability of 1


@dataclasses.dataclass(frozen=True)
class LinearNoise(Route):
    method: ODE
    options = ("method",)

    @classmethod
    def attached(cls, experiment: Experiment, options: Mapping[str, Any]) -> Experiment:
        structure = experiment.network.structure
        read = structure.names_read(*map(Symbol, experiment.names_read))
        for name in read & set(structure.changing_params):
            raise ModelError(
                f"What was measured depends on {name!r}, which events change, and via='moments' "
                "cannot follow that. Use via='master', via='particles' or via='ode'."
            )
        return experiment.replace(route=cls(integrator(options)))

    def _start(self, series: Experiment) -> tuple[Value, Value]:
        if series.starts_at_rest:
            model = series.resting_model()
            rest = moments.linear_noise(model, integrator=self.method, on_failure="flag")
            return rest.means, rest.covariance
        if series.start is not None:
            return series.start_moments()
        amounts = series.network.amounts
        return amounts, np.zeros((len(amounts), len(amounts)))

    def _course(self, series: Experiment, times: Value, revise: Any = None) -> tuple[Value, Value]:
        mean, covariance = self._start(series)
        if series.sees_its_start and revise is None:
            return jnp.tile(mean, (len(times), 1)), jnp.tile(covariance, (len(times), 1, 1))
        return moments.propagate(
            series.network, mean, covariance, times, series.t0, revise, integrator=self.method
        )

    def terms(self, series: Experiment, key: Value, floor: Value | None) -> Terms:
        rows = jax.tree.map(jnp.asarray, series.rows)

        def revise(index: Value, mean: Value, covariance: Value, _: Value, t: Value) -> tuple:
            _, mean, covariance = _observed(series, mean, covariance, t, rows.values[index])
            # Rounding, or a reading far below a small count, can take either below 0.
            below = jnp.diag(jnp.where(jnp.diag(covariance) < 0, jnp.diag(covariance), 0.0))
            return jnp.where(mean < 0, 0.0, mean), covariance - below

        means, covariances = self._course(series, rows.times, revise if series.followed else None)

        def log_density(at: Value, measured: Value) -> Value:
            return _observed(series, means[at], covariances[at], rows.times[at], measured)[0]

        return Terms(jax.vmap(log_density)(rows.at, rows.values))

    def draws(self, series: Experiment, times: Value, n: int, key: Value) -> Read:
        means, covariances = self._course(series, times)
        half = jax.random.multivariate_normal(
            key, means, covariances, (n // 2, len(times)), method="svd"
        )
        # Mirrored pairs have the exact mean.
        amounts, shape = jnp.concatenate([half, 2 * means - half]), (n, len(times))
        read = series.reader(jnp.moveaxis(amounts, -1, 0), series.network.values, times)
        return lambda name: jnp.broadcast_to(read(name), shape)


def _observed(
    series: Experiment, mean: Value, covariance: Value, t: Value, measured: Value
) -> tuple[Value, Value, Value]:
    """A row's log-density, and the moments given it.

    Its values are taken one at a time, so that one which follows from the others needs no care.
    """

    def reader(amounts: Value) -> Read:
        return series.reader(amounts, series.network.values, t)

    def predicted(amounts: Value) -> Value:
        return jnp.stack([1.0 * reader(amounts)(name) for name in series.names])

    prior, total = mean, jnp.float64(0)
    centres, slopes = predicted(prior), jax.jacfwd(predicted)(prior)
    spreads = ((slopes @ covariance) * slopes).sum(1)
    levels = series.levels(reader(prior))
    for i, (noise, level) in enumerate(zip(series.noises, levels, strict=True)):
        seen, shared = ~jnp.isnan(measured[i]), covariance @ slopes[i]
        variance = slopes[i] @ shared + noise.variance(centres[i], spreads[i], level)
        variance = jnp.maximum(variance, _SHARPEST) if noise.is_count else variance
        gap = jnp.nan_to_num(measured[i]) - centres[i] - slopes[i] @ (mean - prior)
        total -= seen * (gap**2 / variance + jnp.log(2 * np.pi * variance)) / 2
        gain = seen * shared / variance
        mean, covariance = mean + gain * gap, covariance - jnp.outer(gain, shared)
    return total, mean, covariance
