"""Finds the steady states of the rate equations, stable or not, from many starts at once."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, abridge
from jaxsim.network.arguments import check_network, with_overrides
from jaxsim.network.functions import Value
from jaxsim.network.network import Network
from jaxsim.ode.balance import Balance, Totals, is_stable
from jaxsim.ode.equations import Numbers, numbers_of
from jaxsim.ode.linear import Algebra, finite
from jaxsim.ode.repetition import repeated

_ITERATIONS = 150
_MOST_SINGULAR = 8  # more distinct states than this with a zero eigenvalue lie on a continuum


class Continuum(ModelError):
    """`found` holds some of the states, each with its eigenvalues."""

    def __init__(self, found: list[tuple[np.ndarray, np.ndarray]]) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        return (
            "The steady states are not isolated: they form a continuum, so where the model "
            "ends up depends on its path. Run it with method=js.ODE() instead."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class SteadyState:
    """`state` has each species, observable and parameter with a derivative, by name."""

    state: dict[str, float]
    stable: bool
    eigenvalues: np.ndarray  # within the conserved totals, the least stable first

    def __getitem__(self, name: str) -> float:
        return self.state[name]

    def __repr__(self) -> str:
        values = abridge(f"{name}={value:.6g}" for name, value in self.state.items())
        return f"SteadyState({values}; {'stable' if self.stable else 'not stable'})"


def named_state(balance: Balance, y: Value, numbers: Numbers) -> dict[str, Value]:
    """The arguments may have an axis of states, last."""
    structure, scope = balance.equations.structure, balance.equations.scope(0.0, y, numbers)
    names = (*structure.species, *balance.equations.names, *dict(structure.observables))
    return {name: np.asarray(scope[name]) + np.zeros(y.shape[1:]) for name in names}


def _alike(first: np.ndarray, second: np.ndarray, tolerance: float) -> Value:
    """Whether two states agree, along the last axis."""
    sizes = np.maximum(np.abs(first), np.abs(second))
    return np.all(np.abs(first - second) <= tolerance * sizes, axis=-1)


def _converged(algebra: Algebra, start: tuple, shared: tuple[Totals, Numbers, Value]) -> tuple:
    """For `repeated`: where a start ends up, the Jacobian there, and whether that is at rest."""
    (y, flows), (totals, numbers, scale) = start, shared

    @algebra.prepared
    def linearised(y: Value, totals: Totals, numbers: Numbers) -> tuple[Value, Value]:
        point = algebra.equations, y, numbers
        return totals.residual(*point), totals.jacobian(*point)

    def judged(y: Value) -> tuple[Value, Value, Value]:
        residual, slopes = linearised(y, totals, numbers)
        terms = jnp.abs(finite(slopes)) @ jnp.abs(y)
        return residual, slopes, jnp.all(jnp.abs(residual) <= 1e-10 * terms)

    def iterate(carry: tuple) -> tuple:
        y, damping, count, _ = carry
        residual, slopes, near = judged(y)
        pace = jnp.max(jnp.abs(finite(slopes)) * totals.is_free[:, None]) + 1e-100
        shift = pace * jnp.maximum(damping * ~near, 1e-30) * totals.is_free
        matrix = shift * np.eye(len(y)) - finite(slopes)
        rows = 1.0 / (jnp.abs(matrix) @ jnp.abs(y) + 1e-200)
        moved = y + algebra.solve_any(rows[:, None] * matrix, rows * residual)[0]
        moved = jnp.where(totals.signed, moved, jnp.maximum(moved, 0.1 * y))
        moved = jnp.where(jnp.all(jnp.isfinite(moved)), moved, y)
        going = jnp.any(jnp.abs(moved - y) > 1e-11 * jnp.abs(y)) | (flows & ~near)
        return moved, 0.6 * damping, count + 1, going & (count < _ITERATIONS)

    def rounded(carry: tuple) -> tuple:
        """An amount that is really 0 only ever comes near it."""
        count, largest = carry[0], jnp.maximum(jnp.max(jnp.abs(y)), scale)
        option = jnp.where(jnp.abs(y) < jnp.array([1e-12, 1e-30, 0.0])[count] * largest, 0.0, y)
        _, slopes, near = judged(option)
        return count + 1, option, slopes, near & (largest < 1e14 * jnp.maximum(scale, 1.0))

    y = jax.lax.while_loop(lambda carry: carry[3], iterate, (y, 1.0 * flows, 0, True))[0]
    first = 0, y, jnp.zeros((len(y), len(y))), False
    return start, jax.lax.while_loop(lambda carry: (carry[0] < 3) & ~carry[3], rounded, first)[1:]


@functools.lru_cache(maxsize=16)
def _factors(count: int, size: int) -> np.ndarray:
    """Of either sign, and over many decades: a row for each start."""
    rng, shape = np.random.default_rng(0), (count, size)
    common, widths = rng.uniform(-1, 1, (2, count, 1))
    decades = 9 * common**3 + 4 * widths * rng.uniform(-1, 1, shape)
    # Starts that share a vector wait for the slowest, so each half is in order of size.
    decades = decades[np.lexsort([decades.max(1), np.arange(count) >= count // 2])]
    return rng.choice([-1, 1], shape) * 10.0**decades


class Search:
    """Newton's method, kept positive. Half the starts first follow the flow, in implicit steps of
    growing length, which finds stable states from much further away."""

    def __init__(self, balance: Balance, starts: int | None = None) -> None:
        self.balance, size = balance, len(balance.signed)
        if starts is not None and not (isinstance(starts, int | np.integer) and starts > 1):
            raise ModelError(f"starts must be a whole number above 1, not {starts!r}.")
        self.count = starts or int(np.clip(2e6 / size**2.5, 4, 512))
        self.flows = np.arange(self.count) >= self.count // 2

    def _scattered(self, start: np.ndarray, scale: float) -> np.ndarray:
        factors = _factors(self.count, len(start))
        points = np.where(start != 0, np.abs(start), scale) * factors
        points = np.where(self.balance.signed, points, np.abs(points))
        points[[0, -1]] = np.where(start != 0, start, 1e-9 * scale)
        return points

    def _between(self, found: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Unstable states lie between the others."""
        pairs = np.array(list(itertools.combinations(found[:30], 2)))
        first, second = pairs[np.arange(self.count) % len(pairs)].transpose(1, 0, 2)
        share = rng.uniform(size=(self.count, 1)) ** rng.choice([1, 4], (self.count, 1))
        share = np.where(rng.uniform(size=share.shape) < 0.5, share, 1 - share)
        return first + share * (second - first)

    def run(self, numbers: Numbers) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each steady state that is found, in rising order, with its eigenvalues."""
        start = np.asarray(self.balance.equations.variables(numbers))
        scale, rng = np.abs(start).max() or np.float64(1), np.random.default_rng(0)
        found: list[np.ndarray] = []
        spectra, singular = [], 0
        points, flows = self._scattered(start, scale), self.flows
        for _ in range(4):
            known = len(found)
            shared = self.balance.totals, numbers, scale
            ends = repeated(_converged, self.balance.equations, (points, flows), shared, 1)
            roots, slopes, new = (x[:, 0] for x in ends)
            new = new & ~_alike(np.reshape(found, (known, 1, len(start))), roots, 1e-6).any(0)
            while new.any():
                y, eigenvalues = roots[new.argmax()], self.balance.eigenvalues(slopes[new.argmax()])
                new &= ~_alike(roots, y, 1e-6)
                sizes = np.abs(eigenvalues)
                # Where states merge, rounding leaves only the first few digits.
                if sizes.size and sizes.min() <= 1e-7 * sizes.max():
                    if found and _alike(np.array(found), y, 1e-3).any():
                        continue
                    singular += sizes.min() <= 1e-13 * sizes.max()
                found.append(y)
                spectra.append(eigenvalues)
            if singular > _MOST_SINGULAR:
                raise Continuum(list(zip(found, spectra, strict=True)))
            if len(found) in (known, 1):
                break
            points, flows = self._between(found, rng), np.zeros(self.count, bool)
        return sorted(zip(found, spectra, strict=True), key=lambda pair: pair[0].tolist())


def steady_states(
    network: Network,
    *,
    params: Mapping[str, Any] | None = None,
    initial: Mapping[str, Any] | None = None,
    starts: int | None = None,
) -> list[SteadyState]:
    """The steady states with no negative amount and the start's conserved totals.

    They are searched for from `starts` points, by default 512 and fewer for a large network, so
    one can be missed. A state with an eigenvalue on the imaginary axis is not called stable.

    >>> steady_states(Network("0 <-> X @ 6, 2"))
    [SteadyState(X=3; stable)]
    """
    network = with_overrides(check_network(network), params, initial)
    balance, numbers = Balance(network), numbers_of(network)
    found = []
    for y, eigenvalues in Search(balance, starts).run(numbers):
        state = {name: float(x) for name, x in named_state(balance, y, numbers).items()}
        found.append(SteadyState(state, bool(is_stable(eigenvalues)), eigenvalues))
    return found
