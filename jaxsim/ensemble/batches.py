"""Sums over chains whose starts are drawn a batch at a time."""

import operator
from collections.abc import Mapping

import jax
import numpy as np

from jaxsim import lockstep
from jaxsim.ensemble.progress import Progress
from jaxsim.ensemble.starts import Starts
from jaxsim.ensemble.study import Study
from jaxsim.ensemble.sums import Sums
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced


def summed(
    study: Study,
    observer: Sums,
    starts: Starts | None,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, lockstep.Output],
    progress: Progress | None,
    chains: range,
) -> tuple[dict[str, Value], str]:
    """The outputs of these chains, and the engine that ran them."""
    engines = []

    def launch(first: Value, n: int, report: Progress | None = None) -> dict[str, Value]:
        own = {name: _rows(array, first, n) for name, array in inputs.items()}
        own["place"] = own["place"] + first * np.array([0, 1])
        if starts is not None:
            own["amounts"] = starts.amounts(study.key, study.first_chain + first, n)
        arrays, engine = study.run(
            observer.readout.system, observer, own, outputs, report, range(n)
        )
        engines.append(engine)
        return arrays if is_tracing() else jax.tree.map(np.asarray, arrays)

    batch = min(starts.batch, len(chains)) if starts else len(chains)
    odd = len(chains) % batch or batch
    later = chains[odd::batch]

    def add(k: Value, total: dict[str, Value]) -> dict[str, Value]:
        done = odd + k * batch
        report = progress and lockstep.share_of(progress, range(done, done + batch), len(chains))
        return jax.tree.map(operator.add, total, launch(chains.start + done, batch, report))

    total = launch(chains.start, odd, lockstep.share_of(progress, range(odd), len(chains)))
    if later and is_tracing():
        return jax.lax.fori_loop(0, len(later), add, total), engines[0]
    for k in range(len(later)):
        total = add(k, total)
    return total, engines[0]


def _rows(array: Value, first: Value, n: int) -> Value:
    if is_traced(first) and array.shape[1] > 1:
        return jax.lax.dynamic_slice_in_dim(array, first, n, 1)
    return array if is_traced(first) else lockstep.rows_of(array, range(first, first + n))
