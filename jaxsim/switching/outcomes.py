"""What `rates` and `rare` return."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.results import plots
from jaxsim.results.result import Origin, Outcome, record, static

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes


class TooFewEvents(UserWarning):
    """An estimate is missing or unreliable, because too little of what it counts was seen."""


class _Timeless(Outcome):
    def to_pandas(self) -> Any:
        """A row for each point of the sweep."""
        dataset = self.to_xarray()
        return (dataset if self.sweep else dataset.expand_dims("row")).to_dataframe()


def _side(array: str, side: int, doc: str) -> Any:
    return property(lambda rates: getattr(rates, array)[..., side][()], doc=doc)


@record
class SwitchingRates(_Timeless):
    """`up`, `down` and their standard errors have the shape of the sweep, and are NaN if unknown.

    The arrays behind them have one more axis, for up and then down.
    """

    rates: Value
    standard_errors: Value
    transitions: Value  # how many each rate rests on
    from_start: Value  # whether stays were timed from the start, for want of any way back
    firings: Value
    origin: Origin
    low: str = static()
    high: str = static()

    up = _side("rates", 0, "The rate from low to high.")
    down = _side("rates", 1, "The rate from high to low.")
    up_standard_error = _side("standard_errors", 0, "That of `up`.")
    down_standard_error = _side("standard_errors", 1, "That of `down`.")
    up_error, down_error = up_standard_error, down_standard_error

    @property
    def fraction_high(self) -> Value:
        """The share of time that the two-state chain spends in the high state."""
        return self.up / (self.up + self.down)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Both rates with two standard errors, against a sweep's last axis."""
        curves = {
            f"up, to {self.high}": (self.up, self.up_standard_error),
            f"down, to {self.low}": (self.down, self.down_standard_error),
        }
        return _with_errors(self, curves, "switching rate (per unit time)", ax)

    def to_xarray(self) -> "xarray.Dataset":
        """Each rate, with its standard error and what it rests on."""
        columns = {"": self.rates, "_standard_error": self.standard_errors}
        columns |= {"_transitions": self.transitions, "_from_start": self.from_start.astype("i1")}
        return self._dataset(
            {
                name + ending: array[..., side]
                for side, name in enumerate(("up", "down"))
                for ending, array in columns.items()
            }
        )

    def __repr__(self) -> str:
        parts = [f"between {self.low} and {self.high}"]
        if not is_traced(self.rates) and np.ndim(self.rates) == 1:
            pairs = zip(("up", "down"), self.rates, self.standard_errors, strict=True)
            parts += [
                f"{name}: too few transitions" if np.isnan(rate) else _measured(name, rate, error)
                for name, rate, error in pairs
            ]
        elif not is_traced(self.rates) and (missing := np.isnan(self.rates).sum()):
            parts.append(f"too few transitions for {missing} of the rates")
        return self._summary(*parts)


@record
class RareEvent(_Timeless):
    """`probability` and its `standard_error` have the shape of the sweep."""

    probability: Value
    standard_error: Value
    levels: Value  # how many the chains were split at
    firings: Value
    t_max: Value
    origin: Origin
    condition: str = static()
    coordinate: str = static()

    @property
    def relative_error(self) -> Value:
        """The standard error over the probability."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.standard_error / self.probability

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The probability with two standard errors, against a sweep's last axis."""
        curves = {self.condition: (self.probability, self.standard_error)}
        return _with_errors(self, curves, f"probability by t = {self.t_max:g}", ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The probability, its standard error, and the levels and firings that it took."""
        names = "probability", "standard_error", "levels", "firings"
        return self._dataset({name: getattr(self, name) for name in names})

    def __repr__(self) -> str:
        parts = [self.condition]
        if not is_traced(self.probability, self.t_max) and not np.ndim(self.probability):
            parts[0] += f" by t = {self.t_max:g}"
            parts.append(_measured("probability", self.probability, self.standard_error))
        return self._summary(*parts)


def _measured(name: str, value: float, error: float) -> str:
    return f"{name} = {value:.4g} ± {error:.2g}"


def _with_errors(result: Outcome, curves: dict[str, Any], quantity: str, ax: Any) -> Any:
    ax = plots.axes(ax)
    *others, (along, x) = result.sweep.items() or [("", None)]
    for (name, (values, errors)), marker in zip(curves.items(), "^v", strict=False):
        for place, settings in plots.grid_points(others):
            at = [plots.literal(name)] if x is None else np.asarray(x)
            y, error = (np.atleast_1d(np.asarray(own)[place]) for own in (values, errors))
            if x is not None:
                at, y, error = (np.asarray(own)[np.argsort(x)] for own in (at, y, error))
            colour = plots.line(ax, at, y, ", ".join([name, *settings]), marker=marker)
            ax.errorbar(at, y, 2 * error, fmt="none", ecolor=colour)
    if any((np.asarray(values) > 0).any() for values, _ in curves.values()):
        ax.set_yscale("log")
    return plots.finish(ax, along, quantity, "± 2 standard errors")
