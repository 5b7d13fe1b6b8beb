"""Bounds for the master equation that hold the data and the model, found without compiling."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsim import master
from jaxsim.errors import ModelError
from jaxsim.inference.likelihood.experiment import Bounds, Experiment, padded_size
from jaxsim.inference.likelihood.measurements import Measurements
from jaxsim.inference.likelihood.noise import Noiseless
from jaxsim.inference.likelihood.workload import Workload
from jaxsim.master import growth
from jaxsim.master.modes import is_linear
from jaxsim.master.problem import Problem
from jaxsim.master.study import Study
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.network.overrides import named
from jaxsim.results import Distribution

_MARGIN = 8  # standard deviations beyond the data
_FEW_HIDDEN = 16  # states of the hidden species, such as a gene's, that are all kept unasked
Box = dict[str, tuple[float, float]]  # the lowest and highest count, by name


def hull(*boxes: Mapping[str, Any]) -> Box:
    """The least box that holds all of these."""
    found: Box = {}
    for name, (low, high) in (pair for box in boxes for pair in box.items()):
        lowest, highest = found.get(name, (low, high))
        found[name] = float(min(low, lowest)), float(max(high, highest))
    return found


def _around_data(table: Measurements, positions: np.ndarray) -> Box:
    """For the names that were measured."""
    box, moments = {}, np.unique(table.times[positions], return_inverse=True)[1]
    for name, column in zip(table.names, table.values[positions].T, strict=True):
        seen = ~np.isnan(column)
        if seen.any():
            counts, when = np.maximum(column[seen], 0), moments[seen]
            cells = np.maximum(np.bincount(when), 1)
            variances = np.bincount(when, (counts - (np.bincount(when, counts) / cells)[when]) ** 2)
            margin = _MARGIN * math.sqrt(max((variances / cells).max(), counts.max() + 4))
            box[name] = max(counts.min() - margin, 0), counts.max() + margin
    return box


def _around_start(series: Experiment) -> Box:
    if isinstance(series.start, Distribution):
        return dict(series.start.bounds)
    network = series.resting_model() if series.starts_at_rest else series.network
    return {name: (count, count) for name, count in network.initial.items()}


def _with_start(box: Box, series: Experiment) -> Box:
    both = hull(box, _around_start(series))
    return {name: both[name] for name in box}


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


def _open_ranges(problem: Problem) -> Box:
    """Of the species that fix a state and have no bounds: up to a conserved total, or to inf."""
    free = (i for i in problem.frame.free if not problem.is_given[i])
    return {problem.species[i]: (0, problem.frame.ceiling[i]) for i in free}


class BoundsFinder:
    """Chooses the bounds that were not given, for one experiment and its rows of a table."""

    def __init__(
        self,
        experiment: Experiment,
        table: Measurements,
        positions: np.ndarray,
        options: Mapping[str, Any],
    ) -> None:
        self.given = named(options.get("bounds"), "bounds")
        if experiment.route.is_random:  # only the start is solved, which no measurement bounds
            rows = experiment.rows._replace(times=0 * experiment.rows.times + experiment.t0)
            experiment, positions = experiment.replace(rows=rows, is_instant=True), positions[:0]
        if isinstance(experiment.start, master.Stationary) and experiment.is_instant:
            self.given = self.given or named(experiment.start.bounds, "bounds")
        self.experiment, self.data = experiment, _around_data(table, positions)
        self.measured = {n: x for n, x in self.data.items() if n in experiment.network.species}
        self.limits = {name: options[name] for name in ("tol", "max_states", "max_work")}
        self.allowed = max(options["shift"] / len(table), 1e-11)  # the probability that may leak
        # Making it checks the options, and that the model has a master equation.
        self.problem = self._problem(experiment, self.given)
        self._check_rows(table, positions)
        self.is_all_given = self.given and np.isfinite([*_open_ranges(self.problem).values()]).all()
        self.workload = functools.lru_cache(maxsize=2)(self._workload)

    def _problem(self, series: Experiment, bounds: Any, start: Any = None) -> Problem:
        start = series.start if isinstance(series.start, Distribution) else start
        study = Study(series.network, {"initial": start}, bounds=bounds, **self.limits)
        return study.each(lambda problem: {"problem": problem})["problem"]

    def _check_rows(self, table: Measurements, positions: np.ndarray) -> None:
        """Refuses a count that the given bounds rule out."""
        for name, noise, column in zip(table.names, table.noises, table.values.T, strict=True):
            if isinstance(noise, Noiseless):
                low, high = _range_of(self.experiment.network, name, self.given)
                counts = column[positions]
                for position in positions[(counts < low) | (counts > high)][:1]:
                    table.refuse(
                        position,
                        f"the count of {name!r}, {column[position]:.0f}, is outside its bounds "
                        f"({low:.0f}, {high:.0f}). Widen bounds=.",
                    )

    def _rounded(self, box: Box) -> Bounds:
        """Outwards, so that like problems share compiled code. Given bounds stay as they are."""
        found = {}
        for name, (low, high) in box.items():
            step = padded_size(math.ceil(high - low) + 1) // 8
            low = 0 if low < high / 4 else low // step * step
            found[name] = low, low + padded_size(math.ceil(high - low) + 1, 2) - 1
        found.update(self.given)
        return tuple(sorted((name, (int(low), int(high))) for name, (low, high) in found.items()))

    def as_given(self) -> Bounds:
        """For jit, vmap and grad, under which nothing can be tried out."""
        try:
            self.problem.fixed_limits()
        except ModelError as error:
            seen = dict(self._rounded(self.measured))
            hint = f" The data suggest {seen}, and js.fit reports the .bounds that it used."
            raise ModelError(str(error).partition(" A plain call")[0] + hint) from None
        return self._rounded({})

    @functools.cached_property
    def _from_data(self) -> Bounds | None:
        """Bounds from the data and conserved totals, if these are enough."""
        start = self.experiment.start
        if isinstance(start, Distribution) or (start is not None and start.initial):
            return None  # its totals are not the network's
        box = _with_start(self.measured, self.experiment)
        hidden = _open_ranges(self._problem(self.experiment, dict(self._rounded(box))))
        is_few = math.prod(high + 1 for _, high in hidden.values()) <= _FEW_HIDDEN
        return self._rounded(box | hidden) if is_few else None

    def first(self, point: Value, for_model: bool) -> Bounds:
        """The model at `point` bounds what is hidden, and if `for_model` what was measured too."""
        if self.is_all_given:
            bounds = self._rounded({})
        elif for_model:
            bounds = self._holding(point, self.measured, {})
        else:
            bounds = self._from_data or self._holding(point, self.measured, self.measured)
        return self._affordable(bounds, point)

    def _holding(self, point: Value, box: Box, known: Box) -> Bounds:
        for series in self.experiment.series(point):
            known = _with_start(known, series)
            model = self._around_model(series, dict(self._rounded(known)))
            box = _with_start(hull(box, known, model), series)
        network = self.experiment.network
        for name, (_, wanted) in self.data.items():  # a measured total must fit too
            short = wanted / max(_range_of(network, name, {**box, **self.given})[1], 1)
            for part in network.structure.totals.get(name, {}).keys() & box if short > 1 else ():
                box[part] = box[part][0], box[part][1] * short
        return self._rounded(box)

    def _at_rest(self, series: Experiment, bounds: Mapping[str, Any]) -> Distribution:
        limits: Any = self.limits | {
            "tol": self.allowed / 4,
            "max_work": 20 * self.limits["max_work"],
        }
        return master.stationary(series.resting_model(), bounds=bounds, on_failure="flag", **limits)

    def _around_model(self, series: Experiment, known: Mapping[str, Any]) -> Box:
        """Where the stationary start and the mean field go, for species that are not `known`."""
        start: Any = series.start
        box: Mapping[str, Any] = {}
        if series.starts_at_rest:
            start = self._at_rest(series, known)
            is_sound = np.isfinite(start.error) and abs(start.probabilities.sum() - 1) < 1e-6
            start, box = (start, start.bounds) if is_sound else (None, {})
        problem = self._problem(series, known if start is None else {}, start)
        end, points = float(series.rows.times[-1]), problem.start.counts[:, :1]
        points = growth.scouted(problem, series.t0, end) if end > series.t0 else points
        limits, species = growth.around(problem, points), series.network.species
        box = hull(box, dict(zip(species, limits.T, strict=True)))
        is_given_law = isinstance(series.start, Distribution)
        # The states of a given law are traced, so no conserved total is known for them.
        needed = range(len(species)) if is_given_law else problem.frame.free
        names = (species[i] for i in needed if np.isfinite(limits[1, i]))
        return {name: box[name] for name in names if name not in known}

    def widened(self, bounds: Bounds, point: Value, leaks: np.ndarray) -> Bounds:
        """Bounds that lose less at `point`, or the same if they will do or cannot be helped."""
        box: Box = {name: ends for name, ends in bounds if name not in self.given}
        if not box or (leaks.sum() <= self.allowed and not self._misses_a_basin(bounds, point)):
            return bounds
        faces = dict(zip(self.experiment.network.species, leaks.reshape(-1, 2), strict=True))
        lost = sum(faces[name].sum() for name in box)
        if not leaks.sum() - lost <= self.allowed:
            return bounds
        for name, (low, high) in box.items():
            step = (high - low + 1) * (1 if lost > 1e3 * self.allowed else 0.3)
            below, above = step * (faces[name] > lost / 10)
            box[name] = max(low - below, 0), high + above
        return self._affordable(self._holding(point, box, {}), point)

    def _misses_a_basin(self, bounds: Bounds, point: Value) -> bool:
        """Little flux at the bounds says nothing of a second stable state beyond them."""
        return self._may_have_basins and any(
            self._at_rest(series, dict(bounds)).error > 2 * self.allowed + 1e-10
            for series in self.experiment.series(point)
        )

    @functools.cached_property
    def _may_have_basins(self) -> bool:
        experiment = self.experiment
        return experiment.starts_at_rest and not is_linear(experiment.resting_model().structure)

    def _workload(self, bounds: Bounds) -> Workload:
        return Workload(self.experiment, self._problem(self.experiment, dict(bounds)))

    def _affordable(self, bounds: Bounds, point: Value) -> Bounds:
        self.workload(bounds).check(point)
        return bounds
