"""Formulas for the central moments above the order, from the mean and those up to it."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.moments.hierarchy import Hierarchy
from jaxsim.moments.monomials import Bilinear, factorings
from jaxsim.network.functions import Value

Formula = Callable[[Hierarchy, Value, Value], Value]  # (hierarchy, mean, central) -> all needed
_ABSENT = 1e-20  # a smaller mean counts as this, where it divides
_LEAST_RATIO = 1e-12  # of a raw moment to the product of its means, where its log is taken


def _with_cumulants(system: Hierarchy, central: Value, cumulants: Value) -> Value:
    return system.needed.with_cumulants(central, cumulants[len(central) :])[0]


def normal(system: Hierarchy, mean: Value, central: Value) -> Value:
    return _with_cumulants(system, central, np.zeros(len(system.needed)))


def poisson(system: Hierarchy, mean: Value, central: Value) -> Value:
    needed = system.needed
    alone = np.array([len(set(m)) == 1 for m in needed.listed])
    return _with_cumulants(system, central, alone * mean[needed.factors[0]])


def gamma(system: Hierarchy, mean: Value, central: Value) -> Value:
    """Each species is a scaled sum of gamma variables: one of its own, and one for each pair."""
    if system.order < 2:
        return normal(system, mean, central)
    needed, index = system.needed, system.tracked.index
    variances = central[np.array([index[i, i] for i in range(system.size)])]
    scales = variances / jnp.maximum(mean, _ABSENT)
    ends = np.array([index[m[:1] + m[1:][-1:]] for m in needed.listed])
    middles = np.array([needed.index[m[1:-1]] for m in needed.listed])
    counts = [float(math.factorial(max(len(m) - 1, 0)) * (len(set(m)) < 3)) for m in needed.listed]
    cumulants = np.array(counts) * central[ends] * needed.powers(scales)[middles]
    return _with_cumulants(system, central, cumulants)


@functools.lru_cache(maxsize=32)
def _matching_powers(system: Hierarchy, order: int) -> Bilinear:
    """The log of each raw moment, as a sum of those up to `order` that is exact for a lognormal."""
    terms = []
    for row, monomial in enumerate(system.needed.listed):
        if len(monomial) <= order:
            terms.append((row, row, 0, 1.0))
            continue
        for part, rest, ways in factorings(monomial):
            if (short := order - len(part)) >= 0:
                power = (-1) ** short * ways * math.comb(len(rest) - 1, short)
                terms.append((row, system.needed.index[part], 0, float(power)))
    return Bilinear.of(terms, len(system.needed))


def _matched(system: Hierarchy, mean: Value, central: Value, order: int) -> Value:
    """Works with raw moments of x / mean, less 1, which keeps their digits at large counts."""
    needed, ones, known = system.needed, np.ones(system.size), system.needed.count(order)
    units = needed.powers(jnp.maximum(mean, _ABSENT))
    relative = jnp.zeros(len(needed)).at[1:known].set(central[1:known] / units[1:known])
    logs = jnp.log1p(jnp.maximum(needed.shifted(relative, ones), _LEAST_RATIO - 1))
    excess = jnp.expm1(_matching_powers(system, order)(logs, np.ones(1)))
    return (needed.shifted(excess, -ones) * units).at[:known].set(central[:known])


def derivative_matching(system: Hierarchy, mean: Value, central: Value) -> Value:
    return _matched(system, mean, central, system.order)


def lognormal(system: Hierarchy, mean: Value, central: Value) -> Value:
    fitted = _matched(system, mean, central, min(system.order, 2))
    if system.order <= 2:
        return fitted
    return _with_cumulants(system, central, system.needed.with_cumulants(fitted, ())[1])


def from_function(function: Callable[[Value], Value]) -> Formula:
    """`function` maps the raw moments of `js.moments.equations` to its higher ones."""

    def formula(system: Hierarchy, mean: Value, central: Value) -> Value:
        raw = system.tracked.shifted(central, mean)
        higher, wanted = function(raw), len(system.needed) - len(raw)
        higher = jnp.ravel(jnp.asarray(higher, float))
        if len(higher) != wanted:
            raise ModelError(
                f"The closure returned {len(higher)} values, and needs {wanted}: one for each of "
                "js.moments.equations(net, order).higher."
            )
        found = system.needed.shifted(jnp.append(raw, higher), -mean)
        return found.at[: len(raw)].set(central)

    return formula


FORMULAS: dict[str, Formula] = {
    "normal": normal,
    "lognormal": lognormal,
    "gamma": gamma,
    "poisson": poisson,
    "derivative_matching": derivative_matching,
    "linear_noise": normal,  # never called: with first-degree laws the equations close themselves
}
