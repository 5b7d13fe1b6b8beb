"""How far simulated data lie from the measured ones."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.inference.likelihood.measurements import Measurements, numbered
from jaxsim.network.functions import Value

_MOST_STRETCHES = 24  # that a long time course is averaged over
_ALIKE = 2.0  # times the distance of the nearest tenth


def _averages(columns: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The means of (simulations, rows) over each group of rows."""
    order = np.argsort(groups, kind="stable")
    _, firsts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    return np.add.reduceat(columns[:, order], firsts, 1) / sizes


def _of_cells(table: Measurements, values: np.ndarray, compressed: np.ndarray) -> list[np.ndarray]:
    groups, known = numbered(len(table), table.series, table.times), ~np.isnan(table.values.T)
    found = []
    for column, rows in enumerate(known):
        x, y = values[:, rows, column], compressed[:, rows, column]
        mean, square = _averages(x, groups[rows]), _averages(x * x, groups[rows])
        sizes = np.concatenate([mean, np.sqrt(np.maximum(square - mean**2, 0))], 1)
        found += [sizes, _compressed(sizes, table.values[rows, column])]
        found += [_averages(own, groups[rows]) for own in (y, y * y, np.sqrt(abs(x)))]
    for a, b in itertools.combinations(range(len(known)), 2):
        rows = known[a] & known[b]
        found.append(_averages(compressed[:, rows, a] * compressed[:, rows, b], groups[rows]))
    return found


def _of_courses(
    table: Measurements, values: np.ndarray, compressed: np.ndarray
) -> list[np.ndarray]:
    """Replicates are averaged, since their order says nothing."""
    found, conditions = [], numbered(len(table), *table.conditions.values())
    order = np.lexsort((table.times, table.series))
    for column, measured in enumerate(table.values.T):
        rows = order[~np.isnan(measured[order])]
        ranks = np.unique(table.times[rows], return_inverse=True)[1]
        stretches = ranks * _MOST_STRETCHES // max(int(ranks.max(initial=0)) + 1, _MOST_STRETCHES)
        x, y = values[:, rows, column], compressed[:, rows, column]
        found += [_averages(own, conditions[rows] * _MOST_STRETCHES + stretches) for own in (x, y)]
        # Fluctuations: their size, and how much of it builds up over a few rows.
        squares = [_averages(x * x, conditions[rows]) - _averages(x, conditions[rows]) ** 2]
        for lag in (1, 2, 4):
            same = table.series[rows[lag:]] == table.series[rows[:-lag]]
            for own in (x, y):
                changes = (own[:, lag:] - own[:, :-lag])[:, same]
                squares.append(_averages(changes**2, conditions[rows[lag:][same]]))
        sizes = np.sqrt(np.maximum(np.concatenate(squares, 1), 0))
        found += [sizes, _compressed(10 * sizes, measured[rows])]
    return found


