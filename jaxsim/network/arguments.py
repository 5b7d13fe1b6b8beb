"""The arguments that every solver shares: times, and grids of values."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.network.expression import show_number
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import Steps, as_floats, is_traced
from jaxsim.network.network import Network
from jaxsim.network.overrides import named, refuse_keywords
from jaxsim.network.stamps import stamped

DEFAULT_POINTS = 101


def check_network(network: Any) -> Network:
    """The network to solve. Use it in place of the caller's: see `stamps`."""
    if not jax.config.read("jax_enable_x64"):
        raise ModelError(
            "jaxsim needs 64-bit numbers, and jax_enable_x64 has been turned off. "
            "Turn it back on: jax.config.update('jax_enable_x64', True)."
        )
    if callable(network) and getattr(network, "__module__", "").startswith("jaxsim.models"):
        raise ModelError(f"Call the model to get its network: js.models.{network.__name__}().")
    if not isinstance(network, Network):
        raise ModelError(
            f"Expected a js.Network, not {type(network).__name__}. "
            "It is the first argument. "
            "Make one with js.Network(...), js.load(path) or js.models.NAME()."
        )
    return stamped(network)


def with_overrides(network: Network, params: Any, initial: Any) -> Network:
    """`replace`. A Python propensity may only now have the parameters that it needs."""
    return stamped(network.replace(params=params, initial=initial), again=False)


def given_options(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The keyword arguments that are not None. An unknown one is refused."""
    for name in {"seed", "n"} & options.keys() - set(known):
        raise ModelError(f"There is no argument {name!r}: nothing is sampled here. Leave it out.")
    refuse_keywords(dict.fromkeys(options.keys() - set(known)), list(known))
    return {name: value for name, value in options.items() if value is not None}


def saved_times(times: Any, t0: Any) -> tuple[Value, Value]:
    """The times to report, and the start, as float64."""
    times, start = as_floats(times, "times"), as_floats(t0, "t0")
    if times.ndim > 1 or not times.size or start.ndim:
        raise ModelError("times is an end time or a flat, non-empty array, and t0 is one number.")
    if not is_traced(times, start):
        if not (np.isfinite(times).all() and np.isfinite(start)):
            raise ModelError("times and t0 must be finite.")
        if times.min() < start:
            raise ModelError(
                f"The time {show_number(times.min())} is before the start, t0 = "
                f"{show_number(start)}. Times are absolute, also when a run goes on from .final."
            )
        if times.ndim and (np.diff(times) < 0).any():
            raise ModelError("times must not decrease. Sort them first.")
    if not times.ndim:
        times = array_module(times, start).linspace(start, times, DEFAULT_POINTS)
    if is_traced(start) or start < 0:  # a grid from below may miss 0 by a rounding of its start
        times = array_module(times, start).where(abs(times) < -1e-13 * start, 0.0, times)
    return times, start


def check_inputs(network: Network, t0: Value) -> None:
    for name, value in network.extras.items():
        if isinstance(value, Steps) and not is_traced(value.times, t0) and value.times[0] > t0:
            raise ModelError(
                f"The input {name!r} has no value before t = {show_number(value.times[0])}. "
                f"Give its Steps one at t = {show_number(t0)}."
            )


class Grid(NamedTuple):
    """A network's numbers at each point of a sweep, and perhaps for each chain."""

    axes: dict[str, Value]
    values: Value  # (points, 1 or chains, parameters)
    amounts: Value  # (points, 1 or chains, species)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.axes.values())


def _columns(network: Network, given: Mapping[str, Any] | None, argument: str) -> dict[str, Value]:
    columns = {}
    structure = network.structure
    for name, values in named(given, argument).items():
        if name not in structure.names or name in structure.definitions:
            raise ModelError(
                f"{argument}= names {name!r}, which is not a parameter or species. "
                + suggest(name, (*structure.params, *structure.species))
            )
        if name in network.extras:
            raise ModelError(f"{argument}= cannot vary {name!r}, which is not a plain number.")
        column = as_floats(values, f"The {argument} values of {name!r}")
        if column.ndim != 1 or not column.size:
            raise ModelError(
                f"The {argument} values of {name!r} must be a flat, non-empty array. "
                "For one value, use params= or initial=."
            )
        if not is_traced(column) and np.isnan(column).any():
            raise ModelError(f"The {argument} values of {name!r} include NaN.")
        columns[name] = column
    return columns


def _one_row(numbers: Value) -> Value:
    return _traced_row(numbers) if is_traced(numbers) else numbers[None, None]


_traced_row = jax.jit(lambda numbers: numbers[None, None])  # far quicker under an eager jax.grad


def make_grid(
    network: Network,
    sweep: Mapping[str, Any] | None,
    per_chain: Mapping[str, Any] | None = None,
    n: int = 1,
    labels: Collection[str] = (),
    counts: Mapping[str, Value] | None = None,
) -> Grid:
    """The axes in `labels` set nothing. `counts` are (points or 1, chains or 1), and come first."""
    sweep, own = named(sweep, "sweep"), _columns(network, per_chain, "per_chain")
    active = _columns(network, {x: sweep[x] for x in sweep if x not in labels}, "sweep")
    axes = {**sweep, **active}
    if not (axes or own or counts):
        return Grid({}, _one_row(network.values), _one_row(network.amounts))
    for name, column in own.items():
        if name in active:
            raise ModelError(f"{name!r} is in both sweep= and per_chain=.")
        if len(column) != n:
            raise ModelError(f"per_chain has {len(column)} values of {name!r}, but n is {n}.")
    xp = jax.numpy if is_traced(network, axes, own, counts) else np
    points = math.prod(map(len, axes.values()))
    meshes = xp.meshgrid(*axes.values(), indexing="ij") if axes else ()
    varied = {name: mesh.reshape(points, 1) for name, mesh in zip(axes, meshes, strict=True)}
    varied = {name: varied[name] for name in active}
    varied |= {name: column[None] for name, column in own.items()} | dict(counts or {})
    varied |= network.starting_values(varied)

    def table(names: tuple[str, ...], defaults: Value) -> Value:
        columns = [varied.get(name, default) for name, default in zip(names, defaults, strict=True)]
        shape = np.broadcast_shapes((points, 1), *map(np.shape, columns))
        if not columns:
            return np.zeros((*shape, 0))
        return xp.stack([xp.full(shape, column, float) for column in columns], -1)

    structure = network.structure
    return Grid(
        axes, table(structure.params, network.values), table(structure.species, network.amounts)
    )
