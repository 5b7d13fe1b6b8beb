"""What `sample` returns."""

import dataclasses
import functools
import html
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxsim.errors import ModelError, abridge, suggest
from jaxsim.metropolis import diagnostics, pictures
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.results import plots
from jaxsim.results.result import Origin, Outcome, checked_probabilities, record, static

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.axes import Axes

Name = str | int


class Draws(Outcome):
    """Named draws in `samples`, whose last axis is that of `names`."""

    samples: Value
    names: tuple[str, ...]

    def __getitem__(self, name: Name) -> Value:
        if isinstance(name, int | np.integer) and -len(self.names) <= name < len(self.names):
            return self.samples[..., name]
        if name not in self.names:
            raise ModelError(f"This result has no {name!r}. {suggest(name, self.names)}")
        return self.samples[..., self.names.index(name)]

    def _pooled(self, name: Name | None) -> Value:
        """All chains' draws along the last axis."""
        array = self._traces if name is None else self[name]
        return array.reshape(*array.shape[:-2], -1)

    @property
    def _traces(self) -> Value:
        return array_module(self.samples).moveaxis(self.samples, -1, -3)

    def mean(self, name: Name | None = None) -> Value:
        """Of one dimension, or of each."""
        return self._pooled(name).mean(-1)

    def var(self, name: Name | None = None) -> Value:
        """Of one dimension, or of each."""
        return self._pooled(name).var(-1, ddof=1)

    def std(self, name: Name | None = None) -> Value:
        """Of one dimension, or of each."""
        return self.var(name) ** 0.5

    def cov(self, a: Name | None = None, b: Name | None = None) -> Value:
        """Of two dimensions, or the whole matrix."""
        centred = [self._pooled(name) - self.mean(name)[..., None] for name in (a, b)]
        if a is None and b is None:
            return centred[0] @ centred[1].mT / (centred[0].shape[-1] - 1)
        return (centred[0] * centred[1]).sum(-1) / (centred[0].shape[-1] - 1)

    def quantile(self, name: Name, q: Any) -> Value:
        """Over all chains. An array `q` adds a leading axis."""
        xp = array_module(self.samples)
        return xp.quantile(self._pooled(name), checked_probabilities(q), axis=-1)

    def interval(self, name: Name, level: float = 0.95) -> Value:
        """The central interval that holds `level` of the draws."""
        return self.quantile(name, np.array([1 - level, 1 + level]) / 2)

    def _columns(self) -> dict[str, Value]:
        low, high = np.transpose([self.interval(name) for name in self.names])
        return {"mean": self.mean(), "sd": self.std(), "2.5%": low, "97.5%": high}

    def summary(self) -> "pandas.DataFrame":
        """A row for each dimension."""
        import pandas

        columns = {name: np.asarray(column) for name, column in self._columns().items()}
        return pandas.DataFrame(columns, index=list(self.names))

    def plot_density(
        self, x: Name = 0, y: Name = 1, ax: "Axes | None" = None, bins: int = 80
    ) -> "Axes":
        """A map of the draws in two dimensions, by default the first two."""
        if len(self.names) == 1:
            return self.plot_histogram(x, ax, bins)
        shown = [(self._label(name), self._pooled(name)) for name in (x, y)]
        return pictures.density(shown, ax, bins)

    def plot_histogram(self, name: Name = 0, ax: "Axes | None" = None, bins: int = 80) -> "Axes":
        """The draws of one dimension, by default the first."""
        return pictures.density([(self._label(name), self._pooled(name))], ax, bins)

    def _label(self, name: Name) -> str:
        self[name]  # refuses an unknown one
        return name if isinstance(name, str) else self.names[name]

    def to_xarray(self) -> "xarray.Dataset":
        """A variable for each name, with the dimensions `chain` and `draw`."""
        chains, draws = map(np.arange, self.samples.shape[-3:-1])
        return self._dataset({name: self[name] for name in self.names}, chain=chains, draw=draws)

    def without_bulk(self) -> Self:
        return dataclasses.replace(self, samples=None)  # type: ignore[type-var]

    def with_bulk(self, variables: Sequence[np.ndarray]) -> Self:
        return dataclasses.replace(self, samples=np.stack(variables, -1))  # type: ignore[type-var]

    def _heading(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        if self.samples.ndim != 3:
            return super()._repr_html_()
        table = self.summary().to_html(float_format="{:.4g}".format, max_rows=12)
        return f"<b>{html.escape(self._heading())}</b>{table}"


@record
class Chains(Draws):
    """`samples` has the shape (n, kept, dimensions).

    `acceptance` is each chain's rate after warm-up, and `nan_proposals` its count of proposals
    that had a NaN density. `swap_acceptance` has a rate for each pair of neighbouring temperatures.
    `proposal_covariance` is that of a Gaussian step, as used after warm-up.
    """

    samples: Value
    acceptance: Value
    nan_proposals: Value
    swap_acceptance: Value
    proposal_covariance: Value
    origin: Origin
    names: tuple[str, ...] = static()

    @property
    def n(self) -> int:
        """The number of chains."""
        return self.samples.shape[-3]

    @functools.cached_property
    def ess(self) -> Value:
        """The effective sample size of each dimension, over all chains."""
        return self._each(diagnostics.effective_size)

    @functools.cached_property
    def rhat(self) -> Value:
        """The split R-hat of each dimension."""
        return self._each(diagnostics.split_rhat)

    def _each(self, measure: Any) -> Value:
        measures = [measure(self[index]) for index in range(len(self.names))]
        return array_module(self.samples).stack(measures, -1)

    def standard_error(self, name: Name | None = None) -> Value:
        """Of the mean."""
        ess = self.ess if name is None else self.ess[..., self.names.index(self._label(name))]
        return (self.var(name) / ess) ** 0.5

    @functools.cached_property
    def _screening(self) -> tuple[Value, Value]:
        """R-hat on thinned draws, and which dimensions have mixed."""
        few = diagnostics.thinned(self._traces)
        few = few if is_traced(few) else np.asarray(few)
        rhat = diagnostics.split_rhat(few)
        passes = rhat < diagnostics.MOST_RHAT
        if self.n < 16:  # with more, a low R-hat implies it
            passes &= diagnostics.effective_size(few) >= diagnostics.LEAST_ESS
        return rhat, passes

    @property
    def mixed(self) -> Value:
        """Whether every dimension has an R-hat under 1.05 and 100 effective draws."""
        return self._screening[1].all(-1)

    def warn_unless_mixed(self) -> None:
        """Gives a `MixingWarning`, with its cause, unless `mixed`."""
        if self.mixed:
            return
        rhat, passes = self._screening
        names = abridge((name for name, ok in zip(self.names, passes, strict=True) if not ok), 6)
        cause = f"R-hat is about {rhat.max():.3g}, and should be under {diagnostics.MOST_RHAT}"
        if not rhat.max() >= diagnostics.MOST_RHAT:
            cause = f"they hold under {diagnostics.LEAST_ESS} effective draws"
        warnings.warn(
            f"The chains have not mixed in {names}: {cause}. {np.mean(self.acceptance):.0%} of "
            "proposals were accepted. Do not use these draws as a sample: take more steps or a "
            "longer warmup=, or pass temperatures= if there are separate modes.",
            diagnostics.MixingWarning,
            stacklevel=3,
        )

    def _columns(self) -> dict[str, Value]:
        return super()._columns() | {"ess": self.ess, "rhat": self.rhat}

    def plot(self, names: str | Iterable[str] | None = None, ax: "Axes | None" = None) -> "Axes":
        """The traces of the first few chains."""
        chosen = plots.chosen(self.names, names)
        return pictures.traces({self._label(name): self[name] for name in chosen}, ax)

    plot_trace = plot

    def __repr__(self) -> str:
        n, kept = self.samples.shape[-3:-1]
        parts = [f"{n:,} chains of {kept:,} draws", abridge(self.names, 6)]
        if not is_traced(self.samples) and self.samples.ndim == 3:
            parts.append(f"{np.mean(self.acceptance):.0%} accepted")
            parts += [] if self.mixed else ["NOT MIXED"]
        return self._summary(*parts)
