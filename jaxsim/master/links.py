"""Where each move leads from each state, and the generator that rates make of that.

Rates have the shape (moves, states), and belong to the state that is left. Probability that
leaves the bounds goes to states with no way out, so every generator keeps the total.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.results.indexing import summed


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
        return self._shifted

    @functools.cached_property
    def _shifted(self) -> np.ndarray:
        ahead = np.arange(self.size, dtype=np.int32) + np.array(self.shifts, np.int32)[:, None]
        return np.clip(ahead, 0, self.size - 1)

    def only(self, moves: tuple[int, ...]) -> "Links":
        if self.table is not None:
            return dataclasses.replace(self, table=self.table[np.array(moves)])
        return dataclasses.replace(self, shifts=tuple(self.shifts[move] for move in moves))

    def up_and_down(self, rows: Value) -> list[Value]:
        """On a line, the sums over the moves in each direction."""
        return [rows[np.array(self.shifts) == by].sum(0) for by in (1, -1)]

    def total(self, rows: Value) -> Value:
        """The sum over the moves. XLA fuses it with its neighbours only if it is written out."""
        return rows.sum(0) if self.table is not None else sum(rows)

    def net_of(self, flows: Value) -> Value:
        """What each state gains by these flows along the moves."""
        if self.table is not None:
            return summed(self.table.ravel(), flows.ravel(), self.size) - flows.sum(0)
        return sum(jnp.roll(row, by) - row for row, by in zip(flows, self.shifts, strict=True))

    def inflow(self, rates: Value, p: Value) -> Value:
        """The probability that enters each state in unit time."""
        if self.table is None and is_traced(rates, p):
            return sum(jnp.roll(row * p, by) for row, by in zip(rates, self.shifts, strict=True))
        return summed(self.targets().ravel(), (rates * p).ravel(), self.size)

    def applied(self, rates: Value, p: Value) -> Value:
        """dp/dt."""
        return self.inflow(rates, p) - rates.sum(0) * p

    def net_flow(self, rates: Value, p: Value) -> Value:
        """`applied`, where rounding makes no probability, however much flows to and fro."""
        flows = rates * p
        if self.is_tridiagonal:
            up, down = self.up_and_down(flows)
            across = up - jnp.roll(down, -1)
            return jnp.roll(across, 1) - across
        # Whole numbers of grains add up exactly, and what is left over is too small to matter.
        most = jax.lax.stop_gradient(jnp.abs(flows).sum())
        grain = jnp.ldexp(1.0, jnp.frexp(most + 1e-200)[1] - 50)
        whole = jnp.round(flows / grain) * grain
        return self.net_of(whole) + self.net_of(flows - whole)


def no_gradient(tree: Any) -> Any:
    """`stop_gradient`, which leaves NumPy's arrays as they are."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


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
