"""Integrates many rows of numbers at once, and reports the first that fails."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, SimulationError, suggest
from jaxsim.network.event_queue import EventQueue
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.network.network import Network
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure
from jaxsim.ode.equations import Equations, Numbers
from jaxsim.ode.method import ODE
from jaxsim.ode.status import OK, Ending, explain

# Scalar code takes seconds longer to compile, which pays for many rows of a small system.
_SCALAR_ROWS, _SCALAR_SIZE = 200, 16
_BATCH_ENTRIES = 2**22  # of Jacobians held at once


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
    numbers = Numbers(amounts, values, dict(network.extras))
    solution, ending = _solve(
        method, structure, tuple(names), numbers, times, t0, dict(memory or {})
    )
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


def _by_name(memory: Any) -> dict[str, Value]:
    return {f"events.{place}": leaf for place, leaf in enumerate(jax.tree.leaves(memory))}


def _restored(flat: dict[str, Value], fresh: Any) -> Any:
    """One row's memory, laid out like `fresh`."""
    wanted = _by_name(fresh)
    if {name: (x.shape, x.dtype) for name, x in wanted.items()} != {
        name: (x.shape, x.dtype) for name, x in flat.items()
    }:
        raise ModelError(
            "This run cannot go on from one with other events, another method or another "
            "max_pending. Pass its last amounts as a dictionary instead."
        )
    return jax.tree.structure(fresh).unflatten(flat[name] for name in wanted)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _solve(
    method: ODE,
    structure: Structure,
    names: tuple[str, ...],
    numbers: Numbers,
    times: Value,
    t0: Value,
    memory: dict[str, Value],
) -> tuple[Solution, Ending]:
    from jaxsim.ode.course import first_memory, follow  # imports diffrax, which is slow
    from jaxsim.ode.sensitivity import differentiable

    equations, rows = Equations.of(structure), len(numbers.amounts)
    size = len(equations.names)
    scalars = rows >= _SCALAR_ROWS and 0 < size <= _SCALAR_SIZE and equations.bulk is None
    solve = differentiable(functools.partial(follow, method, structure, names, scalars))
    times, t0 = jnp.asarray(times, float), jnp.asarray(t0, float)

    def one(row: tuple[Value, Value, dict[str, Value]]) -> tuple[Solution, Ending]:
        own = Numbers(jnp.asarray(row[0], float), jnp.asarray(row[1], float), numbers.extras)
        remembered = None
        if row[2]:
            queue = EventQueue(structure, int(method.max_pending))
            remembered = _restored(row[2], first_memory(queue, Scope(structure, *own, t0)))
        saved, amounts, values, remembered, ending = solve((own, times, t0, remembered))
        return Solution(saved, values, amounts, _by_name(remembered), ending.status != OK), ending

    table = numbers.amounts, numbers.values, memory
    most = max(1, min(1024, _BATCH_ENTRIES // max(size, 1) ** 2))
    if rows == 1 or most == 1:
        return jax.lax.map(one, table)
    # Equal batches, filled up with the last row, so that one is compiled and not two.
    batches = -(-rows // most)
    order = np.minimum(np.arange(batches * -(-rows // batches)), rows - 1).reshape(batches, -1)
    results = jax.lax.map(jax.vmap(one), jax.tree.map(lambda column: column[order], table))
    return jax.tree.map(lambda x: x.reshape(order.size, *x.shape[2:])[:rows], results)
