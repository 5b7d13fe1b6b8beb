"""Looks for other modes of a posterior, such as the one in which two rates have swapped places."""

import itertools

import numpy as np

from jaxsim.inference.bayes.model import BayesModel

_STARTS = 3  # for each corner of a simplex
_MOST_DOUBLE_SWAPS = 400
_EVALUATIONS = 40  # of one ascent, for each corner of its simplex
_HOPELESS = 10.0  # below the level, in each dimension: no breadth makes up for that
_DEPTH = 3.0  # of a valley, in the log-density


def is_beyond_valleys(model: BayesModel, point: np.ndarray, peaks: np.ndarray) -> bool:
    """The ends are evaluated again, since a noisy likelihood's best points are its luckiest."""
    own, *logs = model.log_posterior(np.vstack([point, peaks, (point + peaks) / 2]))
    ends, middles = np.reshape(logs, (2, -1))
    return bool((middles < np.minimum(own, ends) - _DEPTH).all())


def loneliest(peak: np.ndarray, points: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Those that lie farthest from any better one, which are likely to be in other basins."""
    from scipy.spatial.distance import cdist

    best = np.argsort(-logs)[: min(np.isfinite(logs).sum(), len(logs) // 2)]
    points = np.vstack([peak, points[best]])
    scaled = points / (points.std(0) + 1e-300)
    gaps = np.where(np.tri(len(points), k=-1), cdist(scaled, scaled), np.inf).min(1)
    return points[np.argsort(-gaps)[1 : 1 + _STARTS * (len(peak) + 1)]]


def swapped(model: BayesModel, peak: np.ndarray) -> np.ndarray:
    """The best points in which a pair of coordinates, or two pairs, have changed places."""
    pairs = list(itertools.combinations(range(len(peak)), 2))
    twice = [a + b for a, b in itertools.combinations(pairs, 2) if len({*a, *b}) == 4]
    found = np.zeros((0, len(peak)))
    for swaps, most in ((pairs, len(peak)), (twice[:_MOST_DOUBLE_SWAPS], 2)):
        points = np.tile(peak, (len(swaps), 1))
        for point, places in zip(points, swaps, strict=True):
            point[list(places)] = peak[np.reshape(places, (-1, 2))[:, ::-1].ravel()]
        logs = model.log_posterior(points) if swaps else np.zeros(0)
        found = np.vstack([found, points[np.argsort(-logs)[: min(np.isfinite(logs).sum(), most)]]])
    return found


def summits(
    model: BayesModel, starts: np.ndarray, level: float, scale: np.ndarray
) -> list[np.ndarray]:
    """Where ascents from these points end, best first. Each stops at `level`."""
    from scipy.optimize import minimize

    def stop_at_level(intermediate_result: object) -> None:
        if -intermediate_result.fun >= level:  # type: ignore[attr-defined]
            raise StopIteration

    corners = np.vstack([np.zeros(len(scale)), np.diag(scale / 4)])
    limits = {"maxfev": _EVALUATIONS * len(corners), "xatol": np.inf, "fatol": 0.1}
    ascents = [
        minimize(
            lambda point: -model.log_posterior(point[None])[0],
            start,
            method="Nelder-Mead",
            callback=stop_at_level,
            options={"initial_simplex": start + corners, **limits},
        )
        for start in starts
    ]
    ascents.sort(key=lambda ascent: ascent.fun)
    least = level - _HOPELESS * len(scale)
    return [ascent.x for ascent in ascents if -ascent.fun > least or not ascent.success]
