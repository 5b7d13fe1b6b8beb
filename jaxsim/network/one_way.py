"""Tells, by trying many values, that a difference in a law is no net rate of two directions."""

import functools
import zlib
from collections.abc import Set

import numpy as np

from jaxsim.network.expression import Expression
from jaxsim.network.functions import as_number, evaluate
from jaxsim.network.structure import Structure

_TRIALS = 256
_ROUNDING = 1 + 1e-9


@functools.lru_cache(maxsize=1024)
def _trials(name: str, is_species: bool) -> np.ndarray:
    """Positive, over many decades. A species is also absent now and then."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    values = 10 ** random.normal(0, 2, _TRIALS)
    return np.where(is_species & (random.random(_TRIALS) < 0.2), 0.0, values)


def _tried(structure: Structure, formula: Expression, absent: Set[str] = frozenset()) -> np.ndarray:
    @functools.cache
    def lookup(name: str) -> np.ndarray:
        if name in structure.definitions:
            return value_of(structure.definitions[name])
        return _trials(name, name in structure.species_index) * (name not in absent)

    def value_of(formula: Expression) -> np.ndarray:
        return np.asarray(as_number(evaluate(formula, lookup, _trials("t", False))), float)

    values = value_of(formula)
    return np.where((values >= 0) & (values < 1e290), values, np.nan)


def never_exceeds(structure: Structure, loss: Expression, gain: Expression) -> bool:
    """As in `1 - P/(K + P)`. If this errs, the negative propensity stops the run."""
    loss_values, gain_values = _tried(structure, loss), _ROUNDING * _tried(structure, gain)
    return bool((loss_values <= gain_values).any() and not (loss_values > gain_values).any())


def falls_with(structure: Structure, loss: Expression, products: Set[str]) -> bool:
    """As in `1 - f*exp(-P)`. No way back is fastest when there is nothing to send back."""
    present, absent = _tried(structure, loss), _tried(structure, loss, products)
    return bool((absent > _ROUNDING * present).any() and not (present > _ROUNDING * absent).any())
