"""The arguments that the solvers share, checked, at one point of a sweep."""

import dataclasses
import functools
import itertools
import math
import numbers as number_types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxsim.errors import ModelError, SimulationError, abridge, suggest
from jaxsim.master import space as spaces
from jaxsim.master.exponential import METHODS
from jaxsim.master.frame import Frame, frame_for, rows_of, spanning
from jaxsim.master.process import Numbers, Process
from jaxsim.master.space import Space
from jaxsim.master.starts import Start
from jaxsim.network import Network
from jaxsim.network.expression import Expression
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.network.jumps import for_jumps
from jaxsim.network.overrides import named
from jaxsim.results.indexing import summed

_BURST_TAIL = 1e-20  # the chance of a size that is counted as the greatest


@dataclasses.dataclass(frozen=True)
class Settings:
    tol: float = 1e-8
    bounds: Mapping[str, Any] | None = None
    boundary: str = "absorbing"
    method: str | None = None
    max_states: float = 5e6
    max_work: float = 1e12
    on_failure: str = "raise"
    passage: Expression | None = None
    process: Callable[..., Process] = Process
    traced: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.tol, Mapping):
            raise ModelError("tol comes before the bounds, so give them by name: bounds={...}.")
        for name in ("tol", "max_states", "max_work"):
            value = getattr(self, name)
            if (
                isinstance(value, bool)
                or not isinstance(value, number_types.Real)
                or not float(value) > 0
            ):
                raise ModelError(f"{name} must be a plain positive number, not {repr(value)[:60]}.")
        if self.tol < 1e-14:
            raise ModelError(f"tol = {self.tol:g} is below the rounding error. The least is 1e-14.")
        choices: dict[str, tuple] = {
            "boundary": ("absorbing", "reflecting"),
            "method": (None, *METHODS),
            "on_failure": ("raise", "flag"),
        }
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise ModelError(f"{name} must be one of {known}, not {getattr(self, name)!r}.")
        if self.boundary == "reflecting" and not self.bounds:
            raise ModelError("boundary='reflecting' needs bounds= to reflect at.")


def given_limits(species: tuple[str, ...], bounds: Any) -> np.ndarray:
    """(2, species), and NaN for a species with no bounds."""
    limits = np.full((2, len(species)), np.nan)
    for name, ends in named(bounds, "bounds").items():
        if name not in species:
            raise ModelError(
                f"bounds= names {name!r}, which is not a species. {suggest(name, species)}"
            )
        if is_traced(ends):
            raise ModelError("bounds= set the size of the result, so they cannot be traced.")
        try:
            low, high = (float(end) for end in ends)
        except (TypeError, ValueError):
            low = high = math.nan
        if not (0 <= low <= high <= 2**53 and low.is_integer() and high.is_integer()):
            raise ModelError(
                f"The bounds of {name!r} must be two whole numbers, (lowest, highest), from 0 up, "
                f"not {repr(ends)[:60]}."
            )
        limits[:, species.index(name)] = low, high
    return limits


_process = functools.lru_cache(maxsize=64)(lambda kind, *fields: kind(*fields))


