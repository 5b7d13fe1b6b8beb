"""A model with the measurements made on it, in the form that compiled code takes."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.inference.likelihood.free import Slot, unpacked
from jaxsim.inference.likelihood.noise import Noise, Noiseless
from jaxsim.master import Stationary
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.network.rates import Scope
from jaxsim.results import Distribution
from jaxsim.results.result import Sweep, static

if TYPE_CHECKING:
    from jaxsim.inference.likelihood.route import Route

Read = Callable[[str], Value]  # the value of a species, observable or parameter
Bounds = tuple[tuple[str, tuple[int, int]], ...]


class Rows(NamedTuple):
    """The measurements of one series, or with a leading axis of several.

    A series is one condition, or one replicate of a time course. Equal cells share a row.
    """

    times: Value  # (times,)
    at: Value  # (rows,): the index of each row's time
    values: Value  # (rows, names), NaN where missing
    weights: Value  # (rows,): how many of the table's rows each stands for; 0 for padding
    conditions: dict[str, Value]


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class FixedCounts:
    """A network whose counts stay known under jit, so that conserved totals bound its states."""

    network: Network

    def tree_flatten(self) -> tuple[Any, Any]:
        (values, amounts, extras), rest = self.network.tree_flatten()
        if is_traced(amounts):
            return (values, amounts, extras), (rest, None)
        return (values, None, extras), (rest, tuple(np.asarray(amounts).tolist()))

    @classmethod
    def tree_unflatten(cls, fixed: Any, leaves: Any) -> "FixedCounts":
        amounts = leaves[1] if fixed[1] is None else np.array(fixed[1])
        return cls(Network.tree_unflatten(fixed[0], (leaves[0], amounts, leaves[2])))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experiment:
    """Series that share a model, a start and initial counts, and so share compiled code."""

    model: FixedCounts
    start: Distribution | Stationary | None
    t0: Value
    noises: tuple[Noise, ...]
    rows: Rows
    names: tuple[str, ...] = static()
    free: tuple[Slot, ...] = static()  # less those that the table sets itself
    followed: bool = static()  # whether the rows of a series come from one system
    is_instant: bool = static()  # whether all was measured at t0
    route: "Route" = static()  # noqa: RUF009
    bounds: Bounds = static()  # of a master equation  # noqa: RUF009

    def replace(self, **fields: Any) -> "Experiment":
        return dataclasses.replace(self, **fields)

    @property
    def starts_at_rest(self) -> bool:
        return isinstance(self.start, Stationary)

    @property
    def sees_its_start(self) -> bool:
        """Whether nothing can happen before the measurements, not even an event at t0."""
        return self.is_instant and not self.network.events

    @property
    def network(self) -> Network:
        return self.model.network

    @property
    def is_exact(self) -> bool:
        return all(isinstance(noise, Noiseless) for noise in self.noises)

    @property
    def names_read(self) -> tuple[str, ...]:
        levels = (noise.level for noise in self.noises if isinstance(noise.level, str))
        return tuple(dict.fromkeys((*self.names, *levels)))

    def resting_model(self) -> Network:
        """The network whose stationary law is the start."""
        assert isinstance(self.start, Stationary)
        return self.start.model(self.network, self.t0)

    def start_moments(self) -> tuple[Value, Value]:
        """The mean and covariance of a start that is a Distribution."""
        assert isinstance(self.start, Distribution)
        states, weights, _ = (x[0] for x in self.start.as_start(self.network, Sweep((), ())))
        weights = weights / weights.sum()
        centred = states - weights @ states
        return weights @ states, centred.T * weights @ centred

    def _at(self, point: Value, rows: Rows) -> "Experiment":
        moved = unpacked(self.network, self.free, point)
        network = self.network.with_values({**moved, **rows.conditions})
        return self.replace(model=FixedCounts(network), rows=rows)

    def one(self, index: int, point: Value) -> "Experiment":
        """One series, with the free values at `point`."""
        return self._at(point, jax.tree.map(lambda x: x[index], self.rows))

    def series(self, point: Value) -> Iterator["Experiment"]:
        return (self.one(index, point) for index in range(len(self.rows.times)))

    def each(self, work: Callable[["Experiment", Value], Any], point: Value, key: Value) -> Any:
        """`work(series, key)` for every series, stacked. It is compiled once for all."""
        count = len(self.rows.times)
        if count == 1:
            return jax.tree.map(lambda x: jnp.asarray(x)[None], work(self.one(0, point), key))
        keys = None if key is None else jax.random.split(key, count)
        return jax.lax.map(lambda own: work(self._at(point, own[0]), own[1]), (self.rows, keys))

    def reader(self, amounts: Any, values: Value, t: Value) -> Read:
        return Scope(self.network.structure, amounts, values, self.network.extras, t).__getitem__

    def levels(self, read: Read) -> list[Value]:
        return [read(law.level) if isinstance(law.level, str) else law.level for law in self.noises]

    def log_weight(self, measured: Value, read: Read) -> Value:
        """Of the measurements along the last axis, given the true amounts."""
        total = jnp.float64(0)
        parts = zip(self.names, self.noises, self.levels(read), strict=True)
        for i, (name, noise, level) in enumerate(parts):
            seen = ~jnp.isnan(measured[..., i])
            density = noise.log_density(jnp.where(seen, measured[..., i], 0.0), read(name), level)
            total += jnp.where(seen, density, 0.0)
        return total

    def noisy(self, key: Value, read: Read) -> Value:
        """A draw of the measurements, along a new last axis."""
        keys = jax.random.split(key, len(self.names))
        parts = zip(keys, self.names, self.noises, self.levels(read), strict=True)
        draws = [law.sample(own, 1.0 * read(name), level) for own, name, law, level in parts]
        return jnp.stack(draws, -1)


def padded_size(size: int, least: int = 16) -> int:
    """The next of 16, 24, 32, 48, ..., so that tables of like size share compiled code."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power * 3 // 4 if least < size <= power * 3 // 4 else power
