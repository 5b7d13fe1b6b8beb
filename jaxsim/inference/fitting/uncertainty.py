"""Standard errors at a maximum, and the values that the data do not determine."""

from typing import NamedTuple

import numpy as np

from jaxsim.inference.fitting.hessian import Hessian
from jaxsim.inference.fitting.loss import Loss, Trial
from jaxsim.inference.fitting.optimizers import lbfgs_round
from jaxsim.inference.likelihood.likelihood import Likelihood

_FLAT = 0.01  # a factor of 20,000 along such a direction costs half a unit of log-likelihood
_WIDEST_ERROR = 3.0  # a 95% interval that spans five orders of magnitude says nothing
_LEAST_SHARE = 0.01  # of a flat direction, for a value to count as moving along it
_SHARP, _LOOSE = 0.25, 1.0  # errors, in the coordinates of the search
_AWAY = 6.0  # standard errors, which should cost 18 units of log-likelihood
_PLAUSIBLE = 2.0  # the cost at the edge of a 95% interval
_REFITTING_STEPS = 20


class Errors(NamedTuple):
    covariance: np.ndarray  # of the coordinates; NaN for those held or unidentifiable
    groups: tuple[tuple[int, ...], ...]  # of coordinates that the data cannot tell apart


class Optimum(NamedTuple):
    """What a search returns."""

    point: np.ndarray
    loss: float
    errors: Errors
    converged: bool
    ends: list[float]  # the loss at which the search from each start ended
    widths: np.ndarray | None = None  # see `widths`


def _is_flat(hessian: Hessian) -> np.ndarray:
    """An axis is lost in the rounding of those coordinates that it is made of."""
    sizes, shares = hessian.sizes, hessian.axes**2
    rounding = 1e-10 * (shares @ abs(sizes)) @ shares + 1e-15 * sizes.max(initial=0)
    return sizes < np.maximum(_FLAT, rounding)


def widths(loss: Loss, best: Trial, hessian: Hessian) -> np.ndarray:
    """The errors of the coordinates whose units are guesses, or NaN.

    In too small a unit an axis looks flat, so one such error is tried to see that it is real.
    """
    is_guess = loss.coordinates.is_guess
    kept = ~_is_flat(hessian) | ((hessian.axes[is_guess] ** 2).sum(0) > 0.5) & (hessian.sizes > 0)
    covariance = hessian.axes[:, kept] / hessian.sizes[kept] @ hessian.axes[:, kept].T
    found = np.where(is_guess & (np.diag(covariance) > 0), np.sqrt(np.diag(covariance)), np.nan)
    for i in np.flatnonzero(found > np.maximum(abs(best.point), _WIDEST_ERROR / 2)):
        points = (best.point + way * covariance[i] / found[i] for way in (1, -1))
        costs = [loss(x).loss - best.loss for x in points if (x == loss.coordinates.clip(x)).all()]
        found[i] *= 1.0 if costs and all(0.2 < cost < 1.0 for cost in costs) else np.nan
    return found


def errors(hessian: Hessian, spread: np.ndarray | None = None) -> Errors:
    """`spread` is the covariance of the gradient along the axes, if that is not the Hessian."""
    sizes, axes, _ = hessian
    is_flat = _is_flat(hessian)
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


def sandwich_spread(likelihood: Likelihood, hessian: Hessian) -> np.ndarray | None:
    """For cells that may not follow the law assumed for them, if there are enough to tell."""
    if likelihood.via == "master" or any(table.followed for table in likelihood.tables):
        return None
    weights = np.concatenate([own.rows.weights.ravel() for own in likelihood.experiments])
    if hessian.scores is None or weights.sum() < 10 * len(hessian.sizes):
        return None
    return hessian.scores.T * weights @ hessian.scores


def profiled(loss: Loss, best: Trial, hessian: Hessian, found: Errors) -> Errors:
    """Checks the errors that look small, where others are not.

    A gene that is always on has a sharp transcription rate, yet one that flickers fits as well at
    twice that. The Hessian cannot see so far, so each such value is moved and the rest refitted.
    """
    sizes, (low, high) = np.sqrt(np.diag(found.covariance)), loss.coordinates.box
    loose = {*np.flatnonzero(sizes > _LOOSE).tolist(), *(i for own in found.groups for i in own)}
    movable = []
    for i in np.flatnonzero(sizes < _SHARP).tolist() if loose else ():
        shift = np.where(sizes < _LOOSE, _AWAY * found.covariance[i] / sizes[i], 0.0)
        ways = [way for way in (shift, -shift) if low[i] < best.point[i] + way[i] < high[i]]
        if any(_still_fits(loss, best, hessian.without(i), way) for way in ways):
            movable.append(i)
    if not movable:
        return found
    lost, covariance = sorted([*loose, *movable]), found.covariance.copy()
    covariance[lost], covariance[:, lost] = np.nan, np.nan
    return Errors(covariance, (tuple(lost),))


def _still_fits(loss: Loss, best: Trial, others: Hessian, shift: np.ndarray) -> bool:
    at, goal = loss.within_limits(best.point + shift), best.loss + _PLAUSIBLE

    def is_decided(losses: list[float]) -> bool:
        """Gains that are small and shrinking will not close the gap."""
        gains, gap = -np.diff(losses[-3:]), losses[-1] - goal
        return bool(gap < 0 or (len(gains) == 2 and gains[1] < gains[0] < gap / 4))

    if goal < at.loss < np.inf:
        at = lbfgs_round(loss, at, others, _REFITTING_STEPS, is_decided)
    return at.loss < goal
