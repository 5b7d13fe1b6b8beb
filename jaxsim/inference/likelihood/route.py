"""What the four ways to a likelihood, the choices of `via=`, have in common."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxsim.inference.likelihood.experiment import Experiment, Read
from jaxsim.network.functions import Value


class Terms(NamedTuple):
    logs: Value  # (rows,): the log-probability of each row; NaN if the model failed
    leaks: Value = np.zeros(0)  # the probability lost below and above each species' bounds


@dataclasses.dataclass(frozen=True)
class Route(abc.ABC):
    """Hashable, since compiled code is cached by it."""

    options: ClassVar[tuple[str, ...]]  # the keyword arguments that it has a use for
    is_random: ClassVar[bool] = False
    counts_molecules: ClassVar[bool] = False  # then an initial count cannot be free

    @classmethod
    @abc.abstractmethod
    def attached(cls, experiment: Experiment, options: Mapping[str, Any]) -> Experiment:
        """The experiment with this route. Raises if the route cannot serve it."""

    @abc.abstractmethod
    def terms(self, series: Experiment, key: Value, floor: Value | None) -> Terms:
        """A `floor` above 0 keeps rows that the model rules out finite, to guide a search."""

    @abc.abstractmethod
    def draws(self, series: Experiment, times: Value, n: int, key: Value) -> Read:
        """True amounts, as (n, times). Only each time's own law need be right."""
