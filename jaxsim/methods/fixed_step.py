"""The naive scheme: in each short step, one reaction or none."""

import dataclasses
from typing import Any

import numpy as np

from jaxsim.lockstep import Scalar, when
from jaxsim.lockstep.random import uniform
from jaxsim.methods.firing import failing, fire
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.leaping import RATES, fill_rates, landing, pick
from jaxsim.methods.method import Scratch, Stepping, set_positive
from jaxsim.methods.system import Position, System
from jaxsim.results.status import Status
from jaxsim.results.storage import storable


@storable
@dataclasses.dataclass(frozen=True)
class FixedStep(Stepping):
    """Approximate, for teaching. In each step, a reaction fires with probability propensity * dt.

    It fails if those probabilities add up to more than 1.

    >>> run = js.simulate(js.models.birth_death(), 1.0, seed=0, method=js.FixedStep(0.001))
    """

    dt: float

    def __post_init__(self) -> None:
        set_positive(self, "dt")

    def scratch(self, system: System) -> Scratch:
        return {RATES.name: (system.reaction_count + 1, np.float64)}

    def blank(self, system: System) -> Any:
        return (np.float64(0),)

    def step(self, kinetics: Kinetics, position: Position, horizon: Scalar) -> Position:
        system = kinetics.system
        end = landing(position.now, self.dt, horizon)
        length = end - position.now
        position, total = fill_rates(kinetics, position, position.now + 0.5 * length)
        position = failing(position, total * length > 1 + 1e-9, Status.STEP_TOO_LONG)

        def advance(position: Position) -> Position:
            stream, u = uniform(position.stream)
            j = pick(system, RATES, u / length)
            position = position._replace(now=end, stream=stream, own=(position.own[0] + 1.0,))
            return fire(system, kinetics.setting, position, j, j < system.reaction_count)

        return when(position.fault == Status.OK, advance, position)
