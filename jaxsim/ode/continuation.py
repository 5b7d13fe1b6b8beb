"""Follows a curve F(z) = 0 by pseudo-arclength steps. The last entry of z runs from 0 to 1."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.network.functions import Value, array_module

_LONGEST, _SHORTEST, _MOST_POINTS = 0.04, 1e-9, 20_000
_UPRIGHT = 1e-8  # a rise whose sign is rounding, on a branch that goes off to infinity
_STRETCH = 64  # steps in one launch


class Point(NamedTuple):
    z: Value
    tangent: Value
    orientation: Value  # changes sign where two curves cross, but not at a fold
    slopes: Value  # dF/dz
    fold: Value = False


class Stride(NamedTuple):
    """A step to take from `z`."""

    z: Value
    tangent: Value
    length: Value
    is_blind: Value  # else it is halved until it keeps to the curve


def _units(z: Value, floors: Value) -> Value:
    return array_module(z).append(abs(z[:-1]) + floors, 0.25)


def _newton(system: Callable, solve: Callable, floors: Value, z: Value, normal: Value) -> Point:
    """Where the curve meets the plane through `z` with this normal, in JAX.

    `system(z)` gives F and dF/dz. The orientation is 0 if they do not meet nearby.
    """

    def improved(carry: tuple) -> tuple:
        count, (z, *_) = carry[0], carry[2]
        (residual, slopes), units = system(z), _units(z, floors)
        matrix = jnp.vstack([slopes, normal]) * units
        rows = 1 / (jnp.abs(matrix).max(axis=1, keepdims=True) + 1e-300)
        wanted = jnp.column_stack([-rows[:, 0] * jnp.append(residual, 0.0), np.eye(len(z))[-1]])
        solution, orientation = solve(rows * matrix, wanted)
        step, tangent = solution.T
        tangent *= units / jnp.linalg.norm(tangent)
        return count + 1, jnp.abs(step).max(), (z + step * units, tangent, orientation, slopes)

    first = 0, 1.0, (z, z, 0.0, jnp.zeros((len(z) - 1, len(z))))
    _, size, found = jax.lax.while_loop(lambda c: (c[0] < 10) & (c[1] >= 1e-9), improved, first)
    return Point(*found)._replace(orientation=jnp.where(size < 1e-9, found[2], 0.0))


def step(
    system: Callable, solve: Callable, floors: Value, positive: Value, stride: Stride
) -> tuple[Stride, tuple[Point, Value]]:
    """The next stride, and the point that this one reaches, with how far off that is. In JAX."""
    z, tangent, wish, is_blind = stride
    units = _units(z, floors)

    def attempt(carry: tuple) -> tuple:
        length, before = carry[0] / 2, tangent / units
        new = _newton(system, solve, floors, z + length * tangent, before / units)
        after, drift = new.tangent / units, jnp.linalg.norm((new.z - z) / units - length * before)
        is_smooth = (before @ after > 0.99 * jnp.linalg.norm(after)) & (drift < 0.1 * length + 1e-8)
        is_negative = (positive & (new.z < -1e-9 * _units(new.z, floors))[:-1]).any()
        orientation = jnp.where(is_blind | (is_smooth & ~is_negative), new.orientation, 0.0)
        again = (orientation == 0) & ~is_blind & (length >= 2 * _SHORTEST)
        return length, new._replace(orientation=orientation), again

    nowhere = Point(z, tangent, 0.0, jnp.zeros((len(z) - 1, len(z))))
    is_wanted = is_blind | ((wish > 0) & (z[-1] >= 0) & (z[-1] <= 1))
    length, new, _ = jax.lax.while_loop(lambda c: c[2], attempt, (2 * wish, nowhere, is_wanted))
    wish = jnp.where(new.orientation != 0, jnp.minimum(1.5 * length, _LONGEST), 0.0)
    return Stride(new.z, new.tangent, wish, is_blind), (new, length)


class Curve:
    """`steps(stride, count)` gives the points and lengths of that many calls of `step` in a row.
    Lengths are relative to each entry's size plus its floor."""

    def __init__(self, steps: Callable, floors: np.ndarray) -> None:
        self.steps, self.floors = steps, floors

    def units(self, z: np.ndarray) -> np.ndarray:
        return _units(z, self.floors)

    def _ahead(self, z: np.ndarray, tangent: np.ndarray, length: float = 0.0) -> Point | None:
        found = Point(*(x[0] for x in self.steps(Stride(z, tangent, length, True), 1)[0]))
        return found if found.orientation else None

    def _onward(self, start: Point) -> Iterator[tuple[Point, float]]:
        """It ends where an amount reaches 0, or a rate law has a corner."""
        point, length = start, _LONGEST / 4
        while True:
            points, lengths = self.steps(Stride(point.z, point.tangent, length, False), _STRETCH)
            for point, length in zip(map(Point, *points), lengths, strict=True):
                if not point.orientation:
                    return
                yield point, length

    def at_level(
        self, first: np.ndarray, second: np.ndarray, entry: int, level: float
    ) -> Point | None:
        """The point between two on the curve where an entry has a given value."""
        change = second - first
        guess = first + change * (level - first[entry]) / change[entry]
        guess[entry] = level
        return self._ahead(guess, np.sign(change[entry]) * np.eye(len(first))[entry])

    def _fold(self, point: Point, length: float) -> Point:
        from scipy.optimize import brentq

        nearest = [point]

        def rise(distance: float) -> float:
            if (found := self._ahead(point.z, point.tangent, distance)) is None:
                return 0.0
            nearest.append(found)
            return found.tangent[-1]

        with contextlib.suppress(ValueError):  # the fold is at an end, to within rounding
            brentq(rise, 0.0, length, xtol=1e-12 * length, disp=False)
        return min(nearest, key=lambda found: abs(found.tangent[-1]))._replace(fold=True)

    def follow(self, start: Point) -> tuple[list[Point], bool]:
        """The points after `start`, along its tangent, and whether they come back round to it."""
        points, units = [start], self.units(start.z)
        outward, was = start.tangent / units**2, 0.0
        for new, length in self._onward(start):
            point = points[-1]
            rises = point.tangent[-1], new.tangent[-1]
            turns = rises[0] * rises[1] < 0 and abs(rises[0] - rises[1]) > _UPRIGHT
            turns &= max(abs(point.z[-1]), abs(new.z[-1])) > _SHORTEST
            if turns and new.orientation == point.orientation:
                fold = self._fold(point, length)
                if 0 <= fold.z[-1] <= 1:
                    points.append(fold)
                else:
                    new = fold
            if not 0 <= new.z[-1] <= 1:
                edge = float(new.z[-1] > 1)
                end = (
                    None
                    if points[-1].z[-1] == edge
                    else self.at_level(points[-1].z, new.z, -1, edge)
                )
                return points[1:] + ([end] if end else []), False
            now = (new.z - start.z) @ outward
            if was < 0 <= now and np.linalg.norm((new.z - start.z) / units) < 1.5 * length:
                return [*points[1:], start], True
            points.append(new)
            was = now
            if (np.abs(new.z[:-1]) > 1e9 * self.floors).any():  # off to infinity
                break
            if len(points) > _MOST_POINTS:
                raise SimulationError(
                    f"A branch of steady states had not ended after {_MOST_POINTS:,} points. "
                    "Narrow the range."
                )
        return points[1:], False

    def through(self, z: np.ndarray) -> list[Point]:
        """The whole curve through a point, or nothing if it has no one direction there."""
        start = self._ahead(z, np.eye(len(z))[-1])
        if start is None:
            return []
        onward, closed = self.follow(start)
        reverse = start._replace(tangent=-start.tangent, orientation=-start.orientation)
        return [*([] if closed else self.follow(reverse)[0][::-1]), start, *onward]
