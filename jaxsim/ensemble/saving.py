"""Hands a chain to its observer at each saved time that it has passed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import Observer, State
from jaxsim.lockstep import Chain, Scalar, loop, when
from jaxsim.network.switches import just_before
from jaxsim.results.status import Status


class Saving(NamedTuple):
    """The part of a chain's state that saving changes."""

    saved: Scalar
    next_save: Scalar
    fault: Scalar


def save_until_due(
    observer: Observer, chain: Chain, state: State, saving: Saving, at: Callable[[Scalar], State]
) -> Saving:
    """Saves `at(time)` for every time before `state.arrival` and `state.horizon`."""
    times, before_stop = chain.buffer("times"), just_before(state.horizon)
    limit = jnp.where(before_stop < state.arrival, before_stop, state.arrival)
    limit = jnp.where(state.passed, -np.inf, limit)

    def save(carry: tuple[Saving, Scalar]) -> tuple[Saving, Scalar]:
        saved, time, _ = carry[0]
        fault = observer.save(chain, at(time)._replace(saved=saved, next_save=time))
        is_saved = fault == Status.OK

        def move_on(_: Any) -> tuple[Saving, Scalar]:
            following = times[saved + 1]
            return Saving(saved + 1, following, fault), following < limit

        # As a branch, this lets a CPU begin the next save before it has checked this one.
        last = Saving(saved + is_saved, time, fault), np.False_
        return when(is_saved & (saved + 1 < times.width), move_on, last)

    def save_all(saving: Saving) -> Saving:
        return loop(lambda carry: carry[1], save, (saving, np.True_))[0]

    is_due = (saving.next_save < limit) & (saving.saved < times.width)
    return when(is_due & (saving.fault == Status.OK), save_all, saving, rare=True)
