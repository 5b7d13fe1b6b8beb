"""Priors, and the coordinates in which samplers move."""

import contextlib
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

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

    def _within(self, value: Value, log_density: Value) -> Value:
        xp = array_module(value, self.low)
        return xp.where((value >= self.low) & (value <= self.high), log_density, -np.inf)[()]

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

    def log_prob(self, value: Value) -> Value:
        """The log of the density."""
        return self._within(value, -array_module(self.low).log(self.high - self.low))

    def icdf(self, share: Value) -> Value:
        """The value below which this share of the prior lies."""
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

    def log_prob(self, value: Value) -> Value:
        """The log of the density."""
        xp = array_module(value, self.low)
        return self._within(
            value, -xp.log(xp.maximum(value, self.low) * xp.log(self.high / self.low))
        )

    def icdf(self, share: Value) -> Value:
        """The value below which this share of the prior lies."""
        return self.low * (self.high / self.low) ** share


def _quantiles(law: Any, shares: Value) -> Value:
    """NumPyro's Gamma and Beta have no `icdf` without TensorFlow, so theirs is by bisection."""
    with contextlib.suppress(ImportError, NotImplementedError):
        return law.icdf(shares)
    first = float(getattr(law.support, "lower_bound", -np.inf))
    last = float(getattr(law.support, "upper_bound", np.inf))
    low, high = (np.arcsinh(np.clip(end, -1e100, 1e100) * 1e100) for end in (first, last))
    for _ in range(64):
        middle = (low + high) / 2
        is_below = np.asarray(law.cdf(np.sinh(middle) / 1e100)) < shares
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return np.select([shares == 0, shares == 1], [first, last], np.sinh(high) / 1e100)


class Priors(NamedTuple):
    """A coordinate is the log of a value that cannot be negative, or else the value itself.

    Rates mostly act through products and ratios, whose ridges are straight in these coordinates.
    Points have a last axis of parameters.
    """

    laws: tuple[Any, ...]
    low: Value
    high: Value

    @classmethod
    def of(cls, priors: Any) -> Self:
        if not isinstance(priors, Mapping) or not priors:
            raise ModelError(
                "priors= takes a dictionary from names to priors: {'km': js.LogUniform(0.1, 100)}."
            )
        ends = []
        for name, law in priors.items():
            try:
                low, median, high = np.reshape(_quantiles(law, np.array([0, 0.5, 1])), 3)
                law.log_prob(median)
                ends.append([float(low), float(high)])
            except (AttributeError, ImportError, NotImplementedError, TypeError, ValueError):
                raise ModelError(
                    f"The prior of {name!r} is {repr(law)[:60]}. Use js.Uniform(low, high), "
                    "js.LogUniform(low, high), or a NumPyro distribution that has icdf or cdf."
                ) from None
        return cls(tuple(priors.values()), *np.array(ends).T)

    def _unclipped(self, points: Value) -> Value:
        xp = array_module(points, self.low)
        return xp.where(self.low >= 0, xp.exp(xp.clip(points, -700, 700)), points)

    def values(self, points: Value) -> Value:
        """A point beyond the priors gets the nearest values within, at which the model is sound."""
        return array_module(points, self.low).clip(self._unclipped(points), self.low, self.high)

    def points(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.low >= 0, np.log(np.maximum(values, 1e-300)), values)

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        return np.stack([_quantiles(law, shares[..., i]) for i, law in enumerate(self.laws)], -1)

    def log_density(self, points: Value) -> Value:
        xp, values = array_module(points, self.low), self.values(points)
        total = sum(xp.asarray(law.log_prob(values[..., i])) for i, law in enumerate(self.laws))
        total += xp.where(self.low >= 0, points, 0.0).sum(-1)
        beyond = (self._unclipped(points) < self.low) | (self._unclipped(points) > self.high)
        return xp.where(beyond.any(-1), -np.inf, total)
