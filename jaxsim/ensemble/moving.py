"""A burst of firings or steps, each checked before it is taken."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import Observer, State
from jaxsim.ensemble.windows import Watched, calls_for_a_stop
from jaxsim.lockstep import Chain, Scalar, select, until_stalled, when
from jaxsim.lockstep.lane import current
from jaxsim.lockstep.random import uniform
from jaxsim.methods.firing import Chosen, failing, fire
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Exact, Proposal
from jaxsim.methods.system import Position, System
from jaxsim.network.intervals import Interval
from jaxsim.network.switches import just_after
from jaxsim.results.status import Status


class _Moving(NamedTuple):
    """The part of a chain's state that a step changes."""

    position: Position
    seen: Any
    horizon: Scalar
    arrival: Scalar


class Burst(NamedTuple):
    """Moves a chain until it stalls, or for a bounded while."""

    system: System
    method: Any
    observer: Observer
    conditions: Watched
    chain: Chain
    state: State

    def run(self) -> tuple[State, Scalar]:
        """The state afterwards, and whether the chain can go on."""
        state = self.state
        start = _Moving(state.position, state.seen, state.horizon, state.arrival)
        # A step may visit every reaction, and a launch cannot end within a burst.
        most = max(1, min(256, 1_000_000 // (self.system.reaction_count + 1)))
        take = self._firing if isinstance(self.method, Exact) else self._step
        end, moved = until_stalled(take, start, most)
        return state._replace(**end._asdict()), moved

    @property
    def kinetics(self) -> Kinetics:
        return Kinetics(self.system, self.state.setting)

    def _horizon(self, moving: _Moving) -> Scalar:
        """The next stop, brought forward if the chain must stop now or a delay ends sooner."""
        position, horizon, stopped_at = moving.position, moving.horizon, self.state.stopped_at
        slack = self.method.window_slack
        alarm = calls_for_a_stop(self.kinetics, position, slack, self.conditions, stopped_at)
        alarm |= self.method.is_stale(position)
        horizon = select(alarm, jnp.maximum(position.now, stopped_at), horizon)
        if self.system.delayed:
            horizon = jnp.where(position.pending.due < horizon, position.pending.due, horizon)
        return horizon

    def _reach(self, position: Position, horizon: Scalar) -> Scalar:
        return jnp.where((position.fault == Status.OK) & ~self.state.passed, horizon, -np.inf)

    def latest_firing(self, position: Position, horizon: Scalar, end: Scalar) -> Scalar:
        """The latest time that a firing may have: before the horizon, and at `end` at most."""
        reach = self._reach(position, horizon)
        return jnp.where(reach <= end, reach - 2.0**-53 * jnp.abs(reach) - 1e-300, end)

    def has_allowance(self, position: Position) -> Scalar:
        return self.method.work(position) < self.state.watchdog.limit

    def carry_out(
        self, proposal: Proposal, go: Scalar, carry: tuple[Position, Any]
    ) -> tuple[Position, Any]:
        """The position, and what the observer has seen, after a proposal where `go` holds."""
        (before, seen), kinetics, setting = carry, self.kinetics, self.state.setting
        position, fires = before, proposal.accepted & go
        if self.system.varying:
            proposal, kept, possible = _thinned(kinetics, position, proposal)
            position = failing(position, fires & ~possible, Status.BAD_PROPENSITY)
            fires &= kept
            proposal = proposal._replace(accepted=proposal.accepted & kept)
        now, stream = select(go, (proposal.time, proposal.stream), (before.now, before.stream))
        position = position._replace(now=now, stream=stream)
        position = fire(self.system, setting, position, proposal.reaction, fires)
        position = self.method.commit(kinetics, position, proposal)
        return position, self.observer.stepped(
            self.chain, seen, before, position, setting, proposal.reaction, fires
        )

    def _firing(self, moving: _Moving) -> tuple[_Moving, Scalar]:
        horizon = self._horizon(moving)
        proposal = self.method.propose(self.kinetics, moving.position)
        latest = self.latest_firing(moving.position, horizon, self.state.next_save)
        go = proposal.time <= jnp.where(self.has_allowance(moving.position), latest, -np.inf)
        carry = moving.position, moving.seen
        if self.system.tabled or current().lone:
            carry = when(go, functools.partial(self.carry_out, proposal, np.True_), carry)
        else:  # masking what little changes is cheaper than choosing between whole states
            carry = self.carry_out(proposal, go, carry)
        return _Moving(*carry, horizon, proposal.time), go

    def _step(self, moving: _Moving) -> tuple[_Moving, Scalar]:
        horizon = self._horizon(moving)
        end = jnp.minimum(self._reach(moving.position, horizon), self.state.next_save)
        go = (moving.position.now < end) & self.has_allowance(moving.position)

        def take(carry: tuple[Position, Any]) -> tuple[Position, Any]:
            position = self.method.step(self.kinetics, carry[0], end)
            return position, self.observer.stepped(
                self.chain, carry[1], carry[0], position, self.state.setting, None, np.True_
            )

        position, seen = when(go, take, (moving.position, moving.seen))
        return _Moving(position, seen, horizon, just_after(position.now) + 1e-300), go


def _thinned(kinetics: Kinetics, position: Position, proposal: Proposal) -> tuple[Any, ...]:
    """The proposal after one more draw, whether it is kept, and whether its rate is possible."""
    reaction, varying = proposal.reaction, kinetics.system.varying

    def range_at(t: Scalar) -> Interval:
        if not isinstance(reaction, Chosen):
            return kinetics.range_of(reaction, t)
        ranges = enumerate(kinetics.ranges(position.counts, t))
        ends = zip(
            *(own if j in varying else (np.float64(1),) * 2 for j, own in ranges), strict=True
        )
        return Interval(*map(reaction.pick, ends))

    stream, u = uniform(proposal.stream)
    low, high = range_at(None)

    def by_the_rate(_: Any) -> tuple[Scalar, Scalar]:
        rate = range_at(proposal.time).high
        return u * high < rate, is_valid(rate)

    # Most draws fall below the least that the rate can be, and then it need not be worked out.
    kept, possible = when(~(u * high < low), by_the_rate, (np.True_, np.True_))
    return proposal._replace(stream=stream), kept, possible
