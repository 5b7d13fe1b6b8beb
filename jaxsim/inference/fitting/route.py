"""What the four ways to a likelihood have in common."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.inference.fitting.experiment import Experiment, Read
from jaxsim.network.functions import Value


class Terms(NamedTuple):
    logs: Value  # (rows,): the log-probability of each row; NaN if the model failed
    leaks: Value = np.zeros(0)  # the probability lost below and above each species' bounds


class Route(abc.ABC):
    """Hashable, since compiled code is cached by it. Its methods take one series."""

    is_random: ClassVar[bool] = False
    counts_molecules: ClassVar[bool] = False  # then an initial count cannot be free

    def completed(self, experiment: Experiment) -> Experiment:
        """The experiment as this route reads it. Raises if it cannot."""
        return experiment

    @abc.abstractmethod
    def terms(self, series: Experiment, key: Value, floor: Value) -> Terms:
        """A `floor` above 0 keeps rows that the model rules out finite, to guide a search."""

    @abc.abstractmethod
    def draws(self, series: Experiment, times: Value, n: int, key: Value) -> Read:
        """True amounts for a plot, as (n, times). Only each time's own law need be right."""


def log_or_impossible(probability: Value) -> Value:
    """A log whose gradient stays finite at 0."""
    some = ~(probability <= 0)
    return jnp.where(some, jnp.log(jnp.where(some, probability, 1.0)), -np.inf)


def softened(logs: Value, floor: Value, measured: Value, means: Any) -> Value:
    """Mixes in a broad law about the model's means, which draws them to rows out of its reach."""
    seen = ~jnp.isnan(measured)
    gaps = jnp.arcsinh(jnp.where(seen, measured, 0.0)) - jnp.arcsinh(jnp.stack(means, -1))
    broad = jnp.log(floor) - jnp.where(seen, gaps**2, 0.0).sum(-1)
    return jnp.logaddexp(logs, broad)
