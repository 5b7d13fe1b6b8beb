"""The likelihood of some tables, checked once and then evaluated at many points."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.inference.likelihood.bounds import BoundsFinder
from jaxsim.inference.likelihood.experiment import Experiment
from jaxsim.inference.likelihood.free import labels, packed, slots_of
from jaxsim.inference.likelihood.measurements import as_tables
from jaxsim.inference.likelihood.parts import Part, behind_counts, split, with_noise_levels
from jaxsim.inference.likelihood.route import Route, Terms
from jaxsim.inference.likelihood.via_master import Master
from jaxsim.inference.likelihood.via_moments import LinearNoise
from jaxsim.inference.likelihood.via_ode import RateEquations
from jaxsim.inference.likelihood.via_particles import Particles
from jaxsim.lockstep.random import key_words
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.master.space import OTHER_METHODS, TooLarge
from jaxsim.network import Network
from jaxsim.network.arguments import check_network, given_options
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats
from jaxsim.network.overrides import named
from jaxsim.network.stamps import stamped

ROUTES: dict[str, type[Route]] = {
    "master": Master,
    "moments": LinearNoise,
    "ode": RateEquations,
    "particles": Particles,
}
_OTHER_ROUTES = (
    "via='moments' (linear noise), via='particles' (simulation) or via='ode' (rate equations)"
)
_OPTIONS = ["initial", "t0", "bounds", *sorted({x for r in ROUTES.values() for x in r.options})]
# Of the master equation. Automatic bounds may move the log-likelihood by `shift`.
SEARCH_DEFAULTS = {"tol": 1e-5, "shift": 1e-4, "max_work": 1e9, "max_states": 5e6}
MOST_WIDENINGS = 12


class Evaluation(NamedTuple):
    total: Value  # NaN if the model fails. It takes no account of leaks
    terms: Sequence[Terms]  # for each experiment
    gradient: Value = None


def _summed(experiment: Experiment, point: Value, key: Value, floor: Value) -> tuple[Value, Terms]:
    terms = experiment.each(lambda series, key: series.route.terms(series, key, floor), point, key)
    weights = experiment.rows.weights
    terms = Terms(jnp.where(weights > 0, terms.logs, 0.0), terms.leaks.max(0))
    return (weights * terms.logs).sum(), terms


_value = jax.jit(_summed)
_with_gradient = jax.jit(jax.value_and_grad(_summed, 1, has_aux=True))


def as_key(seed: Any) -> Value:
    return jax.random.wrap_key_data(key_words(seed), impl="threefry2x32")


def evaluated(
    experiments: Sequence[Experiment],
    point: Value,
    seed: Any = None,
    floor: float | None = None,
    gradient: bool = False,
) -> Evaluation:
    """At `point`, under jit, vmap and grad too. For `floor`, see `Route.terms`."""
    keys: Any = [None] * len(experiments)
    if experiments[0].route.is_random:
        if seed is None:
            raise ModelError("via='particles' is random, and needs a seed, such as seed=0.")
        keys = jax.random.split(as_key(seed), len(experiments))
    run = _with_gradient if gradient else _value
    least = None if floor is None else np.float64(floor)
    found: Any = [run(own, point, keys[i], least) for i, own in enumerate(experiments)]
    found = found if is_tracing() else jax.tree.map(np.asarray, found)
    found, slopes = zip(*found, strict=True) if gradient else (found, None)
    totals, terms = zip(*found, strict=True)
    return Evaluation(sum(totals), terms, sum(slopes) if slopes else None)


def most_leak(part: Part) -> float:
    """Beyond this a point has failed, since its log-likelihood could be 0.01 out."""
    return min(0.01 / len(part.table), 1e-4)


class Likelihood:
    """A function of a point, which holds the values of `free`. Call `find_bounds` first."""

    def __init__(
        self,
        net: Network,
        data: Any,
        free: Sequence[str],
        via: str | None,
        params: Mapping[str, Any] | None,
        options: Mapping[str, Any],
        defaults: Mapping[str, float] = SEARCH_DEFAULTS,
    ) -> None:
        given = given_options(options, _OPTIONS)
        self.initial, self.t0 = given.pop("initial", None), as_floats(given.pop("t0", 0.0), "t0")
        self.via = via = "master" if via is None else via
        if not isinstance(via, str) or via not in ROUTES:
            raise ModelError(
                f"via={via!r} is not a route to the likelihood. {suggest(via, ROUTES)}"
            )
        # bounds= is let pass, so that one call can be tried by each route.
        for name in given.keys() - {*ROUTES[via].options, "bounds"}:
            raise ModelError(f"via={via!r} has no use for {name}=.")
        self.tables, self.is_random = as_tables(data), ROUTES[via].is_random
        params = named(params, "params")
        network = with_noise_levels(check_network(net), self.tables, (*free, *params))
        self.network = stamped(network.with_values(params), again=False)
        if isinstance(self.initial, Mapping):
            self.network, self.initial = self.network.replace(initial=self.initial), None
        self.slots = slots_of(self.network, free)
        self.parts = [
            self._routed(part, {**defaults, **given})
            for table in self.tables
            for part in split(self.network, table, self.slots, self.initial, self.t0)
        ]

    def _routed(self, part: Part, options: Mapping[str, Any]) -> Part:
        table = part.table
        if table.replicate_hint and self.via != "ode":
            raise ModelError(
                f"{table.source} repeats its times, and the column {table.replicate_hint!r} tells "
                f"the repeats apart. If they are separate systems, pass replicates="
                f"{table.replicate_hint!r} to TimeCourse, or pick one with where=. If they are "
                "readings of one system, pass replicates=False."
            )
        experiment, finder = ROUTES[self.via].attached(part.experiment, options), None
        if self.via == "master" or (self.is_random and experiment.starts_at_rest):
            finder = BoundsFinder(experiment, table, part.positions, options)
        return part._replace(experiment=experiment, finder=finder)

    @property
    def start(self) -> np.ndarray:
        """The point of the network's own values."""
        return packed(self.network, self.slots)

    @property
    def labels(self) -> tuple[str, ...]:
        return labels(self.network, self.slots)

    @property
    def experiments(self) -> list[Experiment]:
        return [part.experiment for part in self.parts]

    def experiments_for(self, points: Sequence[Value]) -> list[Experiment]:
        return [part.experiment_for(points) for part in self.parts]

    @property
    def has_bounds(self) -> bool:
        return any(part.finder for part in self.parts)

    def behind_counts(self) -> set[str]:
        """The species, and the free parameters on which an initial count depends."""
        networks = [own.network for own in self.experiments]
        networks += [own.resting_model() for own in self.experiments if own.starts_at_rest]
        return set().union(*(names for own in networks for names in behind_counts(own).values()))

    @contextlib.contextmanager
    def _naming_other_routes(self) -> Iterator[None]:
        try:
            yield
        except TooLarge as refusal:
            others = _OTHER_ROUTES if self.via == "master" else "a start other than js.Stationary()"
            raise TooLarge(str(refusal).replace(OTHER_METHODS, others)) from None

    def find_bounds(self, point: Value | None, for_model: bool = False) -> None:
        """For the data, or also `for_model` at `point`. With no point, they must all be given."""

        def bounded(part: Part) -> Part:
            if part.finder is None:
                return part
            if point is None:
                return part.with_fields(bounds=part.finder.as_given())
            bounds = part.finder.first(point, for_model)
            return part if bounds == part.experiment.bounds else part.with_fields(bounds=bounds)

        with self._naming_other_routes():
            self.parts = list(map(bounded, self.parts))

    def evaluate(
        self, point: Value, seed: Any = None, floor: float | None = None, gradient: bool = False
    ) -> Evaluation:
        experiments = self.experiments if is_tracing() else self.experiments_for([point])
        with self._naming_other_routes():
            return evaluated(experiments, point, seed, floor, gradient)

    def widen(self, point: Value, found: Evaluation) -> bool:
        """Moves out the automatic bounds that were too tight at `point`. False if none were."""
        changed = False
        for i, (part, terms) in enumerate(zip(self.parts, found.terms, strict=True)):
            if part.finder and not part.finder.is_all_given and np.isfinite(terms.leaks).all():
                with self._naming_other_routes():
                    wider = part.finder.widened(part.experiment.bounds, point, terms.leaks)
                if wider != part.experiment.bounds:
                    self.parts[i], changed = part.with_fields(bounds=wider), True
        return changed

    def evaluate_widening(self, point: Value, seed: Any = 0) -> tuple[Evaluation, bool]:
        """The evaluation once the automatic bounds hold the model, and whether they moved."""
        found, widenings = self.evaluate(point, seed), 0
        while widenings < MOST_WIDENINGS and self.widen(point, found):
            found, widenings = self.evaluate(point, seed), widenings + 1
        return found, widenings > 0

    def explain_leak(self, found: Evaluation) -> str | None:
        """None if little enough probability has left the bounds."""
        for part, (_, leaks) in zip(self.parts, found.terms, strict=True):
            if leaks.sum() > most_leak(part):
                species, side = divmod(int(np.argmax(leaks)), 2)
                name = self.network.species[species]
                end = dict(part.experiment.bounds).get(name, (0, 0))[side]
                return (
                    f"The bounds cut off real probability: {leaks.sum():.3g} is lost, most of it "
                    f"{('below', 'above')[side]} {name} = {end:g}. Widen bounds=, or leave them "
                    "out to have them found."
                )
        return None
