"""Why an integration stopped, and the error that says so."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.errors import SimulationError, abridge
from jaxsim.network.event_queue import OK, OVERFLOW, EventQueue
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.ode.equations import Equations
from jaxsim.ode.method import ODE
from jaxsim.results.result import Sweep

STALLED, TOO_MANY_STEPS, IMPOSSIBLE = -1, -2, -3  # the event queue's are positive

__all__ = ["IMPOSSIBLE", "OK", "STALLED", "TOO_MANY_STEPS", "Ending", "explain", "raising"]


class Ending(NamedTuple):
    status: Value
    culprit: Value  # the event at fault, or what `Equations.fault` found
    t: Value
    y: Value
    rates: Value  # dy/dt there


def explain(method: ODE, equations: Equations, ending: Ending) -> str:
    """One row's failure in words."""
    status, names = int(ending.status), equations.names
    when = f"At t = {float(ending.t):.10g}, "
    if status > OK:
        hint = " Raise js.ODE(max_pending=)." if status == OVERFLOW else ""
        return when + EventQueue(equations.structure).explain(status, int(ending.culprit)) + hint
    if status == TOO_MANY_STEPS:
        return when + (
            f"the rate equations had taken {method.max_steps:,} steps since the last saved time. "
            "If no rate or event is switching back and forth there, raise js.ODE(max_steps=)."
        )
    state = abridge(f"{name} = {value:.6g}" for name, value in zip(names, ending.y, strict=True))
    broken = np.flatnonzero(~np.isfinite(ending.rates + ending.y))
    if broken.size:
        culprit = f"{names[broken[0]]!r} is {ending.rates[broken[0]]}"
        return f"{when}the rate of change of {culprit}, with {state}. Check its rate laws."
    with np.errstate(all="ignore"):
        fastest = names[np.argmax(np.nan_to_num(np.abs(ending.rates / ending.y), posinf=0))]
    return when + (
        f"{fastest!r} blows up or its rate stops being a number: no step is short enough to go "
        f"on from {state}. Check its rate laws, or end the run sooner."
    )


def raising(result: Any, ending: Any, words: Callable[[Any], str], swept: Sweep | None) -> Any:
    """`result`, unless a row of `ending` has a status, which `words` then explains."""

    def check(ending: Any, swept: Sweep | None) -> np.ndarray:
        status = np.asarray(ending.status)  # with more axes in front under vmap
        for *outer, row in np.argwhere(status != OK)[:1]:
            message = words(type(ending)(*(np.asarray(x)[*outer, row] for x in ending)))
            if swept and swept.names:
                at = zip(swept.axes.items(), np.unravel_index(row, swept.shape), strict=True)
                point = ", ".join(f"{name} = {axis[*outer, i]:g}" for (name, axis), i in at)
                message = f"With {point}: {message}"
            others = (
                f" ({np.count_nonzero(status):,} of {status.size:,} runs failed, first number "
                f"{row}. With on_failure='flag' the others are kept.)"
            )
            raise SimulationError(message + others * (status.size > 1))
        return np.ones(status.shape[:-1])

    inputs = jax.lax.stop_gradient((ending, swept)) if is_traced(ending, swept) else (ending, swept)
    if not is_traced(inputs):
        check(*inputs)
        return result
    one = jax.lax.cond(
        (ending.status != OK).any(),
        lambda: jax.pure_callback(check, np.float64(1), *inputs, vmap_method="broadcast_all"),
        lambda: np.float64(1),
    )
    return jax.tree.map(lambda leaf: leaf * one, result)  # so that the check is not dropped
