"""What `sensitivity` returns."""

import html
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.errors import ModelError, abridge, suggest
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input, is_traced, unflattened
from jaxsim.results import plots
from jaxsim.results.result import Origin, Outcome, record, static

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes


@record
class Sensitivity(Outcome):
    """`result["k"]` is d mean / dk, of the shape (*sweep, times).

    For a pytree it is a pytree, each leaf with those axes first. An input adds one for its values.
    """

    times: Value
    mean: Value
    slopes: Value  # (*sweep, times, the parameters' numbers)
    errors: Value
    origin: Origin
    name: str = static()
    parameters: tuple[str, ...] = static()
    sizes: tuple[int, ...] = static()
    estimator: str = static()
    n: int = static()

    def _columns(self, array: Value, parameter: str) -> Value:
        if parameter not in self.parameters:
            hint = suggest(parameter, self.parameters)
            hint = "Name it in wrt=." if parameter in self.network.structure.params else hint
            raise ModelError(f"This result has no derivative in {parameter!r}. {hint}")
        place = self.parameters.index(parameter)
        return array[..., sum(self.sizes[:place]) : sum(self.sizes[: place + 1])]

    def _shaped(self, array: Value, parameter: str) -> Any:
        columns, like = self._columns(array, parameter), self.network.extras.get(parameter, 0.0)
        return columns if isinstance(like, Input) else unflattened(like, columns)

    def __getitem__(self, parameter: str) -> Any:
        return self._shaped(self.slopes, parameter)

    def __iter__(self) -> Iterator[str]:
        return iter(self.parameters)

    def standard_error(self, parameter: str) -> Any:
        """inf where the parameter's reactions have fired too seldom for an estimate."""
        return self._shaped(self.errors, parameter)

    @property
    def gradient(self) -> dict[str, Any]:
        """`result[name]` for every parameter."""
        return {parameter: self[parameter] for parameter in self.parameters}

    @property
    def standard_errors(self) -> dict[str, Any]:
        """`standard_error(name)` for every parameter."""
        return {parameter: self.standard_error(parameter) for parameter in self.parameters}

    def _labels(self, parameters: Iterable[str]) -> dict[str, int]:
        """A name for each of the parameters' numbers, and its column."""
        places = np.arange(sum(self.sizes))
        return {
            f"{parameter}[{entry}]" if parameter in self.network.extras else parameter: place
            for parameter in parameters
            for entry, place in enumerate(self._columns(places, parameter))
        }

    def plot(self, names: str | Iterable[str] | None = None, ax: "Axes | None" = None) -> "Axes":
        """Each plain parameter times its derivative, which puts them all in the mean's units.

        Against time or, at the last time, against a sweep's last axis.
        """
        plain = [name for name in self.parameters if name not in self.network.extras]
        labels = self._labels(plots.chosen(plain or self.parameters, names))
        ax, params = plots.axes(ax), self.network.params
        grids = dict(zip(self.sweep, np.meshgrid(*self.sweep.values(), indexing="ij"), strict=True))
        *others, (along, x) = self.sweep.items() or [("time", np.asarray(self.times))]
        for label, place in labels.items():
            slope, error = (np.asarray(own[..., place]) for own in (self.slopes, self.errors))
            curves = np.stack([slope, slope - 2 * error, slope + 2 * error])
            scale = grids.get(label, params[label]) if label in plain else 1.0
            with np.errstate(invalid="ignore"):
                curves = (curves[..., -1] if self.sweep else curves) * scale
            plots.banded(ax, x, curves, f"log {label}" if label in plain else label, others)
        title = plots.literal(f"derivative of mean {self.name}")
        return plots.finish(ax, along, title, "± 2 standard errors")

    def to_xarray(self) -> "xarray.Dataset":
        """The mean, and the sensitivity and its standard error by parameter."""
        variables = {"mean": self.mean, "sensitivity": self.slopes, "standard_error": self.errors}
        labels = list(self._labels(self.parameters))
        return self._dataset(variables, time=self.times, parameter=labels)

    def __repr__(self) -> str:
        what = f"mean {self.name} in {abridge(self.parameters)}"
        return self._summary(what, f"{self.n:,} chains", self.estimator)

    def _repr_html_(self) -> str:
        if np.ndim(self.slopes) != 2 or is_traced(self.slopes):
            return super()._repr_html_()
        rows = "".join(
            f"<tr><th>{html.escape(label)}</th><td>{self.slopes[-1, place]:.6g}</td>"
            f"<td>{self.errors[-1, place]:.2g}</td></tr>"
            for label, place in list(self._labels(self.parameters).items())[:20]
        )
        head = f"<tr><th>t = {self.times[-1]:g}</th><th>derivative</th><th>standard error</th></tr>"
        return f"{super()._repr_html_()}<table>{head}{rows}</table>"
