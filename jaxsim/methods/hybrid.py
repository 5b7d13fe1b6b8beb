"""Rate equations for plentiful species, and exact jumps for the rest."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.lockstep import Buffer, Scalar
from jaxsim.lockstep.random import Stream
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.leaping import Leaping
from jaxsim.methods.method import Scratch
from jaxsim.methods.step_size import longest_leap, step_size_scratch
from jaxsim.methods.system import Position, System
from jaxsim.network.expression import Expression
from jaxsim.results.storage import storable

_EPSILON = 0.04


@storable
@dataclasses.dataclass(frozen=True)
class Hybrid(Leaping):
    """Approximate. Plentiful species follow rate equations, and scarce ones jump along that flow.

    A reaction flows if every species it changes is in `continuous` or, by default, is at 1,000
    molecules or more just then. The flow has no noise of its own, so this is for models whose
    noise comes from their scarce species.

    >>> run = js.simulate(js.models.gene_expression(), 10.0, seed=0, method=js.Hybrid(["P"]))
    """

    continuous: Sequence[str] | None = None
    fractional = adapts = True
    scarce_below = 1000.0

    def __post_init__(self) -> None:
        if self.continuous is not None:
            names = (self.continuous,) if isinstance(self.continuous, str) else self.continuous
            object.__setattr__(self, "continuous", tuple(names))

    def scratch(self, system: System) -> Scratch:
        return super().scratch(system) | step_size_scratch(system)

    def tables(self, system: System, watched: Sequence[Expression]) -> dict[str, np.ndarray]:
        species = system.structure.species
        for name in self.continuous or ():
            if name not in species:
                raise ModelError(
                    f"Hybrid names {name!r}, which is no species. {suggest(name, species)}"
                )
        chosen = [name in (self.continuous or ()) for name in species]
        return super().tables(system, watched) | {"continuous": np.array([*chosen, 0], np.int8)}

    def draw(self, stream: Stream, mean: Scalar) -> tuple[Stream, Scalar]:
        return stream, mean

    def is_plentiful(self, system: System, species: Scalar) -> Scalar:
        if self.continuous is None:
            return super().is_plentiful(system, species)
        return Buffer("continuous")[species] != 0

    def longest_leap(self, kinetics: Kinetics, position: Position) -> Scalar:
        return longest_leap(kinetics, position, _EPSILON, least_change=0.01, noisy=False)
