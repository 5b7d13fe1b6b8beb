"""Integrates many rows of numbers at once, and reports the first that fails."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax

from jaxsim.errors import ModelError, suggest
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats
from jaxsim.network.network import Network
from jaxsim.ode import rows
from jaxsim.ode.course import Job, Start
from jaxsim.ode.equations import Equations, Memory, Numbers, numbers_of
from jaxsim.ode.method import ODE
from jaxsim.ode.status import OK, explain, raising


class Solution(NamedTuple):
    saved: Value  # (rows, names, times); NaN from where a row fails
    values: Value  # (rows, parameters) at the last time
    amounts: Value  # (rows, species) at the last time
    touched: Value  # (rows, changing parameters): whether each has changed
    memory: dict[str, Value]  # the state of events, to hand back when going on
    failed: Value  # (rows,)


def _by_name(memory: Memory) -> dict[str, Value]:
    return {f"events.{place}": leaf for place, leaf in enumerate(jax.tree.leaves(memory))}


def _restored(job: Job, network: Network, flat: Mapping[str, Value]) -> Memory:
    blank = jax.eval_shape(job.blank_memory, numbers_of(network), 0.0)
    wanted = {name: (x.shape, x.dtype) for name, x in _by_name(blank).items()}
    if wanted != {name: (x.shape[1:], x.dtype) for name, x in flat.items()}:
        raise ModelError(
            "This run cannot go on from one with other events, another method or another "
            "max_pending. Pass its last amounts as a dictionary instead."
        )
    return jax.tree.unflatten(jax.tree.structure(blank), [flat[name] for name in wanted])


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
    job, t0 = Job(method, equations, tuple(names)), as_floats(t0, "t0")
    start = Start(numbers, t0, memory=_restored(job, network, memory) if memory else None)
    saved, last = rows.solve(job, start, as_floats(times, "times"))
    amounts = last.amounts
    if on_failure == "raise":
        words = functools.partial(explain, method, equations)
        saved, amounts = raising((saved, amounts), last.ending, words, None)
    failed = last.ending.status != OK
    return Solution(saved, last.values, amounts, last.touched, _by_name(last.memory), failed)
