"""What a fit minimises, and the bar that shows it doing so."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsim.ensemble.progress import PATIENCE_SECONDS, shows_bar
from jaxsim.inference.fitting.coordinates import Coordinates
from jaxsim.inference.likelihood.likelihood import Evaluation, Likelihood

Report = Callable[[float], None]


class Trial(NamedTuple):
    point: np.ndarray  # in the coordinates of the search
    loss: float  # inf if the point failed
    slope: np.ndarray
    found: Evaluation


class Loss:
    """Minus the log-likelihood and its slope, at any coordinates."""

    def __init__(self, likelihood: Likelihood, coordinates: Coordinates, report: Report) -> None:
        self.likelihood, self.coordinates, self.report = likelihood, coordinates, report
        self.evaluations = 0
        self.floor = 0.0  # see `Route.terms`
        self.most_work, self.refusals = np.inf, 0  # a point that costs more is refused

    def __call__(self, point: np.ndarray, key: Any = None) -> Trial:
        """With a `key`, it is an estimate and has no slope."""
        if self.most_work < np.inf and self.work(point) > self.most_work:
            self.refusals += 1
            return Trial(point, np.inf, 0 * point, Evaluation(-np.inf, ()))
        values, is_smooth = self.coordinates.decode(point), key is None
        found = self.likelihood.evaluate(values, key, self.floor, gradient=is_smooth)
        slope = -found.gradient * self.coordinates.slopes(point) if is_smooth else 0 * point
        is_sound = np.isfinite(found.total) and np.isfinite(slope).all()
        self.evaluations += 1
        self.report(float(found.total))
        return Trial(point, -float(found.total) if is_sound else np.inf, slope, found)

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
        """Whether the search keeps pressing towards rates too fast to solve."""
        return self.refusals >= 2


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
