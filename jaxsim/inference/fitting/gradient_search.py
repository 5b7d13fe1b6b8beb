"""From starting points to the best maximum of a likelihood that has a gradient."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.inference.fitting import hessian, optimizers, time_steps, uncertainty
from jaxsim.inference.fitting.loss import Loss, Trial, best_of
from jaxsim.inference.fitting.optimizers import CONVERGED, Descent
from jaxsim.inference.fitting.uncertainty import Optimum
from jaxsim.inference.likelihood.failures import explain_failure
from jaxsim.inference.likelihood.likelihood import MOST_WIDENINGS
from jaxsim.network.functions import Value

_FLOOR = 1e-10  # of a row's probability, while the search is still far off
_CHEAP = 3e7  # nanoseconds of one solve
_OUT_OF_WORK = (
    "The search stopped at max_work=, on its way to ever faster rates. The data may fix only their "
    "ratio, such as a burst size. Fix one of them, or give it limits=."
)


class GradientSearch:
    """Descends on a loss that is cheap and forgiving, and then makes that loss the true one."""

    def __init__(self, loss: Loss, optimizer: Any, steps: int) -> None:
        self.loss, self.optimizer, self.steps = loss, optimizer, steps
        self.likelihood, self.decode = loss.likelihood, loss.coordinates.decode

    def run(self, points: np.ndarray, key: Value) -> Optimum:
        loss, likelihood = self.loss, self.likelihood
        time_steps.begin(likelihood)
        loss.floor = _FLOOR
        ends = [self._descend(Descent(loss(point))) for point in points]
        found = min(ends, key=lambda end: end.best.loss)
        if self._may_be_local(found):
            other = self._descend(Descent(self._best_scattered(points[0], key)))
            found = other if other.best.loss < found.best.loss - CONVERGED else found
        found = self._within_bounds(found)

        floored, loss.floor = found.best, 0.0
        found = found._replace(best=loss(floored.point))
        if not abs(found.best.loss - floored.loss) < CONVERGED / 10:
            found = self._within_bounds(self._descend(found))
        while time_steps.refine(likelihood, self.decode(found.best.point), found.best.found):
            found = self._within_bounds(self._again(found))

        if found.best.loss == np.inf:
            raise explain_failure(likelihood, self.decode(floored.point), found.best.found)
        if fault := likelihood.explain_leak(found.best.found):
            raise SimulationError(f"The best fit cannot be trusted. {fault}")
        if loss.is_out_of_work:
            warnings.warn(_OUT_OF_WORK, RuntimeWarning, stacklevel=3)
        return self._with_errors(found, [end.best.loss for end in ends])

    def _descend(self, start: Descent) -> Descent:
        loss = self.loss
        if start.best.loss == np.inf:
            return start
        if self.optimizer is not None:
            return optimizers.by_optax(loss, start, self.steps, self.optimizer)
        if (limit := time_steps.most_work(self.likelihood)) is not None:
            loss.most_work, loss.refusals = max(limit, 1.1 * loss.work(start.best.point)), 0
        found, loss.most_work = optimizers.by_lbfgs(loss, start, self.steps), np.inf
        return found

    def _again(self, found: Descent) -> Descent:
        """After the likelihood has changed."""
        return self._descend(found._replace(best=self.loss(found.best.point)))

    def _may_be_local(self, found: Descent) -> bool:
        """Whether to look elsewhere. Where solving is cheap, that is always worth it."""
        loss, best = self.loss, found.best
        if best.loss == np.inf or (self.optimizer is None and self.likelihood.via != "master"):
            return True
        if found.hessian is None or loss.is_out_of_work:
            return False
        if uncertainty.errors(found.hessian).groups:  # it may be a plateau
            return True
        loss.floor = 0.0
        leans_on_floor, loss.floor = loss(best.point).loss > best.loss + 1, _FLOOR
        return leans_on_floor

    def _best_scattered(self, centre: np.ndarray, key: Value) -> Trial:
        key, size = jax.random.fold_in(key, 1), len(centre)
        points = self.loss.coordinates.scattered(centre, 32 * size, key, 30)
        if self.likelihood.via == "master":  # faster rates can cost a thousand times as much
            works = np.array([self.loss.work(point) for point in points])
            points = points[works <= max(_CHEAP, np.sort(works)[4 * size])][: 6 * size]
        return best_of(map(self.loss, points))

    def _within_bounds(self, found: Descent) -> Descent:
        for _ in range(MOST_WIDENINGS):
            point, loss, _, evaluation = found.best
            if loss == np.inf or not self.likelihood.widen(self.decode(point), evaluation):
                break
            found = self._again(found)
        return found

    def _with_errors(self, found: Descent, ends: list[float]) -> Optimum:
        loss, likelihood = self.loss, self.likelihood
        rough = found.hessian or hessian.measure(loss, found.best)
        at = optimizers.polished(loss, found.best, rough)
        exact = hessian.measure(loss, at, rough, central=True)
        converged = bool(exact.gain(at.slope) < CONVERGED and (exact.sizes > -1).all())
        errors = uncertainty.errors(exact, uncertainty.sandwich_spread(likelihood, exact))
        if converged and not loss.is_out_of_work:
            errors = uncertainty.profiled(loss, at, exact, errors)
        total = time_steps.adaptive(likelihood, self.decode(at.point), at.found).total
        return Optimum(at.point, -float(total), errors, converged, ends)
