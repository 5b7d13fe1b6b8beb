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
    first = jnp.min(times - start.t0, where=times > start.t0, initial=jnp.inf)
    sizes = jnp.where(is_timing & (values != 0), abs(values), first)
    sizes = jnp.nan_to_num(sizes, posinf=0.0)
    hairs = _NUDGE * unlike * (sizes + abs(start.t0))
    at_start = 0.0 if start.memory else hairs  # an event of an earlier run must not come again
    nudges = jnp.where(values == start.t0, at_start, jnp.where(values == 0, hairs, -hairs))
    nudges = jax.lax.stop_gradient(nudges)
    return start._replace(numbers=start.numbers._replace(values=values + nudges)), times
