"""A table joined to its model, in the form that compiled code takes."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.inference.fitting.data import Initial, Measurements, numbered
from jaxsim.inference.fitting.noise import Noise, Noiseless
from jaxsim.master import Stationary
from jaxsim.network import Network
from jaxsim.network.arguments import check_inputs
from jaxsim.network.expression import Symbol
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.network.rates import Scope
from jaxsim.results import Distribution
from jaxsim.results.result import Sweep, static

Read = Callable[[str], Value]  # the value of a species, observable or parameter


class Rows(NamedTuple):
    """One series, or with a leading axis several. Equal cells share a row."""

    times: Value  # (times,)
    at: Value  # (rows,): the index of each row's time
    values: Value  # (rows, names), NaN where missing
    weights: Value  # (rows,): how many of the table's rows each stands for; 0 for padding
    conditions: dict[str, Value]


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _FixedCounts:
    """A network whose counts stay known under jit, so that conserved totals bound its states."""

    network: Network

    def tree_flatten(self) -> tuple[Any, Any]:
        (values, amounts, extras), rest = self.network.tree_flatten()
        if is_traced(amounts):
            return (values, amounts, extras), (rest, None)
        return (values, None, extras), (rest, tuple(np.asarray(amounts).tolist()))

    @classmethod
    def tree_unflatten(cls, fixed: Any, leaves: Any) -> "_FixedCounts":
        amounts = leaves[1] if fixed[1] is None else np.array(fixed[1])
        return cls(Network.tree_unflatten(fixed[0], (leaves[0], amounts, leaves[2])))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experiment:
    model: _FixedCounts
    start: Distribution | Stationary | None
    t0: Value
    noises: tuple[Noise, ...]
    rows: Rows
    names: tuple[str, ...] = static()
    free: tuple[str | None, ...] = static()  # None where the table sets the value itself
    followed: bool = static()
    is_instant: bool = static()  # whether all was measured at t0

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

    def at(self, point: Value, rows: Rows) -> "Experiment":
        """One series, with the free values at `point`."""
        moved = {name: point[i] for i, name in enumerate(self.free) if name is not None}
        network = self.network.with_values(moved | rows.conditions)
        return dataclasses.replace(self, model=_FixedCounts(network), rows=rows)

    def series(self, point: Value) -> Iterator["Experiment"]:
        for i in range(len(self.rows.times)):
            yield self.at(point, jax.tree.map(lambda x, i=i: x[i], self.rows))

    def each(self, work: Callable[["Experiment", Value], Any], point: Value, key: Value) -> Any:
        """`work(series, key)` for every series, stacked. It is compiled once for all."""
        count = len(self.rows.times)
        if count == 1:
            return jax.tree.map(lambda x: jnp.asarray(x)[None], work(next(self.series(point)), key))
        keys = None if key is None else jax.random.split(key, count)
        return jax.lax.map(lambda own: work(self.at(point, own[0]), own[1]), (self.rows, keys))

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


class Placed(NamedTuple):
    """An experiment, and where its rows came from."""

    experiment: Experiment
    table: Measurements
    positions: np.ndarray  # in the table
    series: np.ndarray  # for each of those, its series in the experiment
    slots: np.ndarray  # and its row in that series


def padded_size(size: int, least: int = 16) -> int:
    """The next of 16, 24, 32, 48, ..., so that tables of like size share compiled code."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power * 3 // 4 if least < size <= power * 3 // 4 else power


def _gathered(table: Measurements, positions: np.ndarray, times: np.ndarray) -> tuple[Rows, Any]:
    """The rows of one series in order of time, and the slot of each position."""
    values, times = table.values[positions], times[positions]
    keys = (positions,) if table.followed else tuple(values.T)
    slots = numbered(len(times), times, *keys)
    _, first, weights = np.unique(slots, return_index=True, return_counts=True)
    saved, at = np.unique(times[first], return_inverse=True)
    if table.followed:
        saved, at = times[first], np.arange(len(first))
    conditions = {name: column[positions[0]] for name, column in table.conditions.items()}
    return Rows(saved, at, values[first], 1.0 * weights, conditions), slots


