"""`first_passage`: when each chain first meets a condition."""

import dataclasses
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.state import Observer, State
from jaxsim.ensemble.study import Options, Study, end_time, prepare
from jaxsim.lockstep import Chain, Output
from jaxsim.methods.system import System
from jaxsim.network import Network
from jaxsim.network.conditions import parse_condition
from jaxsim.network.expression import Expression, show
from jaxsim.results.passage import Counts, FirstPassage
from jaxsim.results.room import check_room
from jaxsim.results.status import Status


@dataclasses.dataclass(frozen=True)
class _Arrival(Observer):
    system: System

    def finish(self, chain: Chain, state: State) -> None:
        position, counts = state.position, chain.buffer("state")
        time = jnp.where(state.passed, state.stopped_at, np.inf)
        chain.buffer("time")[0] = jnp.where(position.fault == Status.OK, time, np.nan)
        chain.buffer("status")[0] = position.fault
        chain.buffer("firings")[0] = position.firings
        self.system.for_each_species(position, lambda i, count, _: counts.write(i, [count]), None)


def first_passage(
    net: Network, condition: str, t_max: Any, **options: Unpack[Options]
) -> FirstPassage:
    """Runs each chain until `condition` holds, or to `t_max`. Takes the arguments of `simulate`.

    An approximate method looks at the condition after each of its steps.

    >>> passage = js.first_passage(js.models.schlogl(k4=2.0), "X >= 80", 100.0, n=1000, seed=0)
    >>> float(passage.probability)
    1.0
    """
    study = prepare(net, end_time(t_max, "t_max"), options, "js.first_passage")
    formula = parse_condition(study.network.structure, condition)
    return study.with_room(lambda own: _arrivals(own, formula))


def _arrivals(study: Study, formula: Expression) -> FirstPassage:
    system, chains = study.system(formula), study.points * study.n
    check_room(
        chains * 8.0 * (system.species_count + 2.5),
        f"{chains:,} arrivals",
        "Use first_chain= to run pieces.",
    )
    outputs = {
        "time": Output(1, np.float64),
        "state": Output(system.species_count, np.float64 if system.fractional else np.int64),
        "status": Output(1, np.int32),
        "firings": Output(1, np.int64),
    }
    with progress_bar(study.progress, chains) as progress:
        arrays, engine = study.run(
            system, _Arrival(system), study.inputs(system), outputs, progress
        )
    return FirstPassage(
        times=study.shaped(arrays["time"]),
        state=Counts(study.shaped(arrays["state"], system.species_count), study.network.species),
        status=study.shaped(arrays["status"]),
        firings=study.shaped(arrays["firings"]),
        t_max=study.times[0],
        first_chain=study.first_chain,
        origin=study.origin(engine),
        condition=show(formula),
    )
