"""Chains that start from a distribution."""

from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from jaxsim import master
from jaxsim.errors import ModelError
from jaxsim.network import Network
from jaxsim.network.arguments import Grid
from jaxsim.network.functions import Value, array_module
from jaxsim.results.distribution import Distribution, drawn
from jaxsim.results.result import Sweep

Law = Distribution | master.Stationary
_NUMBERS_A_BATCH = 2**23


def _stationary(network: Network, start: master.Stationary, grid: Grid, t0: Value) -> Distribution:
    """With an axis for each of the sweep's, of length 1 where the start overrides the name."""
    fixed = {**(start.params or {}), **(start.initial or {})}
    sweep = {name: axis for name, axis in grid.axes.items() if name not in fixed}
    return master.stationary(start.model(network, t0), bounds=start.bounds, sweep=sweep)


def _check_per_chain(network: Network, law: Law, per_chain: Collection[str]) -> None:
    for name in per_chain:
        if name in network.species:
            raise ModelError(f"The counts come from initial=, so per_chain= cannot set {name!r}.")
        if isinstance(law, master.Stationary) and name not in (law.params or {}):
            raise ModelError(
                f"per_chain= varies {name!r}, so every chain would need a stationary law of its "
                "own. Use sweep=, or give the start one value: "
                f"js.Stationary(params={{{name!r}: ...}})."
            )


class Starts(NamedTuple):
    """The law of the counts at each point of a sweep."""

    states: Value  # (points, states, species)
    weights: Value  # (points, states)

    @classmethod
    def of(
        cls, network: Network, law: Law, grid: Grid, per_chain: Collection[str], t0: Value
    ) -> Self:
        _check_per_chain(network, law, per_chain)
        rows = np.zeros(grid.shape, int)  # for each point, its row of the law
        if isinstance(law, master.Stationary):
            law = _stationary(network, law, grid, t0)
            shape = [len(axis) if name in law.sweep else 1 for name, axis in grid.axes.items()]
            states, weights, _ = law.as_start(network, law.origin.swept)
            rows = rows + np.arange(len(weights)).reshape(shape)
        else:
            law.refuse_repeats(network, t0)
            swept = Sweep(tuple(grid.axes), tuple(grid.axes.values()))
            states, weights, _ = law.as_start(network, swept)
            rows = np.arange(rows.size) % len(weights)
        return cls(states[rows.ravel()], weights[rows.ravel()])

    @property
    def batch(self) -> int:
        """How many chains' starts to hold at once."""
        points, _, species = self.states.shape
        return max(_NUMBERS_A_BATCH // (points * (species + 6)), 256)

    def amounts(self, key: Value, first: Value, n: int) -> Value:
        """The draws of `n` chains numbered from `first`; with no key, the mean."""
        if key is None:
            return self.weights[:, None] @ self.states / self.weights.sum(-1)[:, None, None]
        return drawn(*self, key, first + array_module(first).arange(n))
