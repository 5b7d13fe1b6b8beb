"""The space that a fit searches: logs of positive values, and the others in their own units."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.inference.likelihood.likelihood import Likelihood
from jaxsim.network import Network
from jaxsim.network.expression import Call, Symbol
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import Input
from jaxsim.network.overrides import named

_FARTHEST = 200.0  # in the log, which keeps squares of values finite


def _limits_of(name: str, ends: Any) -> tuple[float, float]:
    try:
        low, high = ends
        low = -math.inf if low is None else float(low)
        high = math.inf if high is None else float(high)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise ModelError(
            f"The limits of {name!r} must be (lowest, highest), with None for no limit, "
            f"not {repr(ends)[:60]}."
        )
    return low, high


def _never_negative(network: Network) -> set[str]:
    """The species, and the factors of one-way rates."""
    steps = (step for step in network.structure.reactions if not step.reversible)
    found = set(network.species) - dict(network.structure.derivatives).keys()
    waiting = [step.constant or step.law for step in steps]
    while waiting:
        match waiting.pop():
            case Symbol(name):
                found.add(name)
            case Call("mul" | "div", parts):
                waiting += parts
    return found


@dataclasses.dataclass(frozen=True)
class Coordinates:
    is_log: np.ndarray
    units: np.ndarray  # of those that are not logs
    limits: np.ndarray  # (2, values), on the natural scale
    is_guess: np.ndarray  # whether its unit came from its start or its limits

    @classmethod
    def of(cls, likelihood: Likelihood, limits: Mapping[str, Any] | None) -> Self:
        """A value stays positive if it starts so, unless its lower limit is negative.

        The entries of a pytree, such as a neural network's weights, are taken to have any sign.
        """
        start, extras = likelihood.start, likelihood.network.extras
        places = {name: slice(first, end) for name, first, end in likelihood.slots}
        ends, is_weight = np.tile([[-np.inf], [np.inf]], len(start)), np.zeros(len(start), bool)
        is_signed, positive = is_weight.copy(), _never_negative(likelihood.network)
        for name, own in named(limits, "limits").items():
            if name not in places:
                raise ModelError(
                    f"limits= names {name!r}, which is not free. {suggest(name, places)}"
                )
            ends[:, places[name]] = np.array(_limits_of(name, own))[:, None]
            is_signed[places[name]] = next(iter(own)) is not None and name not in positive
        for name in places.keys() & extras.keys():
            is_weight[places[name]] = not isinstance(extras[name], Input)
        for name in places.keys() & positive:
            low, high = ends[:, places[name]]
            low[np.isinf(low) & (high > 0) & (start[places[name]] == 0)] = 0.0
        start = np.clip(start, *ends)
        is_log = (start > 0) & ((ends[0] >= 0) | np.isinf(ends[0]) & ~(is_weight | is_signed))
        span = np.where(np.isfinite(ends).all(0), (ends[1] - ends[0]) / 10, 1.0)
        units = np.where((start != 0) & ~is_weight, np.abs(start), span)
        return cls(is_log, units, ends, ~is_log & ~is_weight)

    def rescaled(self, point: np.ndarray, errors: np.ndarray | None) -> Self | None:
        """With the sizes or errors that a search has found in place of units that were far off."""
        errors = np.full(len(point), np.nan) if errors is None else errors
        sizes = np.fmax(np.abs(point), errors)
        is_off = self.is_guess & ((sizes > 2) | (errors > 0) & (sizes < 0.01))
        units = self.units * np.where(is_off, sizes, 1.0)
        return dataclasses.replace(self, units=units) if is_off.any() else None

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The nearest point within the limits."""
        values = np.clip(values, *self.limits)
        with np.errstate(divide="ignore"):
            logs = np.clip(np.log(np.maximum(values, 0)), -_FARTHEST, _FARTHEST)
        return np.where(self.is_log, logs, values / self.units)

    def decode(self, point: Value) -> Value:
        xp = array_module(point)
        return xp.where(self.is_log, xp.exp(point * self.is_log), point * self.units)

    def slopes(self, point: np.ndarray) -> np.ndarray:
        """Of each value along its coordinate."""
        return np.where(self.is_log, self.decode(point), self.units)

    @functools.cached_property
    def box(self) -> np.ndarray:
        """The limits, in these coordinates."""
        return np.stack([self.encode(ends) for ends in self.limits])

    def clip(self, point: Value) -> Value:
        return array_module(point).clip(point, *self.box)

    def scattered(self, centre: np.ndarray, count: int, key: Value, factor: float) -> np.ndarray:
        """Points that evenly fill the limits, or else a `factor` either side of `centre`."""
        low, high = self.box
        is_closed = np.isfinite(self.limits).all(0) & (low > -_FARTHEST)
        reach = math.log(factor)
        low = np.where(is_closed, low, np.maximum(low, centre - reach))
        high = np.where(is_closed, high, np.minimum(high, centre + reach))
        random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        strata = random.permuted(np.tile(np.arange(count)[:, None], len(centre)), axis=0)
        return low + (high - low) * (strata + random.random(strata.shape)) / max(count, 1)
