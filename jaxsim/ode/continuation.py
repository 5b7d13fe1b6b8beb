"""Follows a curve F(z) = 0 by pseudo-arclength steps. The last entry of z runs from 0 to 1."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.network.functions import Value, array_module

_LONGEST, _SHORTEST, _MOST_POINTS = 0.04, 1e-9, 20_000


class Point(NamedTuple):
    z: Value
    tangent: Value
    orientation: Value  # changes sign where two curves cross, but not at a fold
    slopes: Value  # dF/dz
    fold: Value = False


def _units(z: Value, floors: Value) -> Value:
    return array_module(z).append(abs(z[:-1]) + floors, 0.25)


def newton(system: Callable, solve: Callable, floors: Value, z: Value, normal: Value) -> Point:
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


class Curve:
    """`corrected(z, normal)` runs `newton`, and gives None if that fails. Lengths are relative to
    each entry's size plus its floor, and `positive` entries end the curve where they reach 0."""

    def __init__(self, corrected: Callable, floors: np.ndarray, positive: np.ndarray) -> None:
        self.corrected, self.floors, self.positive = corrected, floors, np.append(positive, False)

    def units(self, z: np.ndarray) -> np.ndarray:
        return _units(z, self.floors)

    def ahead(self, point: Point, length: float) -> Point | None:
        normal = point.tangent / self.units(point.z) ** 2
        return self.corrected(point.z + length * point.tangent, normal)

    def at_level(
        self, first: np.ndarray, second: np.ndarray, entry: int, level: float
    ) -> Point | None:
        """The point between two on the curve where an entry has a given value."""
        change = second - first
        guess = first + change * (level - first[entry]) / change[entry]
        guess[entry] = level
        return self.corrected(guess, np.sign(change[entry]) * np.eye(len(first))[entry])

    def _fold(self, point: Point, length: float) -> Point:
        low, high, fold = 0.0, length, point
        for _ in range(40):
            middle = self.ahead(point, (low + high) / 2)
            if middle is None:
                break
            before = middle.tangent[-1] * point.tangent[-1] > 0
            low, high = ((low + high) / 2, high) if before else (low, (low + high) / 2)
            fold = middle
        return fold._replace(fold=True)

    def _is_smooth(self, point: Point, new: Point, length: float) -> bool:
        units = self.units(point.z)
        before, after = point.tangent / units, new.tangent / units
        drift = np.linalg.norm((new.z - point.z) / units - length * before)
        return bool(before @ after > 0.99 * np.linalg.norm(after) and drift < 0.1 * length + 1e-8)

    def follow(self, start: Point) -> tuple[list[Point], bool]:
        """The points after `start`, along its tangent, and whether they come back round to it."""
        points, length = [start], _LONGEST / 4
        while len(points) < _MOST_POINTS:
            point = points[-1]
            new = self.ahead(point, length)
            negative = new is not None and (new.z < -1e-9 * self.units(new.z))[self.positive].any()
            if new is None or negative or not self._is_smooth(point, new, length):
                length /= 2
                if length < _SHORTEST:  # an amount reaches 0, or a rate law has a corner
                    return points[1:], False
                continue
            if new.tangent[-1] * point.tangent[-1] < 0 and new.orientation == point.orientation:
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
            units = self.units(start.z)
            was, now = ((x.z - start.z) / units @ (start.tangent / units) for x in (point, new))
            if was < 0 <= now and np.linalg.norm((new.z - start.z) / units) < 1.5 * length:
                return [*points[1:], start], True
            points.append(new)
            if np.any(np.abs(new.z[:-1]) > 1e9 * self.floors):  # off to infinity
                return points[1:], False
            length = min(1.5 * length, _LONGEST)
        raise SimulationError(
            f"A branch of steady states had not ended after {_MOST_POINTS:,} points. "
            "Narrow the range."
        )

    def through(self, z: np.ndarray) -> list[Point]:
        """The whole curve through a point, or nothing if it has no one direction there."""
        start = self.corrected(z, np.eye(len(z))[-1])
        if start is None:
            return []
        onward, closed = self.follow(start)
        reverse = start._replace(tangent=-start.tangent, orientation=-start.orientation)
        return [*([] if closed else self.follow(reverse)[0][::-1]), start, *onward]
