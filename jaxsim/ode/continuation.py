"""Follows a curve F(z) = 0 by pseudo-arclength steps. The last entry of z runs from 0 to 1."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsim.errors import SimulationError

_LONGEST, _SHORTEST, _MOST_POINTS = 0.04, 1e-9, 20_000


class Point(NamedTuple):
    z: np.ndarray
    tangent: np.ndarray
    orientation: float  # changes sign where two curves cross, but not at a fold
    fold: bool = False


class Curve:
    """`system(z)` gives F and dF/dz. Lengths are relative to each entry's size plus its `floor`,
    and entries that are `positive` end the curve where they reach 0."""

    def __init__(self, system: Callable, floors: np.ndarray, positive: np.ndarray) -> None:
        self.system, self.floors, self.positive = system, floors, np.append(positive, False)

    def units(self, z: np.ndarray) -> np.ndarray:
        return np.append(np.abs(z[:-1]) + self.floors, 0.25)

    def _bordered(self, z: np.ndarray, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The system in relative units, with a last row that keeps steps at right angles."""
        residual, slopes = map(np.asarray, self.system(z))
        matrix = np.vstack([slopes, normal]) * self.units(z)
        rows = np.abs(matrix).max(axis=1) + 1e-300
        return matrix / rows[:, None], np.append(residual, 0.0) / rows

    def corrected(self, z: np.ndarray, normal: np.ndarray) -> Point | None:
        """Where the curve meets the plane through `z` with this normal, if it does nearby."""
        for _ in range(10):
            matrix, residual = self._bordered(z, normal)
            orientation = np.linalg.slogdet(matrix)[0] if np.isfinite(matrix).all() else 0
            if not orientation or not np.isfinite(residual).all():
                return None
            step, tangent = np.linalg.solve(matrix, np.stack([-residual, np.eye(len(z))[-1]], 1)).T
            units = self.units(z)
            z = z + step * units
            if np.abs(step).max() < 1e-9:
                return Point(z, tangent / np.linalg.norm(tangent) * units, orientation)
        return None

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
        reverse = Point(start.z, -start.tangent, -start.orientation)
        return [*([] if closed else self.follow(reverse)[0][::-1]), start, *onward]
