"""Pictures of results. Each returns its axes, so that results can be drawn over each other."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxsim.errors import ModelError

_MOST_NAMES = 10  # drawn by default: one for each colour
_DASHES = "-", "--", "-.", ":"  # so that lines differ in grey too
_MOST_BARS = 80


def literal(text: str) -> str:
    """Text that matplotlib will neither read as mathematics nor leave out of a legend."""
    return text.replace("$", r"\$").replace("_", "\u200b_", text.startswith("_"))


def chosen(saved: Sequence[str], names: str | Iterable[str] | None) -> list[str]:
    if names is None:
        return list(saved[:_MOST_NAMES])
    return [names] if isinstance(names, str) else list(names)


def axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def line(ax: Any, x: Any, y: Any, label: str, **style: Any) -> Any:
    drawn = sum(not own.get_label().startswith("_") for own in ax.lines)
    dashes = _DASHES[drawn % len(_DASHES)]
    return ax.plot(x, y, dashes, label=literal(label), **style)[0].get_color()


def finish(ax: Any, x: str, y: str, note: str) -> Any:
    ax.set(xlabel=literal(x), ylabel=y)
    ax.legend(title=note, fontsize="small", title_fontsize="small")
    return ax


def banded(
    ax: Any, x: Any, curves: Any, name: str, swept: Sequence[tuple[str, Any]], **style: Any
) -> Any:
    """`curves` is a mean and its band's two edges, at each point of `swept`. Returns the colour."""
    order = np.argsort(x, kind="stable")
    x, curves = np.asarray(x)[order], curves[..., order]
    for place, settings in grid_points(swept):
        mean, *band = curves[:, *place]
        marker = "o" if len(x) < 12 else None
        colour = line(ax, x, mean, ", ".join([name, *settings]), marker=marker, **style)
        ax.fill_between(x, *band, color=colour, alpha=0.18, linewidth=0)
    return colour


def course(result: Any, names: Sequence[str], ax: Any) -> Any:
    bands = [result.band(name) for name in names]
    ax, times = axes(ax), np.asarray(result.times)
    *others, (along, x) = result.sweep.items() or [("time", times)]
    for name, (low, high, _) in zip(names, bands, strict=True):
        curves: Any = np.stack([result.mean(name), low, high])
        curves = curves[..., -1] if result.sweep else curves
        colour = banded(ax, x, curves, name, others, zorder=3)
        for path in () if result.sweep else result.examples(name):
            ax.plot(x, path, color=colour, alpha=0.45, linewidth=0.5, drawstyle="steps-post")
    amount = f"amount at t = {times[-1]:g}" if result.sweep else "amount"
    has_band = any(not np.array_equal(low, high) for low, high, _ in bands)
    return finish(ax, along, amount, f"mean, {bands[0][2]}" if has_band else "")


def histogram(result: Any, names: Sequence[str], time: float | None, ax: Any) -> Any:
    if result.sweep:
        raise ModelError(
            "A histogram shows one point of a sweep: plot result.pmf(name)[point, -1]."
        )
    times = np.asarray(result.times)
    index = len(times) - 1 if time is None else int(np.abs(times - time).argmin())
    distributions = [result.distribution_at(name, index) for name in names]
    ax = axes(ax)
    for name, (values, weights) in zip(names, distributions, strict=True):
        known = np.isfinite(values)
        bars(ax, values[known], weights[known], name)
    return finish(ax, "amount", "probability per unit amount", f"t = {times[index]:g}")


def bars(ax: Any, values: np.ndarray, weights: np.ndarray, label: str) -> None:
    edges: Any = _MOST_BARS
    if values.size and (values % 1 == 0).all():  # bars a whole number wide, or they would beat
        width = (values.max() - values.min()) // _MOST_BARS + 1
        edges = np.arange(values.min(), values.max() + width + 1, width) - 0.5
    heights, edges = np.histogram(values, edges, weights=weights)
    ax.stairs(heights / np.diff(edges), edges, fill=True, alpha=0.55, label=literal(label))


def staircase(trace: Any, names: Sequence[str], ax: Any) -> Any:
    paths = [trace[name] for name in names]
    ax, times = axes(ax), np.append(trace.times, trace.t_end)
    for name, path in zip(names, paths, strict=True):
        line(ax, times, np.append(path, path[-1]), name, drawstyle="steps-post", linewidth=1)
    return finish(ax, "time", "amount", "")


def arrivals(passage: Any, times: Any, cdf: Any, ax: Any) -> Any:
    ax, curves = axes(ax), np.asarray(cdf)
    for place, settings in grid_points(list(passage.sweep.items())):
        line(ax, times, curves[place], ", ".join(settings) or passage.condition)
    title = literal(passage.condition) if passage.sweep else ""
    return finish(ax, "time", "probability of having arrived", title)


def grid_points(swept: Sequence[tuple[str, Any]]) -> Iterator[tuple[tuple[int, ...], list[str]]]:
    """Each point of a grid, with words for it."""
    for place in itertools.product(*(range(len(values)) for _, values in swept)):
        yield place, [f"{axis} = {at[i]:g}" for (axis, at), i in zip(swept, place, strict=True)]
