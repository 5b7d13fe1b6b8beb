"""The closed classes of a chain, and the time that it spends in each state, found on the host.

One linear solve gives both the time in each transient state, and that in each state of a closed
class between two visits to one of them, its anchor.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxsim.master import dissection
from jaxsim.master.elimination import Factors, factorize
from jaxsim.master.links import flow_matrix, reachable
from jaxsim.master.native import Pinned
from jaxsim.master.space import OTHER_METHODS, TooLarge
from jaxsim.ode.factors import Recent, digest
from jaxsim.results.room import check_room

_LEAK = 1e-280  # at each jump, so that no time overflows
_ROUNDING = 1e-13
_SMALL = 1e8  # bytes
_graphs, _factors = Recent(1, 16, 1e7), Recent(1, 16, 1e7)


class Chain(NamedTuple):
    """All that the host is told of a process on a space."""

    counts: Any
    changes: Any
    targets: Any
    rates: Any
    inside: Any  # whether each move stays within the bounds. In a closed class no other is made
    p: Any  # at first


class Stays(NamedTuple):
    time: Any  # in a closed class, as a share of the whole
    anchor: Any  # for a state in a closed class, that class's anchor; otherwise -1
    reached: Any
    error: Any  # relative


def closed_classes(targets: np.ndarray, able: np.ndarray) -> np.ndarray:
    """A label for each state, or -1 if it is transient."""
    from scipy.sparse import csgraph

    flows = flow_matrix(targets, able).tocoo()
    _, labels = csgraph.connected_components(flows, connection="strong")
    left = labels[flows.col][labels[flows.col] != labels[flows.row]]
    return np.where(np.isin(labels, left), -1, labels)


def _best_of_each(labels: np.ndarray, merit: np.ndarray) -> np.ndarray:
    """For each state with a label, the one of that label with the most merit."""
    order = np.argsort(-merit, kind="stable")
    _, first, place = np.unique(labels[order], return_index=True, return_inverse=True)
    best = np.empty_like(order)
    best[order] = order[first][place]
    return np.where(labels >= 0, best, -1)


class _Graph:
    """What follows from which moves are possible, and so holds for other rates too."""

    def __init__(self, chain: Chain) -> None:
        able, self.targets = chain.rates > 0, chain.targets.flatten()
        self.reached = reachable(flow_matrix(chain.targets, able), chain.p > 0)
        labels = np.where(self.reached, closed_classes(chain.targets, able & chain.inside), -1)
        self.closed = labels >= 0
        used = able & (chain.inside | ~self.closed) & self.reached
        self.moving, self.transient = used.any(0), self.reached & ~self.closed
        # A rate of 0 may have a derivative. But in a box, a move past one side comes in at another.
        idle = self.moving & self.reached[chain.targets]
        idle &= ~self.closed | (labels[chain.targets] == labels)
        for count, by in zip(chain.counts, chain.changes.T, strict=True):
            idle &= count[chain.targets] == count + by[:, None]
        edges = np.flatnonzero(used | idle)
        self.plan = dissection.plan(chain.counts, self.moving, edges, self.targets[edges])
        if (size := 8 * (2 * self.plan.factor_size + self.plan.work_size)) > _SMALL:
            check_room(size, "The factors", f"Use {OTHER_METHODS}.", error=TooLarge)
        # The state that is eliminated last is in the middle, and so seldom too unlikely.
        self.anchor = _best_of_each(labels, self.plan.ranks)
        self.firsts = np.unique(self.anchor[self.closed])  # a state of each closed class
        self.first_plan, self.nnz = self.stopping_at(self.anchor), 4 * len(edges)

    def stopping_at(self, anchor: np.ndarray) -> Pinned[dissection.Plan]:
        """A plan in which what comes to an anchor, or into a closed class, goes no further."""
        sources, targets = self.plan.edges % len(anchor), self.targets[self.plan.edges]
        stops = (anchor[targets] == targets) | (anchor[targets] != anchor[sources])
        return Pinned(self.plan._replace(places=np.where(stops, self.plan.exits, self.plan.places)))


def _graph_of(chain: Chain) -> tuple[_Graph, bytes]:
    masks = chain.rates > 0, chain.inside, chain.p > 0
    key = digest(np.array(chain.targets.shape), chain.targets, *map(np.packbits, masks))
    return _graphs.get(key, lambda: _Graph(chain)), key


def stays(*fields: np.ndarray, for_derivatives: bool = False) -> Stays:
    """Of the chain with these `fields`."""
    chain = Chain(*fields)
    if not (chain.p > 0).any():  # an impossible start, under tracing
        return Stays(0 * chain.p, np.full(len(chain.p), -1), chain.p > 0, np.float64(np.inf))
    graph, key = _graph_of(chain)
    leaving = chain.rates.sum(0) * graph.moving
    losses = _LEAK * leaving

    def attempt(plan: Pinned[dissection.Plan], anchor: np.ndarray) -> tuple:
        factors, sources = factorize(plan, chain.rates, losses), chain.p * graph.transient
        sources[anchor[graph.firsts]] = 1
        return factors, anchor, *factors.solved(sources, leaving)

    factors, anchor, time, jumps = attempt(graph.first_plan, graph.anchor)
    if (leaked := _LEAK * jumps.max()) > _ROUNDING and _LEAK * jumps[
        graph.closed
    ].max() > _ROUNDING:
        anchor = _best_of_each(anchor, factors.solved(1.0 * graph.moving, leaving)[0] * leaving)
        factors, anchor, time, jumps = attempt(graph.stopping_at(anchor), anchor)
        leaked = _LEAK * jumps.max()
    if for_derivatives:
        _factors.get((key, digest(chain.rates)), lambda: factors)
    totals = np.bincount(classes := anchor + 1, time)
    totals[0] = 1.0  # of the transient states
    return Stays(time / totals[classes], anchor, graph.reached, _ROUNDING + leaked)


def factors_of(anchor: np.ndarray, *fields: np.ndarray) -> Factors:
    """Those that `stays` made."""
    graph, key = _graph_of(chain := Chain(*fields))

    def again() -> Factors:
        return factorize(graph.stopping_at(anchor), chain.rates, _LEAK * chain.rates.sum(0))

    return _factors.get((key, digest(chain.rates)), again)
