"""How a measurement scatters about the amount that it measures."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, gammaln

from jaxsim.errors import ModelError
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.results.storage import storable


class Noise(abc.ABC):
    """`level` is the law's one number, or the name of a parameter or observable that holds it."""

    level: Any = None
    is_count: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        storable(jax.tree_util.register_pytree_node_class(cls))

    def _set_level(self, level: Any, argument: str) -> None:
        what = f"The {argument} of {type(self).__name__}"
        if not isinstance(level, str):
            level = as_floats(level, what)
            if level.ndim or not (is_traced(level) or 0 < level < np.inf):
                raise ModelError(f"{what} must be one positive number or a name, not {level}.")
        self.level = level

    @abc.abstractmethod
    def log_density(self, measured: Value, amount: Value, level: Value) -> Value:
        """Of the measurement, given the true amount."""

    @abc.abstractmethod
    def variance(self, amount: Value, spread: Value, level: Value) -> Value:
        """What the noise adds on average, for an amount with this mean and variance."""

    @abc.abstractmethod
    def sample(self, key: Value, amount: Value, level: Value) -> Value:
        """A measurement of each amount."""

    def typical_level(self, measured: np.ndarray) -> float:
        """Where a fit starts a level that the network has no value for."""
        return 10.0

    def __repr__(self) -> str:
        shown = repr(self.level) if isinstance(self.level, str) else self.level
        return f"{type(self).__name__}({'' if shown is None else shown})"

    def tree_flatten(self) -> tuple[tuple, str | None]:
        return ((), self.level) if isinstance(self.level, str) else ((self.level,), None)

    @classmethod
    def tree_unflatten(cls, name: str | None, leaves: Any) -> Self:
        noise = object.__new__(cls)
        noise.level = leaves[0] if name is None else name
        return noise


class Normal(Noise):
    """Gaussian errors, whose standard deviation is a number or a parameter's name.

    >>> js.Normal("sigma")
    Normal('sigma')
    """

    is_count = False

    def __init__(self, sd: float | str) -> None:
        self._set_level(sd, "sd")

    def log_density(self, measured: Value, amount: Value, level: Value) -> Value:
        return -(((measured - amount) / level) ** 2 + np.log(2 * np.pi)) / 2 - jnp.log(level)

    def variance(self, amount: Value, spread: Value, level: Value) -> Value:
        return jnp.where(level > 0, level**2, np.nan)

    def sample(self, key: Value, amount: Value, level: Value) -> Value:
        return amount + level * jax.random.normal(key, amount.shape)

    def typical_level(self, measured: np.ndarray) -> float:
        return float(np.nanstd(measured)) or 1.0


def _count_density(measured: Value, amount: Value, positive: Any) -> Value:
    """`positive(amount)`, except that nothing can only be measured as 0."""
    some = ~(amount <= 0)  # NaN stays NaN
    none = jnp.where((measured == 0) & (amount <= 0), 0.0, -np.inf)
    return jnp.where(some, positive(jnp.where(some, amount, 1.0)), none)


class Poisson(Noise):
    """A count whose mean is the amount.

    >>> js.Poisson()
    Poisson()
    """

    def log_density(self, measured: Value, amount: Value, level: Value) -> Value:
        return _count_density(
            measured, amount, lambda mean: measured * jnp.log(mean) - mean - gammaln(measured + 1)
        )

    def variance(self, amount: Value, spread: Value, level: Value) -> Value:
        return jnp.maximum(amount, 0.0)

    def sample(self, key: Value, amount: Value, level: Value) -> Value:
        return _poisson(key, amount)


class NegativeBinomial(Noise):
    """A count whose mean is the amount, and whose variance is mean + mean^2 / size.

    >>> js.NegativeBinomial(5)
    NegativeBinomial(5.0)
    """

    def __init__(self, size: float | str) -> None:
        self._set_level(size, "size")

    def log_density(self, measured: Value, amount: Value, level: Value) -> Value:
        # A fit to Poisson data goes to sizes at which only betaln keeps its digits. At small
        # ones, JAX's has just six.
        ways = jnp.where(
            level > 1e5,
            -betaln(level, measured + 1) - jnp.log(level + measured),
            gammaln(level + measured) - gammaln(level) - gammaln(measured + 1),
        )

        def positive(mean: Value) -> Value:
            return ways - level * jnp.log1p(mean / level) - measured * jnp.log1p(level / mean)

        return jnp.where(level > 0, _count_density(measured, amount, positive), np.nan)

    def variance(self, amount: Value, spread: Value, level: Value) -> Value:
        added = jnp.maximum(amount, 0.0) + (amount**2 + spread) / level
        return jnp.where(level > 0, added, np.nan)

    def sample(self, key: Value, amount: Value, level: Value) -> Value:
        mixing, counting = jax.random.split(key)
        return _poisson(counting, amount * jax.random.gamma(mixing, level, amount.shape) / level)


def _poisson(key: Value, mean: Value) -> Value:
    """JAX's sampler works in float32, which spoils large means. There the normal law is close."""
    exact = jax.random.poisson(key, jnp.clip(jnp.nan_to_num(mean), 0.0, 1e4))
    large = jnp.round(mean + jnp.sqrt(mean) * jax.random.normal(key, mean.shape))
    return jnp.where(mean <= 1e4, exact, large)


class Noiseless(Noise):
    """No noise: the count itself was seen."""

    def log_density(self, measured: Value, amount: Value, level: Value) -> Value:
        return jnp.where(jnp.abs(measured - amount) < 1e-6, 0.0, -np.inf)

    def variance(self, amount: Value, spread: Value, level: Value) -> Value:
        return 0.0 * amount

    def sample(self, key: Value, amount: Value, level: Value) -> Value:
        return amount
