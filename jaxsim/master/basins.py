"""The shape of a chain in the long run, found with SciPy: closed classes and deep basins.

A linear solve loses as many digits as the chain makes jumps before it stops, and it can make 1e30
before it leaves a basin. So it is stopped at one anchor in each closed class and at a pin in each
other basin. What passes between those is then worked out without subtracting.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxsim.master.links import flow_matrix, reachable
from jaxsim.ode import factors

MOST_PINS = 8
_MOST_JUMPS = 1e9  # before a basin is pinned
_LEAK = 1e-14  # at each jump, which keeps the factors regular; refinement takes it out again
_REFINEMENTS = 8


class Survey(NamedTuple):
    reached: Any
    anchor: Any  # for a state in a closed class, that class's anchor; otherwise -1
    pins: Any  # (MOST_PINS,), and -1 where unused
    rounding: Any  # the relative error of a solve


def _matrix(targets: np.ndarray, rates: np.ndarray, going: np.ndarray, leak: float = 0.0) -> Any:
    """-A among the `going` states, in the precision of `rates`."""
    from scipy import sparse

    place, own = going.cumsum() - 1, np.arange(going.sum())
    move, source = np.nonzero((rates != 0) & going & going[targets])
    rows, columns = np.append(own, place[targets[move, source]]), np.append(own, place[source])
    entries = np.append(rates[:, going].sum(0) * (1 + leak), -rates[move, source])
    return sparse.csc_array((entries, (rows, columns)), (len(own),) * 2)


def _factors(targets: np.ndarray, rates: np.ndarray, going: np.ndarray) -> Any:
    """Of nearly that matrix."""
    key = factors.digest(targets, rates, going)
    return factors.factors(key, lambda: factors.factorize(_matrix(targets, rates, going, _LEAK)))


def solve(
    way: str, targets: np.ndarray, rates: np.ndarray, going: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """The time spent in each going state, for each row of sources. `way` "T" transposes."""
    x = np.array(b)
    rows = np.flatnonzero(b[:, going].any(1))
    if not rows.size:
        return x
    matrix, lu = (
        _matrix(targets, rates.astype(np.longdouble), going),
        _factors(targets, rates, going),
    )
    matrix, wanted = matrix.T if way == "T" else matrix, b[rows][:, going].T
    found = lu.solve(wanted, way).astype(np.longdouble)
    for _ in range(_REFINEMENTS):
        change = lu.solve((wanted - matrix @ found).astype(float), way)
        found += change
        if (np.abs(change).sum(0) <= 1e-8 * np.abs(found).sum(0)).all():
            break
    x[np.ix_(rows, going)] = found.T
    return x


def closed_classes(targets: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """A label for each state, or -1 if it is transient."""
    from scipy.sparse import csgraph

    flows = flow_matrix(targets, inner).tocoo()
    _, labels = csgraph.connected_components(flows, connection="strong")
    left = labels[flows.col][labels[flows.col] != labels[flows.row]]
    return np.where(np.isin(labels, left), -1, labels)


def survey(targets: np.ndarray, rates: np.ndarray, inner: np.ndarray, p: np.ndarray) -> Survey:
    """`inner` are the rates of the moves that stay inside the bounds."""
    size = len(p)
    pins, anchor = np.full(MOST_PINS, -1, np.int32), np.full(size, -1, np.int32)
    if not (p > 0).any():  # an impossible start, under tracing
        return Survey(p > 0, anchor, pins, np.float64(np.inf))
    reached = reachable(flow_matrix(targets, rates), p > 0)
    labels = np.where(reached, closed_classes(targets, inner), -1)
    rates = np.where(labels >= 0, inner, rates)
    leaving = rates.sum(0)
    going, visits = reached & (leaving > 0), np.zeros(size)
    if (cycling := going & (labels >= 0)).any():
        visits[cycling] = _factors(targets, rates, cycling).solve(np.ones(cycling.sum()))
    best = np.empty(size, np.int32)
    order = np.flatnonzero(labels >= 0)
    order = order[np.argsort(-np.abs(visits[order]), kind="stable")]
    classes, first = np.unique(labels[order], return_index=True)
    best[classes] = order[first]
    anchor[order] = best[labels[order]]
    going[order[first]] = False

    jumps = np.zeros(1)
    for count in range(MOST_PINS + 1):
        if not going.any():
            jumps = np.zeros(1)
            break
        lu = _factors(targets, rates, going)
        jumps = np.abs(lu.solve(leaving[going], "T"))
        if jumps.max() <= _MOST_JUMPS or count == MOST_PINS:
            break
        stay = np.abs(lu.solve(1.0 * (np.arange(len(jumps)) == jumps.argmax())))
        pins[count] = np.flatnonzero(going)[(stay * leaving[going]).argmax()]
        going[pins[count]] = False
    most = jumps.max()
    rounding = (
        1e-13 + float(np.finfo(np.longdouble).eps) * most + (1.1 * _LEAK * most) ** _REFINEMENTS
    )
    return Survey(reached, anchor, pins, np.float64(rounding))
