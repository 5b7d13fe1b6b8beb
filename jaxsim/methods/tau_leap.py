"""Tau-leaping."""

import dataclasses

import numpy as np

from jaxsim.lockstep import Scalar, samplers
from jaxsim.lockstep.random import Stream
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.leaping import CARE, Leaping
from jaxsim.methods.method import Scratch, set_positive
from jaxsim.methods.step_size import longest_leap, step_size_scratch
from jaxsim.methods.system import Position, System
from jaxsim.results.storage import storable

_WORTH_A_LEAP = 10.0  # firings


@storable
@dataclasses.dataclass(frozen=True)
class TauLeap(Leaping):
    """Approximate. Fires each reaction a Poisson number of times a step; counts stay whole.

    By default a step changes no propensity by much more than the fraction `epsilon`, and what
    would not gain by leaping is simulated exactly. With `dt`, every reaction leaps by that step.

    >>> run = js.simulate(js.models.sir(), 10.0, n=100, seed=0, method=js.TauLeap())
    """

    epsilon: float = 0.03
    dt: float | None = None
    scarce_below = 10.0

    def __post_init__(self) -> None:
        set_positive(self, "epsilon", below=1.0)
        if self.dt is not None:
            set_positive(self, "dt")

    @property
    def adapts(self) -> bool:
        return self.dt is None

    def scratch(self, system: System) -> Scratch:
        return super().scratch(system) | step_size_scratch(system)

    def draw(self, stream: Stream, mean: Scalar) -> tuple[Stream, Scalar]:
        return samplers.poisson(stream, mean)

    def is_plentiful(self, system: System, species: Scalar) -> Scalar:
        return np.True_ if self.dt else super().is_plentiful(system, species) | (CARE[species] == 0)

    def longest_leap(self, kinetics: Kinetics, position: Position) -> Scalar:
        if self.dt:
            return np.float64(self.dt)
        return longest_leap(kinetics, position, self.epsilon, least_change=1.0, noisy=True)

    def pays(self, expected_firings: Scalar) -> Scalar:
        return np.True_ if self.dt else expected_firings >= _WORTH_A_LEAP
