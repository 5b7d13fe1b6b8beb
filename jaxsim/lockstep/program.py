"""A program says what one chain does. A lane works through the queue of chains."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep.lane import Buffer, Lanes, Scalar, current, loop, only_if, select, when

MAX_CHAINS = 10**12
ABORTED = 1 << 41  # added to the queue's counter, once a lane at most, so that no chain starts

Kind = Literal["input", "table", "output", "sum", "scratch"]


class Output(NamedTuple):
    """A row for each chain, or, if `summed`, one row a job that all its chains add to."""

    width: int
    dtype: Any
    summed: bool = False
    zeroed: bool = False  # otherwise entries that no chain writes are undefined


class Chain(NamedTuple):
    """One chain's place in a launch, and its rows of the launch's arrays."""

    job: Scalar
    row: Scalar

    @property
    def number(self) -> Scalar:
        """Its index in the job, whichever device runs it."""
        return self.row + current().size("first")

    def buffer(self, name: str) -> Buffer:
        size = current().size
        return Buffer(name, self.job * size(f"{name}.job") + self.row * size(f"{name}.row"))


class Program(abc.ABC):
    """The life of one chain, in JAX. Programs are hashable: kernels are cached by them.

    Its state is a pytree of scalars and small arrays. Only `advance` runs in vector lanes.
    """

    has_short_chains = False  # if so, lanes take more of them from the queue at once

    @property
    def tables(self) -> Mapping[str, np.ndarray]:
        """Flat arrays that every chain reads as `Buffer(name)`."""
        return {}

    @property
    def scratch(self) -> Mapping[str, tuple[int, Any]]:
        """The length and type of arrays that a chain has to itself while it runs, uncleared."""
        return {}

    @property
    def vectors(self) -> int:
        """How many of a CPU's vectors to run abreast: 0 for code that branches too much for any."""
        return 2

    @property
    def fewest_lanes(self) -> int:
        """The lanes of the CPU kernel that runs a few chains soonest."""
        return 1

    @abc.abstractmethod
    def start(self, chain: Chain) -> Any: ...

    def prepare(self, chain: Chain, state: Any) -> Any:
        """Runs after `start`, and whenever `attend` asks for it."""
        return state

    def is_held(self, state: Any) -> Scalar:
        """Whether a chain that has just been prepared is known to be unable to advance."""
        return np.False_

    def advance(self, chain: Chain, state: Any) -> tuple[Any, Scalar]:
        """The hot part: a bounded amount of work. Also returns whether the chain can go on."""
        return state, np.False_

    def attend(self, chain: Chain, state: Any) -> tuple[Any, Scalar, Scalar]:
        """Sees to a chain that cannot. Also returns whether it has ended, or needs `prepare`."""
        return state, np.True_, np.False_

    @abc.abstractmethod
    def finish(self, chain: Chain, state: Any) -> Scalar:
        """Writes the last outputs. Returns whether the whole launch should be given up."""

    @property
    def report_width(self) -> int:
        return 1

    def report(self, chain: Chain, state: Any) -> None:  # noqa: B027
        """Writes why to `Buffer("report")`. Only the first chain to give the launch up is asked."""

    def progress(self, chain: Chain, state: Any) -> Scalar:
        """The fraction of the chain's work that is done."""
        return np.float64(0)


_IDLE, _UNPREPARED, _MOVING, _STALLED, _ENDED = np.arange(5, dtype=np.int32)


class Registers(NamedTuple):
    """All that a lane keeps between launches. It starts as zeros."""

    retired: Scalar  # 1 once the queue is empty
    unfinished: Scalar  # chains taken from the queue but not done, for the progress bar
    phase: Scalar
    chain: Chain
    ticket: Scalar
    tickets_end: Scalar
    state: Any


