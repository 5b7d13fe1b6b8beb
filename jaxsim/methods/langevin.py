"""The chemical Langevin equation."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import Scalar, samplers
from jaxsim.lockstep.random import Stream
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.leaping import Leaping
from jaxsim.methods.method import set_positive
from jaxsim.methods.system import Position
from jaxsim.results.storage import storable


@storable
@dataclasses.dataclass(frozen=True)
class Langevin(Leaping):
    """Approximate. Each reaction fires a normal, fractional number of times in a step of `dt`.

    Near 0, where that noise would make a count negative, a species goes by exact jumps.

    >>> run = js.simulate(js.models.sir(), 10.0, n=100, seed=0, method=js.Langevin(0.01))
    """

    dt: float
    fractional = True
    scarce_below = 16.0

    def __post_init__(self) -> None:
        set_positive(self, "dt")

    def draw(self, stream: Stream, mean: Scalar) -> tuple[Stream, Scalar]:
        stream, z = samplers.normal(stream)
        return stream, mean + jnp.sqrt(mean) * z

    def longest_leap(self, kinetics: Kinetics, position: Position) -> Scalar:
        return np.float64(self.dt)
