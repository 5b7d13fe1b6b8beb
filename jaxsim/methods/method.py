"""What a method supplies. Saving, stops, failures, sweeps and devices belong to the driver."""

import abc
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.lockstep import Scalar
from jaxsim.lockstep.random import Stream
from jaxsim.methods.firing import Chosen
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.system import Position, System
from jaxsim.network.expression import Expression
from jaxsim.network.structure import Structure

Scratch = dict[str, tuple[int, Any]]


class Method(abc.ABC):
    """How one chain advances. Methods are frozen dataclasses: kernels are cached by them."""

    fractional: ClassVar[bool] = False  # whether amounts may be
    # A window is short enough if each rate's range over it, times its length, is at most the first
    # figure plus the second times the firings that are sure to be expected.
    window_slack: ClassVar[tuple[float, float]]

    @property
    def adapts(self) -> bool:
        """Whether it chooses its own steps, which may then be as long as a window."""
        return False

    def is_tabled(self, structure: Structure) -> bool:
        return True

    def scratch(self, system: System) -> Scratch:
        return {}

    def tables(self, system: System, watched: Sequence[Expression]) -> dict[str, np.ndarray]:
        """`watched` is what an observer reads between the saved times."""
        return {}

    @abc.abstractmethod
    def vectors(self, system: System) -> int:
        """How many of a CPU's vectors to run abreast; 0 for one chain at a time."""

    def blank(self, system: System) -> Any:
        """`position.own` for a new chain."""
        return ()

    def init(self, kinetics: Kinetics, position: Position) -> Position:
        """Starts afresh after a stop, at which anything may have changed."""
        return position

    def is_stale(self, position: Position) -> Scalar:
        """Whether it needs `init` before it can go on."""
        return np.False_

    def work(self, position: Position) -> Scalar:
        """What `max_firings` limits."""
        return position.firings


class Proposal(NamedTuple):
    time: Scalar  # NaN if a propensity is impossible
    stream: Stream
    reaction: Chosen | Scalar
    accepted: Scalar = np.True_  # otherwise only time passes
    note: Any = None  # from `propose` to `commit`


class Exact(Method):
    """A method that goes from firing to firing.

    It works with the bounds on time-dependent rates. The driver thins their firings.
    """

    window_slack = 2.0, 0.5

    @abc.abstractmethod
    def propose(self, kinetics: Kinetics, position: Position) -> Proposal:
        """The next firing. It must change nothing: a chain that is held up proposes it again."""

    def commit(self, kinetics: Kinetics, position: Position, proposal: Proposal) -> Position:
        """Takes note of a proposal that the driver has carried out."""
        return position

    def keeps_proposals(self, system: System) -> bool:
        """Whether the next firing follows from the counts, the time and the stream alone."""
        return False


class Stepping(Method):
    """A method that goes in steps of time. `position.own` starts with the number it has taken."""

    window_slack = 0.01, 0.1

    def vectors(self, system: System) -> int:
        return 2

    @abc.abstractmethod
    def step(self, kinetics: Kinetics, position: Position, horizon: Scalar) -> Position:
        """One step, which ends at the horizon or before."""

    def work(self, position: Position) -> Scalar:
        return position.own[0]


def set_positive(method: Method, field: str, below: float = math.inf) -> None:
    """Checks an option of a frozen method, and makes it a float."""
    value = getattr(method, field)
    if not isinstance(value, numbers.Real) or not 0 < float(value) < below:
        bound = "" if below == math.inf else f" below {below:g}"
        raise ModelError(
            f"{type(method).__name__}'s {field} must be a positive number{bound}, not {value!r}."
        )
    object.__setattr__(method, field, float(value))
