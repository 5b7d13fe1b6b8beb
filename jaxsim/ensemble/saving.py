"""Hands a chain to its observer at each saved time that it has passed."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import Observer, State
from jaxsim.lockstep import Chain, Scalar, loop
from jaxsim.network.switches import just_after
from jaxsim.results.status import Status


class Saving(NamedTuple):
    """The part of a chain's state that saving changes."""

    saved: Scalar
    next_save: Scalar
    fault: Scalar


def save_once(observer: Observer, chain: Chain, state: State, saving: Saving) -> Saving:
    """Saves `state` as that at `saving.next_save`."""
    times = chain.buffer("times")
    fault = observer.save(chain, state._replace(saved=saving.saved, next_save=saving.next_save))
    saved = saving.saved + (fault == np.int32(Status.OK))
    return Saving(saved, times[jnp.minimum(saved, times.width - 1)], fault)


def save_until_due(
    chain: Chain, state: State, save: Callable[[Saving], Saving], saving: Saving
) -> Saving:
    """Calls `save` for every time before `state.arrival` and `state.horizon`."""

    def can_save(saving: Saving) -> Scalar:
        saved, time, fault = saving
        clear = (time < state.arrival) & (just_after(time) < state.horizon)
        return clear & (saved < chain.buffer("times").width) & (fault == Status.OK) & ~state.passed

    return loop(can_save, save, saving)
