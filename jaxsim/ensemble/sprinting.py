"""The fastest way through firings, for a CPU's vectors: take them first and check them later.

All lanes take a fixed number of firings, heedless of saved times and stops, and write down each
state. Saved times are then looked up in that history, and a chain that has overshot a stop goes
back to its last good state. A chain does just what it would in a `Burst`.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.moving import Burst
from jaxsim.ensemble.saving import Saving, save_until_due
from jaxsim.ensemble.state import State
from jaxsim.lockstep import Scalar, for_range, select, when
from jaxsim.lockstep.lane import current
from jaxsim.methods.system import Position
from jaxsim.results.status import Status

_FEWEST_STEPS, _MOST_STEPS = 8, 32  # in a sprint; a stop loses half of them
_STRIDE = 4  # steps, in the search for a saved time
_SPRINTS = 64  # in a row, unless a chain stalls

Moment = tuple[Position, Any]  # with what the observer has seen


def run(burst: Burst) -> tuple[State, Scalar]:
    """As `Burst.run`, which it leaves the chains to if the lanes have no room for a history."""
    lanes, state = current(), burst.state
    moment = state.position, state.seen
    most = min(lanes.history_length(moment), _MOST_STEPS) // _STRIDE * _STRIDE
    if most < _FEWEST_STEPS:
        return burst.run()

    def sprint(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        moment, _, saving, _, left = carry
        moment, arrival, saving, stalled = _sprint(burst, most, moment, saving)
        return moment, arrival, saving, stalled, jnp.where(lanes.count(stalled) > 0, 0, left - 1)

    saving = Saving(state.saved, state.next_save, np.int32(Status.OK))
    start = moment, state.arrival, saving, np.False_, np.int32(_SPRINTS)
    moment, arrival, saving, stalled, _ = lanes.together(lambda c: c[-1] > 0, sprint, start)
    position, seen = moment
    fault = jnp.where(saving.fault == Status.OK, position.fault, saving.fault)
    state = state._replace(position=position._replace(fault=fault), seen=seen, arrival=arrival)
    return state._replace(saved=saving.saved, next_save=saving.next_save), ~stalled


def _history(burst: Burst, most: int, start: Moment) -> tuple[Scalar, Callable[[Scalar], Moment]]:
    """Takes the steps. Returns how many, and a function from k to the chain after k of them."""
    lanes = current()
    # Where most chains are young, they may well be short, and would lose most of a long sprint.
    young = lanes.count(start[0].firings < 2 * _FEWEST_STEPS)
    steps = jnp.where(2 * young > lanes.count(np.True_), np.int64(_FEWEST_STEPS), most)

    def counted(k: Scalar, moment: Moment) -> Moment:
        """Every step is a firing, so their count need not be written down."""
        return moment[0]._replace(firings=start[0].firings + k), moment[1]

    def step(k: Scalar, moment: Moment) -> Moment:
        before = counted(k, moment)
        proposal = burst.method.propose(burst.kinetics, before[0])
        position, seen = burst.carry_out(proposal, np.True_, before)
        return position._replace(firings=moment[0].firings), seen

    noted = lanes.run_ahead(step, start, steps, most)
    return steps, lambda k: counted(k, noted(k))


def _sprint(
    burst: Burst, most: int, start: Moment, saving: Saving
) -> tuple[Moment, Scalar, Saving, Scalar]:
    """The chain after a sprint, until when it holds, its saving, and whether it has stalled."""
    state, (steps, after) = burst.state, _history(burst, most, start)
    latest = burst.latest_firing(start[0], state.horizon, state.end)

    def time_of(k: Scalar) -> Scalar:
        return after(k)[0].now

    def is_good(k: Scalar) -> Scalar:
        """Whether the chain was free to make firing k. Once it is not, it never is again."""
        before = after(k - 1)[0]
        return (time_of(k) <= latest) & (before.fault == Status.OK) & burst.has_allowance(before)

    def last_good(_: Any) -> tuple[Scalar, Scalar]:
        def look(k: Scalar, found: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            return select(is_good(k), (k, time_of(k)), found)

        return for_range(1, steps + 1, look, (np.int64(0), start[0].now))

    ends = range(_STRIDE, most, _STRIDE)
    marks = [jnp.where(k < steps, time_of(np.int64(k)), np.inf) for k in ends]

    def steps_until(time: Scalar) -> Scalar:
        """For a time before the last good firing. Looks that share a sum run side by side."""
        k = _STRIDE * sum((mark <= time for mark in marks), np.int64(0))
        return sum((time_of(k + more) <= time for more in range(1, _STRIDE)), k)

    def state_at(time: Scalar) -> State:
        position, seen = after(steps_until(time))
        return state._replace(position=position, seen=seen)

    def until_the_failed_save(_: Scalar) -> Scalar:
        return steps_until(saving.next_save)

    kept, now = when(~is_good(steps), last_good, (steps, time_of(steps)))
    held = state._replace(arrival=now)
    saving = save_until_due(burst.observer, burst.chain, held, saving, state_at)
    kept = when(saving.fault != Status.OK, until_the_failed_save, kept, rare=True)
    end = after(steps), now
    moment, arrival = when(kept < steps, lambda _: (after(kept), time_of(kept + 1)), end, rare=True)
    return moment, arrival, saving, kept < steps
