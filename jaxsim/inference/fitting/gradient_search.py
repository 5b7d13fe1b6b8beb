"""From starting points to the best maximum of a likelihood that has a gradient."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.inference.fitting import hessian, optimizers, uncertainty
from jaxsim.inference.fitting.loss import Budget, Loss, Trial, best_of
from jaxsim.inference.fitting.optimizers import CONVERGED, Descent
from jaxsim.inference.fitting.uncertainty import Optimum
from jaxsim.inference.likelihood.failures import explain_failure
from jaxsim.inference.likelihood.likelihood import MOST_WIDENINGS
from jaxsim.inference.likelihood.workload import CHEAP
from jaxsim.network.functions import Value

_FLOOR = 1e-10  # of a row's probability, while the search is still far off
_DECADES, _MOST_PLATEAUS = 15, 4
_OUT_OF_WORK = (
    "The search stopped on its way to ever faster rates, which gained little or passed max_work=. "
    "The data may fix only their ratio, such as a burst size. Fix one of them, or give it limits=."
)


class GradientSearch:
    """Descends within first bounds and with a floor under each row, then takes both away."""

    def __init__(self, loss: Loss, optimizer: Any, steps: int) -> None:
        self.loss, self.optimizer, self.steps = loss, optimizer, steps
        self.likelihood, self.decode = loss.likelihood, loss.coordinates.decode

    def run(self, points: np.ndarray, key: Value) -> Optimum:
        loss, likelihood = self.loss, self.likelihood
        loss.floor = _FLOOR
        ends = [self._from_start(point) for point in points]
        found = min(ends, key=lambda end: end.best.loss)
        found = self._off_plateau(found)
        floored, bare = found.best, self._without_floor(found.best)
        if self._may_be_local(found, bare):
            other = self._descend(Descent(self._best_scattered(points[0], key)))
            found = (
                self._off_plateau(other) if other.best.loss < found.best.loss - CONVERGED else found
            )
        found = self._within_bounds(found)
        if found.best is not floored:
            floored, bare = found.best, self._without_floor(found.best)

        loss.floor, found = 0.0, found._replace(best=bare)
        if not abs(bare.loss - floored.loss) < CONVERGED / 10:
            found = self._within_bounds(self._descend(found))
        if found.best.loss == np.inf:
            raise explain_failure(likelihood, self.decode(floored.point), found.best.found)
        if fault := likelihood.explain_leak(found.best.found):
            raise SimulationError(f"The best fit cannot be trusted. {fault}")
        if found.is_out_of_work:
            warnings.warn(_OUT_OF_WORK, RuntimeWarning, stacklevel=3)
        return self._with_errors(found, [end.best.loss for end in ends])

    def _from_start(self, point: np.ndarray) -> Descent:
        """A law at rest piles up against bounds too tight for the data, and the search then runs
        off to any rate at all. So it starts again in wider ones, which owe nothing to its end."""
        for _ in range(MOST_WIDENINGS):
            found = self._descend(Descent(self.loss(point)))
            pairs = zip(self.likelihood.experiments, found.best.found.terms, strict=False)
            is_piled = any(own.starts_at_rest and terms.leaks.sum() > 1 for own, terms in pairs)
            if not (is_piled and self.likelihood.widen(self.decode(point), found.best.found)):
                break
        return found

    def _descend(self, start: Descent) -> Descent:
        loss = self.loss
        if start.best.loss == np.inf:
            return start
        if self.optimizer is not None:
            return optimizers.by_optax(loss, start, self.steps, self.optimizer)
        # Smoothly varying rates cost in proportion to the fastest, which may be sent to infinity.
        loads = [own.workload for own in self.likelihood.parts]
        if limit := sum(own.problem.settings.max_work for own in loads if own and own.is_smooth):
            most = 0.0 if start.is_out_of_work else limit  # then it goes no faster than it starts
            loss.budget = Budget(most, loss.work(start.best.point), start.best.loss)
        found, loss.budget = optimizers.by_lbfgs(loss, start, self.steps), None
        return found

    def _off_plateau(self, found: Descent) -> Descent:
        """A rate that is far too fast for the data shows no slope, so each is tried by decades."""
        for _ in range(_MOST_PLATEAUS):
            if found.hessian is None or found.is_out_of_work:
                break
            best = best_of(
                [found.best, *(self._by_decades(found.best, *ray) for ray in self._rays(found))]
            )
            if not best.loss < found.best.loss - 1:
                break
            found = self._descend(Descent(best))
        return found

    def _rays(self, found: Descent) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Values, and factors for them: of each that is lost, and along each ridge."""
        assert found.hessian is not None
        coordinates, values = self.loss.coordinates, self.decode(found.best.point)
        groups = uncertainty.errors(found.hessian).groups
        for i in (i for group in groups for i in group):
            is_own = np.arange(len(values)) == i
            size = values[i] if coordinates.is_log[i] else max(abs(values[i]), coordinates.units[i])
            for sign in (1,) if coordinates.is_log[i] else (1, -1):
                first = np.where(is_own, sign * size, values)
                yield from ((first, factor**is_own) for factor in (0.1, 10.0))
        for axis in found.hessian.axes.T[: sum(len(group) > 1 for group in groups)]:
            powers = axis * coordinates.is_log / abs(axis).max()
            yield from ((values, factor**powers) for factor in (0.1, 10.0))

    def _by_decades(self, start: Trial, values: np.ndarray, factors: np.ndarray) -> Trial:
        loss, best, most_work = self.loss, start, max(CHEAP, self.loss.work(start.point))
        for decade in range(1, _DECADES + 1):
            if loss.work(point := loss.coordinates.encode(values * factors**decade)) > most_work:
                break
            if (trial := loss(point)).loss > best.loss + 1:
                break
            best = best_of([best, trial])
        return best

    def _without_floor(self, trial: Trial) -> Trial:
        self.loss.floor = 0.0
        bare, self.loss.floor = self.loss(trial.point), _FLOOR
        return bare

    def _may_be_local(self, found: Descent, bare: Trial) -> bool:
        """Whether to look elsewhere. Where solving is cheap, that is always worth it."""
        best = found.best
        if best.loss == np.inf or (self.optimizer is None and self.likelihood.via != "master"):
            return True
        if found.hessian is None or found.is_out_of_work:
            return False
        is_on_plateau = bool(uncertainty.errors(found.hessian).groups)
        return is_on_plateau or bare.loss > best.loss + 1

    def _best_scattered(self, centre: np.ndarray, key: Value) -> Trial:
        key, size = jax.random.fold_in(key, 1), len(centre)
        points = self.loss.coordinates.scattered(centre, 32 * size, key, 30)
        if self.likelihood.via == "master":  # faster rates can cost a thousand times as much
            works = np.array([self.loss.work(point) for point in points])
            points = points[works <= max(CHEAP, np.sort(works)[4 * size])][: 6 * size]
        return best_of(map(self.loss, points))

    def _within_bounds(self, found: Descent) -> Descent:
        for _ in range(MOST_WIDENINGS):
            point, loss, _, evaluation = found.best
            if loss == np.inf or not self.likelihood.widen(self.decode(point), evaluation):
                break
            found = self._descend(found._replace(best=self.loss(point)))
        return found

    def _with_errors(self, found: Descent, ends: list[float]) -> Optimum:
        loss, likelihood = self.loss, self.likelihood
        rough = found.hessian or hessian.measure(loss, found.best)
        at = optimizers.polished(loss, found.best, rough)
        exact = hessian.measure(loss, at, rough, central=True)
        converged = bool(exact.gain(at.slope) < CONVERGED and (exact.sizes > -1).all())
        errors = uncertainty.errors(exact, uncertainty.sandwich_spread(likelihood, exact))
        if converged and not found.is_out_of_work:
            errors = uncertainty.profiled(loss, at, exact, errors)
        return Optimum(
            at.point, at.loss, errors, converged, ends, uncertainty.widths(loss, at, exact)
        )
