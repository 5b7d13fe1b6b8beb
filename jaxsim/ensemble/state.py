"""The state of a chain under the driver, and the observers that watch it."""

import abc
from typing import Any, NamedTuple

import numpy as np

from jaxsim.lockstep import Chain, Scalar
from jaxsim.methods.method import Scratch
from jaxsim.methods.system import Position, Setting
from jaxsim.network.expression import Expression


class Watchdog(NamedTuple):
    limit: Scalar  # the work at which the chain is next looked at
    last_look: Scalar  # the time at the last look
    last_gap: Scalar  # and the time between the two last


class State(NamedTuple):
    position: Position
    setting: Setting
    events: Any
    seen: Any  # the observer's
    saved: Scalar  # how many of the times are done
    next_save: Scalar
    end: Scalar  # the last of them
    stopped_at: Scalar
    horizon: Scalar  # the next stop
    arrival: Scalar  # the counts are known to hold until just before then
    undisturbed: Scalar  # whether that stop changes nothing, so that the next firing stands
    passed: Scalar  # whether the condition of a first passage holds
    detail: Scalar  # of a fault
    watchdog: Watchdog
    touched: tuple[Scalar, ...]  # whether an event has set each parameter that one may


class Observer(abc.ABC):
    """Decides what a run keeps. Observers are frozen dataclasses: kernels are cached by them."""

    one_at_a_time = False  # whether it writes too often for vector lanes
    has_short_chains = False  # as `lockstep.Program` has it

    def vectors(self, wanted: int) -> int:
        """How many of a CPU's vectors to run abreast, given the method's wish."""
        return 0 if self.one_at_a_time else wanted

    @property
    def scratch(self) -> Scratch:
        return {}

    @property
    def tables(self) -> dict[str, np.ndarray]:
        return {}

    @property
    def watched(self) -> tuple[Expression, ...]:
        """What it reads between saved times, and a leap must therefore not carry far."""
        return ()

    def start(self) -> Any:
        return ()

    def moved(
        self,
        chain: Chain,
        seen: Any,
        position: Position,
        setting: Setting,
        reaction: Any,
        go: Scalar,
    ) -> Any:
        """After a firing, where `go` holds; or after a step or a stop, with no reaction."""
        return seen

    def stepped(
        self,
        chain: Chain,
        seen: Any,
        before: Position,
        after: Position,
        setting: Setting,
        reaction: Any,
        go: Scalar,
    ) -> Any:
        """`moved`, for an observer that also needs to know where a firing or a step began.

        Time passes from `before.now` to `after.now` even if no reaction fires. An unrolled chain's
        firing may yet be taken back, so only an observer that is `one_at_a_time` may write memory.
        """
        return self.moved(chain, seen, after, setting, reaction, go)

    def stopped(self, chain: Chain, before: State, after: State) -> Any:
        """What has been seen once a stop is made. A chain makes its first at the start."""
        position = after.position._replace(now=after.stopped_at)
        return self.moved(chain, after.seen, position, after.setting, None, np.True_)

    def save(self, chain: Chain, state: State) -> Scalar:
        """At the time `state.next_save`. Returns a Status."""
        return np.int32(0)

    @abc.abstractmethod
    def finish(self, chain: Chain, state: State) -> None: ...
