"""`simulate`: the saved paths of an ensemble."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsim import ode
from jaxsim.ensemble import resuming
from jaxsim.ensemble.integrated import integrated
from jaxsim.ensemble.paths import GROUPS, SAVE_LESS, Paths, saved_dtypes
from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.readout import Column, columns_for, readout_for
from jaxsim.ensemble.starts import Law
from jaxsim.ensemble.study import Options, Study, prepare
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.network import Network
from jaxsim.network.functions import Value, array_module
from jaxsim.network.overrides import refuse_keywords
from jaxsim.results import Ensemble, Final
from jaxsim.results.room import check_room

_PENDING_BYTES = 32e6  # set aside at first for the delayed reactions left in `final`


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
    first_chain: int | None = None,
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
        first_chain: the number of the first chain, to run a study in pieces; by default 0, or that
            of `initial`.
        t0: when the model starts; by default 0, or the time of `initial`.
        engine: "auto", "fused" or "vmap".
        on_failure: "raise", or "flag" to mark chains that fail in `status` and go on.
        max_firings: the most firings (for an approximate method, steps) in one chain.
        max_pending: the most delayed reactions under way in one chain. Up to 256, it is also how
            often a delayed event may be pending from the outset.
        progress: whether to show a bar on a long run; by default, in terminals and notebooks.

    >>> run = js.simulate(js.models.gene_expression(), 200.0, n=1000, seed=0)
    >>> run["P"].shape
    (1000, 101)
    """
    shared = {name: value for name, value in locals().items() if name in Options.__annotations__}
    refuse_keywords(stray, [*shared, "save", "dtype"])
    study = prepare(net, times, shared)
    columns = columns_for(study.network, save)
    solve = integrated if isinstance(study.method, ode.ODE) else _sampled
    return study.with_room(lambda own: solve(own, columns, dtype))


def _sampled(study: Study, columns: tuple[Column, ...], dtype: Any) -> Ensemble:
    system, chains = study.system(), study.points * study.n
    observer = Paths(readout_for(system, columns), saved_dtypes(dtype, system.fractional))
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
            check_room(chains * size, f"The paths of {chains:,} chains", SAVE_LESS)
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
    final = study.final_state(
        parts.pop("amounts"), parts.pop("changed"), memory, resuming.layout(system)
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
        if name in ("stream", "events", "pending", "fingerprint", "touched")
    }
    return parts, memory | {"clock": final[..., -1:], "status": outcome[..., :1]}


# On a GPU this is one call in place of a dozen, and reshapes the paths without copying them.
_arranged_in_place = jax.jit(_arranged, static_argnums=(2, 3, 4, 5), donate_argnums=0)
