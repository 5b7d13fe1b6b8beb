"""Parts stops that fall at one time, so that each gives its own parameter a slope.

A stop has one time with one derivative, whatever else happens then.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.expression import Call, Symbol
from jaxsim.network.functions import Value
from jaxsim.network.structure import Structure
from jaxsim.network.switches import switch_times
from jaxsim.ode.course import Start

_NUDGE = 1e-12  # of the clock's readings: beyond rounding, and far below any tolerance


@functools.lru_cache(maxsize=128)
def timing_params(structure: Structure) -> np.ndarray:
    """Which parameters are a time, or a term of one."""
    times = [*switch_times(structure)]
    times += [time for e in structure.events for time in (e.at, e.every, e.delay) if time]
    terms = (x.arguments if isinstance(x, Call) and x.function == "add" else (x,) for x in times)
    found = {term for own in terms for term in own}
    return np.array([Symbol(name) in found for name in structure.params], bool)


def untied(is_timing: np.ndarray, row: tuple[Start, Value]) -> tuple[Start, Value]:
    """Each a different hair earlier, so still before a time saved with it; but not before t0."""
    (start, times), values = row, row[0].numbers.values
    unlike = is_timing * np.pi ** (is_timing.cumsum() / is_timing.sum())  # no multiples of another
    hairs = _NUDGE * unlike * (abs(start.t0) + abs(times[-1]))
    nudges = jax.lax.stop_gradient(jnp.where((values == 0) | (values == start.t0), hairs, -hairs))
    return start._replace(numbers=start.numbers._replace(values=values + nudges)), times
