"""An order in which to eliminate the states of a lattice, by nested dissection.

A region is cut in two by a layer of states, which is eliminated after both halves. With the states
that border the region, that layer makes a *front*: a small dense matrix.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxsim.master.native import LANES
from jaxsim.results.indexing import offsets, ranges

_LEAF = 12  # states in a region that is not worth cutting


class Front(NamedTuple):
    pivots: Any  # how many of its states it eliminates; they come first
    size: Any  # its states. One more row and column stand for all that is not eliminated
    width: Any  # of a row, in whole vectors
    members: Any  # where it begins in `Plan.members` and `Plan.in_parent`
    first_edge: Any
    last_edge: Any
    work: Any  # where it begins in the workspace, as does its parent
    parent_work: Any
    parent_width: Any
    factors: Any  # where its rows of the factors begin


class Plan(NamedTuple):
    """Of NumPy's arrays, or of their stand-ins in compiled code."""

    ranks: Any  # of each state, in the order of elimination
    front_count: Any
    fronts: Any  # a row of the fields of `Front` for each, with parents after children
    members: Any  # the states of each front
    in_parent: Any  # and their places in its parent
    edges: Any  # in the order of the fronts that they first enter
    places: Any  # where in that front each of them goes
    exits: Any  # and where it would, if it led out
    work_size: Any
    factor_size: Any


class _Regions(NamedTuple):
    """In the order of elimination, a region's own layer is `begin:end`."""

    begin: np.ndarray
    end: np.ndarray
    parent: np.ndarray
    depth: np.ndarray


def _distinct(keys: np.ndarray) -> np.ndarray:
    """As `np.unique`, which hashes and is several times slower."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) > 0]


def _dissected(points: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, _Regions]:
    """The order of the (axes, n) points, which edges join from `a` to `b`, and its regions."""
    reach = np.array([np.abs(x[a] - x[b]).max(initial=1) for x in points])
    order, levels, count = np.arange(points.shape[1]), list[_Regions](), 0
    begin, length, parent = np.zeros(1, int), np.array([len(order)]), np.zeros(1, int)
    while len(begin):
        slots, region = ranges(begin, length), np.repeat(np.arange(len(begin)), length)
        own = order[slots]
        inside = points[:, own]
        low, high = (f.reduceat(inside, offsets(length), 1) for f in (np.minimum, np.maximum))
        axis = ((high - low) / reach[:, None]).argmax(0)
        middle = (low + high - 1)[axis, np.arange(len(axis))] / 2
        # 0 is the lower half, 1 the upper, and 2 the layer between them.
        part = np.full(len(order), 2, np.int8)
        is_upper = inside[axis[region], np.arange(len(own))] > middle[region]
        part[own] = np.where(((length > _LEAF) & (high > low).any(0))[region], is_upper, 2)
        crossing = np.flatnonzero(part[a] + part[b] == 1)
        part[np.where(part[a[crossing]], a[crossing], b[crossing])] = 2
        keys = 3 * region + part[own]
        order[slots] = own[np.argsort(keys, kind="stable")]
        halves = np.bincount(keys, minlength=3 * len(begin)).reshape(-1, 3)[:, :2]
        depth = np.full(len(begin), len(levels))
        levels.append(_Regions(begin + halves.sum(1), begin + length, parent, depth))
        whole, half = np.nonzero(halves)
        begin, length = begin[whole] + half * halves[whole, 0], halves[whole, half]
        parent, count = count + whole, count + len(halves)
    return order, _Regions(*map(np.concatenate, zip(*levels, strict=True)))


def _borders(regions: _Regions, owner: np.ndarray, far: np.ndarray, span: int) -> np.ndarray:
    """The later states that each region touches, as keys `region * span + state`.

    An edge joins a state of the layer of `owner` to the state `far`.
    """
    is_later = far >= regions.end[owner]
    keys = _distinct(owner[is_later] * span + far[is_later])
    depths, found, handed_up = regions.depth[keys // span], [], keys[:0]
    for depth in range(regions.depth[-1], -1, -1):
        found.append(_distinct(np.append(keys[depths == depth], handed_up)))
        region, state = np.divmod(found[-1], span)
        parent = regions.parent[region]
        handed_up = (parent * span + state)[state >= regions.end[parent]]
    return np.concatenate(found)


def plan(counts: np.ndarray, kept: np.ndarray, edges: np.ndarray, targets: np.ndarray) -> Plan:
    """For eliminating the `kept` states. `edges` index the flattened (moves, states), and lead from
    kept states to `targets`."""
    if not len(edges):
        none = np.zeros(0, int)
        return Plan(np.zeros(len(kept), int), 0, none, none, none, none, none, none, 0, 0)
    states, inner, sources = np.flatnonzero(kept), kept[targets], edges % len(kept)
    number, outside = kept.cumsum() - 1, len(states)
    points = counts[:, states].astype(np.int64)
    order, regions = _dissected(points, number[sources[inner]], number[targets[inner]])
    states, rank, span = states[order], np.full(len(kept), outside), outside + 1
    rank[states] = np.arange(outside)

    every, pivots = np.arange(len(regions.end)), regions.end - regions.begin
    turns = np.lexsort((-regions.depth, regions.end))
    layer = np.repeat(turns, pivots[turns])  # of each state, by its rank
    start, stop = rank[sources], rank[targets]
    owner = layer[np.minimum(start, stop)]
    far = np.append(np.maximum(start, stop), np.full(len(every), outside))
    borders = _borders(regions, np.append(owner, every), far, span)
    keys = np.sort(np.append(layer * span + np.arange(outside), borders))
    region, member = np.divmod(keys, span)
    columns = np.bincount(region)
    first, width = offsets(columns), -(-columns // LANES) * LANES

    def place(region: np.ndarray, member: np.ndarray) -> np.ndarray:
        return np.searchsorted(keys, region * span + member) - first[region]

    turn = np.argsort(turns)
    rows, by_turn = place(owner, start) * width[owner], np.argsort(turn[owner], kind="stable")
    entering = np.bincount(owner, minlength=len(every))
    last_edge = entering[turns].cumsum()[turn]
    # One front at each depth is being assembled at any time.
    most = np.zeros(regions.depth[-1] + 1, int)
    np.maximum.at(most, regions.depth, width * columns)
    work, stored = offsets(most)[regions.depth], pivots * width
    fronts = Front(
        *(pivots, columns - 1, width, first, last_edge - entering, last_edge),
        *(work, work[regions.parent], width[regions.parent], offsets(stored[turns])[turn]),
    )
    return Plan(
        rank,
        len(turns),
        np.stack(fronts, 1)[turns],
        np.append(states, 0)[member],
        place(regions.parent[region], member),
        edges[by_turn],
        (rows + place(owner, stop))[by_turn],
        (rows + columns[owner] - 1)[by_turn],
        int(most.sum()),
        int(stored.sum() + LANES * width.max()),
    )
