"""One call of a solver: its network, closure, start and sweep, checked."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.master.frame import spanning
from jaxsim.master.problem import given_limits
from jaxsim.master.starts import Stationary, with_counts_behind
from jaxsim.moments.closures import FORMULAS
from jaxsim.moments.hierarchy import (
    MAX_EQUATIONS,
    check_order,
    check_reactions,
    coordinates,
    directions,
)
from jaxsim.network import Network
from jaxsim.network.arguments import check_network, given_options, make_grid, with_overrides
from jaxsim.network.expression import show_number
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.network.jumps import for_jumps
from jaxsim.ode.method import ODE
from jaxsim.results.distribution import Distribution
from jaxsim.results.moments import Closure
from jaxsim.results.result import Origin, Sweep

CLOSURES = ("maxent", *FORMULAS)


class Options(TypedDict, total=False):
    """The keyword arguments that all the solvers take."""

    params: Mapping[str, Any] | None
    initial: Mapping[str, Any] | Distribution | Stationary | None
    sweep: Mapping[str, Any] | None
    bounds: Mapping[str, tuple[int, int]] | None
    integrator: ODE | None
    max_equations: float
    max_states: float
    on_failure: str


class Study:
    def __init__(self, network: Any, order: Any, closure: Any, options: Mapping[str, Any]) -> None:
        self.options = given = given_options(options, Options.__annotations__)
        params, initial, sweep = (given.get(name) for name in ("params", "initial", "sweep"))
        self.start = initial if isinstance(initial, Distribution | Stationary) else None
        network = check_network(network)
        self.nominal: Network = network
        if params is not None or initial is not self.start:
            network = with_overrides(network, params, None if self.start else initial)
        self.network = network = with_counts_behind(network, initial)
        self.structure = for_jumps(network)
        check_reactions(self.structure)
        self.grid = make_grid(network, sweep or getattr(self.start, "sweep", None))
        self.swept = Sweep(tuple(self.grid.axes), tuple(self.grid.axes.values()))
        self.points = len(self.grid.values)
        self.closure: str | Callable[[Value], Value] = closure
        self._check_options()

        self.moves = directions(self.structure)
        if isinstance(initial, Distribution):
            self.rows = initial.as_start(network, self.swept)[:2]
            self.moves = np.vstack([self.moves, _differences(*self.rows)])
        else:
            _check_amounts(network, self.grid.amounts)
        self.frame = coordinates(self.moves)
        most = self.limit("max_equations", MAX_EQUATIONS)
        self.order = check_order(order, len(self.frame.free), most)
        if closure == "linear_noise" and self.order != 2:
            raise ModelError("The linear noise approximation is of order 2.")

    def _check_options(self) -> None:
        closure, given = self.closure, self.options
        if not callable(closure) and not (isinstance(closure, str) and closure in CLOSURES):
            raise ModelError(f"There is no closure {closure!r}. {suggest(closure, CLOSURES)}")
        for name in sorted({"bounds", "max_states"} & given.keys()) if closure != "maxent" else ():
            if given[name]:
                raise ModelError(f"{name}= goes with closure='maxent', which alone has states.")
        limits = given_limits(self.network.species, given.get("bounds")).T
        pairs = zip(self.network.species, limits.tolist(), strict=True)
        self.bounds = tuple((name, tuple(ends)) for name, ends in pairs if ends[0] >= 0)
        self.on_failure = given.get("on_failure", "raise")
        if self.on_failure not in ("raise", "flag"):
            raise ModelError(f"on_failure must be 'raise' or 'flag', not {self.on_failure!r}.")
        self.integrator = given.get("integrator", ODE())
        if not isinstance(self.integrator, ODE):
            raise ModelError("integrator= takes the settings of js.ODE, as in js.ODE(rtol=1e-6).")

    def limit(self, name: str, default: float) -> float:
        value = self.options.get(name, default)
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
            raise ModelError(f"{name} must be a plain positive number, not {repr(value)[:60]}.")
        return float(value)

    def origin(self, t0: Value) -> Origin:
        name = getattr(self.closure, "__name__", "function")
        method = Closure(self.closure if isinstance(self.closure, str) else name, self.order)
        return Origin(self.network, self.swept, t0, None, method, "xla")

    def columns(self) -> dict[str, Value]:
        """The value of each swept name at each point."""
        axes = self.swept.axes
        meshes = array_module(*axes.values()).meshgrid(*axes.values(), indexing="ij")
        return {name: mesh.ravel() for name, mesh in zip(axes, meshes, strict=True)}

    def shaped(self, tree: Any) -> Any:
        """From a row for each point to the sweep's axes."""

        def one(rows: Value) -> Value:
            rows = rows if is_traced(rows) else np.asarray(rows)
            return rows.reshape((*self.swept.shape, *rows.shape[1:]))

        return jax.tree.map(one, tree)


def _differences(states: Value, weights: Value) -> np.ndarray:
    """Rows that span the ways in which the states of a start differ."""
    if is_traced(states):
        return np.eye(states.shape[-1])
    states = np.asarray(states)
    possible = np.ones(weights.shape, bool) if is_traced(weights) else np.asarray(weights) != 0
    firsts = states[np.arange(len(states)), possible.argmax(1)]
    apart = (states - firsts[:, None])[possible]
    rows = apart[spanning(apart)]
    return np.vstack([rows, -rows])


def _check_amounts(network: Network, amounts: Value) -> None:
    if is_traced(amounts):
        return
    for *place, species in np.argwhere(~(np.isfinite(amounts) & (amounts >= 0)))[:1]:
        raise ModelError(
            f"The initial count of {network.species[species]!r} is "
            f"{show_number(amounts[*place, species])}, but it must be finite, and 0 or more."
        )
