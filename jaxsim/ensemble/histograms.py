"""The ranges of the histograms of `statistics`: as asked for, or found as a run goes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsim.errors import ModelError, abridge
from jaxsim.results.result import MAX_BINS, checked_sizes
from jaxsim.results.statistics import Statistics


class Range(NamedTuple):
    lows: tuple[int, ...]
    sizes: tuple[int, ...]
    given: bool = False  # by the user, and so not to be widened

    @classmethod
    def from_zero(cls, sizes: tuple[int, ...]) -> "Range":
        return cls((0,) * len(sizes), sizes, given=True)


def requested(histogram: Any, size: int | None) -> dict[tuple[str, ...], tuple[int, ...] | None]:
    groups = [histogram] if isinstance(histogram, str) else histogram or ()
    if not isinstance(groups, Iterable):
        raise ModelError("histogram= takes a list of names, such as ['P'] or [('M', 'P')].")
    found = {}
    for group in groups:
        names = tuple(group) if isinstance(group, tuple | list) else (group,)
        own = groups[group] if isinstance(groups, Mapping) else size
        found[names] = None if own is None else checked_sizes(names, own)
    return found


def _spanning(names: Sequence[str], lows: Any, highs: Any) -> Range:
    sizes = np.ceil(highs) - np.floor(lows) + 1
    if not math.prod(sizes) <= MAX_BINS:
        raise ModelError(
            f"A histogram of {abridge(names)} would need over {MAX_BINS:,} bins, or meets values "
            f"that are not finite. Give its size, as in histogram={{{names[0]!r}: 1000}}, or take "
            "an observable with a narrower range."
        )
    return Range(tuple(map(int, np.floor(lows))), tuple(map(int, sizes)))


def first_range(pilot: Statistics, names: tuple[str, ...]) -> Range:
    places = [pilot.order.index(name) for name in names]
    centre = pilot.centre[..., places].reshape(-1, len(names))
    variance = pilot.powers[..., places, 1] / np.maximum(pilot.reached[..., None], 1)
    # Huge values lose their variance to rounding in the pilot, so their range is found by widening.
    spread = np.sqrt(np.maximum(variance.reshape(centre.shape), 0) * (np.abs(centre) < 1e6))
    for widths in (8, 4, 0):
        reach = widths * (spread + 2)
        lows, highs = (centre - reach).min(0), (centre + reach).max(0)
        lows = np.where(centre.min(0) >= 0, np.maximum(lows, 0), lows)
        if math.prod(highs - lows + 2) <= MAX_BINS:
            break
    return _spanning(names, lows, highs)


def widened(names: tuple[str, ...], old: Range, outside: float, may_be_negative: bool) -> Range:
    lows, sizes = np.array(old.lows), np.array(old.sizes)
    room = (MAX_BINS / math.prod(old.sizes)) ** (1 / len(names)) - 1
    by = np.maximum(np.minimum(outside + sizes // 4, sizes * min(1.0, room / 2)) // 1, 1)
    lower = lows - by if may_be_negative else np.maximum(lows - by, 0)
    return _spanning(names, lower, lows + sizes - 1 + by)
