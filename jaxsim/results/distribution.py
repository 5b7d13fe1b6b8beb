"""A probability for every state."""

import dataclasses
import html
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxsim.errors import ModelError, abridge, suggest
from jaxsim.lockstep.random import key_for, key_words, threefry
from jaxsim.network import Network
from jaxsim.network.arguments import check_network
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.network.rates import Scope
from jaxsim.results import distribution_plots, plots
from jaxsim.results.indexing import summed
from jaxsim.results.passage import Counts
from jaxsim.results.result import (
    Origin,
    Outcome,
    Result,
    Sweep,
    checked_probabilities,
    checked_sizes,
    record,
)
from jaxsim.results.storage import storable

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.axes import Axes

_SUM_SLACK = 1e-6


@storable
@dataclasses.dataclass(frozen=True)
class Projection:
    """What was solved on a finite set of states."""

    equation: str
    tol: float
    boundary: str

    def __repr__(self) -> str:
        walls = ", reflecting" if self.boundary == "reflecting" else ""
        return f"{self.equation} equation, tol={self.tol:g}{walls}"


def drawn(states: Value, weights: Value, key: Value, chains: Value) -> Value:
    """(points, chains, species). Each draw depends on the key, its point and its number alone."""
    xp, keys = array_module(key, chains, weights, states), key_for(key, np.arange(len(weights)))
    # The top bit sets these counters apart from those that seed the chains' own streams.
    counter = chains.astype(np.uint32), (chains >> 32).astype(np.uint32) | np.uint32(1 << 31)
    high, low = threefry(xp.moveaxis(keys, -1, 0)[..., None], *counter)
    uniform = (high * 2.0**20 + (low >> np.uint32(12)) + 0.5) * 2.0**-52

    def one(states: Value, below: Value, u: Value) -> Value:
        return states[xp.searchsorted(below, u * below[-1])]

    return xp.vectorize(one, signature="(n,s),(n),(c)->(c,s)")(states, weights.cumsum(-1), uniform)


