"""The questions that every result answers."""

import abc
import dataclasses
import html
import math
import os
from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxsim.errors import ModelError, abridge, suggest
from jaxsim.network import Network
from jaxsim.network.description import counted
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.network.stamps import unstamped
from jaxsim.results import plots, storage

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.axes import Axes

MAX_BINS = 1_000_000
Record = TypeVar("Record")


def static(**options: Any) -> Any:
    """A field that is part of a pytree's structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record(cls: type[Record]) -> type[Record]:
    """Makes a class a frozen dataclass and a pytree that can be saved."""
    cls = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return storage.storable(jax.tree_util.register_dataclass(cls))


@record
class Sweep:
    """The labelled leading axes of a result."""

    names: tuple[str, ...] = static()
    values: tuple[Value, ...]

    @property
    def axes(self) -> dict[str, Value]:
        return dict(zip(self.names, self.values, strict=True))

    def check_order(self, names: Iterable[str]) -> None:
        """Refuses a later sweep that has one of these names on another axis."""
        if any(x in self.names and self.names.index(x) != axis for axis, x in enumerate(names)):
            raise ModelError(
                f"initial= holds a sweep over {', '.join(self.names)}. Keep that order in sweep=, "
                "or leave sweep= out."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.shape(axis)[-1] for axis in self.values)


@record
class Target:
    """A model that is no network: a density or a lattice, with its numbers."""

    params: dict[str, Any]
    description: str = static()

    def __str__(self) -> str:
        return self.description


Model = TypeVar("Model", Network, Target)


@record
class Origin(Generic[Model]):
    """How a result came about."""

    network: Model
    swept: Sweep
    t0: Value
    key: Value  # the seed's two words; None for a deterministic method
    method: Any = static()
    engine: str = static()
    per_chain: tuple[str, ...] = static(default=())  # names whose values in `network` were not used


class Outcome(abc.ABC):
    """Anything a solver returns: it knows its origin, and can be exported and saved."""

    origin: Origin

    @property
    def network(self) -> Network:
        """The model, with the call's `params` and `initial` in place."""
        model = self.origin.network
        return unstamped(model) if isinstance(model, Network) else model

    @property
    def sweep(self) -> dict[str, Value]:
        """The values along each leading axis."""
        return self.origin.swept.axes

    @property
    def method(self) -> Any:
        """The method that ran, with its settings."""
        return self.origin.method

    @property
    def engine(self) -> str:
        """The name of the engine that ran it."""
        return self.origin.engine

    @property
    def seed(self) -> int | None:
        """The seed as a whole number; None for a deterministic method."""
        key = self.origin.key
        return None if key is None else (int(key[0]) << 32) + int(key[1])

    @abc.abstractmethod
    def to_xarray(self) -> "xarray.Dataset":
        """The result as a labelled dataset, whose attributes say how it came about."""

    def to_pandas(self) -> "pandas.DataFrame":
        """The dataset of `to_xarray` as a table, with its dimensions as the index."""
        dataset = self.to_xarray()
        widest = max((variable.dims for variable in dataset.values()), key=len)
        return dataset.to_dataframe(widest)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a netCDF file, which `js.open` reads back and so does any netCDF reader."""
        storage.write(self, path)

    def without_bulk(self) -> Any:
        """What must be saved beside the dataset of `to_xarray`."""
        return self

    def with_bulk(self, variables: Sequence[np.ndarray]) -> Any:
        """Undoes `without_bulk`, given the dataset's variables in order."""
        return self

    def _refuse_batched(self) -> None:
        if np.ndim(self.origin.t0):
            raise ModelError(
                "This holds several results, as jax.vmap or lax.scan stacks them. Take one with "
                "jax.tree.map(lambda x: x[0], result), or use sweep= to get labelled axes."
            )

    def _dataset(self, variables: dict[str, Any], **axes: Any) -> "xarray.Dataset":
        """Variables whose axes are the sweep's, then as many of `axes` as they have."""
        import xarray

        self._refuse_batched()
        coordinates: dict[str, Any] = {}
        for name, values in (*self.sweep.items(), *axes.items()):
            coordinates[free_name(name, {*variables, *coordinates})] = np.asarray(values)
        arrays = {name: np.asarray(values) for name, values in variables.items()}
        labelled = {name: (list(coordinates)[: x.ndim], x) for name, x in arrays.items()}
        return xarray.Dataset(labelled, coordinates, storage.attributes(self))

    def _summary(self, *parts: str) -> str:
        swept = [
            f"{size} values of {name}"
            for name, size in zip(self.sweep, self.origin.swept.shape, strict=True)
        ]
        how = f"{self.method!r} on {self.engine}"
        return f"{type(self).__name__}({', '.join([*swept, *parts])}; {how})"

    def _repr_html_(self) -> str:
        return f"<b>{html.escape(repr(self))}</b>"


