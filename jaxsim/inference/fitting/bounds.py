"""Bounds for the master equation that hold the data and the model, found without compiling."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsim import master
from jaxsim.errors import ModelError
from jaxsim.inference.fitting.experiment import Experiment, Placed, padded_size
from jaxsim.inference.fitting.noise import Noiseless
from jaxsim.inference.fitting.via_master import Bounds, Master
from jaxsim.master import growth
from jaxsim.master.exponential import factor_work, work
from jaxsim.master.modes import is_linear
from jaxsim.master.problem import Problem
from jaxsim.master.space import Space
from jaxsim.master.study import Study
from jaxsim.master.timing import timing
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.results import Distribution

_MARGIN = 8  # standard deviations beyond the data
Box = dict[str, tuple[float, float]]


def hull(*boxes: Mapping[str, Any]) -> Box:
    names = dict.fromkeys(name for box in boxes for name in box)
    ends = {name: np.array([box[name] for box in boxes if name in box]) for name in names}
    return {name: (float(x[:, 0].min()), float(x[:, 1].max())) for name, x in ends.items()}


def _problem(series: Experiment, start: Any, bounds: Mapping[str, Any], **settings: Any) -> Problem:
    study = Study(series.network, {"initial": start}, bounds=bounds, **settings)
    return study.each(lambda problem: {"problem": problem})["problem"]


def _given_law(series: Experiment) -> Distribution | None:
    return series.start if isinstance(series.start, Distribution) else None


def _around_data(placed: Placed) -> Box:
    """For the names that were measured."""
    table, box = placed.table, {}
    moments = np.unique(table.times[placed.positions], return_inverse=True)[1]
    for name, column in zip(table.names, table.values[placed.positions].T, strict=True):
        seen = ~np.isnan(column)
        if seen.any():
            counts, when = np.maximum(column[seen], 0), moments[seen]
            cells = np.maximum(np.bincount(when), 1)
            variances = np.bincount(when, (counts - (np.bincount(when, counts) / cells)[when]) ** 2)
            margin = _MARGIN * math.sqrt(max((variances / cells).max(), counts.max() + 4))
            box[name] = max(counts.min() - margin, 0), counts.max() + margin
    return box


def _range_of(network: Network, name: str, box: Mapping[str, Any]) -> tuple[float, float]:
    """Of a species or a sum of species within the box. Anything else is unlimited."""
    terms = {name: 1.0} if name in network.species else network.structure.totals.get(name)
    if not terms:
        return -np.inf, np.inf
    ends = (
        sorted(by * end for end in box.get(part, (0, np.inf))) for part, by in terms.items() if by
    )
    low, high = map(sum, zip(*ends, strict=True))
    return low, high


def _around_start(series: Experiment) -> Box:
    if isinstance(series.start, Distribution):
        return dict(series.start.bounds)
    is_at_rest = isinstance(series.start, master.Stationary)
    network = series.resting_model() if is_at_rest else series.network
    return {name: (count, count) for name, count in network.initial.items()}


@dataclasses.dataclass(frozen=True)
class Surveyor:
    """Chooses the bounds that were not given, for one experiment."""

    placed: Placed
    given: Mapping[str, Any]
    tol: float
    allowed: float  # the probability that may leak
    max_states: float
    max_work: float

    def route(self, found: Box) -> Master:
        """Automatic bounds are rounded outwards, so that like problems share compiled code."""
        rounded = {}
        for name, (low, high) in found.items():
            step = padded_size(math.ceil(high - low) + 1) // 8
            low = 0 if low < high / 4 else low // step * step
            rounded[name] = int(low), int(low + padded_size(math.ceil(high - low) + 1, 2) - 1)
        given = {name: tuple(np.ravel(ends).tolist()) for name, ends in self.given.items()}
        bounds: Bounds = tuple(sorted((rounded | given).items()))  # type: ignore[arg-type]
        tops = np.nan_to_num(self.placed.experiment.rows.values).max((0, 1), initial=0)
        sizes = tuple(padded_size(int(top) + 1, 256 if len(tops) == 1 else 16) for top in tops)
        return Master(bounds, self.tol, self.max_states, sizes)

    def problem_as_given(self) -> Problem:
        """Making it checks the given bounds, and that the model has a master equation."""
        experiment = self.placed.experiment
        return _problem(experiment, _given_law(experiment), self.given)

    def _measured_species(self) -> Box:
        species = self.placed.experiment.network.species
        return {name: ends for name, ends in _around_data(self.placed).items() if name in species}

    def _given_limits(self) -> np.ndarray:
        """Of the species that fix a state: the given bounds, the conserved totals or inf."""
        problem = self.problem_as_given()
        limits = problem.limits(np.zeros(len(problem.species)), problem.frame.ceiling)
        return limits[:, problem.frame.free]

    def check_rows(self) -> None:
        """Refuses a count that the given bounds rule out."""
        table, positions = self.placed.table, self.placed.positions
        self.problem_as_given()
        for name, noise, column in zip(table.names, table.noises, table.values.T, strict=True):
            if isinstance(noise, Noiseless):
                low, high = _range_of(self.placed.experiment.network, name, self.given)
                counts = column[positions]
                for position in positions[(counts < low) | (counts > high)][:1]:
                    table.refuse(
                        position,
                        f"the count of {name!r}, {column[position]:.0f}, is outside its bounds "
                        f"({low:.0f}, {high:.0f}). Widen bounds=.",
                    )

    def for_tracing(self) -> Master:
        """With the given bounds alone, as nothing can be tried out."""
        problem = self.problem_as_given()
        try:
            problem.fixed_limits()
        except ModelError as error:
            seen = dict(self.route(self._measured_species()).bounds)
            hint = f" The data suggest {seen}, and js.fit reports the .bounds that it used."
            raise ModelError(str(error).partition(" A plain call")[0] + hint) from None
        return self.route({})

    def _at_rest(self, series: Experiment, known: Mapping[str, Any]) -> Distribution:
        limits: Any = {"max_states": self.max_states, "max_work": 20 * self.max_work}
        model, tol = series.resting_model(), max(self.allowed / 4, 1e-12)
        return master.stationary(model, tol, known, on_failure="flag", **limits)

    def _around_model(self, series: Experiment, known: Mapping[str, Any]) -> Box:
        """Where the stationary start and the mean field go, for species that are not `known`."""
        start = series.start
        box: Mapping[str, Any] = {}
        if isinstance(start, master.Stationary):
            start = self._at_rest(series, known)
            is_sound = np.isfinite(start.error) and abs(start.probabilities.sum() - 1) < 1e-6
            start, box = (start, start.bounds) if is_sound else (None, {})
        problem = _problem(series, start, known if start is None else {})
        end = float(series.rows.times[-1])
        points = (
            growth.scouted(problem, series.t0, end) if end > series.t0 else problem.start.counts
        )
        limits = growth.around(problem, points if end > series.t0 else points[:, :1])
        box = hull(box, dict(zip(series.network.species, limits.T, strict=True)))
        is_needed = np.isfinite(limits[1]) & (
            np.isin(np.arange(limits.shape[1]), problem.frame.free)
            | isinstance(series.start, Distribution)
        )
        needed = np.array(series.network.species)[is_needed].tolist()
        return {name: box[name] for name in needed if name not in known}

    def _holding(self, point: Value, box: Box, known: Box) -> Master:
        for series in self.placed.experiment.series(point):
            start = _around_start(series)
            known = {name: hull(known, start)[name] for name in known}
            limits = dict(self.route(known).bounds)
            box = hull(box, known, self._around_model(series, limits))
            box = {name: hull(box, start)[name] for name in box}
        network = self.placed.experiment.network
        for name, (_, wanted) in _around_data(self.placed).items():  # a measured total must fit too
            short = wanted / max(_range_of(network, name, {**box, **self.given})[1], 1)
            for part in network.structure.totals.get(name, {}).keys() & box if short > 1 else ():
                box[part] = box[part][0], box[part][1] * short
        route = self.route(box)
        self._check_work(route, point)
        return route

    def first(self, point: Value, trusted: bool) -> Master:
        """Unless the point is `trusted`, the data alone bound the species that were measured."""
        if self.given and np.isfinite(self._given_limits()).all():
            self._check_work(self.route({}), point)
            return self.route({})
        data = self._measured_species()
        return self._holding(point, data, {} if trusted else data)

    def widened(self, route: Master, point: Value, leaks: np.ndarray) -> Master:
        """Bounds that lose less at `point`, or the same if they will do or cannot be helped."""
        experiment = self.placed.experiment
        box: Box = dict(route.bounds)
        faces = dict(zip(experiment.network.species, leaks.reshape(-1, 2), strict=True))
        ours = {name: faces[name] for name in box if name not in self.given}
        lost = sum(map(np.sum, ours.values()))
        if leaks.sum() <= self.allowed and not self._misses_a_basin(route, point):
            return route
        if not ours or leaks.sum() - lost > self.allowed:
            return route
        for name, (below, above) in ours.items():
            low, high = box[name]
            step = (high - low + 1) * (1 if lost > 1e3 * self.allowed else 0.3)
            box[name] = max(low - step * (below > lost / 10), 0), high + step * (above > lost / 10)
        return dataclasses.replace(self._holding(point, box, {}), steps=route.steps)

    def _misses_a_basin(self, route: Master, point: Value) -> bool:
        """Little flux at the bounds says nothing of a second stable state beyond them."""
        experiment = self.placed.experiment
        return isinstance(experiment.start, master.Stationary) and any(
            self._at_rest(series, dict(route.bounds)).error > 2 * self.allowed + 1e-10
            for series in experiment.series(point)
            if not is_linear(series.resting_model().structure)
        )

    def _sized(self, route: Master, point: Value) -> tuple[Problem, Space, float]:
        """The first series' states, and about how many nanoseconds all the series take."""
        experiment = self.placed.experiment
        series = next(experiment.series(point))
        limits = {"max_states": self.max_states, "max_work": self.max_work}
        problem = _problem(series, _given_law(series), dict(route.bounds), **limits)
        process, space, _ = problem.space(problem.fixed_limits())
        times, numbers = series.rows.times, problem.numbers
        cost = factor_work(space.links) * isinstance(series.start, master.Stationary)
        if not series.is_instant:
            moments = np.linspace(series.t0, times[-1], 5 if timing(process, numbers).varies else 1)
            rates = (process.rates(space.counts, space.live, numbers, t)[0] for t in moments)
            jumps = np.mean([own.sum(0).max() for own in rates]) * (times[-1] - series.t0)
            costs = work(space.links, jumps, len(times))
            cost += min(costs.values()) if route.steps is None else costs["uniformization"]
        return problem, space, cost * len(experiment.rows.times)

    def work(self, route: Master, point: Value) -> float:
        return self._sized(route, point)[2]

    def _check_work(self, route: Master, point: Value) -> None:
        problem, space, cost = self._sized(route, point)
        problem.check_work(space, cost)


def explain_leak(route: Master, species: tuple[str, ...], leaks: np.ndarray) -> str:
    face = int(np.argmax(leaks))
    name = species[face // 2]
    end = dict(route.bounds).get(name, (0, 0))[face % 2]
    return (
        f"The bounds cut off real probability: {leaks.sum():.3g} is lost, most of it "
        f"{('below', 'above')[face % 2]} {name} = {end:g}. Widen bounds=, or leave them out to "
        "have them found."
    )
