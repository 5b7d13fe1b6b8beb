"""How steady states move with one parameter: branches, folds and their plot."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.network.arguments import check_network, make_grid, with_overrides
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.network.network import Network
from jaxsim.ode.balance import Balance, Totals, is_stable
from jaxsim.ode.continuation import Curve, Point, Stride, step
from jaxsim.ode.equations import Equations, Numbers, numbers_of
from jaxsim.ode.linear import Algebra
from jaxsim.ode.repetition import repeated
from jaxsim.ode.steady import Search, named_state
from jaxsim.results import plots

# Where branches are looked for, as shares of the range: uneven, as round values are often special.
_SEEDS = (0.0, 0.117, 0.243, 0.371, 0.493, 0.619, 0.741, 0.877, 1.0)
_MOST_CORNERS = 16
_WIDTHS = 1.5, 3.0, 0.7  # dashes show stability, so these tell names apart in grey


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """A connected curve of steady states: the parameter's `values`, and the `state` at each."""

    values: np.ndarray
    state: dict[str, np.ndarray]
    stable: np.ndarray

    def __getitem__(self, name: str) -> np.ndarray:
        return self.state[name]

    def __repr__(self) -> str:
        return f"Branch({len(self.values)} points, {self.stable.sum()} stable)"


class Fold(float):
    """The value of the parameter where two steady states meet and vanish, with their `state`."""

    state: dict[str, float]


@dataclasses.dataclass(frozen=True, eq=False)
class Diagram:
    """The steady states along a parameter: their `branches`, and the `folds` where two meet."""

    parameter: str
    branches: list[Branch]
    folds: list[Fold]  # in rising order
    variables: tuple[str, ...]
    logarithmic: bool

    def __repr__(self) -> str:
        folds = ", ".join(f"{fold:.6g}" for fold in self.folds) or "none"
        return f"Diagram({self.parameter}: {len(self.branches)} branch(es), folds: {folds})"

    def plot(self, names: str | Sequence[str] | None = None, ax: Any = None) -> Any:
        """Draws stable states solid, unstable ones dashed and folds as dots. Returns the axes."""
        names = plots.chosen(self.variables[:1], names)
        known = self.branches[0].state if self.branches else names
        for name in names:
            if name not in known:
                raise ModelError(f"There is no {name!r} to plot. {suggest(name, known)}")
        ax, key = plots.axes(ax), {}
        for name, width in zip(names, itertools.cycle(_WIDTHS)):
            (key[name],) = ax.plot([], [], linewidth=width)
            look = {"color": key[name].get_color(), "linewidth": width}
            for branch in self.branches:
                # A fold is itself on the edge, so a stretch is stable if either of its ends is.
                stretches = enumerate(branch.stable[:-1] | branch.stable[1:])
                for stable, run in itertools.groupby(stretches, key=lambda pair: pair[1]):
                    places = [place for place, _ in run]
                    part = slice(places[0], places[-1] + 2)
                    style = "-" if stable else "--"
                    ax.plot(branch.values[part], branch[name][part], style, **look)
            ax.plot(self.folds, [fold.state[name] for fold in self.folds], "o", **look)
        key = key if len(names) > 1 else {}
        for label, style in (("stable", "-"), ("unstable", "--"), ("fold", "o")):
            (key[label],) = ax.plot([], [], style, color="0.3")
        ax.legend(list(key.values()), [plots.literal(label) for label in key], frameon=False)
        ax.set_xlabel(plots.literal(self.parameter))
        ax.set_ylabel(plots.literal(names[0]) if len(names) == 1 else "steady state")
        if self.logarithmic:
            ax.set_xscale("log")
        return ax


