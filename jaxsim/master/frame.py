"""Conserved totals: which species are free, and how far the counts can go."""

import functools
from typing import NamedTuple

import numpy as np

Rows = tuple[tuple[float, ...], ...]


class Frame(NamedTuple):
    """counts = start + weights @ (counts[free] - start[free])"""

    free: np.ndarray
    weights: np.ndarray  # (species, free)
    ceiling: np.ndarray  # the most of each species, or inf


def rows_of(array: np.ndarray) -> Rows:
    return tuple(map(tuple, array.tolist()))


def spanning(rows: np.ndarray) -> list[int]:
    """The earliest rows that span them all."""
    chosen, rest = [], np.array(rows, float)
    while (left := np.flatnonzero(np.abs(rest).max(1, initial=0) > 1e-7)).size:
        chosen.append(int(left[0]))
        unit = rest[left[0]] / np.linalg.norm(rest[left[0]])
        rest -= np.outer(rest @ unit, unit)
    return chosen


def _ceilings(directions: np.ndarray, start: np.ndarray) -> np.ndarray:
    ceiling = np.where((directions > 0).any(0), np.inf, start)
    made_freely = (directions[(directions >= 0).all(1)] > 0).any(0)
    for species in np.flatnonzero(np.isinf(ceiling) & ~made_freely):
        from scipy.optimize import linprog

        best = linprog(-directions[:, species], -directions.T, start)
        if best.status == 0:
            ceiling[species] = np.floor(start[species] - best.fun + 1e-6)
    return ceiling


@functools.lru_cache(maxsize=256)
def frame_for(
    directions: Rows, start: tuple[float, ...] | None, widths: tuple[float, ...]
) -> Frame:
    """Takes the species with the narrowest ranges as free, since their box is the smallest.

    `start` is None if it is traced. `widths` are those of the given bounds, or inf.
    """
    moves = np.array(directions, float).reshape(-1, len(widths))
    ceiling = np.full(len(widths), np.inf) if start is None else _ceilings(moves, np.array(start))
    order = np.argsort(np.minimum(ceiling, widths), kind="stable")
    free = order[spanning(moves.T[order])][::-1]
    if not len(free):
        return Frame(free, np.zeros((len(widths), 0)), ceiling)
    weights = np.linalg.lstsq(moves[:, free], moves)[0].T
    whole = np.round(weights)
    return Frame(free, np.where(np.abs(weights - whole) < 1e-9, whole, weights), ceiling)
