"""Looks for other modes of a posterior, such as the one in which two rates have swapped places."""

import itertools

import numpy as np

from jaxsim.inference.bayes.model import BayesModel

_STARTS = 6
_EVALUATIONS = 40  # of one ascent, for each corner of its simplex
_HOPELESS = 10.0  # below the level, in each dimension: no breadth makes up for that
_DEPTH = 3.0  # of a valley, in the log-density


def is_beyond_valleys(model: BayesModel, point: np.ndarray, peaks: np.ndarray) -> bool:
    """The ends are evaluated again, since a noisy likelihood's best points are its luckiest."""
    own, *logs = model.log_posterior(np.vstack([point, peaks, (point + peaks) / 2]))
    ends, middles = np.reshape(logs, (2, -1))
    return bool((middles < np.minimum(own, ends) - _DEPTH).all())


def _loneliest(points: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Those that lie farthest from any better one, which are likely to be in other basins."""
    from scipy.spatial.distance import cdist

    points = points[np.argsort(-logs)]
    scaled = points / (points.std(0) + 1e-300)
    gaps = np.where(np.tri(len(points), k=-1), cdist(scaled, scaled), np.inf).min(1)
    return points[np.argsort(-gaps)[1 : _STARTS + 1]]


def _best_swap(model: BayesModel, peak: np.ndarray) -> np.ndarray:
    """No point, or the best one in which two coordinates have changed places."""
    pairs = list(itertools.combinations(range(len(peak)), 2))
    swaps = np.tile(peak, (len(pairs), 1))
    for swap, (i, j) in zip(swaps, pairs, strict=True):
        swap[[i, j]] = peak[[j, i]]
    logs = model.log_posterior(swaps)
    return swaps[np.argsort(-logs)[: int((logs > -np.inf).any())]]


def summits(
    model: BayesModel, peak: np.ndarray, level: float, points: np.ndarray, logs: np.ndarray
) -> list[np.ndarray]:
    """Where ascents end that start far from `peak`, best first. Each stops at its `level`."""
    from scipy.optimize import minimize

    def stop_at_level(intermediate_result: object) -> None:
        if -intermediate_result.fun >= level:  # type: ignore[attr-defined]
            raise StopIteration

    is_good = (logs >= np.median(logs)) & (logs > -np.inf)
    points, logs = np.vstack([peak, points[is_good]]), np.append(np.inf, logs[is_good])
    corners = np.vstack([np.zeros(len(peak)), np.diag(points.std(0) / 4)])
    limits = {"maxfev": _EVALUATIONS * len(corners), "xatol": np.inf, "fatol": 0.1}
    ascents = [
        minimize(
            lambda point: -model.log_posterior(point[None])[0],
            start,
            method="Nelder-Mead",
            callback=stop_at_level,
            options={"initial_simplex": start + corners, **limits},
        )
        for start in np.vstack([_best_swap(model, peak), _loneliest(points, logs)])
    ]
    ascents.sort(key=lambda ascent: ascent.fun)
    least = level - _HOPELESS * len(peak)
    return [ascent.x for ascent in ascents if -ascent.fun > least or not ascent.success]
