"""Why a closure failed, and the error that says so."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.errors import SimulationError
from jaxsim.moments.closed import Closed
from jaxsim.network.event_queue import EventQueue
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.ode.status import OK, TOO_MANY_STEPS
from jaxsim.results.result import Sweep

IMPOSSIBLE, RESTLESS = -3, -4  # beside the statuses of the rate equations
_ELSE = "Try another order or closure, js.master or js.statistics."


class Ending(NamedTuple):
    status: Value
    event: Value  # the event at fault
    t: Value
    y: Value
    faults: Value  # see `Closed.faults`


def _impossible(equations: Closed, ending: Ending) -> str:
    structure, system = equations.structure, equations.system
    constant, cut_off, variance, mean, correlation, even = map(int, ending.faults)
    if constant >= 0:
        return f"the rate constant of '{structure.reactions[constant]}' is negative."
    if cut_off >= 0:
        index, species, _ = system.laws.cut_offs[cut_off]
        name = structure.species[species]
        return (
            f"{name!r} may be running out, and the law of '{structure.reactions[index]}' does not "
            "fall to 0 when it does. Use closure='maxent' or js.master, which stop it there."
        )
    if variance >= 0:
        what = f"the variance of {structure.species[variance]!r} is negative"
    elif mean >= 0:
        what = f"the mean of {structure.species[mean]!r} is negative"
    elif correlation >= 0:
        a, b = (structure.species[i] for i in divmod(correlation, len(structure.species)))
        what = f"the correlation of {a!r} and {b!r} is beyond -1 to 1"
    elif even >= 0:
        name = system.names[system.tracked.listed[even + 1][0]]
        what = f"an even central moment of {name!r} is negative"
    else:
        return "a moment is not a number. Check the initial counts and the events."
    return f"{what}, which no distribution allows. {_ELSE}"


def explain(equations: Closed, steady: bool, ending: Ending) -> str:
    status, t = int(ending.status), float(ending.t)
    when = f"On the way to a steady state, at t = {t:.6g}, " if steady else f"At t = {t:.6g}, "
    if status > OK:
        return when + EventQueue(equations.structure).explain(status, int(ending.event))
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


def raising(result: Value, ending: Any, swept: Sweep, words: Callable[[Any], str]) -> Value:
    """`result`, unless a point has a status. The leaves of `ending` have a row for each point."""

    def check(ending: Any, axes: tuple) -> np.ndarray:
        status = np.asarray(ending.status)
        for row in map(tuple, np.argwhere(status != OK)[:1]):
            message = words(type(ending)(*(np.asarray(x)[row] for x in ending)))
            if swept.names:
                place = np.unravel_index(row[-1], swept.shape)
                values = zip(swept.names, axes, place, strict=True)
                point = ", ".join(f"{name} = {axis[(*row[:-1], i)]:g}" for name, axis, i in values)
                message = (
                    f"With {point}: {message} ({np.count_nonzero(status):,} of {status.size:,} "
                    "points failed. With on_failure='flag' the others are kept.)"
                )
            raise SimulationError(message)
        return np.ones(status.shape[:-1])

    inputs = ending, swept.values
    inputs = jax.lax.stop_gradient(inputs) if is_traced(inputs) else inputs
    if not is_traced(inputs):
        check(*inputs)
        return result
    # The result hangs on the check, so that it is not dropped as unused.
    shape = jax.ShapeDtypeStruct((), float)
    one = jax.pure_callback(check, shape, *inputs, vmap_method="broadcast_all")
    return jax.tree.map(lambda leaf: leaf * one, result)
