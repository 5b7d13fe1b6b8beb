"""When chains first met a condition."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.network.description import counted
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.results import plots
from jaxsim.results.result import Origin, Outcome, free_name, record, static

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes


@record
class Counts:
    """`counts["X"]` has the shape (*sweep, n). As an array, the species are its last axis."""

    array: Value
    species: tuple[str, ...] = static()

    def __getitem__(self, name: str) -> Value:
        if name not in self.species:
            raise ModelError(f"There is no species {name!r}. {suggest(name, self.species)}")
        return self.array[..., self.species.index(name)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Counts({', '.join(self.species)}; shape {self.array.shape})"


@record
class FirstPassage(Outcome):
    """`times` has the shape (*sweep, n): inf where a chain did not arrive, NaN where it failed.

    `state` holds the counts on arrival, or else at `t_max`.
    """

    times: Value
    state: Counts
    status: Value
    firings: Value
    t_max: Value
    first_chain: Value
    origin: Origin
    condition: str = static()

    @property
    def n(self) -> int:
        """The number of chains at each point of the sweep."""
        return self.times.shape[-1]

    def cdf(self, t: Any) -> Value:
        """The probability of arriving by each time in `t`; NaN beyond `t_max`."""
        xp = array_module(self.times, t)
        t = xp.asarray(t, float)
        ordered = xp.sort(self.times.reshape(-1, self.n))
        arrived = xp.stack([xp.searchsorted(row, t, side="right") for row in ordered])
        arrived = arrived.astype(float) / self.n
        known = (self.status == 0).all(-1).reshape(-1, *[1] * t.ndim) & (t <= self.t_max)
        return xp.where(known, arrived, np.nan).reshape((*self.times.shape[:-1], *t.shape))

    @property
    def probability(self) -> Value:
        """Of arriving by `t_max`."""
        xp = array_module(self.times)
        return xp.where(xp.isnan(self.times), np.nan, xp.isfinite(self.times)).mean(-1)

    @property
    def standard_error(self) -> Value:
        """Of `probability`."""
        return (self.probability * (1 - self.probability)) ** 0.5 / math.sqrt(self.n)

    @property
    def mean(self) -> Value:
        """The mean time of arrival: inf unless every chain has arrived."""
        return self.times.mean(-1)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The probability of having arrived, against time."""
        self._refuse_batched()
        times = np.linspace(self.origin.t0, self.t_max, 400)
        return plots.arrivals(self, times, self.cdf(times), ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The times of arrival and the counts, over (*sweep, chain)."""
        self._refuse_batched()
        species = {name: self.state[name] for name in self.state.species}
        variables = {free_name("passage_time", species): self.times} | species
        return self._dataset(variables, chain=self.first_chain + np.arange(self.n))

    def __repr__(self) -> str:
        parts = [counted(self.n, "chain"), self.condition]
        if not is_traced(self.times) and not np.ndim(self.probability):
            parts.append(f"{self.probability:.1%} by t = {self.t_max:g}")
        return self._summary(*parts)
