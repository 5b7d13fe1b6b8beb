"""What `ising` returns."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxsim.errors import ModelError, abridge, suggest
from jaxsim.metropolis import diagnostics, pictures
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.results import plots
from jaxsim.results.result import Origin, Outcome, Target, record, static

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.axes import Axes

_TRACES = "energy", "magnetization"
_BATCHES = 16  # the fewest that a standard error is taken from
# From the means of e, e^2, m or |m|, m^2 and m^4, and the temperature and number of spins.
_AVERAGES: dict[str, Callable[..., Value]] = {
    "mean_energy": lambda e, e2, m, m2, m4, t, sites: e,
    "mean_magnetization": lambda e, e2, m, m2, m4, t, sites: m,
    "specific_heat": lambda e, e2, m, m2, m4, t, sites: sites * abs(e2 - e**2) / t**2,
    "susceptibility": lambda e, e2, m, m2, m4, t, sites: sites * abs(m2 - m**2) / t,
    "binder": lambda e, e2, m, m2, m4, t, sites: 1 - m4 / (3 * m2**2),
}


@record
class Lattices(Outcome):
    """`energy` and `magnetization` are per spin, with the shape (*temperatures, n, records).

    `spins` holds the last lattices. Averages are per spin, over all replicas and records, and warn
    if those have not settled. Without a field they use |m| for m, whose sign is arbitrary.
    """

    energy: Value
    magnetization: Value
    spins: Value
    temperature: Value
    origin: Origin[Target]
    skipped: int = static(default=0)  # records that `after` has dropped

    @property
    def n(self) -> int:
        """The number of replicas at each temperature."""
        return self.energy.shape[-2]

    @property
    def size(self) -> int:
        """The number of spins along a side."""
        return self.spins.shape[-1]

    @property
    def flips(self) -> np.ndarray:
        """The attempts made since warm-up, at each record."""
        return (self.skipped + 1 + np.arange(self.energy.shape[-1])) * self.method.record_every

    @property
    def sweeps(self) -> np.ndarray:
        """The sweeps since warm-up, at each record."""
        return self.flips / self.size**2

    def after(self, sweeps: float) -> Self:
        """The run without the records of its first `sweeps` sweeps."""
        first = int(np.searchsorted(self.sweeps, sweeps, side="right"))
        if first == len(self.sweeps):
            raise ModelError(f"No record comes after sweep {sweeps:g}.")
        traces = {name: getattr(self, name)[..., first:] for name in _TRACES}
        return dataclasses.replace(self, **traces, skipped=self.skipped + first)

    @functools.cached_property
    def _order(self) -> Value:
        xp, field = array_module(self.magnetization), self.origin.network.params["field"]
        unbiased = xp.asarray(field == 0)
        unbiased = unbiased.reshape(*unbiased.shape, *[1] * (self.energy.ndim - unbiased.ndim))
        return xp.where(unbiased, abs(self.magnetization), self.magnetization)

    @functools.cached_property
    def _batch_means(self) -> Value:
        """The five moments, (5, *temperatures, batches). A batch is a replica, or part of one."""
        xp, (*lead, n, records) = array_module(self.energy), self.energy.shape
        parts = min(-(-_BATCHES // n), records)
        energy, order = (
            trace[..., records % parts :].reshape(*lead, n * parts, -1)
            for trace in (self.energy, self._order)
        )
        square = order * order
        powers = energy, energy * energy, order, square, square * square
        return xp.stack([power.mean(-1) for power in powers])

    def _from_moments(self, name: str, moments: Value) -> Value:
        with np.errstate(invalid="ignore", divide="ignore"):
            return _AVERAGES[name](*moments, self.temperature[..., None], self.size**2)

    def _average(self, name: str) -> Value:
        if not is_traced(self) and not np.all(self.mixed):
            unsettled = np.asarray(self.temperature)[~np.asarray(self.mixed)]
            warnings.warn(
                f"The replicas have not settled at T = {abridge(f'{t:g}' for t in unsettled)}, so "
                f"{name} is not yet its equilibrium value. Take more sweeps, or leave out the "
                "early ones with warmup= or .after(sweeps).",
                diagnostics.MixingWarning,
                stacklevel=3,
            )
        return self._from_moments(name, self._batch_means.mean(-1, keepdims=True))[..., 0][()]

    @property
    def mean_energy(self) -> Value:
        """<e>."""
        return self._average("mean_energy")

    @property
    def mean_magnetization(self) -> Value:
        """<|m|>, or <m> in a field."""
        return self._average("mean_magnetization")

    @property
    def specific_heat(self) -> Value:
        """N (<e^2> - <e>^2) / T^2, for N spins."""
        return self._average("specific_heat")

    @property
    def susceptibility(self) -> Value:
        """N (<m^2> - <|m|>^2) / T."""
        return self._average("susceptibility")

    @property
    def binder(self) -> Value:
        """1 - <m^4> / (3 <m^2>^2)."""
        return self._average("binder")

    def standard_error(self, name: str) -> Value:
        """Of an average such as "specific_heat", by the jackknife over replicas."""
        if name not in _AVERAGES:
            raise ModelError(f"There is no average {name!r}. {suggest(name, _AVERAGES)}")
        means = self._batch_means
        others = means.shape[-1] - 1
        without_each = (means.sum(-1, keepdims=True) - means) / (others or np.nan)
        return (others * self._from_moments(name, without_each).var(-1)) ** 0.5

    @functools.cached_property
    def relaxation_time(self) -> Value:
        """The integrated autocorrelation time of |m| in sweeps: tau, for a decay exp(-t/tau)."""
        xp, time = array_module(self.energy), diagnostics.autocorrelation_time(self._order)
        time = xp.where(self._frozen, 0.0, time)
        return time / 2 * self.method.record_every / self.size**2

    @functools.cached_property
    def settling_time(self) -> Value:
        """The sweeps until the replicas' mean energy has come to its level in the second half.

        That is to within a quarter of one replica's fluctuations, or the noise of the mean.
        """
        xp, late = array_module(self.energy), self.energy[..., self.energy.shape[-1] // 2 :]
        gap = self.energy.mean(-2) - late.mean((-2, -1))[..., None]
        margin = late.std((-2, -1))[..., None] * max(0.25, self.n**-0.5)
        arrived = gap * xp.sign(gap[..., :1]) <= margin + 1e-12
        return xp.asarray(self.sweeps)[arrived.argmax(-1)]

    @property
    def _frozen(self) -> Value:
        return self._order.min((-2, -1)) == self._order.max((-2, -1))

    @functools.cached_property
    def mixed(self) -> Value:
        """At each temperature, whether the energy and |m| have a split R-hat under 1.05.

        R-hat misses a short transient, so one that adds 2% to a variance counts against it too.
        """
        passes = True
        for trace in (self.energy, self._order):
            late = trace[..., trace.shape[-1] // 2 :]
            variance, gap = late.var((-2, -1)), trace[..., 0].mean(-1) - late.mean((-2, -1))
            starts_level = gap**2 <= 25 * variance / self.n + 1e-20
            passes &= starts_level | (trace.var((-2, -1)) <= 1.02 * variance)
        for trace in map(diagnostics.thinned, (self.energy, self._order)):
            constant = trace.min((-2, -1)) == trace.max((-2, -1))
            passes &= constant | (diagnostics.split_rhat(trace) < diagnostics.MOST_RHAT)
        return passes

    def plot(self, names: str | Iterable[str] | None = None, ax: "Axes | None" = None) -> "Axes":
        """Traces of "energy" and "magnetization", or averages such as "binder" against T.

        By default the traces at one temperature, or "mean_magnetization" at several.
        """
        default = ["mean_magnetization"] if self.temperature.size > 1 else _TRACES
        chosen = plots.chosen(default, names)
        for name in set(chosen) - {*_TRACES, *_AVERAGES}:
            raise ModelError(f"Cannot plot {name!r}. {suggest(name, [*_TRACES, *_AVERAGES])}")
        if len({name in _TRACES for name in chosen}) != 1:
            raise ModelError("Traces and averages have different axes: plot them apart.")
        ax, temperatures = plots.axes(ax), np.ravel(self.temperature)
        label = ", ".join(chosen).replace("_", " ")
        label += "" if chosen == ["binder"] else " per spin"
        for name in chosen:
            prefix, values = f"{name}, " * (len(chosen) > 1), getattr(self, name)
            if name in _TRACES:
                for t, replicas in zip(
                    temperatures, values.reshape(-1, *values.shape[-2:]), strict=True
                ):
                    pictures.lines(ax, self.sweeps, replicas, f"{prefix}T = {t:g}")
            else:
                errors, size = self.standard_error(name), f"{prefix}{self.size} x {self.size}"
                pictures.with_errors(ax, temperatures, np.ravel(values), np.ravel(errors), size)
        return plots.finish(ax, "sweeps" if chosen[0] in _TRACES else "temperature", label, "")

    def plot_spins(
        self, temperature: float | None = None, replica: int = 0, ax: "Axes | None" = None
    ) -> "Axes":
        """One last lattice, at the temperature nearest to that given; by default the first."""
        if not -self.n <= replica < self.n:
            raise ModelError(f"There is no replica {replica}: n is {self.n}.")
        temperatures = np.ravel(self.temperature)
        place = 0 if temperature is None else int(np.abs(temperatures - temperature).argmin())
        spins = self.spins.reshape(-1, *self.spins.shape[-3:])[place, replica]
        return pictures.lattice(spins, f"T = {temperatures[place]:g}", ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The traces, with the dimensions `chain` and `draw`."""
        traces = {name: getattr(self, name) for name in _TRACES}
        dataset = self._dataset(traces, chain=np.arange(self.n), draw=np.arange(len(self.sweeps)))
        temperature = tuple(self.sweep), np.asarray(self.temperature)
        return dataset.assign_coords(sweep=("draw", self.sweeps), temperature=temperature)

    def summary(self) -> "pandas.DataFrame":
        """The averages, with a row for each temperature."""
        import pandas

        means = self._batch_means.mean(-1, keepdims=True)
        columns = {name: self._from_moments(name, means) for name in _AVERAGES}
        columns |= {"relaxation_time": self.relaxation_time, "mixed": self.mixed}
        index = pandas.Index(np.ravel(self.temperature), name="temperature")
        return pandas.DataFrame({name: np.ravel(x) for name, x in columns.items()}, index)

    def without_bulk(self) -> Any:
        return dataclasses.replace(self, energy=None, magnetization=None)

    def with_bulk(self, variables: Sequence[np.ndarray]) -> Self:
        return dataclasses.replace(self, energy=variables[0], magnetization=variables[1])

    def __repr__(self) -> str:
        parts = [f"{self.n:,} replicas of {self.size} x {self.size}"]
        if not is_traced(self.temperature) and not np.ndim(self.temperature):
            parts.append(f"T = {self.temperature:g}")
        return self._summary(*parts, f"{self.energy.shape[-1]:,} records")

    def _repr_html_(self) -> str:
        table = self.summary().to_html(float_format="{:.4g}".format, max_rows=12)
        return super()._repr_html_() + table


