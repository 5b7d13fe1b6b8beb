"""The free values as one vector, a "point". An input or a pytree takes several of its entries."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input, as_floats, unflattened


class Slot(NamedTuple):
    """Where a name lies in the point."""

    name: str
    first: int
    end: int


def entries(value: Any) -> np.ndarray:
    """The numbers that are varied. The times of an input are not."""
    leaves = [value.values] if isinstance(value, Input) else jax.tree.leaves(value)
    return as_floats([x for leaf in leaves for x in np.ravel(leaf)], "The free values")


def slots_of(network: Network, names: Iterable[str]) -> tuple[Slot, ...]:
    slots, end = [], 0
    for name in names:
        if name not in network.structure.species_index:
            network.check_name(name, "params")
        first, end = end, end + len(entries(network.extras.get(name, 0.0)))
        slots.append(Slot(name, first, end))
    return tuple(slots)


def labels(network: Network, slots: Iterable[Slot]) -> tuple[str, ...]:
    """One for each entry: "k" for a number, and "w[0]", "w[1]", ... for the others."""
    return tuple(
        f"{name}[{i}]" if name in network.extras else name
        for name, first, end in slots
        for i in range(end - first)
    )


def name_of(label: str) -> str:
    return label.partition("[")[0]


def packed(network: Network, slots: Iterable[Slot]) -> np.ndarray:
    """The point at which the network is."""
    values = network.params | network.initial
    return np.concatenate([np.zeros(0), *(entries(values[slot.name]) for slot in slots)])


def unpacked(network: Network, slots: Iterable[Slot], point: Value) -> Mapping[str, Any]:
    """The values at `point`, each in the form that it has in the network."""
    return {
        name: _like(network.extras[name], point[first:end])
        if name in network.extras
        else point[first]
        for name, first, end in slots
    }


def _like(value: Any, numbers: Value) -> Any:
    if isinstance(value, Input):
        return value.tree_unflatten(None, (value.times, numbers))
    return unflattened(value, numbers)
