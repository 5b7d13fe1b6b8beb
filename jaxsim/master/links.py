"""Where each move leads from each state, and the generator that rates make of that.

Rates have the shape (moves, states), and belong to the state that is left. Probability that
leaves the bounds goes to states with no way out, so every generator keeps the total.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.functions import Value, array_module


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Links:
    """In a box each move is one shift of the flat index. Otherwise `table` lists the targets."""

    table: Value
    shifts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})
    section: int = dataclasses.field(metadata={"static": True})  # states that cut the space in two

    @property
    def margin(self) -> int:
        return max(map(abs, self.shifts), default=0)

    @property
    def is_tridiagonal(self) -> bool:
        return self.table is None and self.margin == 1

    def targets(self) -> Value:
        if self.table is not None:
            return self.table
        ahead = np.arange(self.size, dtype=np.int32) + np.array(self.shifts, np.int32)[:, None]
        return np.clip(ahead, 0, self.size - 1)

    def inflow(self, rates: Value, p: Value) -> Value:
        """The probability that enters each state in unit time."""
        return summed(self.targets().ravel(), (rates * p).ravel(), self.size)

    def applied(self, rates: Value, p: Value) -> Value:
        """dp/dt."""
        return self.inflow(rates, p) - rates.sum(0) * p


def summed(index: Value, weights: Value, size: int) -> Value:
    """The total weight at each index."""
    if array_module(index, weights) is np:
        return np.bincount(index, weights, size)
    return jnp.zeros(size, weights.dtype).at[index].add(weights)


def flow_matrix(targets: Any, rates: Any) -> Any:
    """A SciPy matrix of the rates from columns to rows, with no stored zeros."""
    from scipy import sparse

    targets, rates = np.asarray(targets), np.asarray(rates)
    move, source = np.nonzero(rates)
    shape = (rates.shape[1],) * 2
    return sparse.csc_array((rates[move, source], (targets[move, source], source)), shape)


def reachable(flows: Any, sources: np.ndarray) -> np.ndarray:
    """Which states can be reached from those that the mask `sources` picks."""
    from scipy.sparse import csgraph

    steps = csgraph.dijkstra(
        flows.T, indices=np.flatnonzero(sources), unweighted=True, min_only=True
    )
    return np.isfinite(steps)
