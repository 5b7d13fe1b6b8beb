"""The life of one Metropolis-Hastings chain, plain or with a ladder of temperatures."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.lockstep import Buffer, Chain, Scalar
from jaxsim.lockstep.lane import current
from jaxsim.lockstep.random import Stream, exponential, stream_for
from jaxsim.metropolis.looping import abreast, copy
from jaxsim.metropolis.proposals import GaussianStep, OwnStep, next_key
from jaxsim.metropolis.traced import Traced
from jaxsim.network.functions import Value

MOST_FUSED = 6000  # operations: a larger density compiles slowly, and XLA runs it as fast
_MOST_BATCHED = 500


class Moves(enum.IntEnum):
    """Which axes a proposal changes. A step with none evaluates the density where it stands."""

    ALL = 0
    ONE_BY_ONE = 1
    NONE = 2


class Plan(NamedTuple):
    steps: Scalar
    thin: Scalar
    moves: Scalar


class Point(NamedTuple):
    x: Value
    log_density: Scalar


class State(NamedTuple):
    stream: Stream
    point: Point
    taken: Scalar
    accepted: Scalar
    undefined: Scalar  # proposals of NaN density


# (stream, point, rung, axes that move) -> stream, point, whether accepted, whether undefined
Step = Callable[..., tuple[Stream, Point, Scalar, Scalar]]


@dataclasses.dataclass(frozen=True)
class Walk(lockstep.Program):
    """Goes on from its row of "points" and "streams", and leaves them for the next launch.

    Each job has a "key", and for each rung a "factor" for the proposal and a "temperature".
    A chain's "stride" multiplies its factors.
    """

    density: Traced
    proposal: GaussianStep | OwnStep
    dimensions: int
    noisy: bool
    rungs: int = 1

    @property
    def is_costly(self) -> bool:
        """Whether evaluating the density, or compiling it again, outweighs all else."""
        return self.density.solves and self.density.size > MOST_FUSED

    @property
    def _factor_size(self) -> int:
        return self.proposal.factor_size(self.dimensions)

    @property
    def scratch(self) -> Mapping[str, tuple[int, Any]]:
        # Vector lanes read their own scratch at once, but an input one lane at a time.
        return {
            "factors": (self.rungs * self._factor_size, np.float64),
            "ladder": (self.rungs, np.float64),
            "noise": (self.dimensions + 1, np.float32),
        }

    @property
    def vectors(self) -> int:
        return 4 if self.density.size < 400 else 2

    def outputs(self, records: int) -> dict[str, lockstep.Output]:
        return {
            "samples": lockstep.Output(records * self.dimensions, np.float64),
            "last_points": lockstep.Output(self.rungs * (self.dimensions + 1), np.float64),
            "last_streams": lockstep.Output(4, np.uint32),
            "counts": lockstep.Output(self.rungs + 1, np.int64),
        }

    def _load(self, points: Buffer, rung: Scalar) -> Point:
        row = points.read_array(rung * (self.dimensions + 1), self.dimensions + 1)
        return Point(row[:-1], row[-1])

    def _store(self, points: Buffer, rung: Scalar, point: Point) -> None:
        points.write(rung * (self.dimensions + 1), [*point.x, point.log_density])

    def start(self, chain: Chain) -> State:
        factor, stride = chain.buffer("factor"), chain.buffer("stride")[0]
        lockstep.for_range(
            0,
            self.rungs * self._factor_size,
            lambda index, _: Buffer("factors").write(index, [stride * factor[index]]),
        )
        copy(chain.buffer("temperature"), Buffer("ladder"), self.rungs)
        carried = Stream(*chain.buffer("streams").read(0, 4))
        unseeded = (carried.a | carried.b | carried.c | carried.d) == 0
        seeded = stream_for(chain.buffer("key").read(0, 2), chain.number)
        stream, zero = lockstep.select(unseeded, seeded, carried), np.int64(0)
        return State(stream, self._load(chain.buffer("points"), 0), zero, zero, zero)

    def _step(self, chain: Chain) -> Step:
        # Under vmap a solver takes all its branches, which on large arrays can cost 50 times more.
        one_by_one = self.is_costly and self.density.widest > _MOST_BATCHED and not self.noisy
        density, propose = self.density.bound(chain, one_by_one), self.proposal.bound(chain)

        def step(stream: Stream, point: Point, rung: Scalar, wanted: Any) -> Any:
            factor = Buffer("factors", rung * self._factor_size)
            stream, y, log_ratio = propose(stream, point.x, factor, wanted)
            stream, *key = next_key(stream) if self.noisy else (stream,)
            (log_density,) = density(y, *key)
            stream, allowance = exponential(stream)
            undefined = jnp.isnan(log_density)
            if log_ratio is not None:
                allowance, undefined = allowance + log_ratio, undefined | jnp.isnan(log_ratio)
            accepted = point.log_density - log_density < allowance * Buffer("ladder")[rung]
            moved = lockstep.select(accepted, Point(y, log_density), point)
            return stream, moved, accepted, undefined

        return step

    def advance(self, chain: Chain, state: State) -> tuple[State, Scalar]:
        plan, step = Plan(*chain.buffer("plan").read(0, 3)), self._step(chain)
        d, thin, samples = self.dimensions, plan.thin.astype(np.int32), chain.buffer("samples")

        def one(_: Scalar, carry: Any) -> Any:
            stream, point, accepted, undefined, axis, wait, place = carry

            def wanted(j: Scalar) -> Scalar:
                return (plan.moves == Moves.ALL.value) | (axis == j)

            stream, point, took, failed = step(stream, point, 0, wanted)
            due = wait == 1
            lockstep.only_if(due, lambda: samples.write(place, list(point.x)))
            return (
                stream,
                point,
                accepted + took,
                undefined + failed,
                jnp.where(axis == d - 1, 0, axis + 1),
                jnp.where(due, thin, wait - 1),
                jnp.where(due, place + d, place),
            )

        zero = np.int32(0)
        axis = jnp.where(plan.moves == Moves.NONE.value, d + 1, state.taken % d).astype(np.int32)
        kept, since = jnp.divmod(state.taken, plan.thin)
        taken, (stream, point, accepted, undefined, *_) = abreast(
            jnp.minimum(plan.steps - state.taken, current().burst),
            one,
            (state.stream, state.point, zero, zero, axis, thin - since.astype(np.int32), kept * d),
        )
        counts = state.taken + taken, state.accepted + accepted, state.undefined + undefined
        return State(stream, point, *counts), counts[0] < plan.steps

    def finish(self, chain: Chain, state: State) -> Scalar:
        self._store(chain.buffer("last_points"), 0, state.point)
        chain.buffer("last_streams").write(0, state.stream)
        chain.buffer("counts").write(0, [state.undefined, state.accepted])
        return ~jnp.isfinite(state.point.log_density)

    @property
    def report_width(self) -> int:
        return self.dimensions + 3

    def report(self, chain: Chain, state: State) -> None:
        value = state.point.log_density
        value = jnp.where((value < 0) & (state.undefined > 0), np.nan, value)
        Buffer("report").write(0, [chain.number, state.accepted, value, *state.point.x])

    def progress(self, chain: Chain, state: State) -> Scalar:
        return state.taken / chain.buffer("plan")[0]


@dataclasses.dataclass(frozen=True)
class TemperedWalk(Walk):
    """A step moves each rung, hottest first, and offers it a swap with the one above."""

    @property
    def scratch(self) -> Mapping[str, tuple[int, Any]]:
        rungs = self.rungs * (self.dimensions + 1), np.float64
        return {**super().scratch, "rungs": rungs, "swaps": (self.rungs, np.int64)}

    def start(self, chain: Chain) -> State:
        copy(chain.buffer("points"), Buffer("rungs"), self.rungs * (self.dimensions + 1))
        Buffer("swaps").write(0, [np.int64(0)] * self.rungs)
        return super().start(chain)

    def _step(self, chain: Chain) -> Step:
        move, rungs, ladder = super()._step(chain), Buffer("rungs"), Buffer("ladder")

        def step(stream: Stream, coldest: Point, _: Scalar, wanted: Any) -> Any:
            def visit(index: Scalar, carry: Any) -> Any:
                rung = self.rungs - 1 - index
                above = jnp.minimum(rung + 1, self.rungs - 1)
                stream, point, *outcome = move(carry[0], self._load(rungs, rung), rung, wanted)
                hotter = self._load(rungs, above)
                stream, allowance = exponential(stream)
                gap = 1 / ladder[rung] - 1 / ladder[above]
                swaps = (index > 0) & (gap * (point.log_density - hotter.log_density) < allowance)
                point, hotter = lockstep.select(swaps, (hotter, point), (point, hotter))
                self._store(rungs, above, hotter)
                self._store(rungs, rung, point)
                Buffer("swaps").add(rung, [swaps])
                return stream, point, *outcome

            return lockstep.for_range(0, self.rungs, visit, (stream, coldest, np.False_, np.False_))

        return step

    def finish(self, chain: Chain, state: State) -> Scalar:
        copy(Buffer("rungs"), chain.buffer("last_points"), self.rungs * (self.dimensions + 1))
        chain.buffer("counts").write(2, Buffer("swaps").read(0, self.rungs - 1))
        return super().finish(chain, state)
