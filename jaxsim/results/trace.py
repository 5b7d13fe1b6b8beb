"""Every event of one chain."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.errors import ModelError, abridge, suggest
from jaxsim.network import Interpolated, Network
from jaxsim.network.expression import TIME, Symbol
from jaxsim.results import plots
from jaxsim.results.result import Origin, Outcome, checked_sizes, free_name, record, static

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes


def drifts(network: Network, name: str) -> bool:
    """Whether a saved value changes between a chain's events."""
    nodes = set(network.structure.nodes([Symbol(name)]))
    ramps = (Symbol(own) for own, x in network.extras.items() if isinstance(x, Interpolated))
    return not nodes.isdisjoint({TIME, *ramps})


@record
class Trace(Outcome):
    """Entry k is the state from `times[k]` on, after `network.reactions[reactions[k]]` fired.

    `reactions` is -1 for the start, and for a change by an event, an input or the end of a delay.
    """

    times: np.ndarray
    reactions: np.ndarray
    values: tuple[np.ndarray, ...]
    t_end: np.ndarray
    origin: Origin
    names: tuple[str, ...] = static()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise ModelError(f"This trace has no {name!r}. {suggest(name, self.names)}")
        return self.values[self.names.index(name)]

    def __len__(self) -> int:
        return len(self.times)

    @property
    def weights(self) -> np.ndarray:
        """The share of the whole time that each entry lasted."""
        if self.t_end == self.times[0]:
            return (np.arange(len(self)) == len(self) - 1) * 1.0
        return np.diff(self.times, append=self.t_end) / (self.t_end - self.times[0])

    def _lasting(self, name: str) -> np.ndarray:
        if drifts(self.network, name):
            raise ModelError(
                f"{name!r} changes with time between events, so a trace cannot average it. "
                "Save it at many times with js.simulate."
            )
        return self[name]

    def mean(self, name: str) -> float:
        """Over time."""
        return self.weights @ self._lasting(name)

    def var(self, name: str) -> float:
        """Over time."""
        return self.weights @ (self[name] - self.mean(name)) ** 2

    def std(self, name: str) -> float:
        """Over time."""
        return self.var(name) ** 0.5

    def pmf(self, *names: str, size: int | Sequence[int] | None = None) -> np.ndarray:
        """The share of the time spent at the counts 0, 1, 2, ..., with one axis for each name."""
        counts = np.round([self._lasting(name) for name in names]).astype(np.int64)
        if not names or counts.min() < 0:
            raise ModelError("A pmf is of one or more names whose values are never negative.")
        sizes = checked_sizes(names, (counts.max(1) + 1).tolist() if size is None else size)
        inside = (sizes > counts.T).all(1)
        cells = np.ravel_multi_index(tuple(counts[:, inside]), sizes)
        return np.bincount(cells, self.weights[inside], int(np.prod(sizes))).reshape(sizes)

    def plot(self, names: str | Iterable[str] | None = None, ax: "Axes | None" = None) -> "Axes":
        """The path, as a staircase."""
        return plots.staircase(self, plots.chosen(self.names, names), ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The values and the reaction of each entry, over time."""
        dataset = self._dataset(dict(zip(self.names, self.values, strict=True)), time=self.times)
        label = free_name("reaction", dataset.variables)
        return dataset.assign({label: (tuple(dataset.dims), self.reactions)})

    def __repr__(self) -> str:
        return self._summary(
            f"{len(self) - 1:,} events to t = {self.t_end:g}", abridge(self.names, 6)
        )
