"""From starting points to the best maximum of the likelihood."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.inference.fitting import curvature, descent, profiles
from jaxsim.inference.fitting.curvature import Summit
from jaxsim.inference.fitting.descent import Descent
from jaxsim.inference.fitting.diagnosis import explain_failure
from jaxsim.inference.fitting.even_steps import first_steps, more_steps
from jaxsim.inference.fitting.likelihood import MOST_WIDENINGS, Evaluation
from jaxsim.inference.fitting.objective import Objective, Trial
from jaxsim.inference.fitting.surface import by_surface
from jaxsim.network.functions import Value

_FLOOR = 1e-10  # of a row's probability, while the search is still far off
_CHEAP = 3e7  # nanoseconds of one solve
_WALLED = (
    "The search stopped at max_work=, on its way to ever faster rates. The data may fix only their "
    "ratio, such as a burst size. Fix one of them, or give it limits=."
)


def by_estimates(
    objective: Objective, points: np.ndarray, key: Value, steps: int
) -> tuple[Summit, list[float]]:
    likelihood, rounds = objective.likelihood, min(steps, 60)
    keys = jax.random.split(key, len(points))
    summits = [by_surface(objective, *pair, rounds) for pair in zip(points, keys, strict=True)]
    best = min(summits, key=lambda summit: summit.loss)
    while likelihood.cover(objective.coordinates.decode(best.point)):
        best = by_surface(objective, best.point, key, rounds)
    if best.loss == np.inf:
        raise SimulationError(
            "No particle came near the data, at any point tried. Raise particles=, give the data a "
            "noise=, or start from a fit with via='moments'."
        )
    return best, [summit.loss for summit in summits]


class Search:
    """From starting points to the best minimum, with a gradient."""

    def __init__(self, objective: Objective, optimizer: Any, steps: int) -> None:
        self.objective, self.optimizer, self.steps = objective, optimizer, steps
        self.likelihood, self.coordinates = objective.likelihood, objective.coordinates

    def _descend(self, start: Descent) -> Descent:
        if start.best.loss == np.inf:
            return start
        if self.optimizer is not None:
            return descent.by_optimizer(self.objective, start, self.steps, self.optimizer)
        # Even steps cost in proportion to the fastest rate, which a fit may send to infinity.
        limits = [
            own.surveyor.max_work for own in self.likelihood.parts if own.surveyor and own.steps
        ]
        if limits:
            most = max(sum(limits), 1.1 * self._work(start.best.point))
            self.objective.is_too_dear = lambda point: self._work(point) > most
        self.objective.refusals = 0
        found = descent.by_lbfgs(self.objective, start, self.steps)
        self.objective.is_too_dear = lambda point: False
        return found

    def _work(self, point: np.ndarray) -> float:
        values, parts = self.coordinates.decode(point), self.likelihood.parts
        return sum(
            own.surveyor.work(own.master, values) for own in parts if own.surveyor and own.master
        )

    def _scouted(self, centre: np.ndarray, key: Value) -> Trial:
        """The best of many points about a start, which may lie on a plateau or in a side valley."""
        key, size = jax.random.fold_in(key, 1), len(centre)
        points: Any = self.coordinates.scattered(centre, 32 * size, key, 30)
        if self.likelihood.via == "master":  # faster rates can cost a thousand times as much
            works = np.array([self._work(point) for point in points])
            is_cheap = works <= max(_CHEAP, np.sort(works)[4 * size])
            points = points[is_cheap][: 6 * size]
        return min(map(self.objective, points), key=lambda trial: trial.loss)

    def _is_doubtful(self, found: Descent) -> bool:
        """Where solving is cheap, every result is."""
        if found.best.loss == np.inf or (
            self.optimizer is None and self.likelihood.via != "master"
        ):
            return True
        if found.curvature is None or self.objective.is_walled:
            return False
        is_floored = self._bare(found.best).loss > found.best.loss + 1
        return is_floored or bool(curvature.errors(found.curvature).groups)

    def _bare(self, trial: Trial) -> Trial:
        floor, self.objective.floor = self.objective.floor, 0.0
        try:
            return self.objective(trial.point)
        finally:
            self.objective.floor = floor

    def _within_bounds(self, found: Descent) -> Descent:
        for _ in range(MOST_WIDENINGS):
            values = self.coordinates.decode(found.best.point)
            if found.best.loss == np.inf or not self.likelihood.widen(values, found.best.found):
                break
            found = self._again(found)
        return found

    def _again(self, found: Descent) -> Descent:
        """After the likelihood has changed."""
        return self._descend(found._replace(best=self.objective(found.best.point)))

    def _adaptive(self, point: np.ndarray) -> Evaluation:
        parts = self.likelihood.parts
        steps = [part.steps for part in parts]
        for part in parts:
            part.set_steps(None)
        found = self.likelihood.evaluate(self.coordinates.decode(point))
        for part, own in zip(parts, steps, strict=True):
            part.set_steps(own)
        return found

    def _with_enough_steps(self, found: Descent) -> Descent:
        """Errors in the rows' logs move the maximum by at most half the sum of their squares."""
        parts = self.likelihood.parts
        while any(part.steps for part in parts):
            exact, before = self._adaptive(found.best.point), [part.steps for part in parts]
            for part, ours, theirs in zip(parts, found.best.found.terms, exact.terms, strict=True):
                experiment = part.placed.experiment
                with np.errstate(invalid="ignore"):
                    squares = (experiment.rows.weights * (ours.logs - theirs.logs) ** 2).sum()
                if part.steps and not (excess := squares / 2 / descent.CONVERGED) <= 1:
                    part.set_steps(more_steps(experiment, part.steps, excess))
            if before == [part.steps for part in parts]:
                break
            found = self._within_bounds(self._again(found))
        return found

    def best(self, points: np.ndarray, key: Value) -> tuple[Summit, list[float]]:
        """The best minimum, and the loss at which each search ended."""
        objective, likelihood = self.objective, self.likelihood
        for part in likelihood.parts:
            if part.surveyor:
                part.set_steps(
                    first_steps(part.surveyor.problem_as_given(), part.placed.experiment)
                )
        objective.floor = _FLOOR
        ends = [self._descend(Descent(objective(point))) for point in points]
        found = min(ends, key=lambda end: end.best.loss)
        if self._is_doubtful(found):
            other = self._descend(Descent(self._scouted(points[0], key)))
            found = other if other.best.loss < found.best.loss - descent.CONVERGED else found
        found = self._within_bounds(found)
        soft, objective.floor = found.best, 0.0
        found = found._replace(best=objective(soft.point))
        if not abs(found.best.loss - soft.loss) < descent.CONVERGED / 10:
            found = self._within_bounds(self._descend(found))
        found = self._with_enough_steps(found)
        if found.best.loss == np.inf:
            raise explain_failure(likelihood, self.coordinates.decode(soft.point), found.best.found)
        if fault := likelihood.leak_fault(found.best.found):
            raise SimulationError(f"The best fit cannot be trusted. {fault}")
        if objective.is_walled:
            warnings.warn(_WALLED, RuntimeWarning, stacklevel=3)
        return self._summit(found), [end.best.loss for end in ends]

    def _summit(self, found: Descent) -> Summit:
        objective, at = self.objective, found.best
        rough = found.curvature or curvature.measure(objective, at)
        at = descent.polished(objective, at, rough)
        exact = curvature.measure(objective, at, rough, central=True)
        converged = exact.gain(at.slope) < descent.CONVERGED and (exact.sizes > -1).all()
        errors = curvature.errors(exact, self._spread(exact))
        if converged and not objective.is_walled:
            errors = profiles.checked(objective, at, exact, errors)
        is_even = any(part.steps for part in self.likelihood.parts)
        loss = -float(self._adaptive(at.point).total) if is_even else at.loss
        return Summit(at.point, loss, errors, bool(converged))

    def _spread(self, exact: curvature.Curvature) -> np.ndarray | None:
        """The sandwich allows for cells that do not follow the law assumed for them."""
        experiments = [part.placed.experiment for part in self.likelihood.parts]
        weights = np.concatenate([own.rows.weights.ravel() for own in experiments])
        if self.likelihood.via == "master" or any(own.followed for own in experiments):
            return None
        if exact.scores is None or weights.sum() < 10 * len(exact.sizes):
            return None
        return exact.scores.T * weights @ exact.scores
