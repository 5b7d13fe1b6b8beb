"""A search for a likelihood that is only estimated, and has no gradient.

A cloud of points first drifts to the best of its own (the cross-entropy method). Then a quadratic
is fitted through the estimates about its centre, which averages their noise and gives the errors.
"""

import functools
import itertools
from collections.abc import Iterator

import jax
import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.inference.fitting.hessian import Hessian
from jaxsim.inference.fitting.loss import Loss
from jaxsim.inference.fitting.uncertainty import Optimum, errors
from jaxsim.network.functions import Value

_RADIUS = 1.0  # of the cloud, in standard errors
_NEAR = 0.25  # standard errors from the quadratic's top
_WIDEST = 1.0  # of the cloud in any direction, in the coordinates of the search


class _Probe:
    """Estimates the loss at random points."""

    def __init__(self, loss: Loss, key: Value) -> None:
        self.loss = loss
        self.random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        self.keys: Iterator[Value] = (jax.random.fold_in(key, i) for i in itertools.count())

    def losses(self, points: np.ndarray) -> np.ndarray:
        return np.array([self.loss(point, next(self.keys)).loss for point in points])

    def around(self, centre: np.ndarray, basis: np.ndarray, count: int) -> tuple[Value, Value]:
        half = self.random.normal(size=(count // 2, len(centre))) @ basis.T
        points = self.loss.coordinates.clip(centre + np.concatenate([half, -half]))
        return points, self.losses(points)


def _drifted(probe: _Probe, centre: np.ndarray, rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """Until the better half of the cloud is about equally good."""
    size = len(centre)
    covariance, count = np.eye(size), 16 + 8 * size
    for _ in range(rounds):
        points, losses = probe.around(centre, np.linalg.cholesky(covariance), count)
        order = np.argsort(losses)
        best = points[[i for i in order[: count // 4] if losses[i] < np.inf]]
        if not len(best):
            covariance = np.minimum(1.5 * np.diag(covariance), 9.0) * np.eye(size)
            continue
        # About the old centre, so that a cloud that is still travelling does not shrink.
        covariance = 0.3 * covariance + 0.7 * (best - centre).T @ (best - centre) / len(best)
        covariance += 1e-14 * np.eye(size)
        centre = best.mean(0)
        if losses[order[count // 2]] < losses[order[0]] + 2 + size:
            break
    return centre, np.linalg.cholesky(covariance)


def _quadratic(offsets: np.ndarray, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slope and Hessian at 0. Far points count less, where the loss is no longer quadratic."""
    size = offsets.shape[1]
    upper = np.triu_indices(size)
    design = np.column_stack(
        [np.ones(len(offsets)), offsets, offsets[:, upper[0]] * offsets[:, upper[1]]]
    )
    weights = np.exp(-(offsets**2).sum(1) / (4 * size))
    fitted = np.linalg.lstsq(design * weights[:, None], losses * weights)[0]
    half = np.zeros((size, size))
    half[upper] = fitted[1 + size :]
    return fitted[1 : 1 + size], half + half.T


def _search_from(loss: Loss, start: np.ndarray, key: Value, rounds: int) -> Optimum:
    from scipy.optimize import lsq_linear

    probe, size, held = _Probe(loss, key), len(start), list[int]()
    centre, basis = _drifted(probe, start, rounds)
    points, losses = np.zeros((0, size)), np.zeros(0)
    curvature, calm = Hessian(np.zeros(size), np.eye(size)), 0
    for _ in range(min(rounds, 15)):
        new, found = probe.around(centre, basis, 8 * (size + 1) * (size + 2))
        points, losses = (
            np.vstack([points, new[found < np.inf]]),
            np.append(losses, found[found < np.inf]),
        )
        if np.mean(found < np.inf) < 0.8:  # estimates of 0 would be left out, and bias the rest
            basis, calm = basis * 0.7, 0
            continue
        inverse = np.linalg.inv(basis)
        slope, hessian = _quadratic((points - centre) @ inverse.T, losses)
        curvature = Hessian(*np.linalg.eigh(inverse.T @ hessian @ inverse))
        sizes, turn = np.linalg.eigh(hessian)
        sizes = np.maximum(sizes, 0.25)
        roots, room = np.sqrt(sizes), loss.coordinates.box - centre
        top = lsq_linear((turn * roots).T @ inverse, -slope @ turn / roots, room, "bvls")
        moved = centre + top.x / max(1, np.linalg.norm(inverse @ top.x) / 2)
        moved, held = loss.coordinates.clip(moved), np.flatnonzero(top.active_mask).tolist()
        calm = calm + 1 if abs(slope @ inverse @ (moved - centre)) < _NEAR**2 else 0
        axes, widths, _ = np.linalg.svd(basis @ turn * (_RADIUS / np.sqrt(sizes)))
        centre, basis = moved, axes * np.minimum(widths, _WIDEST)
        if calm == 3:
            break
    estimates = -probe.losses(np.tile(centre, (20, 1)))
    total = np.logaddexp.reduce(estimates) - np.log(len(estimates))
    curvature = functools.reduce(Hessian.without, held, curvature)
    return Optimum(centre, -float(total), errors(curvature), calm == 3, [])


def particle_search(loss: Loss, points: np.ndarray, key: Value, steps: int) -> Optimum:
    """The best of the searches from `points`."""
    likelihood, rounds = loss.likelihood, min(steps, 60)
    keys = jax.random.split(key, len(points))
    ends = [_search_from(loss, *pair, rounds) for pair in zip(points, keys, strict=True)]
    best = min(ends, key=lambda end: end.loss)
    decode = loss.coordinates.decode
    while likelihood.has_bounds and likelihood.evaluate_widening(decode(best.point))[1]:
        best = _search_from(loss, best.point, key, rounds)
    if best.loss == np.inf:
        raise SimulationError(
            "No particle came near the data, at any point tried. Raise particles=, give the data a "
            "noise=, or start from a fit with via='moments'."
        )
    return best._replace(ends=[end.loss for end in ends])
