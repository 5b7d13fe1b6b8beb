"""The equations that a steady state solves: rates of 0, and the start's conserved totals."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network.expression import TIME, Symbol
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input, is_traced
from jaxsim.network.intervals import reads
from jaxsim.network.network import Network
from jaxsim.ode.equations import Equations, Numbers, numbers_of

_STEEPEST = 1e8  # so that the other eigenvalues keep some digits


def _refuse_unsteady(network: Network, equations: Equations) -> None:
    if is_traced(network):
        raise ModelError("Steady states are searched for eagerly, not under jit, vmap or grad.")
    equations.refuse_delays()
    if network.events:
        raise ModelError("A model with events has no steady state. Try net.replace(events=[]).")
    nodes = set(network.structure.nodes(equations.formulas))
    inputs = [name for name, value in network.extras.items() if isinstance(value, Input)]
    numbers = numbers_of(network)
    y = equations.variables(numbers)
    may_vary = equations.opaque or inputs  # without naming t
    if TIME in nodes or (
        may_vary and any(reads(lambda t: equations.rates(t, y, numbers), np.float64(0)))
    ):
        read = [name for name in inputs if Symbol(name) in nodes]
        hint = f" Give the input {read[0]!r} one value with params=." if read else ""
        raise ModelError(f"The rates depend on time, so there is no steady state.{hint}")
    sides = (side for step in equations.steps.values() for side in (step.reactants, step.products))
    counts = [count for side in sides for _, count in side if not isinstance(count, float)]
    if not all(map(network.structure.is_level, counts)):
        raise ModelError("A stoichiometry varies with the state, so conserved totals are unknown.")
    if not equations.names:
        raise ModelError("Nothing in this model changes.")


def _directions(network: Network, equations: Equations) -> np.ndarray:
    """Columns that span every way the variables can move."""
    index, places = network.structure.species_index, equations.places
    matrix = np.zeros((len(places), len(network.reactions)))
    moved = [name for name in places if name in index]
    matrix[: len(moved)] = np.asarray(network.stoichiometry)[[index[name] for name in moved]]
    derivatives, numbers = network.structure.derivatives, numbers_of(network)
    if not derivatives:
        return matrix
    # Rate rules have no stoichiometry: what they conserve shows in their values.
    sizes = np.abs(np.asarray(equations.variables(numbers)))
    spread = np.exp(np.random.default_rng(0).normal(size=(len(places), 4 * len(places))))
    points = np.where(sizes > 0, sizes, sizes.max() or 1.0)[:, None] * spread
    scope, samples = equations.scope(0.0, points, numbers), np.zeros(points.shape)
    for name, rate in derivatives:
        samples[places[name]] = np.nan_to_num(scope.number(rate), posinf=0, neginf=0)
    return np.hstack([matrix, samples])


class Totals(NamedTuple):
    """What compiled code needs of a `Balance`."""

    signed: Value  # whether each variable may be negative
    is_free: Value
    weights: Value  # in the row of each variable that is not free, those of its conserved total

    def residual(self, equations: Equations, y: Value, numbers: Numbers) -> Value:
        lost = self.weights @ (equations.variables(numbers) - y)
        return jnp.where(self.is_free, equations.rates(0.0, y, numbers), lost)

    def jacobian(self, equations: Equations, y: Value, numbers: Numbers) -> Value:
        """At 0 a root has no slope, so there it is taken just above: that decides stability."""
        if equations.needs_sign:
            slopes = equations.jacobian(0.0, jnp.where(y == 0, 1e-30, y), numbers)
            slopes = jnp.where(y == 0, jnp.clip(slopes, -_STEEPEST, _STEEPEST), slopes)
        else:
            slopes = equations.jacobian(0.0, y, numbers)
        return jnp.where(self.is_free[:, None], slopes, -self.weights)


class Balance:
    """Each dependent variable's rate equation gives way to one conserved total."""

    def __init__(self, network: Network) -> None:
        import scipy.linalg

        self.equations = equations = Equations.of(network.structure)
        _refuse_unsteady(network, equations)
        self.signed = np.array([name in network.structure.param_index for name in equations.names])
        directions = _directions(network, equations)
        units = np.abs(directions).max(axis=1, keepdims=True)
        directions = directions / np.where(units > 0, units, 1.0)
        triangle, order = scipy.linalg.qr(directions.T, mode="r", pivoting=True)
        pivots = np.abs(np.diag(triangle))
        rank = int(np.sum(pivots > 1e-10 * pivots[0]))
        self.free, self.tied = order[:rank], order[rank:]
        link = np.linalg.solve(triangle[:rank, :rank], triangle[:rank, rank:]).T
        self.link = (
            np.where(np.abs(link) > 1e-10, link, 0.0) * units[self.tied] / units[self.free].T
        )
        weights = np.eye(len(order))
        weights[np.ix_(self.tied, self.free)] = -self.link
        self.totals = Totals(self.signed, np.isin(np.arange(len(order)), self.free), weights)

    def eigenvalues(self, jacobian: np.ndarray) -> np.ndarray:
        """Of the motion within the conserved totals, the least stable first."""
        rows = np.nan_to_num(jacobian[..., self.free, :], posinf=1e150, neginf=-1e150)
        values = np.linalg.eigvals(rows[..., self.free] + rows[..., self.tied] @ self.link)
        return np.take_along_axis(values, np.argsort(-values.real), -1)


def is_stable(eigenvalues: np.ndarray) -> Value:
    """Whether every small disturbance dies away at a rate that rounding cannot explain."""
    largest = np.abs(eigenvalues).max(-1, initial=0.0, keepdims=True)
    return np.all(eigenvalues.real < -1e-14 * largest, -1)
