"""`simulate`: the saved paths of an ensemble."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsim import ode
from jaxsim.ensemble import resuming
from jaxsim.ensemble.event_memory import carried_over, digest, event_layout
from jaxsim.ensemble.paths import GROUPS, Paths
from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.readout import Column, columns_for, readout_for
from jaxsim.ensemble.starts import Law
from jaxsim.ensemble.study import Options, Study, prepare
from jaxsim.errors import ModelError
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.network import Network
from jaxsim.network.event_queue import EventQueue
from jaxsim.network.functions import Value, array_module
from jaxsim.network.overrides import refuse_keywords
from jaxsim.results import Ensemble, Final, Status
from jaxsim.results.room import check_room
from jaxsim.results.storage import storable

storable(ode.ODE)
_PENDING_BYTES = 32e6  # set aside at first for the delayed reactions left in `final`
_SMALLER = "Save fewer times or names (save=), pass a smaller dtype=, or use js.statistics."


def simulate(
    net: Network,
    times: Any,
    *,
    n: int | None = None,
    seed: Any = None,
    method: Any = None,
    save: str | Iterable[str] | None = None,
    dtype: Any = None,
    params: Mapping[str, Any] | None = None,
    initial: Mapping[str, Any] | Final | Law | None = None,
    sweep: Mapping[str, Any] | None = None,
    per_chain: Mapping[str, Any] | None = None,
    first_chain: int = 0,
    t0: float | None = None,
    engine: str = "auto",
    on_failure: str = "raise",
    max_firings: float = 1e9,
    max_pending: int = 10_000,
    progress: bool | None = None,
    **stray: Any,
) -> Ensemble:
    """Runs `n` chains of a network, and keeps their values at `times`.

    Args:
        times: an end time, for 101 even points from `t0`, or a non-decreasing array.
        n: the number of chains; by default 1, or as many as `initial` or `per_chain` holds.
        seed: a whole number or a JAX key. Needed unless the method is `ODE` or the run goes on.
        method: by default an exact one, picked from the model.
        save: the names to keep, which may include "max(I)" and "min(I)". By default all.
        dtype: the type of the saved counts; by default int64, or float64 for continuous methods.
        params: values to use in place of the network's.
        initial: counts to use in place of the network's; an earlier run's `final`; or a
            `Distribution` or `Stationary` to draw each chain's start from.
        sweep: values of parameters or initial counts; each name adds a leading axis.
        per_chain: one value of a parameter or initial count for each chain.
        first_chain: the number of the first chain, to run a study in pieces.
        t0: when the model starts; by default 0, or the time of `initial`.
        engine: "auto", "fused" or "vmap".
        on_failure: "raise", or "flag" to mark chains that fail in `status` and go on.
        max_firings: the most firings (for an approximate method, steps) in one chain.
        max_pending: the most delayed reactions under way in one chain.
        progress: whether to show a bar on a long run; by default, in terminals and notebooks.

    >>> run = js.simulate(js.models.gene_expression(), 200.0, n=1000, seed=0)
    >>> run["P"].shape
    (1000, 101)
    """
    shared = {name: value for name, value in locals().items() if name in Options.__annotations__}
    refuse_keywords(stray, [*shared, "save", "dtype"])
    study = prepare(net, times, shared)
    columns = columns_for(study.network, save)
    return (integrated if isinstance(study.method, ode.ODE) else _sampled)(study, columns, dtype)


def _dtypes(dtype: Any, fractional: bool) -> tuple[np.dtype, np.dtype]:
    try:
        chosen = np.dtype(dtype if dtype is not None else np.float64 if fractional else np.int64)
    except TypeError:
        chosen = np.dtype(object)
    if chosen.name in ("float32", "float64"):
        return chosen, chosen
    if chosen.kind not in "iu" or fractional:
        kinds = "for this method" if fractional else "or an integer type"
        raise ModelError(f"dtype must be float32 or float64 {kinds}, not {dtype!r}.")
    return chosen, np.dtype(np.float64)


def _sampled(study: Study, columns: tuple[Column, ...], dtype: Any) -> Ensemble:
    system, chains = study.system(), study.points * study.n
    observer = Paths(readout_for(system, columns), _dtypes(dtype, system.fractional))
    inputs, times = study.inputs(system), study.times.shape[-1]
    room = min(study.max_pending, max(8, int(_PENDING_BYTES / 16 / chains)))
    if study.final is not None and "pending" in study.final.memory and is_tracing():
        room = study.final.memory["pending"].shape[-1] // 2  # a scan's carry keeps its shape
    with progress_bar(study.progress, chains) as progress:
        while True:
            outputs = observer.outputs(times) | resuming.outputs(system, room)
            size = sum(
                output.width * np.dtype(output.dtype).itemsize for output in outputs.values()
            )
            check_room(chains * size, f"The paths of {chains:,} chains", _SMALLER)
            arrays, engine = study.run(system, observer, inputs, outputs, progress)
            if not system.delayed or is_tracing() or arrays["pending"][..., 0].max() <= room:
                break
            room = min(study.max_pending, int(1.25 * arrays["pending"][..., 0].max()))
            del arrays

    fingerprint = resuming.fingerprint(
        system, study.method, study.grid.values, study.network.extras
    )
    on_device = isinstance(arrays["firings"], jax.Array) and not is_tracing()
    widths = *map(len, observer.readout.names), system.species_count
    parts, memory = (_arranged_in_place if on_device else _arranged)(
        {name: arrays.pop(name) for name in GROUPS if name in arrays},
        arrays | {"fingerprint": fingerprint},
        (*study.grid.shape, study.n),
        times,
        widths,
        observer.dtypes,
    )
    final = _final(
        study, parts.pop("amounts"), parts.pop("changed"), memory, resuming.layout(system)
    )
    return Ensemble(
        **parts,
        times=study.times,
        final=final,
        first_chain=study.first_chain,
        per_chain=study.per_chain,
        origin=study.origin(engine),
        count_names=observer.readout.names[0],
        real_names=observer.readout.names[1],
        order=tuple(column.name for column in columns),
    )


def _arranged(
    paths: dict[str, Value],
    arrays: dict[str, Value],
    chains: tuple[int, ...],
    times: int,
    widths: Any,
    dtypes: Any,
) -> tuple[dict[str, Value], dict[str, Value]]:
    """A kernel's outputs as the arrays of an Ensemble, and as the memory of its Final."""
    xp = array_module(arrays["firings"])
    fingerprint = xp.broadcast_to(arrays["fingerprint"], arrays["firings"].shape)
    rows = {
        name: x.reshape(*chains, x.shape[-1])
        for name, x in (arrays | {"fingerprint": fingerprint}).items()
    }
    parts = {
        name: paths[name].reshape(*chains, width, times)
        if width
        else xp.zeros((*chains, 0, times), dtype)
        for name, width, dtype in zip(GROUPS, widths, dtypes, strict=False)
    }
    final, outcome = rows["final"], rows["outcome"]
    parts |= {
        "status": outcome[..., 0],
        "reached": outcome[..., 1],
        "firings": rows["firings"][..., 0],
    }
    parts |= {"amounts": final[..., : widths[2]], "changed": final[..., widths[2] : -1]}
    memory = {
        name: x
        for name, x in rows.items()
        if name in ("stream", "events", "pending", "fingerprint")
    }
    return parts, memory | {"clock": final[..., -1:], "status": outcome[..., :1]}


