"""The driver's hot part: a burst of firings or steps, and the saving in between."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import Observer, State
from jaxsim.ensemble.windows import Watched, calls_for_a_stop
from jaxsim.lockstep import Chain, Scalar, loop, select, until_stalled, when
from jaxsim.lockstep.lane import current
from jaxsim.lockstep.random import Stream, uniform
from jaxsim.methods.firing import Chosen, failing, fire
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Exact, Method, Proposal
from jaxsim.methods.system import Position, System
from jaxsim.network.switches import just_after
from jaxsim.results.status import Status

_LAPS = 16  # rounds of saving in one burst


class Saving(NamedTuple):
    """The part of a chain's state that saving changes."""

    saved: Scalar
    next_save: Scalar
    fault: Scalar


def save_until_due(observer: Observer, chain: Chain, state: State, saving: Saving) -> Saving:
    """Saves at every time before `state.arrival` and `state.horizon`."""
    times = chain.buffer("times")

    def can_save(saving: Saving) -> Scalar:
        saved, time, fault = saving
        clear = (time < state.arrival) & (just_after(time) < state.horizon)
        return clear & (saved < times.width) & (fault == Status.OK) & ~state.passed

    def save(saving: Saving) -> Saving:
        saved, time, _ = saving
        fault = observer.save(chain, state._replace(saved=saved, next_save=time))
        saved += fault == Status.OK
        return Saving(saved, times[jnp.minimum(saved, times.width - 1)], fault)

    return loop(can_save, save, saving)


class _Moving(NamedTuple):
    """The part of a chain's state that a step changes."""

    position: Position
    seen: Any
    horizon: Scalar
    arrival: Scalar
    stream: Stream  # as of the chain's last move; the position's runs on regardless
    gate: Scalar  # -inf once the chain has stalled, else 0: a mask would be slower to carry


