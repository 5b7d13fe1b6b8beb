"""The exact likelihood, from the master equation. A time course is filtered forwards."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.inference.likelihood.experiment import Experiment, Read, padded_size
from jaxsim.inference.likelihood.route import Route, Terms
from jaxsim.master.equilibrium import settle
from jaxsim.master.problem import Problem
from jaxsim.master.study import Point, Study, described
from jaxsim.master.transient import evolve
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.results import Distribution
from jaxsim.results.distribution import drawn
from jaxsim.results.result import MAX_BINS

_WEIGHTS_AT_ONCE = 2**20


@dataclasses.dataclass(frozen=True)
class Master(Route):
    tol: float
    max_states: float
    sizes: tuple[int, ...] = ()  # of a histogram that holds every measured count
    method: str | None = None  # None leaves the choice to the compiled code
    options = ("tol", "max_states", "max_work")
    counts_molecules = True

    @classmethod
    def attached(cls, experiment: Experiment, options: Mapping[str, Any]) -> Experiment:
        tops = np.nan_to_num(experiment.rows.values).max((0, 1), initial=0)
        sizes = tuple(padded_size(int(top) + 1, 256 if len(tops) == 1 else 16) for top in tops)
        return experiment.replace(route=cls(options["tol"], options["max_states"], sizes))

    def _study(self, series: Experiment, network: Network, start: Any = None) -> Study:
        options = {"on_failure": "flag", "max_states": self.max_states, "initial": start}
        bounds = dict(series.bounds)
        return Study(
            network, options, t0=series.t0, tol=self.tol, bounds=bounds, method=self.method
        )

    def start(self, series: Experiment) -> tuple[Any, Value]:
        """The law at t0, and its leaks."""
        if not series.starts_at_rest:
            return series.start, np.zeros(2 * len(series.network.species))
        study = self._study(series, series.resting_model())
        found = study.each(lambda p: _with_leaks(p, settle(p), series.network.values))
        leaks = found.pop("leaks")
        return Distribution(times=None, origin=study.origin(series.t0), **found), leaks

    def _solved(self, series: Experiment, times: Value, revise: Any) -> tuple[Distribution, Value]:
        """The distribution at `times`, and the leaks."""
        start, leaks = self.start(series)
        if series.starts_at_rest and series.sees_its_start and revise is None:
            rows = {"probabilities": start.probabilities, "values": series.network.values}
            rows = {name: jnp.tile(row, (len(times), 1)) for name, row in rows.items()}
            return dataclasses.replace(start, times=times, **rows), leaks

        def in_time(problem: Problem) -> Point:
            course = evolve(problem, times, series.t0, revise)
            return _with_leaks(problem, course, course.values)

        study = self._study(series, series.network, start)
        found = study.each(in_time)
        leaks = leaks + found.pop("leaks")
        return Distribution(times=times, origin=study.origin(series.t0), **found), leaks

    def terms(self, series: Experiment, key: Value, floor: Value | None) -> Terms:
        rows = series.rows
        revise = jax.tree_util.Partial(_revised, series, floor) if series.followed else None
        law, leaks = self._solved(series, rows.times, revise)
        if series.is_exact and not series.followed and math.prod(self.sizes) <= MAX_BINS:
            logs = _counted(series, law, self.sizes)
        else:
            logs = _weighed(series, law)
        if floor is not None:
            logs = _floored(series, law, logs, floor)
        return Terms(jnp.where(jnp.isfinite(law.error).all(), logs, np.nan), leaks)

    def draws(self, series: Experiment, times: Value, n: int, key: Value) -> Read:
        law = self._solved(series, times, None)[0]
        states, words = np.asarray(law.states)[None], np.asarray(jax.random.key_data(key))
        # The same random numbers at each time make smooth curves.
        rows = np.asarray(law.probabilities)[:, None]
        counts = np.concatenate([drawn(states, row, words, np.arange(n)) for row in rows])
        return series.reader(counts.T, law.values.T, times)


def _with_leaks(problem: Problem, found: Any, values: Value) -> Point:
    return described(problem, found, values) | {"leaks": found.leaks}


def _amounts(series: Experiment, law: Distribution, at: Value) -> Read:
    """Values at each state, at the saved time or times with the index `at`."""
    values = jnp.moveaxis(jnp.asarray(law.values)[at], -1, 0)[..., None]
    return series.reader(law.states.T, values, jnp.asarray(law.times)[at][..., None])


def _mean(series: Experiment, law: Distribution, name: str) -> Value:
    """What left the bounds counts as at the top, so that the mean still rises as more does."""
    amount = jnp.nan_to_num(_amounts(series, law, np.arange(len(law.times)))(name), posinf=0.0)
    p = law.probabilities
    return (p * amount).sum(-1) + (1 - p.sum(-1)) * amount.max(-1)


def _floored(series: Experiment, law: Distribution, logs: Value, floor: Value) -> Value:
    """Mixes in a broad law about the model's means, which draws them to rows out of its reach."""
    measured, seen = series.rows.values, ~jnp.isnan(series.rows.values)
    means = jnp.stack([_mean(series, law, name)[series.rows.at] for name in series.names], -1)
    gaps = jnp.arcsinh(jnp.where(seen, measured, 0.0)) - jnp.arcsinh(means)
    return jnp.logaddexp(logs, jnp.log(floor) - jnp.where(seen, gaps**2, 0.0).sum(-1))


