"""What `posterior` and `abc` return."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxsim.errors import abridge
from jaxsim.inference.fitting.plots import axes_for
from jaxsim.metropolis.chains import Chains, Draws
from jaxsim.network.functions import Value
from jaxsim.results import plots
from jaxsim.results.result import Origin, record, static


class _Parameters(Draws):
    """Draws of a network's parameters. `network` is the model at their medians."""

    @property
    def params(self) -> dict[str, float]:
        """The medians."""
        return {name: float(self.quantile(name, 0.5)) for name in self.names}

    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        """Central credible intervals."""
        return {name: tuple(self.interval(name, level).tolist()) for name in self.names}

    def plot(self, names: str | Iterable[str] | None = None, ax: Any = None) -> Any:
        """A histogram of each parameter. Returns the axes, as an array if there are several."""
        chosen = plots.chosen(self.names, names)
        grid = axes_for(len(chosen), ax)
        for name, own in zip(chosen, grid, strict=True):
            self.plot_histogram(name, own, bins=40)
        return grid[0] if len(grid) == 1 else grid

    def __repr__(self) -> str:
        width = max(map(len, self.names))
        rows = [
            f"{name:{width}} = {self.params[name]:.4g}, 95% from {low:.4g} to {high:.4g}"
            for name, (low, high) in self.intervals().items()
        ]
        return "\n  ".join([self._heading(), *rows])


@record
class Posterior(_Parameters, Chains):
    """`samples` has the shape (n, kept, parameters), in the order of the priors."""

    priors: tuple[str, ...] = static()
    via: str = static()
    particles: int | None = static()

    def _heading(self) -> str:
        n, kept, _ = self.samples.shape
        how = f"via {self.via}" if self.particles is None else f"{self.particles:,} particles"
        state = f"{np.mean(self.acceptance):.0%} accepted" + ("" if self.mixed else ", NOT MIXED")
        return f"Posterior({n:,} chains of {kept:,} draws, {how}, {state})"


@record
class ApproximatePosterior(_Parameters):
    """`samples` has the shape (1, n, parameters). The draws have equal weights, and some repeat.

    `tolerances` holds the largest distance that each generation kept.
    """

    samples: Value
    ess: Value
    tolerances: Value
    origin: Origin
    names: tuple[str, ...] = static()
    priors: tuple[str, ...] = static()
    simulations: int = static()
    converged: bool = static()

    @property
    def n(self) -> int:
        """The number of draws."""
        return self.samples.shape[1]

    @property
    def tolerance(self) -> float:
        """That of the last generation."""
        return float(self.tolerances[-1])

    def _heading(self) -> str:
        parts = f"{self.n:,} draws", f"{self.simulations:,} simulations"
        state = f"tolerance {self.tolerance:.3g}" + ("" if self.converged else ", NOT CONVERGED")
        return f"ApproximatePosterior({abridge([*parts, state])})"
