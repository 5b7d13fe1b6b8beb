"""Integrates many rows of numbers at once, and reports the first that fails."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxsim.errors import ModelError, SimulationError, suggest
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.network.network import Network
from jaxsim.ode import factors
from jaxsim.ode.equations import Equations, Numbers
from jaxsim.ode.method import ODE
from jaxsim.ode.status import OK, Ending, explain


class Solution(NamedTuple):
    saved: Value  # (rows, names, times); NaN from where a row fails
    values: Value  # (rows, parameters) at the last time
    amounts: Value  # (rows, species) at the last time
    memory: dict[str, Value]  # the state of events, to hand back when going on
    failed: Value  # (rows,)


def integrate(
    method: ODE,
    network: Network,
    values: Value,
    amounts: Value,
    times: Value,
    t0: Value,
    names: tuple[str, ...],
    memory: Mapping[str, Value] | None = None,
    on_failure: str = "raise",
) -> Solution:
    """Solves the rate equations for each row of `values` and `amounts`, reporting `names`."""
    structure = network.structure
    equations = Equations.of(structure)
    equations.refuse_delays()
    for name in names:
        if name not in structure.names:
            raise ModelError(f"There is no {name!r} to report. {suggest(name, structure.names)}")
    numbers = Numbers(
        as_floats(amounts, "amounts"), as_floats(values, "values"), dict(network.extras)
    )
    from jaxsim.ode import rows  # imports diffrax, which is slow

    job = rows.Job(method, structure, tuple(names))
    times, t0 = as_floats(times, "times"), as_floats(t0, "t0")
    saved, last = rows.solve(job, numbers, times, t0, dict(memory or {}))
    if not is_traced(saved):
        jax.block_until_ready(saved)
        factors.forget()
    memory, ending = rows.by_name(last.memory), last.ending
    solution = Solution(saved, last.values, last.amounts, memory, ending.status != OK)
    if on_failure != "raise":
        return solution
    check = functools.partial(_raise_failure, method, equations)
    ending = jax.lax.stop_gradient(ending) if is_traced(ending) else ending
    if not is_traced(ending):
        check(ending)
        return solution
    # The results hang on the check, so that it is not dropped as unused.
    shape = jax.ShapeDtypeStruct(ending.t.shape, float)
    one = jax.pure_callback(check, shape, ending, vmap_method="broadcast_all")[:, None]
    return solution._replace(saved=solution.saved * one[..., None], amounts=solution.amounts * one)


def _raise_failure(method: ODE, equations: Equations, ending: Ending) -> np.ndarray:
    status = np.asarray(ending.status)
    for row in np.argwhere(status != OK)[:1]:
        message = explain(Ending(*(np.asarray(x)[tuple(row)] for x in ending)), method, equations)
        others = (
            f" ({np.count_nonzero(status):,} of {status.size:,} runs failed, first number "
            f"{row[-1]}. With on_failure='flag' the others are kept.)"
        )
        raise SimulationError(message + (others if status.size > 1 else ""))
    return np.ones(status.shape)
