"""What the two adaptive loops share: their checkpoints, and the sharing out of the error."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.network.functions import Value

_CHECKPOINTS, _CHECKPOINT_BYTES = (12, 40), 2e7
_NOISE = 4e-15


def loop(going: Callable[[Any], Value], step: Callable[[Any], Any], first: Any, size: int) -> Any:
    """A while loop that reverse mode can differentiate in a fixed amount of memory.

    `size` is the count of numbers that it carries, times that of such loops in the run.
    """
    from equinox.internal import while_loop

    checkpoints = int(np.clip(_CHECKPOINT_BYTES / (8 * size), *_CHECKPOINTS))
    return while_loop(going, step, first, kind="checkpointed", checkpoints=checkpoints)


def allowance(unspent: Value, length: Value, remaining: Value, steps: Value) -> Value:
    """The error that one step may make. A short step gets more than its share of the time, or no
    step across a sudden change would be short enough."""
    share = jnp.maximum(length / jnp.maximum(remaining, 1e-300), 1 / (30 + 2 * steps))
    return jnp.maximum(unspent * jnp.minimum(share, 1.0), _NOISE)