class Result(Outcome):
    """Each answer has the shape (*sweep, times)."""

    times: Value

    @property
    @abc.abstractmethod
    def names(self) -> tuple[str, ...]:
        """What was saved."""

    @abc.abstractmethod
    def mean(self, name: str) -> Value:
        """The mean of a species or observable."""

    @abc.abstractmethod
    def cov(self, a: str, b: str) -> Value:
        """The covariance of two, at equal times."""

    def var(self, name: str) -> Value:
        """The variance."""
        return self.cov(name, name)

    def std(self, name: str) -> Value:
        """The standard deviation."""
        xp = array_module(variance := self.var(name))
        # A 0 at one time, as at the start, must not spoil the gradient at the others.
        return xp.where(variance == 0, 0.0, xp.where(variance == 0, 1.0, variance) ** 0.5)[()]

    def fano(self, name: str) -> Value:
        """Variance over mean; NaN where the mean is 0."""
        xp = array_module(mean := self.mean(name))
        return xp.where(mean == 0, np.nan, self.var(name) / xp.where(mean == 0, 1.0, mean))[()]

    @abc.abstractmethod
    def quantile(self, name: str, q: Any) -> Value:
        """The smallest value whose cumulative probability reaches `q`."""

    @abc.abstractmethod
    def pmf(self, *names: str, size: int | Sequence[int] | None = None) -> Value:
        """The probabilities of the counts 0, 1, 2, ..., with one more axis for each name."""

    def plot(self, names: str | Iterable[str] | None = None, ax: "Axes | None" = None) -> "Axes":
        """Means with a band: against time or, at the last time, against a sweep's last axis."""
        self._refuse_batched()
        return plots.course(self, plots.chosen(self.names, names), ax)

    def plot_histogram(
        self, names: str | Iterable[str] | None = None, time: float | None = None, ax: Any = None
    ) -> "Axes":
        """The distribution at the saved time nearest to `time`, by default the last."""
        self._refuse_batched()
        return plots.histogram(self, plots.chosen(self.names, names), time, ax)

    def band(self, name: str) -> tuple[Value, Value, str]:
        """What a plot shades around the mean, and its name."""
        return *self.quantile(name, np.array([0.05, 0.95])), "5 to 95%"  # type: ignore[return-value]

    def examples(self, name: str) -> Value:
        """A few paths for a plot."""
        return np.zeros((0, len(self.times)))

    @abc.abstractmethod
    def distribution_at(self, name: str, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The values that occur at one saved time, and their probabilities."""

    def __getitem__(self, name: str) -> Value:
        raise ModelError(
            f"{type(self).__name__} holds no paths. Ask for .mean({name!r}), .var or .pmf, "
            "or run js.simulate."
        )

    def _unknown(self, name: str) -> ModelError:
        if isinstance(name, str) and name in self.network.structure.names:
            return ModelError(f"{name!r} was not saved. Name it in save=.")
        return ModelError(f"This result has no {name!r}. {suggest(name, self.names)}")

    def _span(self) -> str:
        if is_traced(self.times) or np.ndim(self.times) != 1:
            return f"{np.shape(self.times)[-1]} times"
        return f"{counted(len(self.times), 'time')} from {self.times[0]:g} to {self.times[-1]:g}"

    def _repr_html_(self) -> str:
        if self.sweep or np.ndim(self.times) != 1:
            return super()._repr_html_()
        rows = "".join(
            f"<tr><th>{html.escape(name)}</th><td>{self.mean(name)[-1]:.6g}</td>"
            f"<td>{self.std(name)[-1]:.6g}</td></tr>"
            for name in plots.chosen(self.names, None)
        )
        head = f"<tr><th>t = {self.times[-1]:g}</th><th>mean</th><th>sd</th></tr>"
        return f"{super()._repr_html_()}<table>{head}{rows}</table>"


class Sampled(Result):
    """A result estimated from `n` chains."""

    @abc.abstractmethod
    def _fourth_central_moment(self, name: str) -> Value: ...

    def standard_error(self, name: str, of: str = "mean") -> Value:
        """Of the "mean", the "var" or the "std"."""
        variance, n = self.var(name), self.n  # type: ignore[attr-defined]
        if of == "mean":
            return (variance / n) ** 0.5
        if of not in ("var", "std"):
            raise ModelError(f"of= must be 'mean', 'var' or 'std', not {of!r}.")
        xp = array_module(variance)
        excess = self._fourth_central_moment(name) - variance**2 * (n - 3) / max(n - 1, 1)
        error = xp.sqrt(xp.maximum(excess, 0) / n)
        return error if of == "var" else error / (2 * xp.sqrt(xp.where(variance > 0, variance, 1)))


def free_name(wish: str, taken: Container[Any]) -> str:
    """A label for an axis or a column. A species may be called "time" or "reaction"."""
    while wish in taken:
        wish += "_"
    return wish


def checked_probabilities(q: Any) -> Value:
    if not is_traced(q) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
        raise ModelError(f"A quantile is between 0 and 1, not {q}.")
    return array_module(q).asarray(q, float)


def rank_of(q: Any, n: int) -> Value:
    """The place from 1 of quantile `q` among `n` sorted values. 0.07 * 100 rounds to above 7."""
    q = checked_probabilities(q)
    xp = array_module(q)
    return xp.maximum(xp.ceil(q * n * (1 - 1e-15)), 1).astype(int)


def checked_sizes(names: Sequence[str], size: Any) -> tuple[int, ...]:
    """One number of bins for each name."""
    sizes = (size,) * len(names) if np.ndim(size) == 0 else tuple(size)
    if len(sizes) != len(names) or not all(
        isinstance(s, int | np.integer) and s > 0 for s in sizes
    ):
        raise ModelError(f"size must be a positive whole number, or one for each of {names}.")
    if math.prod(map(int, sizes)) > MAX_BINS:
        raise ModelError(
            f"A distribution of {abridge(names)} would need {math.prod(map(int, sizes)):,} bins, "
            f"and the limit is {MAX_BINS:,}. Pass a smaller size=, or ask for quantiles."
        )
    return tuple(map(int, sizes))
