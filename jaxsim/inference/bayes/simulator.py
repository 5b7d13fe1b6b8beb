"""Simulates the data at many points at once, and says how each simulation differs from them."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxsim.inference.bayes import distances
from jaxsim.inference.bayes.model import BayesModel
from jaxsim.inference.likelihood.experiment import Experiment
from jaxsim.inference.likelihood.likelihood import as_key
from jaxsim.inference.likelihood.parts import Part
from jaxsim.network.functions import Value

_NUMBERS_A_BATCH, _LARGEST_BATCH = 2**20, 256
_AT_REST_REPEATS = 4  # simulations for each point, where a point costs a stationary solve


def _places(part: Part) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The series, chain and time that stand for each row. Cells at one time have a chain each."""
    at, chains = part.experiment.rows.at[part.series, part.rows], 0 * part.rows
    if not part.table.followed:
        groups = part.series * len(part.table) + at
        order = np.argsort(groups, kind="stable")
        chains[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return part.series, chains, at


@functools.partial(jax.jit, static_argnums=0)
def _measured(n: int, experiment: Experiment, places: tuple, points: Value, seeds: Value) -> Value:
    """(points, seeds of a point, rows, columns). All are chains of one launch, by vmap."""

    def measure(series: Experiment, key: Value) -> Value:
        paths, noise = jax.random.split(key)
        return series.noisy(noise, series.route.draws(series, series.rows.times, n, paths))

    def one(point: Value, seed: Value) -> Value:
        return experiment.each(measure, point, as_key(seed))[places]

    return jax.vmap(jax.vmap(one, (None, 0)))(points, seeds)


class Simulator:
    def __init__(self, model: BayesModel, distance: distances.OwnDistance | None) -> None:
        self.model, self.distance, self.count = model, distance, 0
        self.tables, self.places = model.likelihood.tables, [*map(_places, model.likelihood.parts)]
        self.repeats = _AT_REST_REPEATS if model.likelihood.has_bounds else 1
        self.report: Callable[[int], None] | None = None
        numbers = sum(
            table.values.size * (1 if table.followed else len(np.unique(table.times)))
            for table in self.tables
        )
        self.batch = max(min(_NUMBERS_A_BATCH // numbers, _LARGEST_BATCH) // self.repeats, 1)
        self.observed = self._summarised([table.values[None] for table in self.tables])

    def simulate(self, values: np.ndarray) -> list[np.ndarray]:
        """Each table as (points x repeats, rows, columns), with noise; NaN where a chain failed."""
        count, size = len(values) * self.repeats, (len(values), self.repeats, 2)
        drawn = {id(table): np.zeros((count, *table.values.shape)) for table in self.tables}
        for part, places in zip(self.model.likelihood.parts, self.places, strict=True):
            seeds = self.model.random.integers(2**32, size=size, dtype="u4")
            found = _measured(int(places[1].max()) + 1, part.experiment, places, values, seeds)
            drawn[id(part.table)][:, part.positions] = np.concatenate(np.asarray(found))
        return [np.where(np.isnan(own.values), np.nan, drawn[id(own)]) for own in self.tables]

    def _summarised(self, simulated: list[np.ndarray]) -> np.ndarray:
        if self.distance:
            return self.distance(simulated)[:, None]
        return distances.features(self.tables, simulated)

    def gaps(self, points: np.ndarray) -> np.ndarray:
        """`repeats` rows for each point: the features less the data's, or the user's distance."""
        firsts = range(0, len(points), self.batch)
        return np.concatenate([self._gaps(points[first : first + self.batch]) for first in firsts])

    def _gaps(self, points: np.ndarray) -> np.ndarray:
        values = self.model.priors.values(np.resize(points, (self.batch, points.shape[1])))
        simulated, failed = self.simulate(values), np.zeros(self.batch * self.repeats, bool)
        for table, own in zip(self.tables, simulated, strict=True):
            failed |= (~np.isfinite(own) & ~np.isnan(table.values)).any((1, 2))
        self.count += len(points) * self.repeats
        if self.report:
            self.report(self.count)
        with np.errstate(all="ignore"):
            gaps = self._summarised(simulated) - (0.0 if self.distance else self.observed)
        return np.where(failed[:, None], np.nan, gaps)[: len(points) * self.repeats]