@record
class Distribution(Result):
    """Answers have the shape (*sweep, times), or (*sweep,) if it is stationary and `times` is None.

    Probability that left the bounds is missing from `pmf`, and is counted in `error`. Moments,
    quantiles and samples are those of what stayed.
    """

    times: Value
    states: Value  # (*sweep, states, species). One may be listed again, with no probability
    probabilities: Value  # (*sweep, times, states)
    error: Value  # (*sweep, times), in the L1 norm
    values: Value  # (*sweep, times, parameters), for observables to read
    origin: Origin

    @classmethod
    def from_pmf(cls, network: Network, names: str | Sequence[str], pmf: Any) -> Self:
        """A start whose axes are the counts 0, 1, 2, ... of `names`. Other species start as usual.

        >>> start = js.Distribution.from_pmf(js.models.birth_death(), "X", [0.5, 0.0, 0.5])
        >>> float(start.mean("X"))
        1.0
        """
        names, pmf = [names] if isinstance(names, str) else list(names), as_floats(pmf, "The pmf")
        for name in names:
            check_network(network).check_name(name, "initial")
        if not (pmf.size and pmf.ndim == len(names) == len(set(names)) > 0):
            raise ModelError(
                f"The pmf needs one axis for each of {names}, and has the shape {pmf.shape}."
            )
        _check_total(pmf.reshape(1, -1), np.zeros(1))
        grid = dict(zip(names, np.indices(pmf.shape, float).reshape(len(names), -1), strict=True))
        columns = [grid.get(name, x + np.zeros(pmf.size)) for name, x in network.initial.items()]
        origin = Origin(network, Sweep((), ()), np.float64(0), None, "given", "xla")
        states = array_module(*columns).stack(columns, -1)
        return cls(None, states, pmf.ravel(), np.float64(0), network.values, origin)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.network.species, *self.network.observables)

    @property
    def bounds(self) -> dict[str, tuple[int, int]]:
        """The range of each species in the state space, to give as `bounds=`."""
        states = np.asarray(self.states).reshape(-1, len(self.network.species))
        ends = zip(self.network.species, states.min(0), states.max(0), strict=True)
        return {name: (math.floor(low), math.ceil(high)) for name, low, high in ends}

    def _amount(self, name: str) -> Value:
        """The value at each state, in a shape that broadcasts with `probabilities`."""
        structure = self.network.structure
        if not isinstance(name, str) or name not in {*structure.species, *structure.definitions}:
            raise ModelError(f"This result has no {name!r}. {suggest(name, self.names)}")
        states = self.states if self.times is None else self.states[..., None, :, :]
        if name in structure.species_index:
            return states[..., structure.species_index[name]]
        counts = [states[..., i] for i in range(states.shape[-1])]
        values = [self.values[..., i, None] for i in range(self.values.shape[-1])]
        t = np.float64(0) if self.times is None else self.times[..., None]
        value = Scope(structure, counts, values, self.network.extras, t)[name] + 0 * counts[0]
        # A ratio may be undefined at a state that cannot occur.
        xp = array_module(value, self.probabilities)
        is_fine = xp is np and np.isfinite(value).all()
        return (
            value
            if is_fine
            else xp.where(xp.isfinite(value) | (self.probabilities > 0), value, 0.0)
        )

    def _each(self, answer: Callable[..., Value], shape: str, *names: str, also: Any = ()) -> Value:
        """`answer(xp, probabilities, *amounts)` row by row, which needs no large temporaries."""
        arrays = self.probabilities, *map(self._amount, names)
        xp = array_module(*arrays, *also)
        signature = ",".join(["(n)"] * len(arrays)) + f"->({shape})"
        with np.errstate(all="ignore"):
            return xp.vectorize(lambda *rows: answer(xp, *rows), signature=signature)(*arrays)[()]

    def mean(self, name: str) -> Value:
        return self._each(lambda _, p, x: p @ x / p.sum(), "", name)

    def cov(self, a: str, b: str) -> Value:
        def one(_: Any, p: Value, x: Value, y: Value) -> Value:
            p = p / p.sum()
            return p @ ((x - p @ x) * (y - p @ y))

        return self._each(one, "", a, b)

    def quantile(self, name: str, q: Any) -> Value:
        q = checked_probabilities(q)

        def one(xp: Any, p: Value, x: Value) -> Value:
            order = xp.argsort(x)
            below = p[order].cumsum()
            wanted = xp.maximum(q.ravel() * (1 - 1e-12), 1e-300) * below[-1]
            return x[order][xp.minimum(xp.searchsorted(below, wanted), len(x) - 1)]

        found = self._each(one, "q", name, also=[q])
        return array_module(found).moveaxis(found, -1, 0).reshape((*q.shape, *found.shape[:-1]))[()]

    def _check_counts(self, name: str, amount: Value) -> None:
        if (np.abs(amount - np.round(amount)) > 1e-9).any() or amount.min() < 0:
            raise ModelError(
                f"{name!r} takes values that are not counts, so it has no pmf. Ask for quantiles."
            )

    def _tally(self, xp: Any, p: Value, amounts: Sequence[Value], *bins: Sequence[int]) -> Value:
        """One row's flat histogram. `bins` are the lowest counts, and how many from each."""
        index, inside, total = 0, True, math.prod(bins[1])
        for x, low, size in zip(amounts, *bins, strict=True):
            count = xp.round(x).astype(np.int64) - low
            index, inside = index * size + count, inside & (count >= 0) & (count < size)
        return summed(xp.where(inside, index, total), p, total)

    def _binned(self, names: Sequence[str], lows: Sequence[int], sizes: Sequence[int]) -> Value:
        flat = self._each(
            lambda xp, p, *amounts: self._tally(xp, p, amounts, lows, sizes), "b", *names
        )
        return flat.reshape(*self.probabilities.shape[:-1], *sizes)

    def pmf(self, *names: str, size: int | Sequence[int] | None = None) -> Value:
        if not names:
            raise ModelError(f"pmf needs the names to count, such as pmf({self.names[0]!r}).")
        amounts = [self._amount(name) for name in names]
        if size is None and is_traced(amounts):
            raise ModelError("Under jit or vmap, pmf needs size=.")
        for name, amount in zip(names, amounts, strict=True):
            if not is_traced(amount):
                self._check_counts(name, np.asarray(amount))
        size = [int(np.asarray(x).max() + 0.5) + 1 for x in amounts] if size is None else size
        return self._binned(names, [0] * len(names), checked_sizes(names, size))

    def _row(self, array: Value, index: int) -> Value:
        """Of an array with the axes of `probabilities`, at one time."""
        return array if self.times is None else array[..., index if array.shape[-2] > 1 else 0, :]

    def time_index(self, time: float | None) -> int:
        """Of the saved time nearest to `time`, by default the last."""
        if time is None or self.times is None:
            return -1
        return int(np.abs(np.asarray(self.times) - as_floats(time, "time")).argmin())

    def at_index(self, index: int) -> Self:
        """With just one of the saved times."""
        if self.times is None:
            return self
        one = np.array([index])
        rows = {name: getattr(self, name)[..., one, :] for name in ("probabilities", "values")}
        return dataclasses.replace(self, times=self.times[one], error=self.error[..., one], **rows)

    def sample(self, n: int, *, seed: Any, time: float | None = None) -> Counts:
        """Independent states at one saved time, by default the last. `["X"]` is (*sweep, n).

        >>> js.master.stationary(js.models.birth_death()).sample(5, seed=0)["X"].shape
        (5,)
        """
        if isinstance(n, bool) or not (
            isinstance(n, numbers.Real) and 1 <= float(n) <= 1e9 and n % 1 == 0
        ):
            raise ModelError(f"n must be a whole number from 1 to 1e9, not {n!r}.")
        *lead, size, species = self.states.shape
        weights = self._row(self.probabilities, self.time_index(time)).reshape(-1, size)
        found = drawn(
            self.states.reshape(-1, size, species), weights, key_words(seed), np.arange(int(n))
        )  # type: ignore[call-overload]
        return Counts(self._as_sample(found).reshape(*lead, *found.shape[1:]), self.network.species)

    def _as_sample(self, states: Value) -> Value:
        return states.astype(np.int64)

    def as_start(self, network: Network, swept: Sweep) -> tuple[Value, Value, Value]:
        """The states, probabilities and error at the last time, for each point or for all."""
        own = self.network.species
        if set(own) != set(network.species):
            raise ModelError(
                f"initial= is a distribution of {abridge(own)}, but the network's species are "
                f"{abridge(network.species)}."
            )
        if self.states.shape[:-2] not in ((), swept.shape):
            raise ModelError(
                f"initial= holds a sweep of the shape {self.states.shape[:-2]}, which cannot "
                f"start one of {swept.shape}."
            )
        self.origin.swept.check_order(swept.names)
        for name in set(swept.names) & set(own) - set(self.sweep):
            raise ModelError(f"The counts come from initial=, so sweep= cannot set {name!r}.")
        weights = self._row(self.probabilities, -1).reshape(-1, self.states.shape[-2])
        error = (self.error if self.times is None else self.error[..., -1]).reshape(-1)
        _check_total(weights, error)
        states = self.states[..., [own.index(name) for name in network.species]]
        return states.reshape(*weights.shape, -1), weights, error

    def refuse_repeats(self, network: Network, t0: Value) -> None:
        """Refuses to start where an event would run twice: only a final state remembers them."""
        shared = [own for own in network.events if own in self.network.events and not own.when]
        if not shared or self.times is None or is_traced(self.times, t0, network):
            return
        scope = network.scope(network.amounts)
        for event in shared if np.isclose(t0, self.times[-1], 1e-12, 0) else ():
            time = scope.number(event.at or event.every)  # type: ignore[arg-type]
            due = time * max(np.round(t0 / time), 1) if event.every else time
            if np.isclose(due, t0, 1e-9, 0):
                raise ModelError(
                    f"initial= has had {event!r} at t0 = {t0:g} already, and it would run again. "
                    "Solve in one piece, end the first piece at another time, or leave it out."
                )

    def distribution_at(self, name: str, index: int) -> tuple[np.ndarray, np.ndarray]:
        values, place = np.unique(
            self._row(np.asarray(self._amount(name)), index), return_inverse=True
        )
        return values, np.bincount(place, self._row(np.asarray(self.probabilities), index))

    def plot(self, names: str | Iterable[str] | None = None, ax: "Axes | None" = None) -> "Axes":
        """Means with a band against time or a sweep; for one stationary distribution, its bars."""
        if self.times is not None:
            return super().plot(names, ax)
        if not self.sweep:
            return self.plot_histogram(names, ax=ax)
        return distribution_plots.swept(self, plots.chosen(self.names, names), ax)

    def plot_histogram(
        self, names: str | Iterable[str] | None = None, time: float | None = None, ax: Any = None
    ) -> "Axes":
        """Bars at the saved time nearest to `time`, by default the last."""
        return distribution_plots.marginals(self, plots.chosen(self.names, names), time, ax)

    def plot_joint(self, x: str, y: str, time: float | None = None, ax: Any = None) -> "Axes":
        """A heat map of two amounts at the saved time nearest to `time`, by default the last."""
        return distribution_plots.joint(self, x, y, time, ax)

    def plot_evolution(self, name: str, ax: Any = None) -> "Axes":
        """A heat map of one amount against time, or at the last time against a sweep."""
        return distribution_plots.evolution(self, name, ax)

    def over_range(self, *names: str) -> tuple[list[np.ndarray], np.ndarray]:
        """The counts from the lowest to the highest of each name, and their probabilities."""
        amounts = [np.asarray(self._amount(name)) for name in names]
        lows = [math.ceil(x.min() - 0.5) for x in amounts]
        sizes = [math.floor(x.max() + 0.5) - low + 1 for x, low in zip(amounts, lows, strict=True)]
        sizes = sizes if len(names) == 1 else list(checked_sizes(names, sizes))
        counts = [low + np.arange(size) for low, size in zip(lows, sizes, strict=True)]
        return counts, np.asarray(self._binned(names, lows, sizes))

    def _moments(self) -> "xarray.Dataset":
        answers = {"mean": self.mean, "var": self.var}
        variables = {
            f"{name}_{kind}": answers[kind](name) for name in self.names for kind in answers
        }
        axes = {} if self.times is None else {"time": self.times}
        return self._dataset(variables | {"error": self.error}, **axes)

    def to_xarray(self) -> "xarray.Dataset":
        """The mean and variance of each name, the error, and the pmf of each species."""
        dataset = self._moments()
        for name in self.network.species:
            (counts,), pmf = self.over_range(name)
            dataset.coords[f"{name}_count"] = counts
            dataset[f"{name}_pmf"] = (*dataset["error"].dims, f"{name}_count"), pmf
        return dataset

    def to_pandas(self) -> "pandas.DataFrame":
        """Means, variances and the error, with a row for each time and point of the sweep."""
        dataset = self._moments()
        return (dataset if dataset.dims else dataset.expand_dims("row")).to_dataframe()

    def __repr__(self) -> str:
        parts = ["stationary" if self.times is None else self._span(), abridge(self.names, 6)]
        parts.append(f"{self.states.shape[-2]:,} states")
        if not is_traced(self.error):
            parts.append(f"error {np.max(self.error):.1e}")
        return self._summary(*parts)

    def _repr_html_(self) -> str:
        if self.times is not None:
            return super()._repr_html_()
        rows = "".join(
            f"<tr><th>{html.escape(name)}</th><td>{self.mean(name):.6g}</td><td>{self.std(name):.6g}</td></tr>"
            for name in (plots.chosen(self.names, None) if self.probabilities.ndim == 1 else ())
        )
        table = f"<table><tr><th></th><th>mean</th><th>sd</th></tr>{rows}</table>"
        return Outcome._repr_html_(self) + (table if rows else "")


def _check_total(weights: Value, error: Value) -> None:
    if is_traced(weights, error):
        return
    weights = np.asarray(weights)
    if not (weights >= 0).all():
        raise ModelError("The initial distribution has a probability that is negative or NaN.")
    totals = weights.sum(-1)
    for total in totals[~(np.abs(totals - 1) <= _SUM_SLACK + np.minimum(error, 1e-3))]:
        raise ModelError(f"The initial distribution sums to {total:.9g}, not to 1.")
