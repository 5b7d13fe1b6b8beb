"""Simulates the data at many points at once, and says how each simulation differs from them."""

from collections.abc import Callable

import jax
import numpy as np

from jaxsim.inference.bayes import distances
from jaxsim.inference.bayes.question import Question

_NUMBERS_A_BATCH, _LARGEST_BATCH = 2**20, 256
_AT_REST_REPEATS = 4  # simulations for each point, where a point costs a stationary solve


class Simulator:
    def __init__(self, question: Question, distance: distances.OwnDistance | None) -> None:
        self.question, self.distance, self.count = question, distance, 0
        self.tables, parts = question.likelihood.tables, question.likelihood.parts
        self.repeats = _AT_REST_REPEATS if any(part.master for part in parts) else 1
        self.report: Callable[[int], None] | None = None
        numbers = sum(
            table.values.size * (1 if table.followed else len(np.unique(table.times)))
            for table in self.tables
        )
        self.batch = max(min(_NUMBERS_A_BATCH // numbers, _LARGEST_BATCH) // self.repeats, 1)
        self.observed = self._summarised([table.values[None] for table in self.tables])
        self._compile()

    def _compile(self) -> None:
        """vmap gives each chain of one launch its own parameters."""
        simulate = self.question.likelihood.simulate
        self._simulate = jax.jit(jax.vmap(jax.vmap(simulate, (None, 0))))

    def widen_for(self, points: np.ndarray) -> bool:
        """A stationary start needs bounds that hold it."""
        if moved := self.question.widen_for(points):
            self._compile()
        return moved

    def _summarised(self, simulated: list[np.ndarray]) -> np.ndarray:
        if self.distance:
            return self.distance(simulated)[:, None]
        return distances.features(self.tables, simulated)

    def gaps(self, points: np.ndarray) -> np.ndarray:
        """`repeats` rows for each point: the features less the data's, or the user's distance."""
        firsts = range(0, len(points), self.batch)
        return np.concatenate([self._gaps(points[first : first + self.batch]) for first in firsts])

    def _gaps(self, points: np.ndarray) -> np.ndarray:
        values = self.question.priors.values(np.resize(points, (self.batch, points.shape[1])))
        keys = self.question.random.integers(2**32, size=(self.batch, self.repeats, 2), dtype="u4")
        simulated = [np.asarray(x).reshape(-1, *x.shape[2:]) for x in self._simulate(values, keys)]
        failed = np.zeros(self.batch * self.repeats, bool)
        for table, own in zip(self.tables, simulated, strict=True):
            failed |= (~np.isfinite(own) & ~np.isnan(table.values)).any((1, 2))
        self.count += len(points) * self.repeats
        if self.report:
            self.report(self.count)
        with np.errstate(all="ignore"):
            gaps = self._summarised(simulated) - (0.0 if self.distance else self.observed)
        return np.where(failed[:, None], np.nan, gaps)[: len(points) * self.repeats]
