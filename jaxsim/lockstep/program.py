"""A program says what one chain does. A lane works through the queue of chains."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep.lane import Buffer, Lanes, Scalar, current, only_if, when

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

    Its state is a pytree of scalars and small arrays, which the fused engine keeps in registers.
    """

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

    @abc.abstractmethod
    def start(self, chain: Chain) -> Any: ...

    @abc.abstractmethod
    def advance(self, chain: Chain, state: Any) -> tuple[Any, Scalar]:
        """Does a bounded amount of work. Returns the state, and whether the chain has ended."""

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


class Registers(NamedTuple):
    """All that a lane keeps between launches. It starts as zeros."""

    retired: Scalar
    unfinished: Scalar  # chains taken from the queue but not done, for the progress bar
    busy: Scalar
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
        return Registers(np.False_, np.float64(0), np.False_, chain, index, index, state)

    def run_lane(self, registers: Registers) -> Registers:
        """Runs chains from the queue until it is empty or the launch's budget is spent."""
        lanes, program = current(), self.program
        rows = lanes.size("rows")
        total = lanes.size("jobs") * rows

        def take_tickets(r: Registers) -> Registers:
            first = lanes.take(lanes.size("chunk"))
            end = jnp.minimum(first + lanes.size("chunk"), total)
            job = jnp.floor(first / jnp.maximum(rows, 1)).astype(np.int64)
            return r._replace(
                ticket=first, tickets_end=end, chain=Chain(job, first - job * rows - 1)
            )

        def begin(r: Registers) -> Registers:
            wraps = r.chain.row + 1 == rows
            chain = Chain(r.chain.job + wraps, jnp.where(wraps, 0, r.chain.row + 1))
            state = program.start(chain)
            return r._replace(busy=np.True_, chain=chain, ticket=r.ticket + 1, state=state)

        def refill(r: Registers) -> Registers:
            r = when(r.ticket >= r.tickets_end, take_tickets, r)
            retired = r.ticket >= r.tickets_end
            return when(~retired, begin, r._replace(retired=retired))

        def finish(r: Registers) -> Registers:
            def give_up(retired: Scalar) -> Scalar:
                is_first = lanes.take(np.int64(ABORTED)) < ABORTED
                only_if(is_first, lambda: program.report(r.chain, r.state))
                return np.True_

            retired = when(program.finish(r.chain, r.state), give_up, r.retired)
            return r._replace(busy=np.False_, retired=retired)

        def advance(r: Registers) -> Registers:
            state, ended = program.advance(r.chain, r.state)
            return when(ended, finish, r._replace(state=state), rare=True)

        def one_round(carry: tuple[Scalar, Registers]) -> tuple[Scalar, Registers]:
            rounds, r = carry
            r = when(~(r.busy | r.retired), refill, r)
            return rounds + 1, when(r.busy, advance, r)

        def unspent(carry: tuple[Scalar, Registers]) -> Scalar:
            return (carry[0] < lanes.size("budget")) & (lanes.count(~carry[1].retired) > 0)

        _, r = lanes.together(unspent, one_round, (np.int64(0), registers))
        left = when(
            r.busy, lambda _: 1.0 - program.progress(r.chain, r.state), np.float64(0), rare=True
        )
        return r._replace(unfinished=left + jnp.maximum(r.tickets_end - r.ticket, 0))
