"""The Hessian of the loss, by differences of gradients.

It is in the coordinates of the search, so on the log scale 1 stands for an error of a factor of e.
"""

from typing import NamedTuple

import numpy as np

from jaxsim.inference.fitting.loss import Loss, Trial

_LEAST_TO_STEER_BY = 0.1


class Hessian(NamedTuple):
    """Among the coordinates that no limit holds."""

    sizes: np.ndarray  # eigenvalues, rising
    axes: np.ndarray  # (coordinates, eigenvalues)
    scores: np.ndarray | None = None  # (rows, eigenvalues): each row's gradient along the axes

    @property
    def whitening(self) -> np.ndarray:
        """Columns along which the loss is about half the square of the distance."""
        return self.axes / np.sqrt(np.maximum(np.abs(self.sizes), _LEAST_TO_STEER_BY))

    def spans(self, moving: np.ndarray) -> bool:
        """Whether it is among just these coordinates."""
        return np.array_equal(self.axes.any(1), moving)

    def without(self, index: int) -> "Hessian":
        """With one more coordinate held."""
        kept = np.eye(len(self.axes))[:, self.axes.any(1) & (np.arange(len(self.axes)) != index)]
        sizes, turn = np.linalg.eigh(kept.T @ (self.axes * self.sizes) @ self.axes.T @ kept)
        return Hessian(sizes, kept @ turn)

    def gain(self, slope: np.ndarray) -> float:
        """What a Newton step would take off the loss."""
        return float(((slope @ self.whitening) ** 2).sum() / 2)


def _rows(trial: Trial) -> np.ndarray:
    return np.concatenate([terms.logs.ravel() for terms in trial.found.terms])


def measure(loss: Loss, at: Trial, rough: Hessian | None = None, central: bool = False) -> Hessian:
    """Steps follow the axes of a `rough` Hessian, and are longer where that is flat."""
    moving = ~loss.is_held(at)
    axes, steps = np.eye(len(moving))[:, moving], np.full(moving.sum(), 1e-4)
    if rough is not None and rough.spans(moving):
        axes = rough.axes
        steps = np.clip(0.01 * np.linalg.norm(rough.whitening, axis=0), 1e-7, 3e-4)
    columns, scores = np.zeros((len(steps), len(steps))), np.zeros((len(_rows(at)), len(steps)))
    for i, (axis, step) in enumerate(zip(axes.T, steps, strict=True)):
        ahead = loss(at.point + step * axis)
        behind = loss(at.point - step * axis) if central or ahead.loss == np.inf else at
        ahead, behind = (trial if trial.loss < np.inf else at for trial in (ahead, behind))
        if (apart := (ahead.point - behind.point) @ axis) > 0:
            columns[:, i] = (ahead.slope - behind.slope) @ axes / apart
            scores[:, i] = (_rows(ahead) - _rows(behind)) / apart
    sizes, turn = np.linalg.eigh((columns + columns.T) / 2)
    return Hessian(sizes, axes @ turn, scores @ turn)
