"""The likelihood of some tables, checked once and then evaluated at many points."""

import functools
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.inference.fitting.bounds import explain_leak
from jaxsim.inference.fitting.data import Initial, Measurements, as_tables
from jaxsim.inference.fitting.experiment import Experiment, place, with_parameter
from jaxsim.inference.fitting.route import Route, Terms
from jaxsim.inference.fitting.routing import (
    ONCE,
    SEARCH,
    Effort,
    checked_via,
    naming_other_routes,
    routed,
)
from jaxsim.lockstep.random import key_words
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.network import Network
from jaxsim.network.arguments import check_network, given_options
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.network.network import named

MOST_WIDENINGS = 12


class Options(TypedDict, total=False):
    """The keyword arguments of everything that needs a likelihood."""

    initial: Initial
    t0: float | None
    bounds: Mapping[str, tuple[int, int]] | None
    tol: float
    max_states: float
    max_work: float
    particles: int
    method: Any
    max_firings: float


class Evaluation(NamedTuple):
    """With one entry of `terms` for each experiment."""

    total: Value
    terms: Sequence[Terms]
    gradient: Value = None


def _evaluated(
    route: Route, experiment: Experiment, point: Value, key: Value, floor: Value
) -> tuple[Value, Terms]:
    terms = experiment.each(lambda series, key: route.terms(series, key, floor), point, key)
    weights = experiment.rows.weights
    terms = Terms(jnp.where(weights > 0, terms.logs, 0.0), terms.leaks.max(0))
    return (weights * terms.logs).sum(), terms


