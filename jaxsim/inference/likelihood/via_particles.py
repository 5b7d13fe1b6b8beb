"""An unbiased estimate of the likelihood, from simulated systems."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp

from jaxsim.ensemble.simulate import simulate
from jaxsim.ensemble.study import whole_number
from jaxsim.inference.likelihood.experiment import Experiment, Read
from jaxsim.inference.likelihood.route import Route, Terms
from jaxsim.inference.likelihood.via_master import Master
from jaxsim.inference.particles import particle_filter
from jaxsim.network.functions import Value

_CHAINS_A_CELL, _PARTICLES = 200, 1000


@dataclasses.dataclass(frozen=True)
class Particles(Route):
    n: int  # for a time course, or for each cell of a snapshot
    cells: int  # the most at one time
    is_whole: bool  # whether no value is missing
    method: Any
    max_firings: float
    master: Master  # finds a stationary start
    options = ("particles", "method", "max_firings", "max_states", "max_work")
    is_random = True
    counts_molecules = True

    @classmethod
    def attached(cls, experiment: Experiment, options: Mapping[str, Any]) -> Experiment:
        rows = experiment.rows
        n = options.get("particles", _PARTICLES if experiment.followed else _CHAINS_A_CELL)
        cells = max(np.bincount(*own).max() for own in zip(rows.at, rows.weights, strict=True))
        route = cls(
            n=whole_number(n, "particles", 1),
            cells=int(cells),
            is_whole=not np.isnan(rows.values[rows.weights > 0]).any(),
            method=options.get("method"),
            max_firings=options.get("max_firings", 1e7),
            master=Master(options["tol"], options["max_states"]),
        )
        return experiment.replace(route=route)

    def _options(self, series: Experiment) -> tuple[dict[str, Any], Value]:
        """The arguments of a simulation, and the leaks of its start."""
        start, leaks = self.master.start(series)
        options = {"initial": start, "t0": series.t0, "method": self.method, "on_failure": "flag"}
        return options | {"max_firings": self.max_firings}, leaks

    def terms(self, series: Experiment, key: Value, floor: Value | None) -> Terms:
        rows, (options, leaks) = series.rows, self._options(series)
        if series.followed:

            def log_weight(index: Value, amounts: Any) -> Value:
                return series.log_weight(rows.values[index], amounts.__getitem__)

            found = particle_filter(
                series.network, rows.times, log_weight, n=self.n, seed=key, **options
            )
            return Terms(found.terms, leaks)

        # Each time has chains of its own, since only a product of independent means is unbiased.
        def at_time(own: tuple[Value, Value]) -> Value:
            index, key = own
            read = _simulated(series, rows.times[index][None], self.n * self.cells, key, options)
            cells = jnp.where(rows.at == index, rows.weights, 0.0)
            estimate = _matched if series.is_exact and self.is_whole else _averaged
            logs = estimate(series, lambda name: read(name)[:, 0], cells, self.cells)
            failed = jnp.isnan(read(series.names[0])).any()
            return jnp.where(cells > 0, jnp.where(failed, np.nan, logs), 0.0)

        keys = jax.random.split(key, len(rows.times))
        return Terms(jax.lax.map(at_time, (np.arange(len(rows.times)), keys)).sum(0), leaks)

    def draws(self, series: Experiment, times: Value, n: int, key: Value) -> Read:
        return _simulated(series, times, n, key, self._options(series)[0])


def _simulated(series: Experiment, times: Value, n: int, key: Value, options: Any) -> Read:
    """Paths as (n, times), which are NaN if their chain failed."""
    params = series.network.structure.param_index
    saved = [name for name in series.names_read if name not in params]
    run = simulate(series.network, times, n=n, seed=key, save=saved, progress=False, **options)
    constant = series.reader((), series.network.values, times)
    whole = jnp.where(run.status == 0, 1.0, np.nan)[:, None] * jnp.ones(len(times))
    return lambda name: whole * (run[name] if name in saved else constant(name))


def _matched(series: Experiment, read: Read, cells: Value, most: int) -> Value:
    """The log-chance for each cell that chains drawn without replacement show the cells' counts."""
    chains = jnp.stack([read(name) for name in series.names], -1)
    hits = jax.lax.map(lambda row: (chains == row).all(-1).sum(), series.rows.values)

    def log_falling(n: Value, k: Value) -> Value:
        return jnp.where(n >= k, gammaln(n + 1.0) - gammaln(jnp.maximum(n - k, 0) + 1.0), -np.inf)

    total = cells.sum()
    return log_falling(hits, cells) / cells - log_falling(len(chains), total) / total


def _averaged(series: Experiment, read: Read, cells: Value, most: int) -> Value:
    """The log of the mean noise density over a cell's own chains, averaged over equal cells."""
    row = jnp.searchsorted(cells.cumsum(), np.arange(most), side="right")
    measured = series.rows.values[jnp.minimum(row, len(cells) - 1), None]
    logs = series.log_weight(measured, lambda name: read(name).reshape(most, -1))
    means = logsumexp(logs, -1) - np.log(logs.shape[-1])
    return jnp.zeros(len(cells)).at[row].add(means, mode="drop") / cells