def _compressed(values: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Like a logarithm, but for any sign."""
    unit = np.nanmean(abs(measured), 0) / 10 if len(measured) else 1.0
    return np.arcsinh(values / np.where(unit > 0, np.minimum(unit, 1), 1))


def features(tables: Sequence[Measurements], simulated: Sequence[np.ndarray]) -> np.ndarray:
    """Many summaries of each simulation. The tables come as (simulations, rows, columns)."""
    found = []
    for table, values in zip(tables, simulated, strict=True):
        summarise = _of_courses if table.followed else _of_cells
        found += summarise(table, values, _compressed(values, table.values))
    return np.concatenate(found, 1)


def regression(inputs: np.ndarray, outputs: np.ndarray, weights: Any = None) -> np.ndarray:
    """The slopes of a linear fit with an intercept. Inputs may be constant or repeat each other."""
    centred = inputs - np.average(inputs, 0, weights)
    scales = np.where(centred.std(0) > 1e-12 * abs(inputs).max(0), centred.std(0), np.inf)
    design = centred / scales
    weighted = design.T * (1.0 if weights is None else weights * len(weights))
    gram = weighted @ design + 1e-6 * len(design) * np.eye(len(scales))
    targets = outputs - np.average(outputs, 0, weights)
    return np.linalg.solve(gram, weighted @ targets) / scales[:, None]


def like_the_data(gaps: np.ndarray, least: int) -> np.ndarray:
    """The indices of all simulations but those of another kind than the data, and `least` at least.

    An outbreak that dies out predicts middling parameters, and so by its learnt summaries can pass
    for one that did not. Its features are much further from the data than those of the nearest.
    """
    near = np.arange(len(gaps))
    for _ in range(2):
        scales = np.abs(gaps[near]).mean(0) + 1e-3 * np.abs(gaps).mean(0)
        lengths = np.linalg.norm(gaps / np.where(scales > 0, scales, 1.0), axis=1)
        reach = max(_ALIKE * np.quantile(lengths, 0.1), np.sort(lengths)[:least][-1])
        near = np.flatnonzero(lengths <= reach)
    return near


def learnt_offsets(points: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """One summary for each parameter, less that of the data, in units of its own noise.

    A summary is the parameter's prediction from all features (Fearnhead and Prangle, 2012).
    `gaps` are the features of each point's simulation, less those of the data.
    """
    near = np.arange(len(points))
    for share in (0.9, 0.6, 0.6):  # far simulations would bend the fit
        summaries = gaps @ regression(gaps[near], points[near])
        noise = summaries[near] - points[near] @ regression(points[near], summaries[near])
        covariance = np.atleast_2d(np.cov(noise.T)) + 1e-10 * np.diag(points[near].var(0))
        offsets = np.linalg.solve(np.linalg.cholesky(covariance), summaries.T).T
        near = np.argsort((offsets**2).sum(1))[: int(share * len(points)) + 1]
    return offsets


class Columns(np.ndarray):
    """An array of a table's measured columns, which can also be picked by the model's names."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, array: np.ndarray, names: tuple[str, ...]) -> "Columns":
        columns: Any = array.copy().view(cls)
        columns.names = names
        return columns

    def __getitem__(self, index: Any) -> Any:
        plain = self.view(np.ndarray)
        if not isinstance(index, str):
            return plain[index]
        if index not in self.names:
            raise ModelError(f"The data have no column for {index!r}. {suggest(index, self.names)}")
        return plain if plain.ndim == 1 else plain[:, self.names.index(index)]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


class OwnDistance:
    """A user's function of a simulation and the data: on whole batches, if JAX can trace it."""

    def __init__(self, function: Any, tables: Sequence[Measurements], is_list: bool) -> None:
        if not callable(function):
            raise ModelError("distance must be a function, distance(simulated, observed).")
        self.function, self.tables, self.is_list = function, tables, is_list
        observed = [table.values for table in tables]
        self.observed = self._presented(observed)
        self._one(observed)  # its own faults show here, with a plain traceback
        self.batched: Callable[..., Any] | None = jax.jit(jax.vmap(self._one))
        try:
            jax.eval_shape(self.batched, [values[None] for values in observed])
        except Exception:  # it works on NumPy's arrays, so whatever this is comes from tracing
            self.batched = None

    def _presented(self, arrays: Sequence[Value]) -> Any:
        shown = []
        for table, array in zip(self.tables, arrays, strict=True):
            array = array[:, 0] if len(table.names) == 1 else array
            if isinstance(array, np.ndarray):
                array = Columns.of(array, table.names)
            shown.append(array)
        return shown if self.is_list else shown[0]

    def _one(self, simulated: Sequence[Value]) -> Value:
        distance = self.function(self._presented(simulated), self.observed)
        if distance is None or np.size(distance) != 1:
            raise ModelError(f"distance must return one number, not {repr(distance)[:60]}.")
        return (jnp if isinstance(distance, jax.Array) else np).asarray(distance, float).reshape(())

    def __call__(self, simulated: Sequence[np.ndarray]) -> np.ndarray:
        if self.batched:
            return np.asarray(self.batched(list(simulated)))
        return np.array([self._one(own) for own in zip(*simulated, strict=True)])
