"""The step that tau-leaping, Langevin and hybrid simulation share.

Reactions that change a scarce species jump, one at a time, by thinning along the way. The others
leap together, in two half steps: the first at the present rates, the second at rates extrapolated
from where the first ended (the weak trapezoidal scheme of Anderson and Mattingly, and of Hu, Li and
Min). That is of second order in means and variances alike. Methods differ in how they draw a leap.
"""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import Buffer, Scalar, for_range, when
from jaxsim.lockstep.random import Stream, exponential_and_uniform, uniform
from jaxsim.methods.firing import change_by, failing, fire, is_special
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Scratch, Stepping
from jaxsim.methods.system import MAX_COUNT, NUMBERS, Position, System, for_each_entry
from jaxsim.network.expression import Expression
from jaxsim.network.switches import JUMPING
from jaxsim.results.status import Status

RATES = Buffer("rates")  # the propensities at the start of the step
LEAPS = Buffer("leaps")  # whether each reaction does, as a float: vectors convert integers slowly
PLENTIFUL = Buffer("plentiful")  # whether each species is
# For each species: 0 if nothing reads it, so that it may change as fast as it likes; else by how
# much its changes must be smaller than usual.
CARE = Buffer("care")
_CARE_FOR_CONDITIONS = 4.0  # a threshold is noticed only after the leap that crossed it
_LATER = Buffer("later")  # the propensities further on in the step
_EXTENTS = Buffer("extents")  # the fraction by which each reaction has fired
_MARGIN = 1.25  # how much a jumping reaction's propensity may grow while others leap
_JUMPS_BETWEEN_PLANS = 16


class _Counters(NamedTuple):
    steps: Scalar
    jumps_left: Scalar  # until leaping is considered again


