"""Uniformization for plain calls that would take less time than XLA takes to compile them.

XLA compiles for a second for each size of state space. These loops take their sizes as they run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsim.master.links import Links
from jaxsim.master.native import LANES, native
from jaxsim.master.uniformization import series_for

if TYPE_CHECKING:
    from jaxsim.master.native_code import Array, Code, Number

MOST_WORK = 3e9
_NORMAL = 1e-280  # less than this becomes 0, since many processors are slow near underflow


class _Step(NamedTuple):
    """The stochastic matrix. Each row has a margin of zeros for the shifts to reach into."""

    size: Any
    width: Any
    moves: Any
    chances: Any  # a row for each move, and then one for staying
    shifts: tuple
    table: Any


def uniformize(links: Links, rates: Any, p: Any, gaps: Any, accuracy: float) -> tuple:
    """As `uniformization.uniformize`, on NumPy's arrays."""
    leaving, margin = rates.sum(0), links.margin + LANES
    fastest, width = max(leaving.max(), 1e-100), links.size + 2 * margin
    means = fastest * gaps
    pairs, errors = series_for(means, accuracy)
    pairs[means < 1e-6] = means[means < 1e-6] > 1e-20  # more terms would overflow their weights
    chances, rows = np.zeros((len(rates) + 1, width)), np.zeros((len(gaps) + 2, width))
    chances[:, margin:-margin] = np.vstack([rates, np.maximum(fastest - leaving, 0)]) / fastest
    rows[1, margin:-margin] = p
    table = None if links.table is None else links.table.astype(np.int64)
    step = _Step(links.size, width, len(rates), chances.ravel()[margin:], links.shifts, table)
    _horner(step, len(gaps), means, pairs, rows.ravel()[margin:])
    return rows[2:, margin:-margin], errors


def _term(code: Code, step: _Step, u: Array, weight: Number, p: Array, result: Array) -> None:
    """result = P u + weight p."""
    stay = step.chances.after(step.moves * step.width)
    for i in code.range(0, step.size, LANES):
        total = (weight * p.vectors[i]).plus_product(stay.vectors[i], u.vectors[i])
        for row, shift in enumerate(step.shifts):
            chances = step.chances.after(step.width * row)
            total = total.plus_product(chances.vectors[i - shift], u.vectors[i - shift])
        result.vectors[i] = (total > _NORMAL).choose(total, 0.0)
    if step.table is not None:
        for move in code.range(0, step.moves):
            targets = step.table.after(move * step.size)
            chances = step.chances.after(move * step.width)
            for i in code.range(0, step.size):
                result[targets[i]] += chances[i] * u[i]


@native
def _horner(code: Code, step: _Step, gaps: Number, means: Array, pairs: Array, rows: Array) -> None:
    """The first of `rows` is scratch, and each of the others leads to the next."""
    for gap in code.range(0, gaps):
        p, u = rows.after((gap + 1) * step.width), rows.after((gap + 2) * step.width)
        weight, total = code.variable(1.0), code.variable(1.0)
        for i in code.range(0, step.size, LANES):
            u.vectors[i] = p.vectors[i]
        for pair in code.range(pairs[gap] * 2, 0, -2):
            for term, before, after in (pair, u, rows), (pair - 1, rows, u):
                weight[0] *= (weight[0] > 1e-20).choose(term.as_float() / means[gap], 0.0)
                total[0] += weight[0]
                _term(code, step, before, weight[0], p, after)
        for i in code.range(0, step.size, LANES):
            u.vectors[i] /= total[0]
