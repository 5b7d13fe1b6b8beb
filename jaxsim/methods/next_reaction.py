"""Gibson and Bruck's next-reaction method."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import Buffer, Scalar, as_index, for_range, only_if, when
from jaxsim.lockstep.heap import Heap
from jaxsim.lockstep.random import exponential
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Exact, Proposal, Scratch
from jaxsim.methods.system import Position, System, for_each_affected
from jaxsim.results.storage import storable

_QUEUE = Heap("queue", indexed=True)  # every reaction, by the time it would fire
_RATES = Buffer("rates")  # the propensities that those times were worked out for


def _drawn(position: Position, rate: Scalar) -> tuple[Position, Scalar]:
    stream, wait = exponential(position.stream)
    return position._replace(stream=stream), position.now + wait / jnp.abs(rate)


def _noted(position: Position, j: Scalar, rate: Scalar) -> Position:
    _RATES[j] = rate
    return position._replace(own=position.own & is_valid(rate))


@storable
@dataclasses.dataclass(frozen=True)
class NextReaction(Exact):
    """Exact. Keeps each reaction's next time in a queue, and updates only those a firing affects.

    >>> run = js.simulate(js.models.sir(), 10.0, n=100, seed=0, method=js.NextReaction())
    """

    def scratch(self, system: System) -> Scratch:
        count = system.reaction_count
        return _QUEUE.scratch(count) | {_RATES.name: (count + 1, np.float64)}

    def vectors(self, system: System) -> int:
        return 0

    def blank(self, system: System) -> Any:
        return np.True_  # whether all propensities are valid

    def init(self, kinetics: Kinetics, position: Position) -> Position:
        def enter(j: Scalar, position: Position) -> Position:
            rate = kinetics.propensity(j)
            position, time = _drawn(_noted(position, j, rate), rate)
            _QUEUE.rise(j, time, j)
            return position

        _QUEUE.put(0, np.inf, 0)
        return for_range(0, kinetics.system.reaction_count, enter, position._replace(own=np.True_))

    def propose(self, kinetics: Kinetics, position: Position) -> Proposal:
        time = jnp.where(position.own, _QUEUE.keys[0], np.nan)
        return Proposal(time, position.stream, as_index(_QUEUE.items[0]))

    def commit(self, kinetics: Kinetics, position: Position, proposal: Proposal) -> Position:
        def update(j: Scalar, position: Position, spent: Scalar = np.False_) -> Position:
            rate, old_rate = kinetics.propensity(j), _RATES[j]

            def reschedule(position: Position) -> Position:
                place, now = _QUEUE.places[j], position.now
                old = _QUEUE.keys[place]
                # What is left of a wait is stretched; only a spent or idle one needs a new draw.
                stretched = position, now + (old - now) * old_rate / jnp.abs(rate)
                fresh = spent | ~(old < np.inf) | ~(old > now)
                position, time = when(fresh, lambda pair: _drawn(pair[0], rate), stretched)
                only_if(time < old, lambda: _QUEUE.rise(place, time, j))
                only_if(time > old, lambda: _QUEUE.sink(place, time, j, count))
                return _noted(position, j, rate)

            return when(spent | (rate != old_rate), reschedule, position)

        count = kinetics.system.reaction_count
        position = update(proposal.reaction, position, spent=np.True_)
        return for_each_affected(proposal.reaction, update, position)
