"""The life of a chain under any discrete method and any observer.

A chain runs in bursts of steps. One that comes up against a saved time or a stop stalls, and is
seen to after the burst. What a chain does never depends on where a burst happened to end.
"""

import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.ensemble import failures, resuming
from jaxsim.ensemble.state import Observer, State
from jaxsim.ensemble.stops import follow_inputs, make_stop, snapped, watched
from jaxsim.ensemble.windows import blank_window, calls_for_a_stop
from jaxsim.lockstep import Chain, Scalar, for_range, loop, select, until_stalled, when
from jaxsim.lockstep.random import Stream, uniform
from jaxsim.methods.firing import DELAYS, Chosen, failing, fire
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Exact, Method, Proposal, Scratch
from jaxsim.methods.system import NUMBERS, Line, Position, Setting, System
from jaxsim.network.event_queue import EventQueue
from jaxsim.network.switches import just_after
from jaxsim.results.status import Status


class _Moving(NamedTuple):
    """The part of a chain's state that a step changes."""

    position: Position
    seen: Any
    horizon: Scalar
    arrival: Scalar
    stream: Stream  # as of the chain's last move; the position's runs on regardless
    gate: Scalar  # -inf once the chain has stalled, else 0: a mask would be slower to carry


@dataclasses.dataclass(frozen=True)
class Driver(lockstep.Program):
    system: System
    method: Method
    observer: Observer
    max_pending: int
    gives_up: bool  # whether one chain's failure ends the run

    @functools.cached_property
    def queue(self) -> EventQueue:
        return EventQueue(self.system.structure)

    @functools.cached_property
    def tables(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        own = self.system.tables.arrays if self.system.tabled else {}
        return own | self.method.tables(self.system) | self.observer.tables

    @functools.cached_property
    def scratch(self) -> Scratch:  # type: ignore[override]
        system = self.system
        own: Scratch = {NUMBERS.name: (system.entry_count, np.float64)} if system.tabled else {}
        own |= DELAYS.scratch(self.max_pending) if system.delayed else {}
        return own | self.method.scratch(system) | self.observer.scratch

    @property
    def vectors(self) -> int:
        return 0 if self.observer.one_at_a_time else self.method.vectors(self.system)

    def _numbers(self, chain: Chain) -> tuple[Any, Any, Scalar]:
        """The starting counts and parameters, and whether the counts are possible."""
        system = self.system
        amounts, values = chain.buffer("amounts"), chain.buffer("values")
        species, params = system.species_count, len(system.structure.params)
        if not system.tabled:
            pairs = [snapped(amount, system.fractional) for amount in amounts.read(0, species)]
            possible = functools.reduce(operator.and_, [ok for _, ok in pairs], np.True_)
            return tuple(count for count, _ in pairs), tuple(values.read(0, params)), possible

        def copy_count(index: Scalar, so_far: Scalar) -> Scalar:
            NUMBERS[index], possible = snapped(amounts[index], system.fractional)
            return so_far & possible

        for_range(0, params, lambda index, _: NUMBERS.write(species + index, [values[index]]))
        NUMBERS.write(species + params, [1.0, 1.0])
        return (), (), for_range(0, species, copy_count, np.True_)

    def _trees(self, chain: Chain) -> tuple[Any, ...]:
        trees, start = [], 0
        for own in self.system.trees:
            leaves = []
            for shape in own.shapes:
                leaves.append(
                    chain.buffer("trees").read_array(start, math.prod(shape)).reshape(shape)
                )
                start += math.prod(shape)
            trees.append(own.tree.unflatten(leaves))
        return tuple(trees)

    def start(self, chain: Chain) -> State:
        system, zero = self.system, np.float64(0)
        t0, max_firings = chain.buffer("span").read(0, 2)
        counts, values, possible = self._numbers(chain)
        resumed = resuming.read(system, chain, self.max_pending)
        own = self.method.blank(system)
        position = Position(
            counts, resumed.clock, resumed.stream, zero, resumed.fault, own, resumed.pending
        )
        lines, steady = (Line(*[zero] * 4),) * len(system.smooth), (zero,) * len(system.laws.steady)
        setting = Setting(values, self._trees(chain), lines, t0, steady, blank_window(system))
        events: Any = ()
        if self.queue.events:
            scope = system.scope(position, follow_inputs(system, chain, setting, t0)[0], t0)
            events = resuming.read_events(chain, self.queue.start(scope))
        return State(
            position=failing(position, ~possible, Status.BAD_COUNT),
            setting=setting,
            events=events,
            seen=self.observer.start(),
            saved=np.int64(0),
            next_save=chain.buffer("times")[0],
            stopped_at=t0,
            horizon=jnp.maximum(t0, resumed.clock),
            arrival=t0,
            undisturbed=resumed.undisturbed,
            passed=np.False_,
            detail=np.int32(0),
            watchdog=failures.first_watchdog(self.method, t0, max_firings),
        )

    def prepare(self, chain: Chain, state: State) -> State:
        state = make_stop(self.system, self.method, self.queue, chain, state)
        at_stop = state.position._replace(now=state.stopped_at)
        seen = self.observer.moved(chain, state.seen, at_stop, state.setting, None, np.True_)
        return state._replace(seen=seen)

    def advance(self, chain: Chain, state: State) -> tuple[State, Scalar]:
        take = self._firing if isinstance(self.method, Exact) else self._step
        start = _Moving(
            state.position,
            state.seen,
            state.horizon,
            state.arrival,
            state.position.stream,
            np.float64(0),
        )
        # A step may visit every reaction, and a launch cannot end within a burst.
        most = max(1, min(256, 1_000_000 // (self.system.reaction_count + 1)))
        end, moved = until_stalled(functools.partial(take, chain, state), start, most)
        position = end.position._replace(stream=end.stream)
        return state._replace(
            position=position, seen=end.seen, horizon=end.horizon, arrival=end.arrival
        ), moved

    def _clearance(
        self, kinetics: Kinetics, state: State, moving: _Moving
    ) -> tuple[Scalar, Scalar]:
        """The chain's horizon, brought forward if it must stop now, and whether it may move."""
        system, method, position = self.system, self.method, moving.position
        conditions = watched(system, self.queue, state.events)
        alarm = calls_for_a_stop(
            kinetics, position, method.window_slack, conditions, state.stopped_at
        )
        alarm |= method.is_stale(position)
        horizon = moving.horizon
        if alarm is not np.False_:
            horizon = jnp.where(alarm, jnp.maximum(position.now, state.stopped_at), horizon)
        if system.delayed:
            horizon = jnp.where(position.pending.due < horizon, position.pending.due, horizon)
        free = (position.fault == Status.OK) & ~state.passed
        return horizon, free & (method.work(position) < state.watchdog.limit)

    def _firing(self, chain: Chain, state: State, moving: _Moving) -> tuple[_Moving, Scalar]:
        system, method = self.system, self.method
        assert isinstance(method, Exact)
        kinetics = Kinetics(system, state.setting)
        horizon, free = self._clearance(kinetics, state, moving)
        proposal = method.propose(kinetics, moving.position)
        before_horizon = horizon - 2.0**-53 * jnp.abs(horizon) - 1e-300
        last = jnp.where(horizon <= state.next_save, before_horizon, state.next_save)
        go = proposal.time <= jnp.where(free, last, -np.inf) + moving.gate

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
            position = fire(system, state.setting, position, taken.reaction, fires)
            position = method.commit(kinetics, position, taken)
            return position, self.observer.moved(
                chain, seen, position, state.setting, taken.reaction, fires
            )

        # Unrolled code masks what little it changes itself, so its next draws wait for nothing.
        carry = moving.position, moving.seen
        if system.tabled:
            position, seen = when(go, functools.partial(carry_out, go=np.True_), carry)
        else:
            position, seen = carry_out(carry, go)
        arrival = jnp.where(moving.gate == 0, proposal.time, moving.arrival)
        return _Moving(
            position,
            seen,
            horizon,
            arrival,
            select(go, position.stream, moving.stream),
            jnp.where(go, 0.0, -np.inf),
        ), go

    def _step(self, chain: Chain, state: State, moving: _Moving) -> tuple[_Moving, Scalar]:
        method: Any = self.method
        kinetics = Kinetics(self.system, state.setting)
        horizon, free = self._clearance(kinetics, state, moving)
        end = jnp.minimum(horizon, state.next_save)
        go = free & (moving.position.now < end)

        def carry_out(carry: tuple[Position, Any]) -> tuple[Position, Any]:
            position = method.step(kinetics, carry[0], end)
            return position, self.observer.moved(
                chain, carry[1], position, state.setting, None, np.True_
            )

        position, seen = when(go, carry_out, (moving.position, moving.seen))
        arrival = just_after(position.now) + 1e-300
        return _Moving(position, seen, horizon, arrival, position.stream, moving.gate), go

    def attend(self, chain: Chain, state: State) -> tuple[State, Scalar, Scalar]:
        """Saves, and finds out whether the chain has ended or come to a stop."""
        times, now, arrival = chain.buffer("times"), state.position.now, state.arrival
        is_stuck = (arrival != arrival) & (state.horizon > jnp.maximum(now, state.stopped_at))
        position = failing(state.position, is_stuck, Status.BAD_PROPENSITY)
        # A propensity may turn impossible at the very end: the times up to now still count.
        stuck = position.fault == Status.BAD_PROPENSITY
        arrival = jnp.where(stuck | (arrival != arrival), just_after(now) + 1e-300, arrival)
        horizon = jnp.where(stuck, np.inf, state.horizon)
        fault = jnp.where(stuck, np.int32(Status.OK), position.fault)

        def can_save(carry: tuple[Scalar, ...]) -> Scalar:
            saved, time, fault = carry
            clear = (time < arrival) & (just_after(time) < horizon)
            return clear & (saved < times.width) & (fault == Status.OK) & ~state.passed

        def save(carry: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
            saved, time, _ = carry
            fault = self.observer.save(chain, state._replace(saved=saved, next_save=time))
            saved += fault == Status.OK
            return saved, times[jnp.minimum(saved, times.width - 1)], fault

        saved, next_save, fault = loop(can_save, save, (state.saved, state.next_save, fault))
        done = (saved == times.width) | state.passed
        position = failing(position._replace(fault=fault), stuck & ~done, Status.BAD_PROPENSITY)
        due = (horizon <= just_after(next_save)) & (jnp.minimum(horizon, next_save) <= arrival)
        state = state._replace(position=position, saved=saved, next_save=next_save)
        at_limit = ~done & ~due & (self.method.work(position) >= state.watchdog.limit)
        state = when(at_limit, functools.partial(failures.look, self.system, chain), state)
        return state, done | (state.position.fault != Status.OK), due

    def finish(self, chain: Chain, state: State) -> Scalar:
        self.observer.finish(chain, state)
        return (state.position.fault != Status.OK) if self.gives_up else np.False_

    @property
    def report_width(self) -> int:
        return failures.report_width(self.system)

    def report(self, chain: Chain, state: State) -> None:
        failures.write_report(self.system, chain, state)

    def progress(self, chain: Chain, state: State) -> Scalar:
        times, t0 = chain.buffer("times"), chain.buffer("span")[0]
        return jnp.clip(
            (state.position.now - t0) / (times[times.width - 1] - t0 + 1e-300), 0.0, 1.0
        )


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
