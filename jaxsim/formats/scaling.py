"""How a file's amounts are turned into molecules."""

import dataclasses
import math
import numbers
import warnings
from typing import Any

from jaxsim.errors import ModelError, abridge
from jaxsim.network.events import Event
from jaxsim.network.expression import ONE, call, product
from jaxsim.network.network import Network
from jaxsim.network.structure import Structure

AVOGADRO = 6.02214076e23


@dataclasses.dataclass(frozen=True)
class Scaling:
    volume: float | None = None
    molecules_per_unit: float | None = None

    def __post_init__(self) -> None:
        if self.volume is not None and self.molecules_per_unit is not None:
            raise ModelError("Give volume= or molecules_per_unit=, not both.")
        for name, value in vars(self).items():
            if value is not None and not (
                isinstance(value, numbers.Real) and 0 < float(value) < math.inf
            ):
                raise ModelError(f"{name}= must be a positive number, not {value!r}.")

    @property
    def given(self) -> bool:
        return self.volume is not None or self.molecules_per_unit is not None

    @property
    def per_unit(self) -> float:
        """The factor on every amount, where there is no volume."""
        return float(self.molecules_per_unit or 1)


def with_whole_counts(network: Network) -> Network:
    """A species in no reaction is a fixed level, which may be far below one molecule."""
    old, formulas = network.structure, dict(network.assigned)
    reacting = {name for step in old.reactions for name, _ in (*step.reactants, *step.products)}
    species = tuple(name for name in old.species if name in reacting)
    params = *old.params, *(name for name in old.species if name not in reacting)
    given = network.params | network.initial | formulas
    counts = {
        x: call("round", formulas[x]) if x in formulas else round(network.initial[x], 0)
        for x in species
    }
    events = tuple(_with_whole_targets(event, old, reacting) for event in old.events)
    blank = Network.blank(dataclasses.replace(old, species=species, params=params, events=events))
    if lost := [name for name in species if 0 < network.initial[name] <= 0.5]:
        message = f"The starting counts of {abridge(lost)} were rounded to 0. Check the scale."
        warnings.warn(message, stacklevel=3)
    return blank.replace(params={name: given[name] for name in params}, initial=counts)


def _with_whole_targets(event: Event, structure: Structure, counted: set[str]) -> Event:
    """A scale that may change must be read last of all, and so cannot come before rounding."""
    values, scales = dict(event.set), dict(event.scales)
    for name in values.keys() & counted:
        if structure.is_constant(scales.get(name, ONE)):
            values[name] = call("round", product(values[name], scales.pop(name, ONE)))
    fields: dict[str, Any] = vars(event) | {"set": values, "scales": scales}
    return Event(**fields)
