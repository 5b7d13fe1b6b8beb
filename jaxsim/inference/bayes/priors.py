"""Priors, and the coordinates that they give a sampler.

A value's coordinate is the logit of its place in its prior. So coordinates have no limits, and
their prior is always the standard logistic law.
"""

import math
import numbers
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network.functions import Value, array_module


class _Between:
    low: Value
    high: Value

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def __init__(self, low: float, high: float) -> None:
        ends = [end.item() if getattr(end, "shape", None) == () else end for end in (low, high)]  # type: ignore[attr-defined]
        are_numbers = all(isinstance(end, numbers.Real) for end in ends)
        if not (are_numbers and -math.inf < ends[0] < ends[1] < math.inf):
            raise ModelError(
                f"{type(self).__name__}(low, high) takes two finite numbers with low < high, "
                f"not {low!r} and {high!r}."
            )
        self.low, self.high = map(float, ends)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.low:g}, {self.high:g})"

    def tree_flatten(self) -> tuple[tuple[Value, Value], None]:
        return (self.low, self.high), None

    @classmethod
    def tree_unflatten(cls, _: None, ends: tuple[Value, Value]) -> Self:
        prior = object.__new__(cls)
        prior.low, prior.high = ends
        return prior


class Uniform(_Between):
    """A prior under which all values from `low` to `high` are equally likely.

    >>> js.Uniform(0, 10).icdf(0.25)
    2.5
    """

    def cdf(self, value: Value) -> Value:
        return array_module(value).clip((value - self.low) / (self.high - self.low), 0, 1)

    def icdf(self, share: Value) -> Value:
        return self.low + share * (self.high - self.low)


class LogUniform(_Between):
    """A prior under which all factors of ten from `low` to `high` are equally likely.

    >>> js.LogUniform(0.1, 1000).icdf(0.5)
    10.0
    """

    def __init__(self, low: float, high: float) -> None:
        super().__init__(low, high)
        if self.low <= 0:
            raise ModelError(f"LogUniform needs a positive low, not {low!r}. Or use js.Uniform.")

    def cdf(self, value: Value) -> Value:
        xp = array_module(value)
        return xp.log(xp.clip(value, self.low, self.high) / self.low) / xp.log(self.high / self.low)

    def icdf(self, share: Value) -> Value:
        return self.low * (self.high / self.low) ** share


def checked(priors: Any) -> dict[str, Any]:
    if not isinstance(priors, Mapping) or not priors:
        raise ModelError(
            "priors= takes a dictionary from names to priors: {'km': js.LogUniform(0.1, 100)}."
        )
    for name, prior in priors.items():
        if not (hasattr(prior, "cdf") and hasattr(prior, "icdf")) or isinstance(prior, type):
            raise ModelError(
                f"The prior of {name!r} is {repr(prior)[:60]}. Use js.Uniform(low, high), "
                "js.LogUniform(low, high), or a NumPyro distribution that has cdf and icdf."
            )
    return dict(priors)


def values_at(priors: list[Any], coordinates: Value) -> Value:
    """Both have a last axis of parameters."""
    xp = array_module(coordinates)
    shares = xp.exp(-xp.logaddexp(0.0, -coordinates))
    columns = [xp.asarray(prior.icdf(shares[..., i])) for i, prior in enumerate(priors)]
    return xp.stack(columns, -1)


def coordinates_of(priors: list[Any], values: np.ndarray) -> np.ndarray:
    """Values that a prior all but rules out are moved to its median."""
    shares = np.array([float(prior.cdf(value)) for prior, value in zip(priors, values, strict=True)])
    shares = np.where((shares > 1e-9) & (shares < 1 - 1e-9), shares, 0.5)
    return np.log(shares / (1 - shares))


def log_prior(coordinates: Value) -> Value:
    xp = array_module(coordinates)
    return -(xp.logaddexp(0.0, coordinates) + xp.logaddexp(0.0, -coordinates)).sum(-1)
