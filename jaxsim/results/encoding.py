"""Results and networks as JSON and a list of arrays. Decoding builds only known classes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network import Event, Interpolated, Network, Steps
from jaxsim.network.expression import Call, Number, Symbol
from jaxsim.network.reaction import Step
from jaxsim.network.structure import Structure

Class = TypeVar("Class", bound=type)
_CLASSES: dict[str, Any] = {}


def storable(cls: Class) -> Class:
    """Lets a dataclass or named tuple be saved. Its and its fields' names join the format."""
    _CLASSES[cls.__name__] = cls
    return cls


for _known in (Call, Event, Interpolated, Network, Number, Step, Steps, Structure, Symbol):
    storable(_known)


@dataclasses.dataclass(frozen=True)
class _Unsaved:
    """Stands in for a Python function, of which a file holds only the name."""

    __name__: str

    def __call__(self, *arguments: Any) -> NoReturn:
        raise ModelError(
            f"The Python function {self.__name__!r} was not saved with the result. "
            "Build the network again to run it."
        )


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Plain JSON values. Arrays are appended to `arrays` and referred to by place."""

    def visit(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            arrays.append(np.asarray(value))
            return {"array": len(arrays) - 1}
        if value is None or isinstance(value, str | int | float):
            return value
        name = type(value).__name__
        if _CLASSES.get(name) is type(value):
            if hasattr(value, "tree_flatten"):
                return {"tree": name, "parts": visit(value.tree_flatten()[::-1])}
            fields = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value)]
            return {
                "class": name,
                "fields": {field: visit(getattr(value, field)) for field in fields},
            }
        if isinstance(value, tuple):
            return [visit(item) for item in value]
        if isinstance(value, list):
            return {"list": [visit(item) for item in value]}
        if isinstance(value, Mapping):
            return {"mapping": visit(tuple(value.items()))}
        leaves = jax.tree.leaves(value)
        if len(leaves) == 1 and leaves[0] is value:
            return {"function": getattr(value, "__name__", name)}
        return visit(leaves)  # a parameter of the user's own pytree class keeps its numbers

    return visit(value)


def decode(encoded: Any, arrays: Sequence[np.ndarray]) -> Any:
    def visit(node: Any) -> Any:
        match node:
            case list():
                return tuple([visit(item) for item in node])
            case {"class": "Event", "fields": fields}:
                given = {field: visit(value) for field, value in fields.items()}
                for assignments in ("set", "scales"):
                    given[assignments] = dict(given[assignments])
                return Event(**given)
            case {"class": name, "fields": fields}:
                return _CLASSES[name](**{field: visit(value) for field, value in fields.items()})
            case {"array": place}:
                return arrays[place]
            case {"tree": name, "parts": parts}:
                return _CLASSES[name].tree_unflatten(*visit(parts))
            case {"list": items}:
                return list(visit(items))
            case {"mapping": pairs}:
                return dict(visit(pairs))
            case {"function": name}:
                return _Unsaved(name)
        return node

    return visit(encoded)