def binder_crossing(first: Lattices, second: Lattices) -> float:
    """Estimates the critical temperature as that at which two sizes have one Binder cumulant.

    Both runs need the same increasing temperatures, close on either side of the crossing.

    >>> temperatures = [2.1, 2.2, 2.3, 2.4]
    >>> runs = [js.metropolis.ising(size, temperatures, 3000, n=16, seed=0) for size in (4, 20)]
    >>> 2.2 < js.metropolis.binder_crossing(*runs) < 2.3
    True
    """
    small, large = sorted((first, second), key=lambda run: run.size)
    temperatures = np.asarray(small.temperature)
    same = np.array_equal(temperatures, large.temperature) and temperatures.ndim == 1
    if small.size == large.size or not same or (np.diff(temperatures) <= 0).any():
        raise ModelError("A crossing needs two sizes, run at the same increasing temperatures.")
    # Far from the crossing the gap is noise about 0, so take the zero between its two extremes.
    gap = np.asarray(large.binder - small.binder)
    lowest = int(gap.argmin())
    above = np.flatnonzero(gap[:lowest] > 0)
    if gap[lowest] >= 0 or not above.size:
        raise ModelError("The Binder cumulants do not cross: use a wider range of temperatures.")
    pair = [above[-1] + 1, above[-1]]
    return float(np.interp(0.0, gap[pair], temperatures[pair]))
