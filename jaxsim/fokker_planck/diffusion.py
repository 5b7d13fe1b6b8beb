"""The Fokker-Planck equation as a random walk on a fine grid.

A reaction that moves g steps along a direction at the rate a has the drift g a and the diffusion
g^2 a along it. Steps of length h, at the rates (g^2 / h^2 +- g / h) a / 2, have just those two
moments. That is a central difference, of second order, and no rate is negative for h <= 1. So the
master equation's solvers apply, and keep mass and positivity, cross-diffusion included.
"""

import dataclasses
import functools
import math

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.master.process import Numbers, Process
from jaxsim.master.timing import survival
from jaxsim.network.functions import Value, array_module
from jaxsim.network.rates import Scope
from jaxsim.network.reaction import Step


def _goes_negative(counts: Value, changes: np.ndarray) -> Value:
    negative = (counts[i] + by[:, None] < 0 for i, by in enumerate(changes.T))
    return functools.reduce(lambda a, b: a | b, negative)


@dataclasses.dataclass(frozen=True)
class Diffusion(Process):
    spacing: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for step in self.structure.reactions:
            if step.bursts and set(step.change()) - {step.bursts[0][0]}:
                raise ModelError(
                    f"'{step}' makes a burst of one species and changes another, which the "
                    "Fokker-Planck solver cannot put on its grid. Use js.master."
                )
        for event in self.structure.events:
            if any(survival(*pair) for pair in event.set):
                raise ModelError(f"{event!r} draws whole molecules at random. Use js.master.")

    @property
    def unit(self) -> float:
        return self.spacing

    @functools.cached_property
    def bursts(self) -> list[tuple[int, Step]]:
        return []  # only their first two moments count

    @functools.cached_property
    def lines(self) -> dict[tuple[int, ...], list[tuple[int, int]]]:
        """For each direction, the reactions along it and how many steps each makes."""
        found: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for index, step in enumerate(self.structure.reactions):
            change = self._vector(step.change())
            line = self._vector({step.bursts[0][0]: 1}) if step.bursts else change
            if any(line):
                first = np.flatnonzero(line)[0]
                by = math.gcd(*line) * int(np.sign(line[first]))
                line = tuple(x // by for x in line)
                found.setdefault(line, []).append((index, change[first] // line[first]))
        return found

    @functools.cached_property
    def changes(self) -> np.ndarray:
        """Forwards along each direction, then backwards along each."""
        forwards = np.array(list(self.lines) or [self._vector({})], int)
        return np.concatenate([forwards, -forwards])

    @functools.cached_property
    def makers(self) -> list[list[int]]:
        return 2 * [[index for index, _ in members] for members in self.lines.values()]

    @functools.cached_property
    def directions(self) -> np.ndarray:
        return np.concatenate([self.changes, Process(self.structure).directions])

    def scope(self, counts: Value, numbers: Numbers, t: Value) -> Scope:
        return super().scope([count * self.spacing for count in counts], numbers, t)

    def _law(self, scope: Scope, step: Step, index: int) -> Value:
        """Between whole counts, a falling factorial stays at 0 below its last root."""
        if step.constant is None:
            return scope.flux(step, index)
        rate = scope.number(step.constant)
        for name, order in step.reactants:
            for taken in range(int(order)):  # type: ignore[arg-type]
                rate = rate * array_module(scope[name]).maximum(scope[name] - taken, 0.0)
        return rate

    def _by_move(self, counts: Value, rates: list[Value], scope: Scope) -> Value:
        drifts, spreads = [], []
        for line, members in self.lines.items() or [(self._vector({}), [])]:
            drift = spread = np.zeros(counts.shape[1])
            for index, steps in members:
                burst = sum(
                    scope.number(mean) for _, mean in self.structure.reactions[index].bursts
                )
                drift = drift + rates[index] * (steps + burst)
                spread = spread + rates[index] * ((steps + burst) ** 2 + burst * (1 + burst))
            drift, spread = drift / self.spacing / 2, spread / self.spacing**2 / 2
            if len(signs := {np.sign(steps) for _, steps in members}) == 1 and len(self.lines) > 1:
                # To reflect the steps back would drive a one-way reaction faster than its rate.
                xp, back = array_module(drift, counts), -(signs.pop() or 1) * np.array([line])
                is_blocked = _goes_negative(counts, back)[0]
                drift = xp.where(is_blocked, drift / 2, drift)
                spread = xp.where(is_blocked, abs(drift), spread)
            drifts.append(drift)
            spreads.append(spread)
        xp = array_module(*drifts)
        drift, spread = xp.stack(drifts), xp.stack(spreads)
        return xp.concatenate([spread + drift, spread - drift])

    def is_walled(self, counts: Value, changes: np.ndarray) -> Value:
        """Amounts reflect at 0 too."""
        return _goes_negative(counts, changes) | super().is_walled(counts, changes)

    def rates(self, counts: Value, live: Value, numbers: Numbers, t: Value) -> tuple[Value, Value]:
        """A point on a wall stands for half a cell, which empties twice as fast."""
        rates, unsound = super().rates(counts, live, numbers, t)
        return rates * (1 + self.is_walled(counts, -self.changes)), unsound


@functools.cache
def on_grid(spacing: float) -> functools.partial[Diffusion]:
    """The same object for the same spacing, since compiled code is cached by it."""
    return functools.partial(Diffusion, spacing=spacing)
