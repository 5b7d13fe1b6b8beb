"""Observers that run a tracker beside each chain, and keep or add up what it finds."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.paths import Paths
from jaxsim.ensemble.state import State
from jaxsim.inference.gradients.tracker import Move, Tracker
from jaxsim.lockstep import Chain, Output, Scalar
from jaxsim.methods.direct import unrolled_cost
from jaxsim.methods.method import Scratch
from jaxsim.results.status import Status


class _Seen(NamedTuple):
    extremes: Any
    tracked: Any


@dataclasses.dataclass(frozen=True)
class Kept(Paths):
    """Each chain's saved values; with a tracker, also their slopes and the last time's score."""

    tracker: Tracker | None

    def vectors(self, wanted: int) -> int:
        """A loop with a tracker's sums must still fit the processor's cache of instructions."""
        cost = unrolled_cost(self.tracker.system.structure) if self.tracker else 0
        return min(wanted, 4 if cost <= 10 else 2 if cost <= 40 else 1)

    @property
    def tables(self) -> dict[str, np.ndarray]:
        return super().tables | (self.tracker.tables if self.tracker else {})

    @property
    def scratch(self) -> Scratch:
        return self.tracker.scratch if self.tracker else {}

    @property
    def sloping(self) -> list[str]:
        columns = self.readout.columns if self.tracker else ()
        return [own.name for own in columns if self.tracker and self.tracker.moves(own.source)]

    def outputs(self, times: int) -> dict[str, Output]:
        found = super().outputs(times)
        if self.tracker:
            found["score"] = Output(self.tracker.width, np.float64)
        if self.tracker and self.sloping:
            found["slopes"] = Output(len(self.sloping) * times * self.tracker.width, np.float64)
        return found

    def start(self) -> _Seen:
        return _Seen(super().start(), self.tracker.start() if self.tracker else ())

    def view(self, state: State) -> Any:
        return super().view(state._replace(seen=state.seen.extremes))

    def stepped(self, chain: Chain, seen: _Seen, *move: Any) -> _Seen:  # type: ignore[override]
        tracked = self.tracker.stepped(chain, seen.tracked, Move(*move)) if self.tracker else ()
        return _Seen(super().stepped(chain, seen.extremes, *move), tracked)

    def stopped(self, chain: Chain, before: State, after: State) -> _Seen:
        extremes, tracked = after.seen
        return _Seen(
            super().stopped(chain, before, after._replace(seen=extremes)),
            self.tracker.stopped(chain, tracked, before, after) if self.tracker else (),
        )

    def save(self, chain: Chain, state: State) -> Scalar:
        for place, name in enumerate(self.sloping):
            assert self.tracker
            slope = self.tracker.slope(chain, state.seen.tracked, state, name)
            row = place * chain.buffer("times").width + state.saved
            chain.buffer("slopes").write(row * len(slope), list(slope))
        return super().save(chain, state)

    def finish(self, chain: Chain, state: State) -> None:
        chain.buffer("outcome").write(0, [state.position.fault, state.saved])
        chain.buffer("firings")[0] = state.position.firings
        if self.tracker:
            score = self.tracker.score(chain, state.seen.tracked, state)
            chain.buffer("score").write(0, list(score))


@dataclasses.dataclass(frozen=True)
class Summed(Kept):
    """Sums over chains for one quantity, in memory that does not depend on their number.

    With x its value less "centre", s the score so far and z = slope + x s, a time's row of "sums"
    has a count, x, and then z, s, z^2, z s and s^2 for each differentiated number.
    """

    tracker: Tracker
    drawn_start: bool  # whether the input "first_score" has the score of each chain's start

    def outputs(self, times: int) -> dict[str, Output]:
        return {"sums": Output(times * (2 + 5 * self.tracker.width), np.float64, summed=True)}

    def save(self, chain: Chain, state: State) -> Scalar:
        tracker, tracked, (column,) = self.tracker, state.seen.tracked, self.readout.columns
        group = 0 if self.readout.is_count(column) else 1
        x = self.readout.visit(group, self.view(state), lambda _, value, __: value, np.float64(0))
        x -= chain.buffer("centre")[0]
        s = tracker.score(chain, tracked, state)
        if self.drawn_start:
            s += chain.buffer("first_score").read_array(0, tracker.width)
        z = x * s + tracker.slope(chain, tracked, state, column.name) if self.sloping else x * s
        row = [1.0, x, *jnp.concatenate([z, s, z * z, z * s, s * s])]
        chain.buffer("sums").add(state.saved * len(row), row)
        return np.int32(Status.OK)

    def finish(self, chain: Chain, state: State) -> None:
        pass