class Problem:
    """Counts and limits are in steps of the process's lattice."""

    def __init__(
        self, network: Network, settings: Settings, start: Callable[[float], Start]
    ) -> None:
        self.network, self.settings, self.species = network, settings, network.species
        self.numbers = Numbers(network.values, dict(network.extras))
        structure = for_jumps(network)
        if not self.species:
            raise ModelError("The network has no species, so there is no distribution to find.")
        unit = _process(settings.process, structure).unit
        self.given = np.round(given_limits(self.species, settings.bounds) / unit)
        self.is_given = ~np.isnan(self.given[0])
        walled = np.flatnonzero(self.is_given) if settings.boundary == "reflecting" else ()
        walls = tuple((int(i), *self.given[:, i].tolist()) for i in walled)
        self._fields = structure, walls, settings.passage
        self.process: Process = _process(settings.process, *self._fields)
        self.start = self._inside(start(unit))
        self.frame = self._frame()

    def unbounded(self) -> "Problem":
        """The same, without the given bounds."""
        return Problem(
            self.network, dataclasses.replace(self.settings, bounds=None), lambda _: self.start
        )

    def without_tallies(self) -> "Problem":
        """The same, except that species which only grow, and which nothing reads, stand still."""
        structure = self.process.structure
        if any(not (step.law or step.constant) for step in structure.reactions):
            return self  # a Python function may read any
        read = structure.names_read(
            self.settings.passage, *(x for step in structure.reactions for x in step.expressions())
        )
        read |= {name for step in structure.reactions for name, _ in step.reactants}
        endless = itertools.compress(self.species, np.isinf(self.frame.ceiling))
        if not (tallies := set(endless) - read):
            return self

        def kept(side: tuple) -> tuple:
            return tuple(pair for pair in side if pair[0] not in tallies)

        steps = (
            x._replace(products=kept(x.products), bursts=kept(x.bursts))
            for x in structure.reactions
        )
        network = self.network.restructured(dataclasses.replace(structure, reactions=tuple(steps)))
        return Problem(network, self.settings, lambda _: self.start)

    def _inside(self, start: Start) -> Start:
        """A start with no more than a negligible tail beyond the bounds."""
        if is_traced(start.counts) or not self.is_given.any():
            return start
        beyond = (start.counts < self.given[0, :, None]) | (start.counts > self.given[1, :, None])
        out = beyond.any(0)
        if not out.any():
            return start
        masses = beyond.all(1) * 1.0 if is_traced(start.weights) else beyond @ start.weights
        if masses.max() > min(self.settings.tol, 0.01) or out.all():
            i, unit = int(masses.argmax()), self.process.unit
            low, high = self.given[:, i] * unit
            what = (
                f"count of {self.species[i]!r}, {start.counts[i, 0] * unit:.12g}, is"
                if len(out) == 1
                else f"distribution has a probability of {masses[i]:.3g} with {self.species[i]!r}"
            )
            raise ModelError(f"The initial {what} outside its bounds ({low:.12g}, {high:.12g}).")
        return start

    def _frame(self) -> Frame:
        counts, directions = self.start.counts, self.process.directions
        if counts.shape[1] > 1:  # states of the start may differ in what reactions conserve
            apart = np.eye(len(counts)) if is_traced(counts) else (counts - counts[:, :1]).T
            extra = [i - len(directions) for i in spanning(np.vstack([directions, apart]))]
            extra_rows = apart[[i for i in extra if i >= 0]]
            both = np.vstack([directions, extra_rows])
            directions = np.vstack([both, -both])
        first = None if is_traced(counts) else tuple(counts[:, 0].tolist())
        widths = np.where(self.is_given, self.given[1] - self.given[0], np.inf)
        return frame_for(rows_of(directions), first, tuple(widths.tolist()))

    def limits(self, low: Value, high: Value) -> np.ndarray:
        """These for the free species that have no bounds, within what is possible."""
        free, wanted = self.frame.free, np.full(self.given.shape, [[0], [np.inf]])
        wanted[:, free] = np.floor(low[free]), np.ceil(high[free])
        low, high = np.where(self.is_given, self.given, wanted)
        high = np.minimum(high, self.frame.ceiling)
        return np.stack([np.clip(low, 0, high), high])

    def fixed_limits(self) -> np.ndarray:
        """Without growing: the bounds, and the conserved totals."""
        limits = self.limits(np.zeros(len(self.species)), self.frame.ceiling)
        missing = [self.species[i] for i in sorted(self.frame.free) if np.isinf(limits[1, i])]
        if missing:
            raise ModelError(
                "Under jit, vmap or grad the state space cannot grow, so it needs bounds= for "
                f"{abridge(missing)}, as in bounds={{{missing[0]!r}: (0, 200)}}. A plain call "
                "finds them: see its .bounds."
            )
        return limits

    def _longest_bursts(self, limits: np.ndarray) -> tuple[int, ...]:
        structure, found = self.process.structure, []
        for _, step in self.process.bursts:
            (name, size), (low, high) = step.bursts[0], limits
            i = structure.species_index[name]
            top = (abs(self.frame.weights[i]) @ (high - low)[self.frame.free]) + 1
            most = top - min(step.change().get(name, 0), 0)
            changing = {*structure.changing_params, *self.numbers.extras}
            is_fixed = structure.is_level(size) and not structure.names_read(size) & changing
            if is_fixed and not self.settings.traced:
                mean = float(self.process.scope((), self.numbers, 0.0).number(size))
                if 0 < mean < np.inf:
                    most = min(most, math.log(_BURST_TAIL) / -math.log1p(1 / mean) + 1)
            found.append(int(min(most, self.settings.max_states)))
        return tuple(found)

    def space(self, limits: np.ndarray) -> tuple[Process, Space, Value]:
        """The states within `limits`, and the probability of each at the start."""
        process = _process(self.settings.process, *self._fields, self._longest_bursts(limits))
        counts, most = self.start.counts, int(min(self.settings.max_states, 2**31 - 1))
        sources = (
            counts
            if is_traced(counts)
            else counts[:, spaces.faces(counts, limits) == spaces.INSIDE]
        )
        space = spaces.build(process, self.frame, sources, limits, most)
        return process, space, summed(space.locate(counts), self.start.weights, space.links.size)

    def check_work(self, space: Space, work: float) -> None:
        if work > self.settings.max_work:
            why = (
                f"and solving it would take some {work:.1e} operations, where the limit is "
                f"{self.settings.max_work:.1e} (max_work=)."
            )
            spaces.refuse_size(self.process, self.frame, space.limits, space.live.sum(), why)

    def held_to_tol(self, result: Value, error: Value, leaks: Value) -> Value:
        """`result`, unless the error that this solve adds is beyond tol."""
        tol = self.settings.tol
        if self.settings.on_failure == "flag":
            return result
        if is_traced(error):
            message = (
                f"The error of the master equation exceeds tol = {tol:g}. Either probability "
                "starts or goes outside the bounds, so widen bounds=, or the model fails: a call "
                "without jit, vmap or grad says why. With on_failure='flag' it shows in .error "
                "instead."
            )
            return raised_if(result, ~(error <= tol), message)
        if error <= tol:
            return result
        face = int(np.argmax(leaks))
        if leaks[face] > error / (4 * len(leaks)):
            side, name = ("below", "above")[face % 2], self.species[face // 2]
            end = self.given[face % 2, face // 2] * self.process.unit
            raise SimulationError(
                f"The bounds cut off real probability: the error is {error:.3g}, over "
                f"tol = {tol:g}, most of it {side} {name} = {end:.12g}. Widen bounds=, leave them "
                "out to have them found, raise tol=, or pass boundary='reflecting'."
            )
        raise SimulationError(
            f"Rounding and step errors come to {error:.3g}, over tol = {tol:g}. Raise tol=."
        )


def raised_if(result: Value, failed: Value, message: str) -> Value:
    from equinox import error_if

    return error_if(result, failed, message)