def _stacked(series: Sequence[Rows], followed: bool) -> Rows:
    times, rows = (max(len(own[i]) for own in series) for i in range(2))
    rows = rows if followed else padded_size(rows, 64)

    def filled(own: Rows) -> Rows:
        more = (0, rows - len(own.at))
        return own._replace(
            times=np.pad(own.times, (0, times - len(own.times)), "edge"),
            at=np.arange(rows) if followed else np.pad(own.at, more),
            values=np.pad(own.values, (more, (0, 0)), constant_values=np.nan),
            weights=np.pad(own.weights, more),
        )

    return jax.tree.map(lambda *parts: np.stack(parts), *map(filled, series))


def behind_counts(network: Network) -> dict[str, set[str]]:
    """For each initial count, itself and the names that its formula reads."""
    behind = {name: {name} for name in network.species}
    for name, formula in network.assigned:
        read = {node.name for node in network.structure.nodes([formula]) if type(node) is Symbol}
        behind[name] = {name}.union(read, *(behind.get(part, ()) for part in read))
    return {name: behind[name] for name in network.species}


def _with_counts_fixed(network: Network, varied: Collection[str]) -> Network:
    """Counts whose formulas read nothing that varies become plain numbers."""
    if is_traced(network):
        return network
    counts, behind = network.initial, behind_counts(network)
    return network.replace(initial={n: counts[n] for n in counts if behind[n].isdisjoint(varied)})


def _check_names(network: Network, table: Measurements) -> None:
    structure = network.structure
    readable = (*structure.species, *structure.definitions)
    for name in table.names:
        if name not in readable:
            raise ModelError(
                f"columns= names {name!r}, which is not a species or observable. It maps the "
                f"model's names to the table's. {suggest(name, readable)}"
            )


def _prepared(network: Network, table: Measurements, initial: Initial) -> tuple[Network, Any]:
    """The table's own settings overrule those of the call."""
    start: Any = Stationary() if table.time_column is None else None
    for own in (initial, table.initial):
        if isinstance(own, Distribution | Stationary):
            start = own
        elif own is not None:
            network, start = network.replace(initial=own), None if table.time_column else start
    if isinstance(start, Distribution) and start.sweep:
        raise ModelError("initial= holds a sweep, and a likelihood needs one distribution.")
    return network.with_values(table.params), start


def place(
    network: Network, table: Measurements, free: Sequence[str], initial: Initial, t0: Value
) -> Iterator[Placed]:
    """One experiment, or one for each set of initial counts that the conditions give."""
    _check_names(network, table)
    network, start = _prepared(network, table, initial)
    t0 = t0 if table.t0 is None else table.t0
    if t0.ndim or is_traced(t0) or not np.isfinite(t0):
        raise ModelError("t0 must be one finite number, which is not traced.")
    check_inputs(network, t0)
    times = table.times if table.time_column is not None else table.times + t0
    for position in np.flatnonzero(times < t0)[:1]:
        table.refuse(
            position, f"the time {times[position]:g} is before the model's start. Set t0=."
        )
    own_counts = table.initial if isinstance(table.initial, dict) else {}
    settled = {*table.params, *table.conditions, *own_counts}
    moving = tuple(None if name in settled else name for name in free)
    counting = sorted(set().union(*behind_counts(network).values()) & table.conditions.keys())
    groups = numbered(len(table), *(table.conditions[name] for name in counting))
    for group in range(groups.max() + 1):
        positions = np.flatnonzero(groups == group)
        own = network.with_values({n: x[positions[0]] for n, x in table.conditions.items()})
        series, slots, parts = numbered(len(positions), table.series[positions]), 0 * positions, []
        for number in range(series.max() + 1):
            rows, slots[series == number] = _gathered(table, positions[series == number], times)
            others = {n: x for n, x in rows.conditions.items() if n not in counting}
            parts.append(rows._replace(conditions=others))
        experiment = Experiment(
            model=_FixedCounts(_with_counts_fixed(own, set(filter(None, moving)))),
            start=start,
            t0=t0,
            noises=table.noises,
            rows=_stacked(parts, table.followed),
            names=table.names,
            free=moving,
            followed=table.followed,
            is_instant=bool((times[positions] == t0).all()),
        )
        yield Placed(experiment, table, positions, series, slots)


def with_parameter(network: Network, name: str, value: Value) -> Network:
    """With one more parameter, which no reaction reads."""
    (values, *leaves), (structure, *rest) = network.tree_flatten()
    structure = dataclasses.replace(structure, params=(*structure.params, name))
    values = array_module(values, value).append(values, value)
    return Network.tree_unflatten((structure, *rest), (values, *leaves))
