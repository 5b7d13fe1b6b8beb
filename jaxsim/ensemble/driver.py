"""The life of a chain under any discrete method and any observer.

A chain runs in bursts of steps. One that comes up against a stop stalls, and is seen to after
the burst. What a chain does never depends on where a burst happened to end.
"""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.ensemble import failures, resuming, sprinting
from jaxsim.ensemble.moving import Burst
from jaxsim.ensemble.saving import Saving, save_until_due
from jaxsim.ensemble.state import Observer, State
from jaxsim.ensemble.stops import follow_inputs, make_stop, snapped, watched
from jaxsim.ensemble.windows import blank_window
from jaxsim.lockstep import Chain, Scalar, for_range, when
from jaxsim.methods.firing import DELAYS, failing
from jaxsim.methods.method import Exact, Method, Scratch
from jaxsim.methods.system import NUMBERS, Line, Position, Setting, System
from jaxsim.network.switches import just_after, just_before
from jaxsim.results.status import Status


@dataclasses.dataclass(frozen=True)
class Driver(lockstep.Program):
    system: System
    method: Method
    observer: Observer
    max_pending: int
    gives_up: bool  # whether one chain's failure ends the run

    @functools.cached_property
    def tables(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        own = self.system.tables.arrays if self.system.tabled else {}
        return own | self.method.tables(self.system, self.observer.watched) | self.observer.tables

    @functools.cached_property
    def scratch(self) -> Scratch:  # type: ignore[override]
        system = self.system
        own: Scratch = {NUMBERS.name: (system.entry_count, np.float64)} if system.tabled else {}
        own |= DELAYS.scratch(self.max_pending) if system.delayed else {}
        return own | self.method.scratch(system) | self.observer.scratch

    @property
    def vectors(self) -> int:
        return self.observer.vectors(self.method.vectors(self.system))

    @property
    def has_short_chains(self) -> bool:  # type: ignore[override]
        return self.observer.has_short_chains

    @property
    def _sprints(self) -> bool:
        """Not where writes to memory could not be undone, nor where chains may stop often."""
        system = self.system
        if not isinstance(self.method, Exact) or system.tabled or system.delayed:
            return False
        is_watched = system.windowed or system.passage is not None or self.system.queue.triggers
        return not (is_watched or self.has_short_chains)

    @property
    def fewest_lanes(self) -> int:
        """Choices among floats are quicker in a vector, even for one chain."""
        return 2 if self.vectors and self._sprints else 1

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
        system, zero, times = self.system, np.float64(0), chain.buffer("times")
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
        if self.system.queue.events:
            scope = system.scope(position, follow_inputs(system, chain, setting, t0)[0], t0)
            events = resuming.read_events(chain, self.system.queue.start(scope))
        return State(
            position=failing(position, ~possible, Status.BAD_COUNT),
            setting=setting,
            events=events,
            seen=self.observer.start(),
            saved=np.int64(0),
            next_save=times[0],
            end=times[times.width - 1],
            stopped_at=t0,
            horizon=jnp.maximum(t0, resumed.clock),
            arrival=t0,
            undisturbed=resumed.undisturbed,
            passed=np.False_,
            detail=np.int32(0),
            watchdog=failures.first_watchdog(self.method, t0, max_firings),
            touched=(np.False_,) * len(system.structure.changing_params),
        )

    def prepare(self, chain: Chain, state: State) -> State:
        after = make_stop(self.system, self.method, chain, state)
        return after._replace(seen=self.observer.stopped(chain, state, after))

    def is_held(self, state: State) -> Scalar:
        return state.passed

    def advance(self, chain: Chain, state: State) -> tuple[State, Scalar]:
        conditions = watched(self.system, state.events)
        burst = Burst(self.system, self.method, self.observer, conditions, chain, state)
        return sprinting.run(burst) if self._sprints else burst.run()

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
        held = state._replace(arrival=arrival, horizon=horizon)
        saving = Saving(state.saved, state.next_save, fault)
        saved, next_save, fault = save_until_due(self.observer, chain, held, saving, lambda _: held)
        done = (saved == times.width) | state.passed
        position = failing(position._replace(fault=fault), stuck & ~done, Status.BAD_PROPENSITY)
        due = (just_before(horizon) <= next_save) & (jnp.minimum(horizon, next_save) <= arrival)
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
        t0 = chain.buffer("span")[0]
        return jnp.clip((state.position.now - t0) / (state.end - t0 + 1e-300), 0.0, 1.0)
