"""The law of a first passage, from the master equation."""

from typing import TYPE_CHECKING

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.results import plots
from jaxsim.results.result import Origin, Outcome, record, static

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes


@record
class Arrival(Outcome):
    """`cdf` is the probability of having arrived, (*sweep, times), and `error` bounds its error."""

    times: Value
    cdf: Value
    error: Value
    wait: Value  # the mean, or NaN
    origin: Origin
    condition: str = static()
    obstacle: str = static()  # why the mean is NaN, if it is

    @property
    def probability(self) -> Value:
        """Of arriving by the last time."""
        return self.cdf[..., -1]

    @property
    def mean(self) -> Value:
        """The mean time from the start to arrival: inf if some paths never arrive."""
        if not is_traced(self.wait) and np.isnan(self.wait).any():
            raise ModelError(self.obstacle)
        return self.wait[()]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The probability of having arrived, against time."""
        return plots.arrivals(self, self.times, self.cdf, ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The cdf and its error at each time, and the mean."""
        return self._dataset(
            {"cdf": self.cdf, "error": self.error, "mean": self.wait}, time=self.times
        )

    def __repr__(self) -> str:
        parts = [self.condition]
        if not is_traced(self.cdf, self.times) and np.ndim(self.cdf) == 1:
            parts.append(f"{self.probability:.1%} by t = {self.times[-1]:g}")
        return self._summary(*parts)
