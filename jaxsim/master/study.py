"""One call of a solver: its network, start and sweep, and the points solved one by one."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import numpy as np

from jaxsim.lockstep.unstable import is_tracing
from jaxsim.master.equilibrium import settle
from jaxsim.master.problem import Problem, Settings
from jaxsim.master.starts import Start, Stationary, at_counts, spread, with_counts_behind
from jaxsim.network import Network
from jaxsim.network.arguments import check_network, given_options, make_grid, with_overrides
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.ode import factors
from jaxsim.results.distribution import Distribution, Projection
from jaxsim.results.result import Origin, Sweep

Point = dict[str, Value]  # the answer at one point of a sweep
_PADDING = {"probabilities": 0.0, "potentials": np.nan}  # the fields whose last axis is the states


class Options(TypedDict, total=False):
    """The keyword arguments that all the solvers take."""

    boundary: str
    params: Mapping[str, Any] | None
    initial: Mapping[str, Any] | Distribution | Stationary | None
    sweep: Mapping[str, Any] | None
    max_states: float
    max_work: float
    on_failure: str


class Study:
    def __init__(
        self,
        network: Any,
        options: Mapping[str, Any],
        *traceable: Any,
        t0: Value = None,
        **settings: Any,
    ) -> None:
        self.t0 = np.float64(0) if t0 is None else t0
        given = given_options(options, Options.__annotations__)
        params, initial, sweep = (given.pop(name, None) for name in ("params", "initial", "sweep"))
        self.start = initial if isinstance(initial, Distribution | Stationary) else None
        network = check_network(network)
        if params is not None or initial is not self.start:
            network = with_overrides(network, params, None if self.start else initial)
        network = with_counts_behind(network, initial)
        if isinstance(initial, Distribution):
            sweep = sweep or initial.sweep
        self.network: Network = network
        axes = make_grid(network, sweep).axes
        self.swept = Sweep(tuple(axes), tuple(axes.values()))
        if isinstance(initial, Distribution):
            initial.refuse_repeats(network, self.t0)
            self.rows = initial.as_start(network, self.swept)
        traced = is_tracing() or is_traced(network, axes, self.start, traceable, t0)
        self.settings = Settings(**given, **settings, traced=traced)

    def origin(self, t0: Value, equation: str = "master") -> Origin:
        method = Projection(equation, float(self.settings.tol), self.settings.boundary)
        return Origin(self.network, self.swept, t0, None, method, "xla")

    def _start(self, network: Network, point: Value, settings: Settings, unit: float) -> Start:
        if isinstance(self.start, Distribution):
            states, weights, error = (
                x[0] if len(x) == 1 else array_module(point, x).asarray(x)[point] for x in self.rows
            )
            return spread(states, weights, error, unit)
        if self.start is None:
            return at_counts(network, unit)
        model = self.start.model(network, self.t0)
        own = dataclasses.replace(
            settings, bounds=self.start.bounds or settings.bounds, passage=None
        )
        if not settings.traced and not own.bounds:  # so that the sum of both errors is within tol
            own = dataclasses.replace(own, tol=max(own.tol / 4, min(own.tol, 1e-11)))
        found = settle(Problem(model, own, functools.partial(at_counts, model)))
        counts, live = found.space.counts, found.space.live
        if is_traced(counts):
            return Start(counts, found.probabilities, found.error)
        return spread(counts[:, live].T * unit, found.probabilities[live], found.error, unit)

    def each(self, solve: Callable[[Problem], Point], **changes: Any) -> Point:
        """The answers at all points, with the sweep's axes in front."""
        axes, shape = self.swept.axes, self.swept.shape
        settings = dataclasses.replace(self.settings, **changes) if changes else self.settings

        def at(point: Value) -> Point:
            xp = array_module(point, *axes.values())
            place = xp.unravel_index(point, shape) if shape else ()
            values = {
                name: xp.asarray(axis)[i]
                for (name, axis), i in zip(axes.items(), place, strict=True)
            }
            network = self.network.with_values(values) if values else self.network
            return solve(
                Problem(network, settings, functools.partial(self._start, network, point, settings))
            )

        try:
            if not shape:
                return at(0)
            if settings.traced and not set(axes) & set(self.network.species):
                stacked = jax.lax.map(at, np.arange(math.prod(shape)))
            else:
                stacked = _stacked([at(point) for point in range(math.prod(shape))])
        finally:
            if not settings.traced:
                factors.forget()
        return {name: x.reshape(*shape, *x.shape[1:]) for name, x in stacked.items()}


def _stacked(points: list[Point]) -> Point:
    """Points with fewer states repeat their last, with no probability."""
    xp = array_module(*jax.tree.leaves(points))
    if "states" in points[0]:
        most = max(len(point["states"]) for point in points)
        for point in points:
            short = most - len(point["states"])
            point["states"] = xp.pad(point["states"], [(0, short), (0, 0)], "edge")
            for name in point.keys() & _PADDING.keys():
                widths = [(0, 0)] * (point[name].ndim - 1) + [(0, short)]
                point[name] = xp.pad(point[name], widths, constant_values=_PADDING[name])
    return {name: xp.stack([point[name] for point in points]) for name in points[0]}


def described(problem: Problem, found: Any, values: Value) -> Point:
    """The fields of a Distribution."""
    space, xp = found.space, array_module(found.space.counts)
    inside = space.counts[:, xp.argmax(space.live), None]
    states = xp.where(space.live, space.counts, inside).T * problem.process.unit
    return {
        "states": states,
        "probabilities": found.probabilities,
        "error": found.error,
        "values": values,
    }