@dataclasses.dataclass(frozen=True)
class Task:
    """A program, and the kinds and types of the arrays it is launched with."""

    program: Program
    arrays: tuple[tuple[str, Kind, np.dtype], ...]

    @functools.cached_property
    def buffers(self) -> dict[str, tuple[Kind, np.dtype]]:
        program = self.program
        listed: list[tuple[str, Kind, np.dtype]] = [
            *self.arrays,
            ("counter", "output", np.dtype(np.int64)),
            ("report", "output", np.dtype(np.float64)),
        ]
        listed += [(name, "table", table.dtype) for name, table in program.tables.items()]
        listed += [(name, "scratch", np.dtype(own[1])) for name, own in program.scratch.items()]
        found = {name: (kind, dtype) for name, kind, dtype in listed}
        assert len(found.keys() - {"sizes", "registers"}) == len(listed), "buffers share a name"
        return found

    @functools.cached_property
    def size_names(self) -> tuple[str, ...]:
        parts = ("width", "job", "row")
        own = [f"{name}.{part}" for name, _, _ in self.arrays for part in parts]
        return ("budget", "chunk", "jobs", "rows", "first", *own)

    def blank_registers(self, lanes: Lanes) -> Registers:
        index = np.int64(0)
        chain = Chain(index, index)
        start = lanes.threaded(self.program.start)
        shapes = jax.eval_shape(lambda: start((chain, lanes.memory))[0])
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return Registers(index, np.float64(0), _IDLE, chain, index, index, state)

    def run_lane(self) -> None:
        """Runs chains from the queue until it is empty or the launch's budget is spent."""
        lanes, program = current(), self.program
        rows = lanes.size("rows")

        def in_phase(
            phase: Scalar, change: Callable[[Registers], Registers], rare: bool = False
        ) -> None:
            def run() -> None:
                recalled = lanes.recall()
                lanes.keep(change(recalled), recalled)

            r = lanes.recall()
            only_if((r.phase == phase) & (r.retired == 0), run, rare)

        def take_tickets(r: Registers) -> Registers:
            first = lanes.take(lanes.size("chunk"))
            end = jnp.minimum(first + lanes.size("chunk"), lanes.size("jobs") * rows)
            job, row = lax.div(first, rows), lax.rem(first, rows)
            return r._replace(ticket=first, tickets_end=end, chain=Chain(job, row - 1))

        def begin(r: Registers) -> Registers:
            wraps = r.chain.row + 1 == rows
            chain = Chain(r.chain.job + wraps, jnp.where(wraps, 0, r.chain.row + 1))
            state = program.start(chain)
            return r._replace(phase=_UNPREPARED, chain=chain, ticket=r.ticket + 1, state=state)

        def refill(r: Registers) -> Registers:
            r = when(r.ticket >= r.tickets_end, take_tickets, r)
            retired = r.ticket >= r.tickets_end
            return when(~retired, begin, r._replace(retired=retired.astype(np.int64)))

        def prepare(r: Registers) -> Registers:
            state = program.prepare(r.chain, r.state)
            return r._replace(phase=select(program.is_held(state), _STALLED, _MOVING), state=state)

        def advance(r: Registers) -> Registers:
            state, moving = program.advance(r.chain, r.state)
            return r._replace(phase=jnp.where(moving, _MOVING, _STALLED), state=state)

        def attend(r: Registers) -> Registers:
            state, ended, unprepared = program.attend(r.chain, r.state)
            phase = jnp.where(ended, _ENDED, jnp.where(unprepared, _UNPREPARED, _MOVING))
            return r._replace(phase=phase, state=state)

        def finish(r: Registers) -> Registers:
            def give_up(retired: Scalar) -> Scalar:
                is_first = lanes.take(np.int64(ABORTED)) < ABORTED
                only_if(is_first, lambda: program.report(r.chain, r.state))
                return np.int64(1)

            retired = when(program.finish(r.chain, r.state), give_up, r.retired)
            return r._replace(phase=_IDLE, retired=retired)

        def get_moving() -> None:
            def see_to(turns: Scalar) -> Scalar:
                in_phase(_STALLED, attend)
                in_phase(_ENDED, finish)
                in_phase(_IDLE, refill)
                in_phase(_UNPREPARED, prepare)
                return jnp.where(lanes.recall().phase == _STALLED, turns - 1, 0)

            # A held chain gets a second turn, so that its lane does not sit out a whole advance.
            loop(lambda turns: turns > 0, see_to, np.int64(2))

        def one_round(rounds: Scalar) -> Scalar:
            r = lanes.recall()
            only_if((r.phase != _MOVING) & (r.retired == 0), get_moving, rare=True)
            in_phase(_MOVING, advance)
            return rounds + 1

        def unspent(rounds: Scalar) -> Scalar:
            return (rounds < lanes.size("budget")) & (lanes.count(lanes.recall().retired == 0) > 0)

        def take_stock() -> None:
            r = lanes.recall()
            left = when(
                r.phase != _IDLE, lambda _: 1.0 - program.progress(r.chain, r.state), np.float64(0)
            )
            lanes.keep(r._replace(unfinished=left + jnp.maximum(r.tickets_end - r.ticket, 0)), r)

        lanes.together(unspent, one_round, np.int64(0))
        only_if(lanes.recall().phase >= _IDLE, take_stock, rare=True)
