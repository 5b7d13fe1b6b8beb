"""What a kernel carries beside a chain to differentiate it: the part that estimators share."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import State
from jaxsim.inference.gradients.derivatives import gradient
from jaxsim.inference.gradients.parameters import Parameter, shifted
from jaxsim.lockstep import Chain, Scalar
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.method import Scratch
from jaxsim.methods.system import Line, Position, Setting, System
from jaxsim.network.expression import Symbol
from jaxsim.network.rates import Scope

Vector = Any  # one entry for each differentiated number
# What never happens leaves no trace in a score. So wherever a rate is 0, its derivative is counted
# this many times over: a score beyond the root of it shows a parameter that could raise that rate.
BLIND = 1e200


def is_blind(score: Any) -> Any:
    return ~(abs(score) < math.sqrt(BLIND))


def exposure(rate: Scalar, duration: Scalar) -> Scalar:
    """The weight of a rate's derivative in the score, for a time without its firing."""
    return jnp.where(rate == 0, BLIND * duration, duration)


def burst_weight(size: Scalar, mean: Scalar) -> Scalar:
    """The derivative of a geometric size's log-probability in its mean."""
    return jnp.where(mean == 0, BLIND, (size - mean) / (mean * (1 + mean)))


class Move(NamedTuple):
    """A firing or a step, as `Observer.stepped` is told of it."""

    before: Position
    after: Position
    setting: Setting
    reaction: Any
    fired: Scalar


@dataclasses.dataclass(frozen=True)
class Tracker(abc.ABC):
    """The derivative of a chain's law has two parts: a score, and slopes of its saved values.

    Derivatives are taken on `view`, the system in registers, even if the method has it in tables.
    """

    system: System
    parameters: tuple[Parameter, ...]

    @functools.cached_property
    def view(self) -> System:
        return dataclasses.replace(self.system, tabled=False) if self.system.tabled else self.system

    @property
    def width(self) -> int:
        return sum(parameter.size for parameter in self.parameters)

    @property
    def moving(self) -> set[str]:
        return {
            name for parameter in self.parameters for name in (parameter.name, *parameter.followers)
        }

    @property
    def tables(self) -> dict[str, np.ndarray]:
        return {}

    @property
    def scratch(self) -> Scratch:
        return {}

    @abc.abstractmethod
    def start(self) -> Any: ...

    @abc.abstractmethod
    def stepped(self, chain: Chain, tracked: Any, move: Move) -> Any: ...

    @abc.abstractmethod
    def stopped(self, chain: Chain, tracked: Any, before: State, after: State) -> Any: ...

    @abc.abstractmethod
    def score(self, chain: Chain, tracked: Any, state: State) -> Vector:
        """Of the path up to `state.next_save`."""

    def moves(self, name: str) -> bool:
        """Whether a saved quantity has a slope."""
        return not self.moving.isdisjoint(self.system.structure.names_read(Symbol(name)))

    def slope(self, chain: Chain, tracked: Any, state: State, name: str) -> Vector:
        """Of a saved quantity, at `state.next_save`."""
        setting, counts = self.setting_of(state.setting), self.counts_of(state.position)
        courses = self.courses(chain)

        def value(nudges: Any) -> Scalar:
            return self.scope(counts, self.nudged(setting, courses, nudges), state.next_save)[name]

        return jnp.concatenate(gradient(value, self.no_nudges())[1])

    def counts_of(self, position: Position) -> tuple[Scalar, ...]:
        counts = self.system.counts(position)
        return tuple(counts[index] for index in range(self.system.species_count))

    def setting_of(self, setting: Setting) -> Setting:
        """The setting as `view` has it."""
        if not self.system.tabled:
            return setting._replace(window=None)
        values = self.system.values(setting).read(0, len(self.system.structure.params))
        return self._with_steady(setting._replace(values=tuple(values), window=None))

    def blank_setting(self) -> Setting:
        view, zero = self.view, np.float64(0)
        return Setting(
            (zero,) * len(view.structure.params),
            tuple(own.tree.unflatten(map(np.zeros, own.shapes)) for own in view.trees),
            (Line(*[zero] * 4),) * len(view.smooth),
            zero,
            (zero,) * len(view.laws.steady),
            None,
        )

    def _with_steady(self, setting: Setting) -> Setting:
        parts = Kinetics(self.view, setting).hoisted_parts(self.view.laws.steady, setting.since)
        return setting._replace(steady=parts)

    def kinetics(self, setting: Setting, t: Scalar) -> Kinetics:
        """For the time `t` alone. An input's clipping would halve its derivative where level."""
        levels = [line.level + line.slope * (t - line.anchor) for line in setting.lines]
        lines = tuple(Line(t, level, np.float64(0), level) for level in levels)
        return Kinetics(self.view, setting._replace(lines=lines))

    def scope(self, counts: Any, setting: Setting, t: Scalar) -> Scope:
        extras = self.view.extras(self.kinetics(setting, t).setting)
        return Scope(self.view.structure, counts, setting.values, extras, t)

    def no_nudges(self) -> list[Any]:
        return [np.zeros(parameter.size) for parameter in self.parameters]

    def courses(self, chain: Chain) -> dict[str, Any]:
        """The times of the inputs that are differentiated."""
        inputs = [
            parameter for parameter in self.parameters if parameter.buffer.startswith("input.")
        ]
        return {
            parameter.name: chain.buffer(parameter.buffer).read_array(0, parameter.size)
            for parameter in inputs
        }

    def nudged(self, setting: Setting, courses: dict[str, Any], nudges: Sequence[Any]) -> Setting:
        """The setting, were each parameter's numbers larger by its nudge: right to first order."""
        view, index = self.view, self.view.structure.param_index
        values, trees, lines = list(setting.values), list(setting.trees), list(setting.lines)
        for parameter, nudge in zip(self.parameters, nudges, strict=True):
            if parameter.buffer == "trees":
                place = [own.name for own in view.trees].index(parameter.name)
                trees[place] = shifted(trees[place], nudge)
            elif parameter.name in view.smooth:
                place = view.smooth.index(parameter.name)
                level, slope = _piece(courses[parameter.name], nudge, setting.since)
                line = lines[place]
                lines[place] = line._replace(level=line.level + level, slope=line.slope + slope)
            elif parameter.name in view.stepped:
                values[index[parameter.name]] += _piece(
                    courses[parameter.name], nudge, setting.since
                )[0]
            else:
                rates = {
                    name: values[index[parameter.slope_name(name)]] for name in parameter.followers
                }
                for name, rate in ({parameter.name: None} | rates).items():
                    values[index[name]] += nudge[0] if rate is None else rate * nudge[0]
        changed = setting._replace(values=tuple(values), trees=tuple(trees), lines=tuple(lines))
        return self._with_steady(changed)


def _piece(times: Any, values: Any, t: Scalar) -> tuple[Scalar, Scalar]:
    """The level at the last of the times before `t` (or the first), and the slope from there."""
    passed = times < t
    inside = passed[:-1] & ~passed[1:]
    slopes = jnp.where(inside, jnp.diff(values) / jnp.diff(times), 0.0)
    ends = jnp.where(passed[0], 0.0, values[0]) + jnp.where(passed[-1], values[-1], 0.0)
    return ends + jnp.where(inside, values[:-1], 0.0).sum(), slopes.sum()
