"""A distribution over continuous amounts, held on a grid."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.results import distribution_plots, plots
from jaxsim.results.distribution import Distribution
from jaxsim.results.indexing import summed
from jaxsim.results.result import record, static

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@record
class Density(Distribution):
    """`probabilities` are those of the grid's cells, and `pmf` those of the nearest whole count."""

    potentials: Value  # (*sweep, states), for a stationary density in one dimension; else None
    spacing: float = static()

    def _column(self, name: str | None) -> np.ndarray:
        species = self.network.species
        if is_traced(self.states):
            raise ModelError("The grid is traced here, so ask for pmf(name, size=) or for moments.")
        states = np.asarray(self.states)
        if name is None:
            return states[..., np.ptp(states, axis=-2).reshape(-1, len(species)).any(0).argmax()]
        if name not in species:
            raise ModelError(
                f"A grid belongs to a species, and {name!r} is none. {suggest(name, species)}"
            )
        return states[..., species.index(name)]

    def grid(self, name: str | None = None) -> np.ndarray:
        """Where `density` is given; by default along the first species that varies."""
        return np.unique(self._column(name))

    def _on_grid(self, weights: Value, names: Sequence[str | None]) -> Value:
        grids = [self.grid(name) for name in names]
        shape = tuple(map(len, grids))
        places = [
            np.searchsorted(x, self._column(name)) for x, name in zip(grids, names, strict=True)
        ]
        index = np.ravel_multi_index(places, shape)
        index = index[..., None, :] if weights.ndim > index.ndim else index  # type: ignore[index]
        tally = array_module(weights).vectorize(
            lambda i, w: summed(i, w, math.prod(shape)), signature="(n),(n)->(b)"
        )
        return tally(index, weights).reshape(*weights.shape[:-1], *shape)

    def density(self, *names: str) -> Value:
        """Per unit amount, with a last axis along the `grid` of each name."""
        chosen = names or (None,)
        volumes: Any = np.ones(())
        for name in chosen:
            gaps = np.diff(self.grid(name))
            volumes = np.multiply.outer(
                volumes, np.convolve(gaps, [0.5, 0.5]) if gaps.size else [1.0]
            )
        return self._on_grid(self.probabilities, chosen) / volumes

    @property
    def potential(self) -> Value:
        """U along `grid()`, from 0 up: the density is proportional to exp(-U) / diffusion."""
        if self.potentials is None:
            raise ModelError("Only a stationary density in one dimension has a potential.")
        xp = array_module(self.potentials)
        known = ~xp.isnan(self.potentials)
        levels = self._on_grid(xp.where(known, self.potentials, 0.0), [None])
        return xp.where(self._on_grid(known * 1.0, [None]) > 0, levels, np.nan)

    def _check_counts(self, name: str, amount: Value) -> None:
        if amount.min() < -0.5:
            raise ModelError(
                f"{name!r} takes negative values, so it has no pmf. Ask for quantiles."
            )

    def _tally(self, xp: Any, p: Value, amounts: Sequence[Value], *bins: Sequence[int]) -> Value:
        """A cell that lies halfway between two counts is shared by them."""
        total: Value = 0.0
        for nudges in itertools.product((-1e-6, 1e-6), repeat=len(amounts)):
            nudged = [x + by for x, by in zip(amounts, nudges, strict=True)]
            total = total + super()._tally(xp, p, nudged, *bins)
        return total / 2 ** len(amounts)

    def _as_sample(self, states: Value) -> Value:
        return states

    def plot_histogram(
        self, names: str | Iterable[str] | None = None, time: float | None = None, ax: Any = None
    ) -> "Axes":
        """The density, as a curve, at the saved time nearest to `time`, by default the last."""
        return distribution_plots.marginals(
            self, plots.chosen(self.names, names), time, ax, smooth=True
        )
