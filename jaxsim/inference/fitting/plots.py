"""A model's predictions, noise included, over the data."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.inference.likelihood.likelihood import Likelihood
from jaxsim.inference.likelihood.measurements import Measurements
from jaxsim.results import plots

_MOST_PANELS, _COLUMNS, _BARS, _MOST_SERIES = 24, 4, 40, 10
_CELLS, _PATHS, _TIMES = 100_000, 4000, 101
_MARKERS = "os^vDP*X<>"


class _View(NamedTuple):
    """One measured name under one condition."""

    table: Measurements
    column: int
    condition: str
    rows: np.ndarray  # positions in the table
    is_course: bool  # whether it is drawn against time, or as histograms
    times: np.ndarray
    draws: np.ndarray  # (draws, times)
    means: np.ndarray  # (times,), with no scatter from the noise

    @property
    def name(self) -> str:
        return self.table.names[self.column]

    @property
    def measured(self) -> tuple[np.ndarray, np.ndarray]:
        values = self.table.values[self.rows, self.column]
        return self.table.times[self.rows][~np.isnan(values)], values[~np.isnan(values)]


def _views(likelihood: Likelihood, in_time: bool) -> Iterator[_View]:
    paths, noise = jax.random.split(jax.random.key(0))
    for part in likelihood.parts:
        experiment, table, positions, numbers, *_ = part
        groups: dict[str, Any] = {}  # replicates share a prediction
        for number, series in enumerate(experiment.series(likelihood.start)):
            rows = positions[numbers == number]
            words = [f"{name} = {x[rows[0]]:g}" for name, x in table.conditions.items()]
            groups.setdefault(", ".join(words), (series, []))[1].extend(rows)
        for condition, (series, rows) in list(groups.items())[:_MOST_SERIES]:
            times = np.unique(table.times[rows]) if table.time_column else series.t0[None]
            is_course = table.followed or (in_time and len(times) > 1)
            times = np.linspace(series.t0, times[-1], _TIMES) if is_course else times
            cells = _CELLS // (10 if likelihood.is_random else 1)
            read = series.route.draws(series, times, _PATHS if is_course else cells, paths)
            draws = np.asarray(series.noisy(noise, read))
            for column, name in enumerate(table.names):
                model = times, draws[..., column], np.asarray(read(name)).mean(0)
                yield _View(table, column, condition, np.array(rows), is_course, *model)


def _course(ax: Any, view: _View, number: int) -> None:
    label = ", ".join(filter(None, [view.name, view.condition]))
    band = np.nanquantile(view.draws, [0.05, 0.95], 0)
    colour = plots.banded(ax, view.times, np.stack([view.means, *band]), f"{label}: model", [])
    times, values = view.measured
    style = {"color": colour, "marker": _MARKERS[number % len(_MARKERS)], "linestyle": "none"}
    style |= {"label": plots.literal(f"{label}: data"), "markersize": 4}
    if view.table.followed:
        ax.plot(times, values, **style)
    else:
        groups = [values[times == t] for t in np.unique(times)]
        means = np.array([group.mean() for group in groups])
        ends = np.array([np.quantile(group, [0.05, 0.95]) for group in groups]).T
        ax.errorbar(np.unique(times), means, np.abs(ends - means), elinewidth=0.8, **style)
    is_alone = len(view.table.names) == 1
    amount = plots.literal(view.table.columns[view.column]) if is_alone else "amount"
    plots.finish(ax, view.table.time_column or "time", amount, "mean, 5 to 95%")


def _histogram(ax: Any, view: _View, index: int) -> None:
    (times, values), draws = view.measured, view.draws[:, index]
    values = values[times == view.times[index]] if view.table.time_column else values
    both = np.concatenate([values, np.nanquantile(draws, [0.002, 0.998])])
    edges: Any = np.linspace(both.min(), both.max() + 1e-9, _BARS)
    if view.table.noises[view.column].is_count:  # bars a whole number wide, or they would beat
        width = np.ptp(both) // _BARS + 1
        edges = np.arange(math.floor(both.min()), both.max() + width + 1, width) - 0.5
    data, model = (np.histogram(x, edges)[0] / max(len(x), 1) for x in (values, draws))
    ax.stairs(data / np.diff(edges), edges, fill=True, color="0.75", label="data")
    ax.plot((edges[1:] + edges[:-1]) / 2, model / np.diff(edges), label="model")
    when = view.table.time_column and f"{view.table.time_column} = {view.times[index]:g}"
    ax.set_title(plots.literal(", ".join(filter(None, [when, view.condition]))), fontsize="medium")
    ax.set(xlabel=plots.literal(view.table.columns[view.column]), ylabel="probability")


def axes_for(count: int, ax: Any) -> np.ndarray:
    """`count` axes: the user's, or else a new grid."""
    if ax is not None and np.size(ax) < count:
        raise ModelError(f"This plot needs {count} axes, and ax= has {np.size(ax)}.")
    if ax is not None or count == 1:
        return np.ravel(plots.axes(ax))[:count]
    import matplotlib.pyplot as plt

    columns = min(count, _COLUMNS)
    rows = -(-count // columns)
    size = 3.0 * columns, 2.2 * rows + 0.6
    grid = plt.subplots(rows, columns, figsize=size, layout="constrained")[1].ravel()
    for spare in grid[count:]:
        spare.remove()
    return grid[:count]


def over_data(likelihood: Likelihood, ax: Any) -> Any:
    views = list(_views(likelihood, in_time=ax is not None and np.size(ax) == 1))
    courses = [view for view in views if view.is_course]
    bars = [(view, i) for view in views if not view.is_course for i in range(len(view.times))]
    shown = np.unique(np.linspace(0, len(bars) - 1, min(len(bars), _MOST_PANELS)).round())
    grid = axes_for(len(shown) + bool(courses), ax)
    for own, place in zip(grid, shown.astype(int), strict=False):
        _histogram(own, *bars[place])
    if bars:
        grid[0].legend(fontsize="small")
    for number, view in enumerate(courses):
        _course(grid[-1], view, number)
    return grid[0] if len(grid) == 1 else grid
