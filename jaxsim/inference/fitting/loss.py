"""What a fit minimises, and the bar that shows it doing so."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsim.ensemble.progress import PATIENCE_SECONDS, shows_bar
from jaxsim.inference.fitting.coordinates import Coordinates
from jaxsim.inference.likelihood.likelihood import Evaluation, Likelihood

Report = Callable[[float], None]
_NOTICEABLE = 5e6  # work, at which a gradient with smoothly varying rates takes about 0.1 s
_WORTH_A_DOUBLING = 0.05  # of log-likelihood


class Trial(NamedTuple):
    point: np.ndarray  # in the coordinates of the search
    loss: float  # inf if the point failed
    slope: np.ndarray
    found: Evaluation


class Budget:
    """Stops a descent towards ever faster rates, which cost ever more and gain ever less."""

    def __init__(self, most: float, work: float, loss: float) -> None:
        self.most, self.refusals = max(most, 1.1 * work), 0
        self.work, self.loss = work, loss  # when the work last doubled

    def allows(self, work: float) -> bool:
        self.refusals += work > self.most
        return not work > self.most

    def note(self, work: float, loss: float) -> None:
        if work > 2 * self.work and loss < self.loss:
            if work > _NOTICEABLE and self.loss - loss < _WORTH_A_DOUBLING:
                self.most = 1.1 * work
            self.work, self.loss = work, loss

    @property
    def is_spent(self) -> bool:
        return self.refusals >= 2


class Loss:
    """Minus the log-likelihood and its slope, at any coordinates."""

    def __init__(self, likelihood: Likelihood, coordinates: Coordinates, report: Report) -> None:
        self.likelihood, self.coordinates, self.report = likelihood, coordinates, report
        self.evaluations = 0
        self.floor = 0.0  # see `Route.terms`
        self.budget: Budget | None = None  # during a descent that needs one

    def __call__(self, point: np.ndarray, key: Any = None) -> Trial:
        """With a `key`, it is an estimate and has no slope."""
        if self.budget and not self.budget.allows(work := self.work(point)):
            return Trial(point, np.inf, 0 * point, Evaluation(-np.inf, ()))
        values, is_smooth = self.coordinates.decode(point), key is None
        found = self.likelihood.evaluate(values, key, self.floor, gradient=is_smooth)
        slope = -found.gradient * self.coordinates.slopes(point) if is_smooth else 0 * point
        is_sound = np.isfinite(found.total) and np.isfinite(slope).all()
        self.evaluations += 1
        self.report(float(found.total))
        loss = -float(found.total) if is_sound else np.inf
        if self.budget:
            self.budget.note(work, loss)
        return Trial(point, loss, slope, found)

    def within_limits(self, point: np.ndarray) -> Trial:
        """At the nearest point that the limits allow."""
        return self(self.coordinates.clip(point))

    def is_held(self, trial: Trial) -> np.ndarray:
        """Which coordinates are pressed against a limit."""
        low, high = self.coordinates.box
        return (trial.point <= low) & (trial.slope > 0) | (trial.point >= high) & (trial.slope < 0)

    def work(self, point: np.ndarray) -> float:
        """About how many nanoseconds the master equation takes there."""
        values, loads = (
            self.coordinates.decode(point),
            (own.workload for own in self.likelihood.parts),
        )
        works = ((own.is_smooth, own.at(values)) for own in loads if own)
        return sum(work.uniformization if is_smooth else work.least for is_smooth, work in works)

    @property
    def is_out_of_work(self) -> bool:
        return self.budget is not None and self.budget.is_spent


def best_of(trials: Iterable[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.loss)


@contextlib.contextmanager
def reporting(wanted: bool | None) -> Iterator[Report]:
    """A search has no known length, so the bar counts evaluations and shows the best so far."""
    if not shows_bar(wanted):
        yield lambda _: None
        return
    from tqdm import tqdm

    delay = PATIENCE_SECONDS if wanted is None else 0
    with tqdm(desc="fit", unit=" evaluations", leave=False, delay=delay, mininterval=0.5) as bar:
        best = -np.inf

        def report(total: float) -> None:
            nonlocal best
            best = total if total > best else best
            bar.set_postfix_str(f"log-likelihood {best:.2f}", refresh=False)
            bar.update()

        yield report
