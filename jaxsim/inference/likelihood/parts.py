"""Joins a table to its model: sorts the rows into series, and the series into experiments."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.inference.likelihood.bounds import BoundsFinder
from jaxsim.inference.likelihood.experiment import Experiment, FixedCounts, Rows, padded_size
from jaxsim.inference.likelihood.free import Slot
from jaxsim.inference.likelihood.measurements import Initial, Measurements, numbered
from jaxsim.inference.likelihood.workload import Workload
from jaxsim.master import Stationary
from jaxsim.master.starts import with_counts_behind
from jaxsim.network import Network
from jaxsim.network.arguments import check_inputs
from jaxsim.network.expression import Symbol
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.network.overrides import named
from jaxsim.results import Distribution


class Part(NamedTuple):
    """An experiment, and the rows of the table that it holds."""

    experiment: Experiment
    table: Measurements
    positions: np.ndarray  # in the table
    series: np.ndarray  # for each of those, its series in the experiment
    rows: np.ndarray  # and its row in that series
    finder: BoundsFinder | None = None  # if the route solves a master equation

    @property
    def workload(self) -> Workload | None:
        return self.finder.workload(self.experiment.bounds) if self.finder else None

    def experiment_for(self, points: Iterable[Value]) -> Experiment:
        """With the master equation's method fixed, if one serves all of these points."""
        workload = self.workload
        if workload and all(map(workload.is_mild, points)):
            return self.with_route(method="uniformization").experiment
        return self.experiment

    def with_fields(self, **fields: Any) -> "Part":
        """With these fields of its experiment changed."""
        return self._replace(experiment=self.experiment.replace(**fields))

    def with_route(self, **fields: Any) -> "Part":
        """With these fields of its route changed."""
        return self.with_fields(route=dataclasses.replace(self.experiment.route, **fields))


def _gathered(table: Measurements, positions: np.ndarray, times: np.ndarray) -> tuple[Rows, Any]:
    """The rows of one series in order of time, and the row of each position."""
    values, times = table.values[positions], times[positions]
    keys = (positions,) if table.followed else tuple(values.T)
    rows = numbered(len(times), times, *keys)
    _, first, weights = np.unique(rows, return_index=True, return_counts=True)
    saved, at = np.unique(times[first], return_inverse=True)
    if table.followed:
        saved, at = times[first], np.arange(len(first))
    conditions = {name: column[positions[0]] for name, column in table.conditions.items()}
    return Rows(saved, at, values[first], 1.0 * weights, conditions), rows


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


def _with_counts_fixed(network: Network, start: Any, free: Collection[str]) -> Network:
    """Counts whose formulas read nothing that is free become plain numbers."""
    at_rest = named(start.params, "params") if isinstance(start, Stationary) else {}
    if is_traced(network, at_rest):
        return network
    counts, behind = network.replace(at_rest).initial, behind_counts(network)
    varied = set(free) - at_rest.keys()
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


def _with_settings(network: Network, table: Measurements, initial: Initial) -> tuple[Network, Any]:
    """The table's network and its start. Its own settings overrule those of the call."""
    start: Any = Stationary() if table.time_column is None else None
    for own in (initial, table.initial):
        if isinstance(own, Distribution | Stationary):
            start = own
        elif own is not None:
            network, start = network.replace(initial=own), None if table.time_column else start
    if isinstance(start, Distribution) and start.sweep:
        raise ModelError("initial= holds a sweep, and a likelihood needs one distribution.")
    return network.with_values(table.params), start


def split(
    network: Network, table: Measurements, free: Sequence[Slot], initial: Initial, t0: Value
) -> Iterator[Part]:
    """One part, or one for each set of initial counts that the conditions give.

    It has no route or bounds yet.
    """
    _check_names(network, table)
    network, start = _with_settings(network, table, initial)
    network = with_counts_behind(network, start)
    t0 = t0 if table.t0 is None else table.t0
    if t0.ndim or is_traced(t0) or not np.isfinite(t0):
        raise ModelError("t0 must be one finite number, which is not traced.")
    check_inputs(network, t0)
    times = table.times if table.time_column is not None else table.times + t0
    for position in np.flatnonzero(times < t0)[:1]:
        table.refuse(
            position, f"the time {times[position]:g} is before the model's start. Set t0=."
        )
    own_counts = table.initial if isinstance(table.initial, Mapping) else {}
    settled = {*table.params, *table.conditions, *own_counts}
    moving = tuple(slot for slot in free if slot.name not in settled)
    counting = sorted(set().union(*behind_counts(network).values()) & table.conditions.keys())
    groups = numbered(len(table), *(table.conditions[name] for name in counting))
    for group in range(groups.max() + 1):
        positions = np.flatnonzero(groups == group)
        own = network.with_values({n: x[positions[0]] for n, x in table.conditions.items()})
        series = numbered(len(positions), table.series[positions])
        rows, gathered = np.zeros_like(positions), []
        for number in range(series.max() + 1):
            found, rows[series == number] = _gathered(table, positions[series == number], times)
            others = {n: x for n, x in found.conditions.items() if n not in counting}
            gathered.append(found._replace(conditions=others))
        experiment = Experiment(
            model=FixedCounts(_with_counts_fixed(own, start, {slot.name for slot in moving})),
            start=start,
            t0=t0,
            noises=table.noises,
            rows=_stacked(gathered, table.followed),
            names=table.names,
            free=moving,
            followed=table.followed,
            is_instant=bool((times[positions] == t0).all()),
            route=None,  # type: ignore[arg-type]
            bounds=(),
        )
        yield Part(experiment, table, positions, series, rows)


def with_noise_levels(
    network: Network, tables: Sequence[Measurements], offered: Sequence[str]
) -> Network:
    """A noise level that the network lacks becomes one more of its parameters."""
    for table in tables:
        for noise, column in zip(table.noises, table.values.T, strict=True):
            name = noise.level
            if not isinstance(name, str) or name in network.structure.names:
                continue
            if name not in (*offered, *table.params, *table.conditions):
                raise ModelError(
                    f"{noise!r} names {name!r}, which has no value. Give it one in params=, or "
                    f"make it free. {suggest(name, network.structure.params)}"
                )
            (values, *leaves), (structure, *rest) = network.tree_flatten()
            structure = dataclasses.replace(structure, params=(*structure.params, name))
            values = array_module(values).append(values, noise.typical_level(column))
            network = Network.tree_unflatten((structure, *rest), (values, *leaves))
    return network
