"""`trace`: every event of one chain."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.paths import GROUPS, Reading
from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.readout import Column, columns_for, readout_for
from jaxsim.ensemble.state import State
from jaxsim.ensemble.study import Options, Study, end_time, prepare, whole_number
from jaxsim.errors import ModelError, SimulationError
from jaxsim.lockstep import Buffer, Chain, Output, Scalar, only_if
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.methods.firing import index_of
from jaxsim.methods.method import Exact
from jaxsim.methods.system import Position, Setting
from jaxsim.network import Network
from jaxsim.results.room import check_room
from jaxsim.results.trace import Trace, drifts

_FIRST_BYTES = 1 << 26  # untouched pages cost nothing


def _store(row: Buffer, room: Scalar, entry: Scalar, place: Scalar, value: Scalar, _: None) -> None:
    row[place * room + entry] = value


@dataclasses.dataclass(frozen=True)
class _Recorder(Reading):
    """Writes what there is room for, and counts the rest."""

    one_at_a_time = True

    def start(self) -> Any:
        return np.int64(0), super().start()

    def moved(
        self,
        chain: Chain,
        seen: Any,
        position: Position,
        setting: Setting,
        reaction: Any,
        go: Scalar,
    ) -> Any:
        entry, extremes = seen[0], self.readout.extremes(seen[1], position, setting)
        room = chain.buffer("when").width

        def write() -> None:
            chain.buffer("when")[entry] = position.now
            chain.buffer("reactions")[entry] = -1 if reaction is None else index_of(reaction)
            for group, name in enumerate(GROUPS):
                store = functools.partial(_store, chain.buffer(name), room, entry)
                self.readout.visit(group, (position, setting, position.now, extremes), store)

        only_if(go & (entry < room), write)
        return entry + jnp.where(go, 1, 0), extremes

    def finish(self, chain: Chain, state: State) -> None:
        chain.buffer("entries")[0] = state.seen[0]


def trace(
    net: Network,
    t_end: Any,
    *,
    save: str | Iterable[str] | None = None,
    max_events: int = 10**8,
    **options: Unpack[Options],
) -> Trace:
    """Every event of the chain that `simulate` would number `first_chain`, by an exact method.

    >>> path = js.trace(js.models.birth_death(), 1000.0, seed=0)
    >>> int(path.pmf("X").argmax()) in (9, 10)
    True
    """
    if is_tracing():
        raise ModelError(
            "The length of a trace is not known beforehand, so it cannot be under jit."
        )
    study = prepare(net, end_time(t_end, "t_end"), options, "js.trace")
    if study.n != 1 or study.grid.axes or study.on_failure != "raise":
        raise ModelError("A trace is of one chain: it takes no n=, sweep= or on_failure=.")
    if not isinstance(study.method, Exact):
        raise ModelError(f"{study.method!r} does not go event by event. Use an exact method.")
    limit = whole_number(max_events, "max_events", 1)
    study = dataclasses.replace(study, max_firings=min(study.max_firings, limit + 1.0))
    return study.with_room(lambda own: _recorded(own, columns_for(own.network, save), limit))


def _recorded(study: Study, columns: tuple[Column, ...], limit: int) -> Trace:
    system = study.system()
    readout = readout_for(system, columns)
    counts, reals = readout.names
    size = 12 + 8 * len(columns)
    room = _FIRST_BYTES // size
    with progress_bar(study.progress, 1) as progress:
        while True:
            outputs = {
                "when": Output(room, np.float64),
                "reactions": Output(room, np.int32),
                "counts": Output(max(1, room * len(counts)), np.int64),
                "reals": Output(max(1, room * len(reals)), np.float64),
                "entries": Output(1, np.int64),
            }
            try:
                arrays, engine = study.run(
                    system, _Recorder(readout), study.inputs(system), outputs, progress
                )
            except SimulationError as error:
                if study.max_firings <= limit or "passed max_firings" not in str(error):
                    raise
                raise SimulationError(
                    f"The trace has over {limit:,} events: raise max_events=."
                ) from None
            entries = int(arrays["entries"][0, 0, 0])
            if entries <= room:
                break
            check_room(2.0 * entries * size, f"{entries:,} events", "Save fewer names (save=).")
            room = entries

    def rows(name: str, count: int) -> np.ndarray:
        return np.asarray(arrays[name]).ravel()[: count * room].reshape(count, room)[:, :entries]

    by_name = dict(
        zip(counts + reals, [*rows("counts", len(counts)), *rows("reals", len(reals))], strict=True)
    )
    (times,), (reactions,) = rows("when", 1), rows("reactions", 1)
    # A stop that changed nothing, such as the end of a window, is no event.
    kept = reactions >= 0
    kept[0] = True
    stops = np.flatnonzero(~kept)
    for name in counts + tuple(name for name in reals if not drifts(study.network, name)):
        kept[stops] |= by_name[name][stops] != by_name[name][stops - 1]
    # A slice copies nothing, but it keeps all the room alive.
    events = slice(None) if kept.all() and 2 * entries > room else kept
    return Trace(
        times=times[events],
        reactions=reactions[events],
        values=tuple(by_name[column.name][events] for column in columns),
        t_end=study.times[0],
        origin=dataclasses.replace(
            study.origin(engine), network=study.network.restructured(system.structure)
        ),
        names=tuple(column.name for column in columns),
    )
