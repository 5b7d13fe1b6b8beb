"""The Hessian by differences of gradients, and the errors that follow from it.

Curvature is in the coordinates of the search, so 1 stands for an error of a factor of e.
"""

from typing import NamedTuple

import numpy as np

from jaxsim.inference.fitting.objective import Objective, Trial

FLAT = 0.01  # a factor of 20,000 along such a direction costs half a unit of log-likelihood
_LEAST_TO_STEER_BY = 0.1
_WIDEST_ERROR = 3.0  # a 95% interval that spans five orders of magnitude says nothing
_LEAST_SHARE = 0.01  # of a flat direction, for a value to count as moving along it


class Curvature(NamedTuple):
    """The Hessian among the coordinates that no limit holds."""

    sizes: np.ndarray  # eigenvalues, rising
    axes: np.ndarray  # (coordinates, eigenvalues)
    scores: np.ndarray | None = None  # (rows, eigenvalues): each row's gradient along the axes

    @property
    def whitening(self) -> np.ndarray:
        """Columns along which the loss is about half the square of the distance."""
        return self.axes / np.sqrt(np.maximum(np.abs(self.sizes), _LEAST_TO_STEER_BY))

    def without(self, index: int) -> "Curvature":
        """With one more coordinate held."""
        kept = np.eye(len(self.axes))[:, self.axes.any(1) & (np.arange(len(self.axes)) != index)]
        sizes, turn = np.linalg.eigh(kept.T @ (self.axes * self.sizes) @ self.axes.T @ kept)
        return Curvature(sizes, kept @ turn)

    def gain(self, slope: np.ndarray) -> float:
        """What a Newton step would take off the loss."""
        return float(((slope @ self.whitening) ** 2).sum() / 2)


def _rows(trial: Trial) -> np.ndarray:
    return np.concatenate([terms.logs.ravel() for terms in trial.found.terms])


def measure(
    objective: Objective, at: Trial, rough: Curvature | None = None, central: bool = False
) -> Curvature:
    """Steps follow the axes of a `rough` Hessian, and are longer where that is flat."""
    free = ~objective.is_held(at)
    axes, steps = np.eye(len(free))[:, free], np.full(free.sum(), 1e-4)
    if rough is not None and np.array_equal(rough.axes.any(1), free):
        axes, steps = (
            rough.axes,
            np.clip(0.01 * np.linalg.norm(rough.whitening, axis=0), 1e-7, 3e-4),
        )
    columns, scores = np.zeros((len(steps), len(steps))), np.zeros((len(_rows(at)), len(steps)))
    for i, (axis, step) in enumerate(zip(axes.T, steps, strict=True)):
        ahead = objective(at.point + step * axis)
        behind = objective(at.point - step * axis) if central or ahead.loss == np.inf else at
        ahead, behind = (trial if trial.loss < np.inf else at for trial in (ahead, behind))
        if (apart := (ahead.point - behind.point) @ axis) > 0:
            columns[:, i] = (ahead.slope - behind.slope) @ axes / apart
            scores[:, i] = (_rows(ahead) - _rows(behind)) / apart
    sizes, turn = np.linalg.eigh((columns + columns.T) / 2)
    return Curvature(sizes, axes @ turn, scores @ turn)


class Errors(NamedTuple):
    covariance: np.ndarray  # of the coordinates; NaN for those held or unidentifiable
    groups: tuple[tuple[int, ...], ...]  # of coordinates that the data cannot tell apart


class Summit(NamedTuple):
    point: np.ndarray
    loss: float
    errors: Errors
    converged: bool


def errors(curvature: Curvature, spread: np.ndarray | None = None) -> Errors:
    """`spread` is the covariance of the gradient along the axes, if that is not the Hessian."""
    sizes, axes, _ = curvature
    is_flat = sizes < max(FLAT, 1e-10 * sizes.max(initial=0))
    inverse = axes * np.where(is_flat, 0.0, 1 / np.where(is_flat, 1.0, sizes))
    covariance = inverse @ (axes.T if spread is None else spread @ inverse.T)
    is_loose = is_flat | (sizes < _WIDEST_ERROR**-2)
    is_lost = np.linalg.norm(axes[:, is_flat], axis=1) > _LEAST_SHARE
    is_lost |= np.diag(covariance) > _WIDEST_ERROR**2
    unknown = is_lost | ~axes.any(1)
    covariance[unknown], covariance[:, unknown] = np.nan, np.nan
    together = np.abs(axes[:, is_loose] @ axes[:, is_loose].T) > _LEAST_SHARE / 2
    together = together & is_lost & is_lost[:, None] | np.diag(is_lost)
    for _ in range(len(together).bit_length()):
        together = together @ together
    groups = dict.fromkeys(tuple(np.flatnonzero(row).tolist()) for row in together[is_lost])
    return Errors(covariance, tuple(groups))
