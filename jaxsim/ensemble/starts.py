"""Chains that start from a distribution."""

from typing import Any

import numpy as np

from jaxsim import master
from jaxsim.errors import ModelError
from jaxsim.network import Network
from jaxsim.network.arguments import Grid
from jaxsim.network.functions import Value, array_module
from jaxsim.results.distribution import Distribution, drawn
from jaxsim.results.result import Sweep

Law = Distribution | master.Stationary


def _stationary(network: Network, start: master.Stationary, axes: dict[str, Value]) -> Distribution:
    """With an axis for each of the sweep's, of length 1 where the start overrides the name."""
    fixed = {**(start.params or {}), **(start.initial or {})}
    sweep = {name: axis for name, axis in axes.items() if name not in fixed}
    return master.stationary(start.model(network), bounds=start.bounds, sweep=sweep)


def started(
    network: Network, law: Law, grid: Grid, per_chain: Any, key: Value, first: Value, n: int
) -> Grid:
    """The grid with each chain's own draw from `law`, or for the rate equations its mean."""
    for name in per_chain:
        if name in network.species:
            raise ModelError(f"The counts come from initial=, so per_chain= cannot set {name!r}.")
        if isinstance(law, master.Stationary) and name not in (law.params or {}):
            raise ModelError(
                f"per_chain= varies {name!r}, so every chain would need a stationary "
                "law of its own. "
                f"Use sweep=, or give the start one value: js.Stationary(params={{{name!r}: ...}})."
            )
    rows = np.zeros(grid.shape, int)  # for each point, its row of the law
    if isinstance(law, master.Stationary):
        law = _stationary(network, law, grid.axes)
        shape = [len(axis) if name in law.sweep else 1 for name, axis in grid.axes.items()]
        states, weights, _ = law.as_start(network, law.origin.swept)
        rows = rows + np.arange(len(weights)).reshape(shape)
    else:
        states, weights, _ = law.as_start(
            network, Sweep(tuple(grid.axes), tuple(grid.axes.values()))
        )
        rows = np.arange(rows.size) % len(weights)
    states, weights = states[rows.ravel()], weights[rows.ravel()]
    if key is None:
        return grid._replace(amounts=weights[:, None] @ states / weights.sum(-1)[:, None, None])
    return grid._replace(amounts=drawn(states, weights, key, first + array_module(first).arange(n)))
