"""One leg of a chain's journey: from where it stands until a condition holds, or it is paused."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble import resuming
from jaxsim.ensemble.driver import Driver
from jaxsim.ensemble.state import Observer, State
from jaxsim.lockstep import Chain, Scalar
from jaxsim.methods.method import Method
from jaxsim.methods.system import Position, Setting, System
from jaxsim.network.expression import Expression, Symbol
from jaxsim.network.structure import Structure

_STOP_WORK = 20.0  # a chain that only goes from event to event must be paused too


def dials(count: int) -> list[Symbol]:
    """Extra parameters, which each leg has its own values of."""
    return [Symbol(f"~dial.{place}") for place in range(count)]


@dataclasses.dataclass(frozen=True)
class Course:
    """What ends a leg, and what is wanted of it."""

    structure: Structure  # the network's for jumps, perhaps with more species and reactions
    dials: int  # how many the formulas read
    finish_line: Expression
    readings: tuple[Expression, ...]  # taken at the end
    followed: Expression | None = None  # its least value on the way is one more reading


@dataclasses.dataclass(frozen=True)
class _Readings(Observer):
    system: System
    course: Course

    def start(self) -> Any:
        return np.float64(np.inf)

    def moved(
        self,
        chain: Chain,
        seen: Any,
        position: Position,
        setting: Setting,
        reaction: Any,
        go: Scalar,
    ) -> Any:
        if self.course.followed is None:
            return seen
        value = self.system.scope(position, setting).number(self.course.followed)
        return jnp.where(value < seen, value, seen)

    def finish(self, chain: Chain, state: State) -> None:
        scope = self.system.scope(state.position, state.setting)
        chain.buffer("readings").write(0, [*map(scope.number, self.course.readings), state.seen])
        resuming.write(self.system, chain, state)


@dataclasses.dataclass(frozen=True)
class Leg(Driver):
    """Pauses a chain that has used up its allowance, where the driver would fail it."""

    def start(self, chain: Chain) -> State:
        return _allowed(super().start(chain), chain.buffer("allowance")[0])

    def prepare(self, chain: Chain, state: State) -> State:
        return _allowed(super().prepare(chain, state), state.watchdog.limit - _STOP_WORK)

    def attend(self, chain: Chain, state: State) -> tuple[State, Scalar, Scalar]:
        limit = state.watchdog.limit
        state, ended, due = super().attend(chain, _allowed(state, np.float64(np.inf)))
        return _allowed(state, limit), ended | (self.method.work(state.position) >= limit), due

    def finish(self, chain: Chain, state: State) -> Scalar:
        on_stops = chain.buffer("allowance")[0] - state.watchdog.limit
        work = self.method.work(state.position) + on_stops
        expired = (state.saved > 0) & ~state.passed
        chain.buffer("outcome").write(0, [state.passed, expired, work, state.position.firings])
        return super().finish(chain, state)


def _allowed(state: State, limit: Scalar) -> State:
    return state._replace(watchdog=state.watchdog._replace(limit=limit))


@functools.lru_cache(maxsize=32)
def leg_for(system: System, method: Method, course: Course, max_pending: int) -> Leg:
    params = *course.structure.params, *(dial.name for dial in dials(course.dials))
    structure = dataclasses.replace(course.structure, params=params)
    system = dataclasses.replace(
        system, structure=structure, passage=course.finish_line, tabled=method.is_tabled(structure)
    )
    return Leg(system, method, _Readings(system, course), max_pending, gives_up=True)
