"""Pictures of whole distributions. Each returns its axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.results import plots
from jaxsim.results.plots import finish, line, literal

_FAINT = 1e-4  # of the highest probability: what is left outside a picture


def _one_point(result: Any) -> None:
    if result.sweep:
        raise ModelError(
            "This picture shows one point of a sweep. Use plot_evolution, or plot "
            "result.pmf(name)[point]."
        )


def _when(result: Any, index: int) -> str:
    return "stationary" if result.times is None else f"t = {result.times[index]:g}"


def _visible(weights: np.ndarray) -> slice:
    shown = np.flatnonzero(weights >= _FAINT * weights.max())
    return slice(shown[0], shown[-1] + 1)


def marginals(
    result: Any, names: Sequence[str], time: float | None, ax: Any, smooth: bool = False
) -> Any:
    _one_point(result)
    index = result.time_index(time)
    distributions = [result.distribution_at(name, index) for name in names]
    ax = plots.axes(ax)
    for name, (values, weights) in zip(names, distributions, strict=True):
        shown = _visible(weights)
        if smooth and name in result.network.species and len(values) > 1:
            widths = np.convolve(np.diff(values), [0.5, 0.5])
            line(ax, values[shown], (weights / widths)[shown], name)
        else:
            plots.bars(ax, values[shown], weights[shown], name)
    return finish(ax, "amount", "probability per unit amount", _when(result, index))


def _heat(
    ax: Any, x: np.ndarray, y: np.ndarray, z: np.ndarray, top: float, labels: Sequence[str]
) -> Any:
    """`z` is (x, y)."""
    ax = plots.axes(ax)
    mesh = ax.pcolormesh(x, y, z.T, shading="nearest", vmin=0, vmax=top, rasterized=True)
    ax.figure.colorbar(
        mesh, ax=ax, label="probability", extend="max" if z.max() > top else "neither"
    )
    ax.set(xlabel=literal(labels[0]), ylabel=literal(labels[1]), title=labels[2])
    return ax


def joint(result: Any, x: str, y: str, time: float | None, ax: Any) -> Any:
    _one_point(result)
    index = result.time_index(time)
    (across, up), z = result.at_index(index).over_range(x, y)
    z = z.reshape(len(across), len(up))
    wide, tall = _visible(z.max(1)), _visible(z.max(0))
    return _heat(ax, across[wide], up[tall], z[wide, tall], z.max(), (x, y, _when(result, index)))


def evolution(result: Any, name: str, ax: Any) -> Any:
    if len(result.sweep) > 1 or (not result.sweep and result.times is None):
        raise ModelError(
            "plot_evolution needs times, or a sweep with one axis. Use plot_histogram."
        )
    ((along, x),) = result.sweep.items() or [("time", result.times)]
    (counts,), z = (result.at_index(-1) if result.sweep else result).over_range(name)
    z, order = z.reshape(len(x), -1), np.argsort(x)
    tall = _visible((z / z.max(1, keepdims=True)).max(0))
    # A spike at one or two counts, such as the start, would take up the whole colour scale.
    broad = np.sort(z, 1)[:, -3:].min(1)
    top = min(z.max(), 2 * np.median(broad)) if np.median(broad) > 1e-3 else z.max()
    labels = along, name, _when(result, -1) if result.sweep else ""
    return _heat(ax, np.asarray(x)[order], counts[tall], z[order, tall], top, labels)


def swept(result: Any, names: Sequence[str], ax: Any) -> Any:
    """A stationary distribution against its sweep's last axis."""
    *others, (along, x) = result.sweep.items()
    curves: list[Any] = [np.stack([result.mean(name), *result.band(name)[:2]]) for name in names]
    ax = plots.axes(ax)
    for name, own in zip(names, curves, strict=True):
        plots.banded(ax, x, own, name, others)
    return finish(ax, along, "stationary amount", "mean, 5 to 95%")