def _check_range(network: Network, name: str, limits: Any) -> tuple[float, float]:
    structure = network.structure
    choices = (*structure.params, *structure.species)
    if name not in choices:
        raise ModelError(f"{name!r} is not a parameter or species. {suggest(name, choices)}")
    ends = as_floats(limits, "The range")
    if is_traced(ends) or ends.shape != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ModelError(f"The range of {name!r} must be (low, high), finite and rising.")
    return float(ends[0]), float(ends[1])


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["network", "low", "high"],
    meta_fields=["name", "logarithmic"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class _Range:
    """A network at each share of a parameter's range."""

    network: Network
    name: str
    low: Value
    high: Value
    logarithmic: bool

    def value_at(self, share: Value) -> Value:
        low, high = self.low, self.high
        return low * (high / low) ** share if self.logarithmic else low + (high - low) * share

    def network_at(self, share: Value) -> Network:
        return self.network.with_values({self.name: self.value_at(share)})

    def numbers_at(self, share: Value) -> Numbers:
        return numbers_of(self.network_at(share))


def _system(equations: Equations, z: Value, totals: Totals, along: _Range) -> tuple[Value, Value]:
    """The residual and its slopes. The last entry of `z` is the share of the range."""
    y, share = z[:-1], z[-1]
    residual, slope = jax.jvp(
        lambda share: totals.residual(equations, y, along.numbers_at(share)), (share,), (1.0,)
    )
    jacobian = totals.jacobian(equations, y, along.numbers_at(share))
    return residual, jnp.column_stack([jacobian, slope])


def _step(algebra: Algebra, stride: Stride, shared: tuple) -> tuple:
    floors, totals, along = shared
    system = algebra.prepared(functools.partial(_system, algebra.equations))
    return step(
        lambda z: system(z, totals, along), algebra.solve_any, floors, ~totals.signed, stride
    )


def _lies_on(curve: Curve, path: np.ndarray, z: np.ndarray) -> bool:
    units = curve.units(z)
    distances = np.linalg.norm((path - z) / units, axis=1)
    if distances.min() < 1e-4:
        return True
    sides = np.sign(path[:, -1] - z[-1])
    for i in np.flatnonzero((sides[:-1] != sides[1:]) & (distances[:-1] < 0.2)):
        met = curve.at_level(path[i], path[i + 1], -1, z[-1])
        if met is not None and np.linalg.norm((met.z - z) / units) < 1e-4:
            return True
    return False


def _corners(curve: Curve, path: Point) -> list[int]:
    """The ends at which it stops short, though no amount has run out or off to infinity."""
    sizes = np.abs(path.z[:, :-1]) / curve.floors
    return [
        end
        for end in (0, -1)
        if 0 < path.z[end, -1] < 1
        and not ((sizes[end] < 1e-6) & (sizes.max(0) > 1e-6)).any()
        and sizes[end].max() < 1e9
        and (path.z[0] != path.z[-1]).any()
    ]


def _followed(curve: Curve, seeds: list[np.ndarray], states_at: Callable) -> list[Point]:
    """The curves through the seeds and past their corners, each with a row for each point."""
    curves: list[Point] = []
    corners: list[tuple[np.ndarray, float]] = []  # each with the side that its curve lies on
    seeds = sorted(seeds, key=lambda z: z[-1] in (0, 1))  # the ends may be degenerate
    for z in seeds:
        if any(_lies_on(curve, own.z, z) for own in curves) or len(points := curve.through(z)) < 2:
            continue
        curves.append(path := Point(*map(np.array, zip(*points, strict=True))))
        for end in _corners(curve, path):
            corner, side = path.z[end], np.sign(path.z[-2 if end else 1, -1] - path.z[end, -1])
            met = [own for x, own in corners if np.abs((x - corner) / curve.units(x)).max() < 1e-6]
            path.fold[end] = side in met
            if not met and len(corners) < _MOST_CORNERS:
                corners.append((corner, side))
                for share in np.clip(corner[-1] + np.array([-1e-4, 1e-4]), 0, 1):
                    seeds += states_at(share)
    return curves


def bifurcation(
    network: Network,
    name: str,
    limits: tuple[float, float],
    *,
    params: Mapping[str, Any] | None = None,
    initial: Mapping[str, Any] | None = None,
    starts: int | None = None,
) -> Diagram:
    """Follows the steady states as a parameter, or a starting amount, goes between `limits`.

    Branches are picked up at nine values in the range, so a closed one between two can be missed.
    A positive range of more than two decades is covered evenly in its logarithm.

    >>> len(js.ode.bifurcation(js.models.schlogl(), "k4", (2, 5)).folds)
    2
    """
    network = with_overrides(check_network(network), params, initial)
    low, high = _check_range(network, name, limits)
    along = _Range(network, name, low, high, 0 < 100 * low < high)
    balance = Balance(middle := along.network_at(0.5))
    search, seeds, refusals = Search(balance, starts), [], []
    for share in _SEEDS:
        try:
            seeds += [np.append(y, share) for y, _ in search.run(along.numbers_at(share))]
        except ModelError as error:  # a rate of 0 at an end of the range can leave a continuum
            refusals.append(error)
    if len(refusals) > 2:
        raise refusals[0]
    sizes = np.abs(np.reshape(seeds, (-1, len(balance.signed) + 1))[:, :-1]).max(0, initial=0.0)
    floors = 1e-2 * np.where(sizes > 0, sizes, sizes.max() or 1.0)

    def steps(stride: Stride, count: int) -> tuple:
        row, shared = Stride(*(np.array([x]) for x in stride)), (floors, balance.totals, along)
        found = repeated(_step, balance.equations, row, shared, count)
        return jax.tree.map(lambda x: x[0], found)

    def states_at(share: float) -> list[np.ndarray]:
        with contextlib.suppress(ModelError):
            return [np.append(y, share) for y, _ in search.run(along.numbers_at(share))]
        return []

    curves = _followed(Curve(steps, floors), seeds, states_at)
    branches, folds = [], []
    for zs, _, _, slopes, is_fold in curves:
        values = along.value_at(zs[:, -1])
        grid = make_grid(middle, {name: values})
        numbers = Numbers(grid.amounts[:, 0].T, grid.values[:, 0].T, middle.extras)
        states = named_state(balance, zs[:, :-1].T, numbers)
        stable = is_stable(balance.eigenvalues(slopes[..., :-1])) & ~is_fold
        branches.append(Branch(values, states, stable))
        for place in np.flatnonzero(is_fold):
            folds.append(Fold(values[place]))
            folds[-1].state = {key: float(column[place]) for key, column in states.items()}
    return Diagram(name, branches, sorted(folds), balance.equations.names, along.logarithmic)