def _log(probability: Value) -> Value:
    """A log whose gradient stays finite at 0."""
    some = ~(probability <= 0)
    return jnp.where(some, jnp.log(jnp.where(some, probability, 1.0)), -np.inf)


def _counted(series: Experiment, law: Distribution, sizes: tuple[int, ...]) -> Value:
    """Looks each row up in a histogram. An axis ends in its total, for missing values."""
    every, p = np.arange(len(law.times)), law.probabilities
    bins = []
    for name, size in zip(series.names, sizes, strict=True):
        amount = _amounts(series, law, every)(name)
        count = jnp.round(amount)
        is_binned = (jnp.abs(amount - count) < 1e-6) & (count >= 0) & (count < size)
        bins.append(jnp.where(is_binned, count, size).astype(int))
    table = jnp.zeros((len(p), *(size + 1 for size in sizes))).at[every[:, None], *bins].add(p)
    for axis in range(1, table.ndim):
        table = table.at[*[slice(None)] * axis, -1].set(table.sum(axis))
    places = jnp.nan_to_num(series.rows.values, nan=-1).astype(int)
    return _log(table[series.rows.at, *places.T])


def _reweighted(p: Value, log_weights: Value) -> tuple[Value, Value]:
    """p times the weights, over a scale that keeps it from underflowing, and that scale's log."""
    log_weights = jnp.where(p > 0, log_weights, -np.inf)
    scale = jax.lax.stop_gradient(log_weights.max())
    scale = jnp.where(scale == -np.inf, 0.0, scale)
    return p * jnp.exp(log_weights - scale), scale


def _weighed(series: Experiment, law: Distribution) -> Value:
    """Sums each row's noise density over the states."""

    @jax.checkpoint
    def one(row: tuple[Value, Value]) -> Value:
        at, measured = row
        log_weights = series.log_weight(measured, _amounts(series, law, at))
        weighted, scale = _reweighted(jnp.asarray(law.probabilities)[at], log_weights)
        return _log(weighted.sum()) + scale

    rows = series.rows
    most = max(1, _WEIGHTS_AT_ONCE // len(law.states))
    batch = len(rows.at) if len(rows.at) <= most else math.gcd(len(rows.at), 1 << most.bit_length())
    return jax.lax.map(one, (rows.at, rows.values), batch_size=batch)


def _revised(
    series: Experiment,
    floor: Value | None,
    index: Value,
    counts: Value,
    live: Value,
    p: Value,
    values: Value,
    t: Value,
) -> Value:
    """The distribution given one more row. What has leaked stays where it is, to be counted."""
    log_weights = series.log_weight(series.rows.values[index], series.reader(counts, values, t))
    raised = p if floor is None else p + floor / len(p)
    weighted, _ = _reweighted(jnp.where(live, raised, 0.0), log_weights)
    total = weighted.sum()
    return jnp.where(live & (total > 0), weighted / jnp.where(total > 0, total, 1.0), p)
