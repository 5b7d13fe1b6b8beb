"""A check of the errors that look small, where others are not.

A gene that is always on has a sharp transcription rate, yet one that flickers fits as well at twice
that. The Hessian cannot see so far, so each such value is moved well away and the rest refitted.
"""

import numpy as np

from jaxsim.inference.fitting.curvature import Curvature, Errors
from jaxsim.inference.fitting.descent import lbfgs_round
from jaxsim.inference.fitting.objective import Objective, Trial

_SHARP, _LOOSE = 0.25, 1.0  # errors, in the coordinates of the search
_AWAY = 6.0  # standard errors, which should cost 18 units of log-likelihood
_PLAUSIBLE = 2.0  # the cost at the edge of a 95% interval
_STEPS = 20


def _can_move(objective: Objective, best: Trial, others: Curvature, shift: np.ndarray) -> bool:
    at, goal = objective(objective.coordinates.clip(best.point + shift)), best.loss + _PLAUSIBLE

    def is_decided(losses: list[float]) -> bool:
        """Gains that are small and shrinking will not close the gap."""
        gains, gap = -np.diff(losses[-3:]), losses[-1] - goal
        return bool(gap < 0 or (len(gains) == 2 and gains[1] < gains[0] < gap / 4))

    if goal < at.loss < np.inf:
        at = lbfgs_round(objective, at, others, _STEPS, is_decided)
    return at.loss < goal


def checked(objective: Objective, best: Trial, curvature: Curvature, found: Errors) -> Errors:
    errors, (low, high) = np.sqrt(np.diag(found.covariance)), objective.coordinates.box
    loose = {*np.flatnonzero(errors > _LOOSE).tolist(), *(i for own in found.groups for i in own)}
    movable = []
    for i in np.flatnonzero(errors < _SHARP).tolist() if loose else ():
        shift = np.where(errors < _LOOSE, _AWAY * found.covariance[i] / errors[i], 0.0)
        ways = [way for way in (shift, -shift) if low[i] < best.point[i] + way[i] < high[i]]
        if any(_can_move(objective, best, curvature.without(i), way) for way in ways):
            movable.append(i)
    if not movable:
        return found
    lost, covariance = sorted([*loose, *movable]), found.covariance.copy()
    covariance[lost], covariance[:, lost] = np.nan, np.nan
    return Errors(covariance, (tuple(lost),))