def fill_rates(kinetics: Kinetics, position: Position, t: Scalar) -> tuple[Position, Scalar]:
    """Puts the propensities at `t` in RATES, and gives their total."""

    def visit(j: Scalar, rate: Any, carry: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        RATES[j] = rate.high
        return carry[0] + rate.high, carry[1] & is_valid(rate.high)

    total, valid = kinetics.for_each(NUMBERS, t, visit, (np.float64(0), np.True_))
    return failing(position, ~valid, Status.BAD_PROPENSITY), total


def pick(system: System, rates: Buffer, target: Scalar) -> Scalar:
    """The reaction at `target` along the running sum of `rates`; past its end, their number."""

    def visit(j: Scalar, carry: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        total = carry[0] + rates[j]
        return total, carry[1] + (target >= total)

    return for_range(0, system.reaction_count, visit, (np.float64(0), np.int64(0)))[1]


def landing(now: Scalar, length: Scalar, horizon: Scalar) -> Scalar:
    """The end of a step, which is cut or barely stretched to land on the horizon."""
    return jnp.where(now + length * (1 + 1e-9) >= horizon, horizon, now + length)


def _within_supply(j: Scalar, times: Scalar) -> Scalar:
    """`times`, brought as near 0 as it takes for no count to go negative."""

    def limit(species: Scalar, by: Scalar, times: Scalar) -> Scalar:
        count = NUMBERS[species]
        return when(count + by * times < 0, lambda _: -count / by, times)

    return for_each_entry("changes", j, limit, times)


class Leaping(Stepping):
    scarce_below: ClassVar[float]  # times the largest change that one firing makes

    @abc.abstractmethod
    def draw(self, stream: Stream, mean: Scalar) -> tuple[Stream, Scalar]:
        """How often a reaction fires in a leap in which it is expected to `mean` times."""

    @abc.abstractmethod
    def longest_leap(self, kinetics: Kinetics, position: Position) -> Scalar:
        """Given RATES, LEAPS and PLENTIFUL."""

    def is_plentiful(self, system: System, species: Scalar) -> Scalar:
        # A fractional count must fall well below the line before it is made whole again.
        line = self.scarce_below * Buffer("largest_change")[species]
        was = (PLENTIFUL[species] != 0) & self.fractional
        return NUMBERS[species] >= jnp.where(was, 0.75 * line, line)

    def pays(self, expected_firings: Scalar) -> Scalar:
        return np.True_

    def scratch(self, system: System) -> Scratch:
        reactions, species = system.reaction_count + 1, system.species_count + 1
        return {
            **{rates.name: (reactions, np.float64) for rates in (RATES, _LATER, _EXTENTS)},
            LEAPS.name: (reactions, np.float64),
            PLENTIFUL.name: (species, np.float64),
        }

    def tables(self, system: System, watched: Sequence[Expression]) -> dict[str, np.ndarray]:
        arrays = system.tables.arrays
        largest = np.zeros(system.species_count + 1)
        np.maximum.at(largest, arrays["changes"], np.abs(arrays["changes.weight"]))
        starts = arrays["readers.start"]
        care = np.append(starts[2::2] > starts[:-1:2], False) * 1.0
        structure = system.structure
        conditions = [*watched, system.passage, *(event.when for event in structure.events)]
        laws = structure.nodes(law for step in structure.reactions for law in step.expressions())
        conditions += [node for node in laws if getattr(node, "function", "") in JUMPING]
        extras = [step.delay for step in structure.reactions if step.delay is not None]
        extras += [mean for step in structure.reactions for _, mean in step.bursts]
        for formulas, level in ((extras, 1.0), (conditions, _CARE_FOR_CONDITIONS)):
            for name in structure.names_read(*formulas) & structure.species_index.keys():
                care[structure.species_index[name]] = level
        return {"largest_change": largest, CARE.name: care}

    def blank(self, system: System) -> Any:
        for_range(0, system.reaction_count, lambda j, _: _EXTENTS.write(j, [0.0]))
        for_range(0, system.species_count, lambda i, _: PLENTIFUL.write(i, [1]))
        return _Counters(np.float64(0), np.int32(0))

    def init(self, kinetics: Kinetics, position: Position) -> Position:
        return position._replace(own=position.own._replace(jumps_left=np.int32(0)))

    def _partition(self, system: System, position: Position) -> Position:
        def classify(species: Scalar, _: None) -> None:
            PLENTIFUL[species] = self.is_plentiful(system, species)

        def assign(j: Scalar, stream: Stream) -> Stream:
            LEAPS[j] = leaps = for_each_entry(
                "changes", j, lambda i, _, all_are: all_are & (PLENTIFUL[i] != 0), ~is_special(j)
            )
            if not self.fractional:
                return stream
            return when(~leaps & (_EXTENTS[j] != 0), lambda own: _complete(j, own), stream)

        for_range(0, system.species_count, classify)
        stream = for_range(0, system.reaction_count, assign, position.stream)
        if self.fractional:
            stream = for_range(0, system.species_count, _make_whole, stream)
        return position._replace(stream=stream)

    def _half_leap(
        self, system: System, position: Position, rates: Buffer, length: Scalar
    ) -> Position:
        def leap(j: Scalar, carry: tuple[Stream, Scalar]) -> tuple[Stream, Scalar]:
            mean = rates[j] * length

            def apply(carry: tuple[Stream, Scalar]) -> tuple[Stream, Scalar]:
                stream, times = self.draw(carry[0], mean)
                times = _within_supply(j, times)
                if self.fractional:
                    times *= 1 - 2.0**-50  # so that rounding cannot overdraw a count
                    extent = _EXTENTS[j] + times
                    _EXTENTS[j] = extent - jnp.floor(extent)
                else:
                    times = jnp.floor(times)
                change_by(j, times)
                return stream, carry[1] + times

            return when((LEAPS[j] != 0) & ~(mean <= 0), apply, carry)

        start = position.stream, position.firings
        stream, firings = for_range(0, system.reaction_count, leap, start)
        return position._replace(stream=stream, firings=firings)

    def _leap(self, kinetics: Kinetics, position: Position, length: Scalar) -> Position:
        system, half = kinetics.system, 0.5 * length

        def extrapolate(j: Scalar, rate: Any, _: None) -> None:
            _LATER[j] = 2.0 * rate.high - RATES[j]

        def one_half(second: Scalar, moved: Position) -> Position:
            when(
                second == 1,
                lambda _: kinetics.for_each(NUMBERS, position.now + half, extrapolate, None),
                None,
            )
            return self._half_leap(system, moved, _LATER, half)

        for_range(0, system.reaction_count, lambda j, _: _LATER.write(j, [RATES[j]]))
        position = for_range(0, 2, one_half, position)
        fits = system.for_each_species(position, lambda _, x, ok: ok & (x <= MAX_COUNT), np.True_)
        return failing(position, ~fits, Status.BAD_COUNT)

    def step(self, kinetics: Kinetics, position: Position, horizon: Scalar) -> Position:
        system = kinetics.system
        planning = position.own.jumps_left <= 0
        position = when(planning, lambda own: self._partition(system, own), position)
        position, _ = fill_rates(kinetics, position, position.now)

        def plan(carry: tuple[Position, Scalar, Scalar]) -> tuple[Position, Scalar, Scalar]:
            position = carry[0]
            longest = self.longest_leap(kinetics, position)

            def add(j: Scalar, carry: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
                return carry[0] + RATES[j] * LEAPS[j], jnp.maximum(carry[1], LEAPS[j])

            total, any_leaps = for_range(0, system.reaction_count, add, (np.float64(0),) * 2)
            leaping = self.pays(jnp.where(total > 0, total * longest, 0.0)) & (any_leaps > 0)
            own = position.own._replace(
                jumps_left=jnp.where(leaping, 0, _JUMPS_BETWEEN_PLANS).astype(np.int32)
            )
            return position._replace(own=own), leaping, longest

        unplanned = position, np.False_, np.float64(np.inf)
        position, leaping, longest = when(planning, plan, unplanned)

        def jumping(j: Scalar, rate: Scalar) -> Scalar:
            return jnp.where(leaping & (LEAPS[j] != 0), 0.0, rate)

        def add_bound(j: Scalar, total: Scalar) -> Scalar:
            rate = kinetics.propensity(j) if system.varying else RATES[j]
            return total + jumping(j, rate)

        ceiling = for_range(0, system.reaction_count, add_bound, np.float64(0))
        ceiling = jnp.abs(ceiling) * jnp.where(leaping, _MARGIN, 1.0)
        stream, wait, u = exponential_and_uniform(position.stream)
        end = landing(position.now, jnp.where(leaping, longest, np.inf), horizon)
        trial = position.now + wait / ceiling
        end, jumps = jnp.where(trial < end, trial, end), trial < end
        # In a blow-up, steps become too short for the clock to show.
        length = jnp.where(
            end > position.now, end - position.now, jnp.fmin(longest, wait / ceiling)
        )

        def jump(position: Position) -> Position:
            def refill(_: None) -> None:
                def visit(j: Scalar, rate: Any, _: None) -> None:
                    RATES[j] = jumping(j, jnp.maximum(rate.high, 0.0))

                kinetics.for_each(NUMBERS, position.now, visit, None)

            when(leaping | bool(system.varying), refill, None)
            j = pick(system, RATES, u * ceiling)
            go = j < system.reaction_count
            if self.fractional:
                go = when(go, lambda _: _within_supply(j, np.float64(1)) == 1, go)
            return fire(system, kinetics.setting, position, j, go)

        def advance(position: Position) -> Position:
            position = when(leaping, lambda own: self._leap(kinetics, own, length), position)
            return when(jumps, jump, position._replace(now=end))

        own = _Counters(position.own.steps + 1.0, position.own.jumps_left - 1)
        position = position._replace(stream=stream, own=own)
        return when(position.fault == Status.OK, advance, position)


def _complete(j: Scalar, stream: Stream) -> Stream:
    """Rounds a reaction's firings up or down at random. Unlike rounding counts, this conserves."""
    stream, u = uniform(stream)
    extent = _EXTENTS[j]
    change_by(j, _within_supply(j, (u < extent) - extent))
    _EXTENTS[j] = 0.0
    return stream


def _make_whole(species: Scalar, stream: Stream) -> Stream:
    """Clears a count of rounding errors, and a scarce one of a fraction that it was given."""
    count = NUMBERS[species]
    whole = jnp.round(count)
    is_noise = jnp.abs(count - whole) < jnp.minimum(1e-12 * whole, 1e-6)
    NUMBERS[species] = jnp.where(is_noise, whole, count)

    def round_at_random(stream: Stream) -> Stream:
        stream, u = uniform(stream)
        NUMBERS[species] = jnp.maximum(jnp.floor(count + jnp.clip(u, 1e-6, 1 - 1e-6)), 0.0)
        return stream

    return when((PLENTIFUL[species] == 0) & (count != jnp.floor(count)), round_at_random, stream)
