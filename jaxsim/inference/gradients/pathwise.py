"""Pathwise derivatives of `js.Langevin`: each count carries its slope along the same noise.

A reaction that leaps adds a dt + sqrt(a) dW, whose derivative is a' dt + a'/(2a) sqrt(a) dW.
One that changes a scarce species jumps, and a jump has no slope: it adds to a score instead. Slope
that a species has left from a time of plenty follows the first rule, with the jumps as its noise.
But it means little near 0, so it is paid off: a change of rates takes it away, and the score has
the opposite change. The last molecule to decay then takes all that is left.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import State
from jaxsim.inference.gradients.derivatives import gradient
from jaxsim.inference.gradients.embedding import Borrowed, is_python
from jaxsim.inference.gradients.flows import traced_flows
from jaxsim.inference.gradients.tracker import BLIND, Move, Tracker, Vector, burst_weight, exposure
from jaxsim.lockstep import Buffer, Chain, Scalar, for_range, when
from jaxsim.methods import Langevin
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.leaping import LEAPS, PLENTIFUL
from jaxsim.methods.method import Scratch
from jaxsim.methods.system import NUMBERS, Position, Setting, System
from jaxsim.network.expression import Symbol
from jaxsim.network.reaction import Step

COUNTER_START = 2.0**16  # so that a counter is never scarce
_BEFORE = Buffer("before")  # the counts at the start of a step


@functools.lru_cache(maxsize=64)
def with_counters(system: System) -> System:
    """The system with a further species for each reaction, which counts its firings."""
    structure = system.structure
    counters = tuple(f"~fired {j}" for j in range(system.reaction_count))
    reactions = tuple(
        step._replace(
            products=(*step.products, (counters[j], 1.0)),
            function=Borrowed(structure, j) if is_python(step) else None,
        )
        for j, step in enumerate(structure.reactions)
    )
    larger = dataclasses.replace(
        structure, species=structure.species + counters, reactions=reactions, function=None
    )
    return dataclasses.replace(system, structure=larger)


def _remember(system: System) -> None:
    _BEFORE.write(0, NUMBERS.read(0, system.species_count))


@dataclasses.dataclass(frozen=True)
class Remembering(Langevin):
    """The same paths. A step begins only after scarce counts have been made whole."""

    def longest_leap(self, kinetics: Kinetics, position: Position) -> Scalar:
        _remember(kinetics.system)
        return super().longest_leap(kinetics, position)


class _Tracked(NamedTuple):
    slopes: tuple[Vector, ...]  # of each species
    score: Vector


class _Change(NamedTuple):
    """A value, and its derivative by three routes."""

    value: Scalar
    direct: Vector
    by_plentiful: Vector
    by_scarce: Vector


@dataclasses.dataclass(frozen=True)
class Pathwise(Tracker):
    dt: float

    @property
    def _species(self) -> tuple[str, ...]:
        return self.system.structure.species[: -self.system.reaction_count or None]

    @functools.cached_property
    def _reads(self) -> list[frozenset[str]]:
        steps = list(enumerate(self.system.structure.reactions))
        found = traced_flows(self.system, lambda scope: [scope.flux(s, j) for j, s in steps])
        return [flow.smooth for flow in found]

    @property
    def scratch(self) -> Scratch:
        return {_BEFORE.name: (self.system.species_count, np.float64)}

    def start(self) -> _Tracked:
        return _Tracked((np.zeros(self.width),) * len(self._species), np.zeros(self.width))

    def stopped(self, chain: Chain, tracked: _Tracked, before: State, after: State) -> _Tracked:
        _remember(self.system)
        return tracked

    def score(self, chain: Chain, tracked: _Tracked, state: State) -> Vector:
        return tracked.score

    def moves(self, name: str) -> bool:
        return True

    def slope(self, chain: Chain, tracked: _Tracked, state: State, name: str) -> Vector:
        point = self.counts_of(state.position), tracked.slopes, state.next_save
        change = self._formula(chain, self.setting_of(state.setting), point, Symbol(name))
        return change.direct + change.by_plentiful + change.by_scarce

    def _change(
        self, chain: Chain, setting: Setting, point: Any, function: Any, read: Any
    ) -> _Change:
        """Of `function(counts, setting)`, which reads the species in `read`."""
        (counts, slopes, _), courses = point, self.courses(chain)

        def value(own: Any) -> Scalar:
            return function(own[0], self.nudged(setting, courses, own[1]))

        found, (by_count, by_parameter) = gradient(value, (counts, self.no_nudges()))
        plentiful = scarce = np.zeros(self.width)
        for i in (i for i, name in enumerate(self._species) if name in read):
            # A root of a count is infinitely steep at 0, which no whole molecule can resolve.
            term = jnp.where(jnp.isfinite(by_count[i]), by_count[i], 0.0) * slopes[i]
            is_plentiful = PLENTIFUL[i] != 0
            plentiful = plentiful + jnp.where(is_plentiful, term, 0.0)
            scarce = scarce + jnp.where(is_plentiful, 0.0, term)
        return _Change(found, jnp.concatenate(by_parameter), plentiful, scarce)

    def _formula(self, chain: Chain, setting: Setting, point: Any, formula: Any) -> _Change:
        def value(counts: Any, setting: Setting) -> Scalar:
            return self.scope(counts, setting, point[2]).number(formula)

        return self._change(chain, setting, point, value, self.view.structure.names_read(formula))

    def _rates(self, chain: Chain, setting: Setting, point: Any) -> list[_Change]:
        t = point[2]

        def rate(j: int, counts: Any, setting: Setting) -> Scalar:
            kinetics = self.kinetics(setting, t)
            scope = kinetics.scope(counts, t, kinetics.hoisted_parts(self.view.laws.signals, t))
            return scope.propensity(scope.structure.reactions[j], j)

        def paying(change: _Change, step: Step) -> _Change:
            terms = [by * owed[name] for name, by in step.change().items() if name in owed]
            payment = change.value * sum(terms)
            return change._replace(
                by_plentiful=change.by_plentiful + payment, by_scarce=change.by_scarce - payment
            )

        owed = {name: self._owed(i, point) for i, name in enumerate(self._species)}
        return [
            paying(self._change(chain, setting, point, functools.partial(rate, j), read), step)
            for j, (read, step) in enumerate(
                zip(self._reads, self.system.structure.reactions, strict=True)
            )
        ]

    def _owed(self, i: int, point: Any) -> Vector:
        """The slope of each molecule of a scarce species, in units of its largest change."""
        counts, slopes, _ = point
        largest = Buffer("largest_change")[i]
        share = 1 / jnp.maximum(jnp.maximum(counts[i], largest) * largest, 1.0)
        return jnp.where(PLENTIFUL[i] != 0, 0.0, share) * slopes[i]

    def _moved(self, counts: Any, extents: list[Any], bursts: Any = None) -> tuple[Any, ...]:
        """Counts or slopes, after each reaction has gone on by its extent."""
        structure, moved = self.system.structure, list(counts)
        for step, extent in zip(structure.reactions, extents, strict=True):
            sizes = [(name, bursts(mean)) for name, mean in step.bursts if bursts]
            for name, by in (*step.change().items(), *sizes):
                if name in self._species and extent is not None:
                    place = structure.species_index[name]
                    moved[place] = moved[place] + by * extent
        return tuple(moved)

    def stepped(self, chain: Chain, tracked: _Tracked, move: Move) -> _Tracked:
        system, setting, (before, after) = self.system, self.setting_of(move.setting), move[:2]
        old, new = tuple(_BEFORE.read(0, system.species_count)), self.counts_of(after)
        firings = [b - a for a, b in zip(old, new, strict=True)][len(self._species) :]
        leaps = [LEAPS[j] != 0 for j in range(system.reaction_count)]
        leapt = [jnp.where(leap, times, 0.0) for leap, times in zip(leaps, firings, strict=True)]
        ahead = self._moved(old, leapt)  # of the jump that may end the step
        # Where nothing leaps a step can be long, but slopes must still go by dt.
        parts = jnp.maximum(jnp.ceil((after.now - before.now) / self.dt - 1e-6), 1.0)
        length = (after.now - before.now) / parts

        def one_part(part: Scalar, tracked: _Tracked) -> _Tracked:
            own = [jnp.where(part + 1 >= parts, times, 0.0) for times in firings]
            span = before.now + part * length, length
            return self._heun(chain, setting, tracked, (old, ahead), span, leaps, own)

        tracked = for_range(0, parts, one_part, tracked)
        for j in system.bursting:
            point = ahead, tracked.slopes, after.now
            burst = functools.partial(self._burst, chain, setting, j, point, new)
            tracked = tracked._replace(score=when(firings[j] > 0.5, burst, tracked.score))
        _remember(system)
        return tracked._replace(slopes=self._used_up(tracked.slopes, old, new, firings))

    def _used_up(
        self, slopes: Any, old: Any, new: Any, firings: list[Scalar]
    ) -> tuple[Vector, ...]:
        """A species that ran out has no slope: it goes through the reactions that took the last."""
        steps, counters = self.system.structure.reactions, new[len(self._species) :]
        # Earlier firings decide if it was lost in rounding, between two steps.
        firings = [
            own + 1e-12 * (so_far - COUNTER_START)
            for own, so_far in zip(firings, counters, strict=True)
        ]
        for i, name in enumerate(self._species):
            losses = [-min(step.change().get(name, 0.0), 0.0) for step in steps]
            if not any(losses):
                continue
            lost = sum(by * times for by, times in zip(losses, firings, strict=True) if by)
            is_gone = new[i] <= 1e-12 * old[i]
            each = jnp.where(is_gone & (lost > 0), 1 / lost, 0.0) * slopes[i]
            extents = [
                times * each if by else None for by, times in zip(losses, firings, strict=True)
            ]
            slopes = self._moved(slopes, extents)
            slopes = (*slopes[:i], jnp.where(is_gone, 0.0, slopes[i]), *slopes[i + 1 :])
        return slopes

    def _heun(
        self,
        chain: Chain,
        setting: Setting,
        tracked: _Tracked,
        counts: Any,
        span: tuple[Scalar, Scalar],
        leaps: list[Scalar],
        firings: list[Scalar],
    ) -> _Tracked:
        """A trapezoidal step, so that the slope of a mean is of second order like the mean."""
        t, length = span
        bursts = self.scope(counts[0], setting, t).number

        def carried(rate: _Change, leap: Scalar) -> Vector:
            return rate.by_scarce + jnp.where(leap, rate.direct + rate.by_plentiful, 0.0)

        def noise(rate: _Change, leap: Scalar, surprise: Scalar) -> Vector:
            return carried(rate, leap) * jnp.where(rate.value > 0, 0.5 * surprise / rate.value, 0.0)

        first = self._rates(chain, setting, (counts[0], tracked.slopes, t))
        guesses = [
            carried(a, leap) * length + noise(a, leap, leap * times - a.value * length)
            for a, leap, times in zip(first, leaps, firings, strict=True)
        ]
        guessed = self._moved(tracked.slopes, guesses, bursts)
        second = self._rates(chain, setting, (counts[1], guessed, t + length))
        extents, score, half = [], tracked.score, 0.5 * length
        for a, b, leap, times in zip(first, second, leaps, firings, strict=True):
            drift = (carried(a, leap) + carried(b, leap)) * half
            extents.append(drift + noise(a, leap, times - (a.value + b.value) * half))
            at_end = jnp.where(times > 0.5, 1 / b.value, 0.0) - exposure(b.value, half)
            jumped = (b.direct + b.by_plentiful) * at_end - (a.direct + a.by_plentiful) * half
            score += jnp.where(leap, b.direct * jnp.where(b.value == 0, BLIND * half, 0.0), jumped)
        return _Tracked(self._moved(tracked.slopes, extents, bursts), score)

    def _burst(
        self, chain: Chain, setting: Setting, j: int, point: Any, new: Any, score: Vector
    ) -> Vector:
        structure = self.system.structure
        step = structure.reactions[j]
        for name, formula in step.bursts:
            place, mean = (
                structure.species_index[name],
                self._formula(chain, setting, point, formula),
            )
            size = jnp.round(new[place] - point[0][place] - step.change().get(name, 0.0))
            slope = mean.direct + mean.by_plentiful + mean.by_scarce
            score += slope * burst_weight(size, mean.value)
        return score
