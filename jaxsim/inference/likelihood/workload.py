"""What the master equation of an experiment costs within its bounds, and how best to solve it."""

from typing import NamedTuple

import numpy as np

from jaxsim.inference.likelihood.experiment import Experiment
from jaxsim.master.exponential import factor_work, work
from jaxsim.master.problem import Problem
from jaxsim.master.process import Numbers
from jaxsim.master.timing import timing
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input

CHEAP = 3e7  # nanoseconds of a solve
_STIFF_STEPS = 50  # that smoothly varying rates need at least, each as dear as a level solve


class Work(NamedTuple):
    """In about nanoseconds, for all the series."""

    least: float
    uniformization: float  # grows in proportion to the fastest rate


class Workload:
    def __init__(self, experiment: Experiment, problem: Problem) -> None:
        self.experiment, self.problem = experiment, problem
        self.process, self.space, _ = problem.space(problem.fixed_limits())
        self.varies, is_smooth = timing(self.process, problem.numbers)
        self.is_smooth = is_smooth and not experiment.is_instant

    def _jumps(self, series: Experiment) -> float:
        """About how often the fastest state would be left."""
        network, times, space = series.network, series.rows.times, self.space
        numbers = Numbers(network.values, dict(network.extras))
        peaks = [
            x.times[x.values.argmax()] for x in numbers.extras.values() if isinstance(x, Input)
        ]
        moments = np.linspace(series.t0, times[-1], 5 if self.varies else 1)
        moments = np.append(moments, np.clip(peaks, series.t0, times[-1]))
        rates = (self.process.rates(space.counts, space.live, numbers, t)[0] for t in moments)
        return np.mean([own.sum(0).max() for own in rates]) * (times[-1] - series.t0)

    def at(self, point: Value) -> Work:
        experiment, links, rows = self.experiment, self.space.links, self.experiment.rows
        count, start = len(rows.times), factor_work(links) * experiment.starts_at_rest
        if experiment.is_instant:
            return Work(count * start, count * start)
        # Series are in order of their conditions, so the fastest is at one end.
        jumps = np.max([self._jumps(experiment.one(i, point)) for i in {0, count - 1}])
        costs = work(links, jumps, rows.times.shape[1])
        return Work(
            count * (start + min(costs.values())), count * (start + costs["uniformization"])
        )

    def check(self, point: Value) -> None:
        """Refuses more than `max_work`."""
        self.problem.check_work(self.space, self.at(point).least)

    def is_mild(self, point: Value) -> bool:
        """Whether uniformization will do. It compiles in half the time of a run-time choice."""
        if self.experiment.is_instant or self.experiment.network.events:
            return False
        least, uniformization = self.at(point)
        return uniformization <= max(CHEAP, least * (_STIFF_STEPS if self.is_smooth else 1))
