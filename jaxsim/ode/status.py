"""Why an integration stopped, and the error that says so."""

from typing import NamedTuple

import numpy as np

from jaxsim.errors import abridge
from jaxsim.network.event_queue import OK, OVERFLOW, EventQueue
from jaxsim.network.functions import Value
from jaxsim.ode.equations import Equations
from jaxsim.ode.method import ODE

STALLED, TOO_MANY_STEPS = -1, -2  # the event queue's are positive

__all__ = ["OK", "STALLED", "TOO_MANY_STEPS", "Ending", "explain"]


class Ending(NamedTuple):
    status: Value
    event: Value  # the event at fault
    t: Value
    y: Value
    rates: Value  # dy/dt there


def explain(ending: Ending, method: ODE, equations: Equations) -> str:
    """One row's failure in words."""
    status, names = int(ending.status), equations.names
    when = f"At t = {float(ending.t):.10g}, "
    if status > OK:
        hint = " Raise js.ODE(max_pending=)." if status == OVERFLOW else ""
        return when + EventQueue(equations.structure).explain(status, int(ending.event)) + hint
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