# On a GPU this is one call in place of a dozen, and reshapes the paths without copying them.
_arranged_in_place = jax.jit(_arranged, static_argnums=(2, 3, 4, 5), donate_argnums=0)


def _final(
    study: Study, amounts: Value, changed: Value, memory: dict[str, Value], layout: Any
) -> Final:
    return Final(
        time=study.times[-1],
        amounts=amounts,
        changed=changed,
        memory=memory,
        key=study.key,
        swept=study.swept,
        species=study.network.species,
        changing=study.network.structure.changing_params,
        layout=layout,
    )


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
    check_room(8.0 * rows[0] * rows[1] * len(names) * times, "The solutions", _SMALLER)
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
    reals = by_chain(solved.saved.astype(_dtypes(dtype, True)[1]))
    xp = array_module(reals)
    failed = by_chain(solved.failed)
    changed = solved.values[
        :, np.array([structure.param_index[p] for p in structure.changing_params], int)
    ]
    kept = {name: by_chain(array) for name, array in solved.memory.items()}
    return Ensemble(
        times=study.times,
        counts=np.zeros((*failed.shape, 0, times), np.int64),
        reals=reals,
        status=xp.where(failed, Status.SOLVER_FAILED, Status.OK).astype(np.int32),
        reached=np.broadcast_to(np.int32(times), failed.shape),  # a failed solution is NaN itself
        firings=np.broadcast_to(np.int64(0), failed.shape),
        final=_final(study, by_chain(solved.amounts), by_chain(changed), kept, layout),
        first_chain=study.first_chain,
        per_chain=study.per_chain,
        origin=study.origin("xla"),
        count_names=(),
        real_names=names,
        order=names,
    )
