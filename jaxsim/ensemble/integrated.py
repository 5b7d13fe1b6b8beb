"""The rate equations as an ensemble, for `method=js.ODE()`."""

from typing import Any

import jax
import numpy as np

from jaxsim import ode
from jaxsim.ensemble.event_memory import carried_over, digest, event_layout
from jaxsim.ensemble.paths import SAVE_LESS, saved_dtypes
from jaxsim.ensemble.readout import Column
from jaxsim.ensemble.study import Study
from jaxsim.errors import ModelError
from jaxsim.network.event_queue import EventQueue
from jaxsim.network.functions import Value, array_module
from jaxsim.results import Ensemble, Status
from jaxsim.results.room import check_room
from jaxsim.results.storage import storable

storable(ode.ODE)


def integrated(study: Study, columns: tuple[Column, ...], dtype: Any) -> Ensemble:
    """The rate equations. Chains that have the same numbers are solved once."""
    for column in columns:
        if column.extreme:
            raise ModelError(
                f"ODE keeps no running extreme such as {column.name!r}: save more times."
            )
    grid, final, structure = study.grid, study.final, study.network.structure
    names, times = tuple(column.name for column in columns), study.times.shape[-1]
    rows = study.points, max(grid.values.shape[1], grid.amounts.shape[1])
    check_room(8.0 * rows[0] * rows[1] * len(names) * times, "The solutions", SAVE_LESS)
    slots = int(study.method.max_pending)
    layout = ("ode", digest(structure.events)), *event_layout(structure, slots)

    def flat(array: Value, tail: tuple[int, ...]) -> Value:
        return (
            array_module(array)
            .broadcast_to(array, (*rows, *tail))
            .reshape(rows[0] * rows[1], *tail)
        )

    def by_chain(array: Value) -> Value:
        array = array.reshape(*rows, *array.shape[1:])
        tail = array.shape[2:]
        return study.shaped(
            array_module(array).broadcast_to(array, (study.points, study.n, *tail)), *tail
        )

    memory = None
    if final is not None and layout[0] in final.layout:
        lead = len(final.swept.shape) + 1
        memory = {
            name: flat(x.reshape(len(grid.amounts), final.n, *x.shape[lead:]), x.shape[lead:])
            for name, x in final.memory.items()
            if name.startswith("events.")
        }
    elif final is not None and "pending" in final.memory:
        raise ModelError("ODE cannot go on from a run that left delayed reactions under way.")
    elif final is not None and structure.events:
        events = carried_over(final, EventQueue(structure, slots), grid.values)
        tosses = [np.zeros(rows, np.int64)] * any(event.shuffled for event in structure.events)
        leaves = enumerate(jax.tree.leaves([events, tosses]))
        memory = {f"events.{place}": flat(leaf, leaf.shape[2:]) for place, leaf in leaves}
    values, amounts = (flat(array, array.shape[2:]) for array in (grid.values, grid.amounts))
    solved = ode.integrate(
        study.method,
        study.network,
        values,
        amounts,
        study.times,
        study.t0,
        names,
        memory,
        study.on_failure,
    )
    reals = by_chain(solved.saved.astype(saved_dtypes(dtype, True)[1]))
    xp = array_module(reals)
    failed = by_chain(solved.failed)
    changed = solved.values[
        :, np.array([structure.param_index[p] for p in structure.changing_params], int)
    ]
    kept = {name: by_chain(array) for name, array in solved.memory.items()}
    kept |= {"touched": by_chain(solved.touched)} if structure.changing_params else {}
    return Ensemble(
        times=study.times,
        counts=np.zeros((*failed.shape, 0, times), np.int64),
        reals=reals,
        status=xp.where(failed, Status.SOLVER_FAILED, Status.OK).astype(np.int32),
        reached=np.broadcast_to(np.int32(times), failed.shape),  # a failed solution is NaN itself
        firings=np.broadcast_to(np.int64(0), failed.shape),
        final=study.final_state(by_chain(solved.amounts), by_chain(changed), kept, layout),
        first_chain=study.first_chain,
        per_chain=study.per_chain,
        origin=study.origin("xla"),
        count_names=(),
        real_names=names,
        order=names,
    )
