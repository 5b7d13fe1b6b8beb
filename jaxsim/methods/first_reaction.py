"""Gillespie's first-reaction method."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import Scalar
from jaxsim.lockstep.random import exponential
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Exact, Proposal
from jaxsim.methods.system import NUMBERS, Position, System
from jaxsim.network.intervals import Interval
from jaxsim.results.storage import storable


@storable
@dataclasses.dataclass(frozen=True)
class FirstReaction(Exact):
    """Exact. Draws a wait for every reaction and fires the earliest. Simple, and the slowest.

    >>> run = js.simulate(js.models.sir(), 10.0, n=100, seed=0, method=js.FirstReaction())
    """

    def vectors(self, system: System) -> int:
        return 2

    def keeps_proposals(self, system: System) -> bool:
        return True

    def propose(self, kinetics: Kinetics, position: Position) -> Proposal:
        def race(j: Scalar, rate: Interval, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            stream, shortest, winner, valid = carry
            stream, draw = exponential(stream)
            wait = draw / jnp.abs(rate.high)
            wins = wait < shortest
            shortest, winner = jnp.where(wins, wait, shortest), jnp.where(wins, j, winner)
            return stream, shortest, winner, valid & is_valid(rate.high)

        start = position.stream, np.float64(np.inf), np.int64(0), np.True_
        stream, wait, winner, valid = kinetics.for_each(NUMBERS, None, race, start)
        return Proposal(jnp.where(valid, position.now + wait, np.nan), stream, winner)
