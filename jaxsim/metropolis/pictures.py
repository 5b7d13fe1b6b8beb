"""Pictures of chains and lattices. Each returns its axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsim.results import plots

_SHOWN_CHAINS = 4
_MOST_POINTS = 4000  # of one line


def lines(ax: Any, x: Any, chains: Any, label: str) -> None:
    """The first chain in full, and a few more faintly."""
    every = slice(None, None, max(1, len(x) // _MOST_POINTS))
    first, *others = np.asarray(chains[:_SHOWN_CHAINS, every])
    colour = plots.line(ax, x[every], first, label, linewidth=0.9, zorder=3)
    for other in others:
        ax.plot(x[every], other, color=colour, alpha=0.3, linewidth=0.5)


def with_errors(ax: Any, x: Any, y: Any, errors: Any, label: str) -> None:
    order = np.argsort(x)
    colour = plots.line(ax, x[order], y[order], label, marker="o", markersize=3)
    ax.vlines(x, y - errors, y + errors, color=colour)


def traces(named: Mapping[str, Any], ax: Any) -> Any:
    ax = plots.axes(ax)
    for name, chains in named.items():
        lines(ax, np.arange(chains.shape[-1]), chains, name)
    return plots.finish(ax, "draw", "value", "")


def density(shown: Sequence[tuple[str, Any]], ax: Any, bins: int) -> Any:
    labels = [plots.literal(name) for name, _ in shown]
    draws = [np.asarray(values[:: max(1, len(values) // 4_000_000)]) for _, values in shown]
    # A few far draws would leave the rest in one bin.
    limits = [np.quantile(values, [2e-4, 1 - 2e-4]) for values in draws]
    ax = plots.axes(ax)
    if len(draws) == 1:
        ax.hist(draws[0], bins, range=limits[0], density=True, alpha=0.55, label=labels[0])
        return plots.finish(ax, shown[0][0], "probability density", "")
    image = ax.hist2d(*draws, bins=bins, range=limits, density=True, cmap="Blues", rasterized=True)[
        -1
    ]
    ax.figure.colorbar(image, ax=ax, label="probability density")
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return ax


def lattice(spins: Any, title: str, ax: Any) -> Any:
    ax = plots.axes(ax)
    ax.imshow(np.asarray(spins), cmap="Greys", vmin=-1, vmax=1, interpolation="nearest")
    ax.set(title=title, xlabel="column (up is black)", ylabel="row")
    return ax