class Burst(NamedTuple):
    """Moves a chain until it stalls, or for a bounded while."""

    system: System
    method: Method
    observer: Observer
    conditions: Watched
    chain: Chain
    state: State

    def run(self) -> tuple[State, Scalar]:
        system, state = self.system, self.state
        start = _Moving(
            state.position,
            state.seen,
            state.horizon,
            state.arrival,
            state.position.stream,
            np.float64(0),
        )
        # A step may visit every reaction, and a launch cannot end within a burst.
        most = max(1, min(256, 1_000_000 // (system.reaction_count + 1)))
        take = self._firing if isinstance(self.method, Exact) else self._step
        # These chains stall mostly to save, and going round the whole lane for that is slow.
        if current().branches and take == self._firing and not (system.tabled or system.windowed):
            return self._saving_on_the_way(start, most)
        end, moved = until_stalled(take, start, most)
        return self._state_at(end), moved

    def _state_at(self, end: _Moving) -> State:
        position = end.position._replace(stream=end.stream)
        return self.state._replace(
            position=position, seen=end.seen, horizon=end.horizon, arrival=end.arrival
        )

    def _saving_on_the_way(self, start: _Moving, most: int) -> tuple[State, Scalar]:
        lanes = current()

        def lap(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            moving, saving, _, laps = carry
            burst = self._replace(state=self.state._replace(next_save=saving.next_save))
            end, _ = until_stalled(burst._firing, moving, most)
            state = self._state_at(end)

            def save(carry: tuple[Saving, Scalar]) -> tuple[Saving, Scalar]:
                fault = state.position.fault
                saving = save_until_due(
                    self.observer, self.chain, state, carry[0]._replace(fault=fault)
                )
                is_clear = (end.arrival <= saving.next_save) & (saving.saved > carry[0].saved)
                return saving, (~is_clear).astype(np.int32)

            saving, stalled = when(end.gate < 0, save, (saving, np.int32(0)), rare=True)
            laps = jnp.where(lanes.count(stalled != 0) > 0, 0, laps - 1)
            return end._replace(position=state.position, gate=np.float64(0)), saving, stalled, laps

        saving = Saving(self.state.saved, self.state.next_save, np.int32(Status.OK))
        first = start, saving, np.int32(0), np.int32(_LAPS)
        end, saving, stalled, _ = lanes.together(lambda carry: carry[3] > 0, lap, first)
        fault = jnp.where(saving.fault == Status.OK, end.position.fault, saving.fault)
        state = self._state_at(end._replace(position=end.position._replace(fault=fault)))
        return state._replace(saved=saving.saved, next_save=saving.next_save), stalled == 0

    @property
    def _kinetics(self) -> Kinetics:
        return Kinetics(self.system, self.state.setting)

    def _clearance(self, moving: _Moving) -> tuple[Scalar, Scalar]:
        """The chain's horizon, brought forward if it must stop now, and how far it may move."""
        state, method, position = self.state, self.method, moving.position
        alarm = calls_for_a_stop(
            self._kinetics, position, method.window_slack, self.conditions, state.stopped_at
        )
        alarm |= method.is_stale(position)
        horizon = moving.horizon
        if alarm is not np.False_:
            horizon = jnp.where(alarm, jnp.maximum(position.now, state.stopped_at), horizon)
        if self.system.delayed:
            horizon = jnp.where(position.pending.due < horizon, position.pending.due, horizon)
        return horizon, jnp.where((position.fault == Status.OK) & ~state.passed, horizon, -np.inf)

    def _has_allowance(self, position: Position) -> Scalar:
        return self.method.work(position) < self.state.watchdog.limit

    def _firing(self, moving: _Moving) -> tuple[_Moving, Scalar]:
        system, method, kinetics = self.system, self.method, self._kinetics
        setting = kinetics.setting
        assert isinstance(method, Exact)
        horizon, reach = self._clearance(moving)
        proposal = method.propose(kinetics, moving.position)
        before_reach = reach - 2.0**-53 * jnp.abs(reach) - 1e-300
        last = jnp.where(reach <= self.state.next_save, before_reach, self.state.next_save)
        last = jnp.where(self._has_allowance(moving.position), last, -np.inf)
        gate = np.float64(0) if current().lone else moving.gate  # its first stall ends the burst
        go = proposal.time <= last + gate

        def carry_out(carry: tuple[Position, Any], go: Scalar) -> tuple[Position, Any]:
            position, seen = carry
            taken, fires = proposal, proposal.accepted & go
            if system.varying:
                taken, kept, possible = _thinned(kinetics, position, proposal)
                position = failing(position, fires & ~possible, Status.BAD_PROPENSITY)
                fires &= kept
                taken = taken._replace(accepted=proposal.accepted & kept)
            position = position._replace(
                now=jnp.where(go, taken.time, position.now), stream=taken.stream
            )
            position = fire(system, setting, position, taken.reaction, fires)
            position = method.commit(kinetics, position, taken)
            return position, self.observer.stepped(
                self.chain, seen, carry[0], position, setting, taken.reaction, fires
            )

        # Vector lanes mask what little they change, so that their next draws wait for nothing.
        carry = moving.position, moving.seen
        if system.tabled or current().lone:
            position, seen = when(go, functools.partial(carry_out, go=np.True_), carry)
            stream = position.stream
        else:
            position, seen = carry_out(carry, go)
            stream = select(go, position.stream, moving.stream)
        arrival = jnp.where(gate == 0, proposal.time, moving.arrival)
        return _Moving(position, seen, horizon, arrival, stream, jnp.where(go, 0.0, -np.inf)), go

    def _step(self, moving: _Moving) -> tuple[_Moving, Scalar]:
        method: Any = self.method
        horizon, reach = self._clearance(moving)
        end = jnp.minimum(reach, self.state.next_save)
        go = (moving.position.now < end) & self._has_allowance(moving.position)

        def carry_out(carry: tuple[Position, Any]) -> tuple[Position, Any]:
            position = method.step(self._kinetics, carry[0], end)
            return position, self.observer.stepped(
                self.chain, carry[1], carry[0], position, self.state.setting, None, np.True_
            )

        position, seen = when(go, carry_out, (moving.position, moving.seen))
        arrival = just_after(position.now) + 1e-300
        return _Moving(position, seen, horizon, arrival, position.stream, moving.gate), go


def _thinned(kinetics: Kinetics, position: Position, proposal: Proposal) -> tuple[Any, ...]:
    """The proposal after one more draw, whether it is kept, and whether its rate is possible."""
    reaction, varying = proposal.reaction, kinetics.system.varying
    if isinstance(reaction, Chosen):
        bound, rate = (
            reaction.pick([a if j in varying else np.float64(1) for j, a in enumerate(rates)])
            for rates in (kinetics.propensities(position.counts, t) for t in (None, proposal.time))
        )
    else:
        bound, rate = kinetics.propensity(reaction), kinetics.propensity(reaction, proposal.time)
    stream, u = uniform(proposal.stream)
    return proposal._replace(stream=stream), u * bound < rate, is_valid(rate)
