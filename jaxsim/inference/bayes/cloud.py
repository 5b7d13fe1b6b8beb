"""Weighted points that stand for a distribution, and propose the next generation's."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

TAILS = 6  # degrees of freedom of the kernel, whose tails must outlast the prior's
_CENTRES = 256


def normalised(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def resampled(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """The indices of `count` points of equal weight, by systematic resampling, in random order."""
    places = np.searchsorted(weights.cumsum(), (random.random() + np.arange(count)) / count)
    return random.permutation(np.minimum(places, len(weights) - 1))


def outermost(points: np.ndarray) -> np.ndarray:
    """Those that are lowest or highest in some coordinate."""
    return points[np.union1d(points.argmin(0), points.argmax(0))]


@dataclasses.dataclass(frozen=True)
class Cloud:
    """A mixture of Student's t kernels, one on each centre."""

    centres: np.ndarray
    covariance: np.ndarray  # of the points, each about the middle of its own mode
    width: float  # of a kernel, in their standard deviations
    modes: np.ndarray | None = None  # the number of each centre's, if there are several

    @classmethod
    def of(
        cls,
        points: np.ndarray,
        weights: np.ndarray,
        width: float,
        random: np.random.Generator,
        modes: np.ndarray | None = None,
    ) -> Self:
        centred = points - weights @ points
        for own in () if modes is None else modes == np.unique(modes)[:, None]:
            centred[own] -= np.average(centred[own], 0, weights[own])
        covariance = centred.T * weights @ centred
        # With few points a direction can be missed, and would never be tried again.
        missing = (weights**2).sum() ** 2 * np.diag(covariance.diagonal() + 1e-6 * points.var(0))
        covariance += missing + 1e-20 * np.eye(len(covariance))
        chosen = resampled(weights, _CENTRES, random)
        return cls(points[chosen], covariance, width, None if modes is None else modes[chosen])

    @classmethod
    def joined(cls, clouds: Sequence[Self], random: np.random.Generator) -> Self:
        """Each is a mode."""
        points = np.vstack([cloud.centres for cloud in clouds])
        modes = np.repeat(range(len(clouds)), [len(cloud.centres) for cloud in clouds])
        return cls.of(points, normalised(0.0 * modes), clouds[0].width, random, modes)

    def refitted(self, points: np.ndarray, random: np.random.Generator) -> Self:
        """To points of equal weight, each in the mode of the nearest centre."""
        modes = self.modes
        if modes is not None:
            modes = modes[np.concatenate([gaps.argmin(1) for gaps in self._gaps(points)])]
        return self.of(points, np.full(len(points), 1 / len(points)), self.width, random, modes)

    @functools.cached_property
    def factor(self) -> np.ndarray:
        return self.width * np.linalg.cholesky(self.covariance)

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        steps = random.normal(size=(count, len(self.factor))) @ self.factor.T
        steps /= np.sqrt(random.chisquare(TAILS, (count, 1)) / TAILS)
        return random.choice(self.centres, count) + steps

    def _gaps(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """The squared distances to the centres, in kernel widths, a block of points at a time."""
        from scipy.spatial.distance import cdist

        own, centres = (np.linalg.solve(self.factor, x.T).T for x in (points, self.centres))
        blocks = np.array_split(own, len(own) // 2048 + 1)
        return (cdist(block, centres, "sqeuclidean") for block in blocks)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant."""
        power = -(TAILS + len(self.factor)) / 2
        means = [((1 + gaps / TAILS) ** power).mean(1) for gaps in self._gaps(points)]
        return np.log(np.concatenate(means))
