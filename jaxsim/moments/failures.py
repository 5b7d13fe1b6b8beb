"""Why a closure failed, and the error that says so."""

import numpy as np

from jaxsim.moments.closed import Closed, read_fault
from jaxsim.network.event_queue import EventQueue
from jaxsim.ode.status import IMPOSSIBLE, OK, TOO_MANY_STEPS, Ending

RESTLESS = -4  # beside the statuses of the rate equations
_ELSE = "Try another order or closure, js.master or js.statistics."


def _impossible(equations: Closed, ending: Ending) -> str:
    structure, system = equations.structure, equations.system
    kind, place = read_fault(int(ending.culprit))
    if kind == "constant":
        return f"the rate constant of '{structure.reactions[place]}' is negative."
    if kind == "cut-off":
        index, species, _ = system.laws.cut_offs[place]
        name = structure.species[species]
        return (
            f"{name!r} may be running out, and the law of '{structure.reactions[index]}' does not "
            "fall to 0 when it does. Use closure='maxent' or js.master, which stop it there."
        )
    if kind == "variance":
        what = f"the variance of {structure.species[place]!r} is negative"
    elif kind == "mean":
        what = f"the mean of {structure.species[place]!r} is negative"
    elif kind == "correlation":
        a, b = (structure.species[i] for i in divmod(place, len(structure.species)))
        what = f"the correlation of {a!r} and {b!r} is beyond -1 to 1"
    elif kind == "even":
        name = system.names[system.tracked.listed[place + 1][0]]
        what = f"an even central moment of {name!r} is negative"
    else:
        return "a moment is not a number. Check the initial counts and the events."
    return f"{what}, which no distribution allows. {_ELSE}"


def explain(equations: Closed, steady: bool, ending: Ending) -> str:
    status, t = int(ending.status), float(ending.t)
    when = f"On the way to a steady state, at t = {t:.6g}, " if steady else f"At t = {t:.6g}, "
    if status > OK:
        return when + EventQueue(equations.structure).explain(status, int(ending.culprit))
    if status == IMPOSSIBLE:
        return when + _impossible(equations, ending)
    if status == RESTLESS or (steady and status == TOO_MANY_STEPS):
        return (
            f"The moments reach no steady state: at t = {t:.3g} they still grow or oscillate. "
            f"Either the model has no stationary law, or this closure has none. {_ELSE}"
        )
    if status == TOO_MANY_STEPS:
        return when + (
            "the moment equations had taken too many steps since the last saved time. Raise "
            "max_steps in integrator=js.ODE(), or name an implicit solver there."
        )
    with np.errstate(all="ignore"):
        largest = np.argmax(np.abs(ending.y) ** (1 / equations.system.tracked.degrees[1:]))
    name = equations.system.names[equations.system.tracked.listed[largest + 1][0]]
    return when + (
        f"the moments of {name!r} diverge, or a rate stops being a number. Check the rate laws. "
        + _ELSE
    )