_value = jax.jit(_evaluated, static_argnums=0)
_with_gradient = jax.jit(jax.value_and_grad(_evaluated, 2, has_aux=True), static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _simulated(route: Route, n: int, experiment: Experiment, point: Value, key: Value) -> Value:
    """(series, n, times, names)."""

    def measure(series: Experiment, key: Value) -> Value:
        paths, noise = jax.random.split(key)
        return series.noisy(noise, route.draws(series, series.rows.times, n, paths))

    return experiment.each(measure, point, key)


def as_key(seed: Any) -> Value:
    return jax.random.wrap_key_data(key_words(seed), impl="threefry2x32")


def _with_noise_levels(
    network: Network, tables: Sequence[Measurements], offered: Sequence[str]
) -> Network:
    """A noise level that the network lacks becomes one more of its parameters."""
    for table in tables:
        for noise, column in zip(table.noises, table.values.T, strict=True):
            name = noise.level
            if not isinstance(name, str) or name in network.structure.names:
                continue
            if name not in (*offered, *table.params, *table.conditions):
                raise ModelError(
                    f"{noise!r} names {name!r}, which has no value. Give it one in params=, or "
                    f"make it free. {suggest(name, network.structure.params)}"
                )
            network = with_parameter(network, name, np.float64(noise.typical_level(column)))
    return network


class Likelihood:
    """A function of the values of `free`, in that order, for jit, vmap and grad.

    Bounds that were not given are found for the data and for `start`. `cover` widens them.
    """

    def __init__(
        self,
        net: Network,
        data: Any,
        free: Sequence[str] = (),
        via: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        effort: Effort = SEARCH,
        **options: Unpack[Options],
    ) -> None:
        given = given_options(options, Options.__annotations__)
        self.initial, self.t0 = given.pop("initial", None), as_floats(given.pop("t0", 0.0), "t0")
        self.via, self.tables, self.free = checked_via(via, given), as_tables(data), tuple(free)
        params = named(params, "params")
        network = _with_noise_levels(check_network(net), self.tables, (*self.free, *params))
        self.network = network = network.with_values(params)
        if isinstance(self.initial, Mapping):
            self.network, self.initial = network.replace(initial=self.initial), None
        self.start = self._starting_values()
        is_open = not (is_tracing() or is_traced(self.network, self.start, self.initial))
        with naming_other_routes(self.via):
            self.parts = [
                routed(placed, self.via, given, effort, self.start if is_open else None)
                for table in self.tables
                for placed in place(self.network, table, self.free, self.initial, self.t0)
            ]

    def _starting_values(self) -> Value:
        values = self.network.params | self.network.initial
        for name in self.free:
            if name not in values:
                self.network.check_name(name, "params")
            if name in self.network.extras:
                raise ModelError(
                    f"{name!r} is an input or a pytree, and only plain numbers can be free. Scale "
                    "it by a plain parameter, or optimise js.log_likelihood with optax."
                )
        return as_floats([values[name] for name in self.free], "The free values")

    @property
    def is_random(self) -> bool:
        return self.parts[0].route.is_random

    @property
    def observed(self) -> list[np.ndarray]:
        """For each table, (rows, columns), with NaN where a value is missing."""
        return [table.values for table in self.tables]

    def _keys(self, key: Any) -> Sequence[Value]:
        if not self.is_random:
            return [None] * len(self.parts)
        if key is None:
            raise ModelError("via='particles' is random, and needs a seed, such as seed=0.")
        return list(jax.random.split(as_key(key), len(self.parts)))

    def evaluate(
        self, point: Value, key: Any = None, floor: float = 0.0, gradient: bool = False
    ) -> Evaluation:
        """The total is NaN if the model fails, and takes no account of leaks."""
        run, point = _with_gradient if gradient else _value, as_floats(point, "The free values")
        with naming_other_routes(self.via):
            found: Any = [
                run(part.route, part.placed.experiment, point, own, np.float64(floor))
                for part, own in zip(self.parts, self._keys(key), strict=True)
            ]
        found = found if is_traced(found) else jax.tree.map(np.asarray, found)
        found, slopes = zip(*found, strict=True) if gradient else (found, None)
        totals, terms = zip(*found, strict=True)
        return Evaluation(sum(totals), terms, sum(slopes) if slopes else None)

    def checked_total(self, found: Evaluation) -> Value:
        xp, sound = array_module(found.total), found.total < np.inf
        for part, terms in zip(self.parts, found.terms, strict=True):
            sound &= terms.leaks.sum() <= part.most_leak
        return xp.where(sound, found.total, -np.inf)[()]

    def __call__(self, point: Value, key: Any = None) -> Value:
        """The log-likelihood, or -inf if the model fails or probability leaks from the bounds."""
        return self.checked_total(self.evaluate(point, key))

    def widen(self, point: Value, found: Evaluation) -> bool:
        """Moves out the automatic bounds that were too tight at `point`. False if none were."""
        changed = False
        for part, terms in zip(self.parts, found.terms, strict=True):
            if part.surveyor and part.master and np.isfinite(terms.leaks).all():
                with naming_other_routes(self.via):
                    wider = part.surveyor.widened(part.master, point, terms.leaks)
                changed |= wider != part.master
                part.set_master(wider)
        return changed

    def covered(self, point: Value, key: Any = 0) -> Evaluation:
        """The evaluation at `point`, once the automatic bounds hold the model there."""
        found = self.evaluate(point, key)
        for _ in range(MOST_WIDENINGS):
            if not self.widen(point, found):
                break
            found = self.evaluate(point, key)
        return found

    def cover(self, point: Value) -> bool:
        """Makes the automatic bounds hold the model at `point`. True if they had to change."""
        before = [part.route for part in self.parts]
        if any(part.surveyor for part in self.parts):
            self.covered(np.asarray(point))
        return before != [part.route for part in self.parts]

    def leak_fault(self, found: Evaluation) -> str | None:
        for part, terms in zip(self.parts, found.terms, strict=True):
            if part.master and terms.leaks.sum() > part.most_leak:
                return explain_leak(part.master, self.network.species, terms.leaks)
        return None

    def simulate(self, point: Value, key: Any) -> list[Value]:
        """Data like `observed`, noise included, or NaN if a chain fails. Needs particles."""
        assert self.is_random
        drawn = {id(table): jnp.full(table.values.shape, np.nan) for table in self.tables}
        for part, own in zip(self.parts, self._keys(key), strict=True):
            experiment, table, positions, series, slots = part.placed
            at = experiment.rows.at[series, slots]
            chains = 0 * at if table.followed else _ranks(series * len(table) + at)
            values = _simulated(part.route, int(chains.max()) + 1, experiment, point, own)
            drawn[id(table)] = drawn[id(table)].at[positions].set(values[series, chains, at])
        return [jnp.where(np.isnan(t.values), np.nan, drawn[id(t)]) for t in self.tables]


def _ranks(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many before it are in its group."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty_like(groups)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def log_likelihood(
    net: Network,
    data: Any,
    params: Mapping[str, Any] | None = None,
    via: str | None = None,
    bounds: Mapping[str, tuple[int, int]] | None = None,
    *,
    seed: Any = None,
    **options: Any,
) -> Value:
    """The log-probability of `data`, as a JAX function of `params`. A point that fails gives -inf.

    Args:
        data: `Snapshots`, a `TimeCourse`, or a list of them.
        params: values to use in place of the network's. A table's own settings overrule them.
        via: "master" (the default), "moments", "ode" or "particles".
        bounds: for the master equation. They are found, except under jit, vmap or grad.
        seed: a whole number or a JAX key, for particles.
        initial: counts, a `Distribution` or `Stationary()`, for tables with no start of their own.
        t0: when the model starts, by default 0.
        particles: how many, by default 1,000 for a time course and 200 for each cell.
        method: how particles advance, or a `js.ODE(...)` for "ode" and "moments".
        tol, max_states, max_work, max_firings: as in `master.solve` and `simulate`.

    >>> cells = js.Snapshots({"X": [8, 12, 10]}, columns="X")
    >>> round(float(js.log_likelihood(js.models.birth_death(), cells, {"k": 10.0})), 4)
    -6.6187
    """
    params = named(params, "params")
    if any(np.isnan(x) for x in params.values() if _is_number(x) and not is_traced(x)):
        return np.float64(-np.inf)
    traced = {name: x for name, x in params.items() if _is_number(x) and is_traced(x)}
    # Stand-ins keep the network concrete, and with it the counts that bound the states.
    own = check_network(net).params | net.initial
    stand_ins = {name: own[name] if _is_number(own.get(name)) else 1.0 for name in traced}
    point = as_floats(list(traced.values()), "params")
    likelihood = Likelihood(
        net, data, list(traced), via, {**params, **stand_ins}, effort=ONCE, bounds=bounds, **options
    )
    found = likelihood.evaluate(point, seed)
    if not is_traced(found):
        found = likelihood.covered(point, seed) if likelihood.widen(point, found) else found
        if fault := likelihood.leak_fault(found):
            warnings.warn(f"The log-likelihood is -inf. {fault}", RuntimeWarning, stacklevel=2)
    return likelihood.checked_total(found)
