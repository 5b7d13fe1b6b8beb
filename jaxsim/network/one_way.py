"""Tells, by trying many values, that a difference in a law is no net rate of two directions."""

import functools
import zlib
from collections.abc import Set

import numpy as np

from jaxsim.network.expression import Call, Expression
from jaxsim.network.functions import as_number, evaluate
from jaxsim.network.structure import Structure
from jaxsim.network.switches import JUMPING

_TRIALS, _AT_THE_TOP = 512, 6
_ROUNDING = 1 + 1e-9


@functools.lru_cache(maxsize=1024)
def _trials(name: str, is_species: bool) -> np.ndarray:
    """Positive, over many decades. A species is also absent now and then."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    values = 10 ** random.normal(0, 2, _TRIALS)
    if is_species:  # which a law may divide by Avogadro's number, or multiply by a small volume
        values[::2] *= np.geomspace(1e-12, 1e27, _TRIALS // 2)
    return np.where(is_species & (random.random(_TRIALS) < 0.2), 0.0, values)


def _tried(structure: Structure, formula: Expression, absent: Set[str] = frozenset()) -> np.ndarray:
    @functools.cache
    def lookup(name: str) -> np.ndarray:
        if name in structure.definitions:
            return value_of(structure.definitions[name])
        return _trials(name, name in structure.species_index) * (name not in absent)

    def value_of(formula: Expression) -> np.ndarray:
        return np.asarray(as_number(evaluate(formula, lookup, _trials("t", False))), float)

    if any(type(node) is Call and node.function in JUMPING for node in structure.nodes([formula])):
        return np.full(_TRIALS, np.nan)  # no trial may fall where its condition holds
    values = value_of(formula) + np.zeros(_TRIALS)
    return np.where((values >= 0) & (values < 1e290), values, np.nan)


def never_exceeds(structure: Structure, loss: Expression, gain: Expression) -> bool:
    """As in `1 - P/(K + P)`: the share lost levels off, at 1 or less, and is not merely small."""
    with np.errstate(all="ignore"):
        shares = _tried(structure, loss) / _tried(structure, gain)
    top = np.sort(np.where(np.isnan(shares), 0.0, shares))[-_AT_THE_TOP:]
    return bool(0 < 0.99 * top[-1] <= top[0] and top[-1] <= _ROUNDING)


def falls_with(structure: Structure, loss: Expression, products: Set[str]) -> bool:
    """As in `1 - f*exp(-P)`. No way back is fastest when there is nothing to send back."""
    present, absent = _tried(structure, loss), _tried(structure, loss, products)
    return bool((absent > _ROUNDING * present).any() and not (present > _ROUNDING * absent).any())
