"""A network as the kernel of a discrete method sees it, and the state of one of its chains."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import Buffer, Scalar, as_index, for_range
from jaxsim.lockstep.random import Stream
from jaxsim.methods.laws import SINCE, Laws, take_apart
from jaxsim.methods.tables import Tables, tabulate
from jaxsim.network.event_queue import SLOTS, EventQueue
from jaxsim.network.expression import Expression
from jaxsim.network.inputs import Input
from jaxsim.network.intervals import Interval, reads
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure

NUMBERS = Buffer("numbers")  # a tabled chain's counts, then its parameters, then two ones
MAX_COUNT = 2.0**53


class Position(NamedTuple):
    """What changes from one firing to the next."""

    counts: tuple[Scalar, ...]  # empty if the system is tabled
    now: Scalar
    stream: Stream
    firings: Scalar
    fault: Scalar  # a Status
    own: Any  # the method's
    pending: Any  # the number of delayed reactions under way, and when the first is due


class Line(NamedTuple):
    """The piece of an Interpolated input that a chain is on."""

    anchor: Scalar
    level: Scalar
    slope: Scalar
    end: Scalar  # the level that it runs to


class _OnLine(Input):
    def __init__(self, line: Line) -> None:
        self.line = line

    def __call__(self, t: Scalar) -> Scalar:
        anchor, level, slope, end = self.line
        value = level + slope * (t - anchor)
        # Rounding must not take a ramp that ends at 0 below it.
        return jnp.clip(value, jnp.minimum(level, end), jnp.maximum(level, end))


class Window(NamedTuple):
    """A stretch of time over which bounds on everything time-dependent hold."""

    span: Interval
    length: Scalar
    shortest: Scalar  # whether it could be no shorter
    signals: tuple[Interval, ...]


class Setting(NamedTuple):
    """What holds from one stop (event, breakpoint, arrival or end of a window) to the next."""

    values: tuple[Scalar, ...]  # empty if the system is tabled
    trees: tuple[Any, ...]
    lines: tuple[Line, ...]
    since: Scalar
    steady: tuple[Scalar, ...]
    window: Window | None


class TreeShape(NamedTuple):
    """The structure of a parameter that is an array or a pytree."""

    name: str
    tree: Any
    shapes: tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class System:
    structure: Structure
    stepped: tuple[str, ...]  # the parameters that are Steps
    smooth: tuple[str, ...]  # and Interpolated
    trees: tuple[TreeShape, ...]
    passage: Expression | None  # a condition that ends a chain
    tabled: bool  # else unrolled into registers
    fractional: bool  # whether amounts may be
    event_slots: int = SLOTS  # how often a delayed event may be pending at once

    @functools.cached_property
    def laws(self) -> Laws:
        return take_apart(self.structure, self.smooth, self.passage, not self.tabled)

    @functools.cached_property
    def queue(self) -> EventQueue:
        return EventQueue(self.structure, self.event_slots)

    @functools.cached_property
    def tables(self) -> Tables:
        python_reads = {j: reading[1] for j, reading in self._python_reads.items()}
        return tabulate(self.laws, python_reads, self.varying, self.fractional)

    @functools.cached_property
    def _python_reads(self) -> dict[int, tuple[bool, list[str]]]:
        """For each Python propensity: whether it reads the time, and which species."""
        structure, zero = self.structure, np.float64(0)
        steps = {
            j: step
            for j, step in enumerate(structure.reactions)
            if step.constant is None and step.law is None
        }
        if not steps:
            return {}
        trees = tuple(own.tree.unflatten(map(np.zeros, own.shapes)) for own in self.trees)
        values, lines = (zero,) * len(structure.params), (Line(*[zero] * 4),) * len(self.smooth)
        setting = Setting(values, trees, lines, zero, (), None)

        def rates(moving: Any, setting: Setting) -> list[Scalar]:
            extras = self.extras(setting) | {SINCE.name: setting.since}
            scope = Scope(self.laws.clocked, moving[1:], setting.values, extras, moving[0])
            return [scope.propensity(step, j) for j, step in steps.items()]

        found = reads(rates, [zero] * (1 + len(structure.species)), setting)
        return {
            j: (0 in places, [structure.species[place - 1] for place in places if place])
            for j, places in zip(steps, found, strict=True)
        }

    @functools.cached_property
    def varying(self) -> frozenset[int]:
        """The reactions whose propensities move between firings."""
        return self.laws.varying | {j for j, (timed, _) in self._python_reads.items() if timed}

    @property
    def windowed(self) -> bool:
        return bool(self.varying or self.laws.smooth_conditions)

    @functools.cached_property
    def delayed(self) -> tuple[int, ...]:
        return tuple(j for j, step in enumerate(self.structure.reactions) if step.delay is not None)

    @functools.cached_property
    def bursting(self) -> tuple[int, ...]:
        reactions = self.structure.reactions
        return tuple(j for j, step in enumerate(reactions) if step.bursts and step.delay is None)

    @property
    def species_count(self) -> int:
        return len(self.structure.species)

    @property
    def reaction_count(self) -> int:
        return len(self.structure.reactions)

    @property
    def entry_count(self) -> int:
        return self.species_count + len(self.structure.params) + 2

    def counts(self, position: Position) -> Any:
        return NUMBERS if self.tabled else position.counts

    def values(self, setting: Setting) -> Any:
        return Buffer(NUMBERS.name, self.species_count) if self.tabled else setting.values

    def assigned(self, entries: Any, changes: Mapping[int, Scalar]) -> tuple[Scalar, ...]:
        """Changes `counts(...)` or `values(...)`, and gives what to keep in their place."""
        if not self.tabled:
            return tuple(changes.get(place, old) for place, old in enumerate(entries))
        for place, value in changes.items():
            entries[place] = value
        return ()

    def extras(self, setting: Setting) -> dict[str, Any]:
        trees = {own.name: tree for own, tree in zip(self.trees, setting.trees, strict=True)}
        return trees | dict(zip(self.smooth, map(_OnLine, setting.lines), strict=True))

    def scope(self, position: Position, setting: Setting, t: Scalar = None) -> Scope:
        """The model's own names, by default at the chain's present time."""
        counts, values = self.counts(position), self.values(setting)
        t = position.now if t is None else t
        return Scope(self.structure, counts, values, self.extras(setting), t)

    def for_each_species(self, position: Position, body: Callable[..., Any], state: Any) -> Any:
        """Folds `body(index, count, state)` over the species."""
        if self.tabled:
            return for_range(0, self.species_count, lambda i, s: body(i, NUMBERS[i], s), state)
        for index, count in enumerate(position.counts):
            state = body(np.int64(index), count, state)
        return state


def for_each_entry(
    table: str, row: Scalar, body: Callable[..., Any], state: Any = None, rows: int = 1
) -> Any:
    """Folds `body(column, weight, state)` over `rows` rows of a table from `sparse_rows`."""
    starts = Buffer(f"{table}.start")

    def visit(k: Scalar, state: Any) -> Any:
        return body(as_index(Buffer(table)[k]), Buffer(f"{table}.weight")[k], state)

    return for_range(starts[row], starts[row + rows], visit, state)


def for_each_affected(reaction: Scalar, body: Callable[[Scalar, Any], Any], state: Any) -> Any:
    """Folds `body(j, state)` over the reactions that read a species which `reaction` changes."""

    def readers(species: Scalar, _: Scalar, state: Any) -> Any:
        return for_each_entry("readers", 2 * species, lambda j, _, s: body(j, s), state, rows=2)

    return for_each_entry("changes", reaction, readers, state)


def tree_shape(name: str, value: Any) -> TreeShape:
    leaves, tree = jax.tree.flatten(value)
    return TreeShape(name, tree, tuple(np.shape(leaf) for leaf in leaves))
