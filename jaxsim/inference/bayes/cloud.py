"""Weighted points that stand for a distribution, and propose the next generation's."""

import dataclasses
import functools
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
    covariance: np.ndarray  # of the points
    width: float  # of a kernel, in their standard deviations

    @classmethod
    def of(
        cls, points: np.ndarray, weights: np.ndarray, width: float, random: np.random.Generator
    ) -> Self:
        centred = points - weights @ points
        covariance = centred.T * weights @ centred
        # With few points a direction can be missed, and would never be tried again.
        missing = (weights**2).sum() ** 2 * np.diag(covariance.diagonal() + 1e-6 * points.var(0))
        covariance += missing + 1e-20 * np.eye(len(covariance))
        return cls(points[resampled(weights, _CENTRES, random)], covariance, width)

    @functools.cached_property
    def factor(self) -> np.ndarray:
        return self.width * np.linalg.cholesky(self.covariance)

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        steps = random.normal(size=(count, len(self.factor))) @ self.factor.T
        steps /= np.sqrt(random.chisquare(TAILS, (count, 1)) / TAILS)
        return random.choice(self.centres, count) + steps

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant."""
        from scipy.spatial.distance import cdist

        own, centres = (np.linalg.solve(self.factor, x.T).T for x in (points, self.centres))
        power = -(TAILS + len(self.factor)) / 2
        kernels = (
            (1 + cdist(block, centres, "sqeuclidean") / TAILS) ** power
            for block in np.array_split(own, len(own) // 2048 + 1)
        )
        return np.log(np.concatenate([kernel.mean(1) for kernel in kernels]))
