"""Loops for chains that all take the same number of steps."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jaxsim.lockstep import Buffer, Scalar, for_range
from jaxsim.lockstep.lane import current

State = TypeVar("State")


def abreast(
    steps: Scalar, step: Callable[[Scalar, State], State], state: State
) -> tuple[Scalar, State]:
    """Repeats `step(index, state)` until any lane has taken its `steps`. Also returns how often.

    No lane waits for another, so nothing has to be masked.
    """
    lanes = current()
    steps, any_running = steps.astype(np.int32), lanes.count(np.True_) > 0
    return lanes.together(
        lambda carry: any_running & (lanes.count(carry[0] >= steps) == 0),
        lambda carry: (carry[0] + 1, step(*carry)),
        (np.int32(0), state),
    )


def copy(source: Buffer, target: Buffer, count: int) -> None:
    for_range(0, count, lambda index, _: target.write(index, [source[index]]))
