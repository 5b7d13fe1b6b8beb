"""Parameters that follow a given course in time."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network.functions import Value, array_module


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_floats(values: Any, what: str) -> Value:
    """A float64 array of the caller's own: NumPy's, unless the values are being traced."""
    try:
        if is_traced(values):
            return jax.numpy.asarray(values, dtype=float)
        array = np.asarray(values)
        if array.dtype.kind in "biufO" and values is not None:
            return array.astype(float)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ModelError(f"{what} must be numeric, not {repr(values)[:80]}.")


def unflattened(tree: Any, entries: Value) -> Any:
    """The last axis of `entries`, in the shapes of a pytree's leaves."""
    leaves, shape = jax.tree.flatten(tree)
    ends = np.cumsum([np.size(leaf) for leaf in leaves])
    parts = zip(leaves, array_module(entries).split(entries, ends[:-1], -1), strict=True)
    return jax.tree.unflatten(
        shape, [own.reshape((*own.shape[:-1], *np.shape(x))) for x, own in parts]
    )


class Input:
    """Values at increasing times, and a rule for what lies between them."""

    times: Value
    values: Value

    def __init__(self, times: Any, values: Any) -> None:
        kind = type(self).__name__
        self.times = as_floats(times, f"The times of {kind}")
        self.values = as_floats(values, f"The values of {kind}")
        if self.times.ndim != 1 or self.times.shape != self.values.shape or not self.times.size:
            raise ModelError(f"{kind} needs one value for each time, and at least one of each.")
        known = np.zeros(1) if is_traced(self.times) else self.times
        if not np.isfinite(known).all() or (np.diff(known) <= 0).any():
            raise ModelError(f"The times of {kind} must be finite and strictly increasing.")
        if not is_traced(self.values) and not np.isfinite(self.values).all():
            raise ModelError(f"The values of {kind} must be finite.")

    def __call__(self, t: Value) -> Value:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({np.size(self.times)} points)"

    def tree_flatten(self) -> tuple[tuple[Value, Value], None]:
        return (self.times, self.values), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Value, Value]) -> Self:
        course = object.__new__(cls)
        course.times, course.values = leaves
        return course


@jax.tree_util.register_pytree_node_class
class Steps(Input):
    """A parameter that jumps to each value at its time, and keeps it until the next.

    >>> pulse = Steps({0: 0.0, 10: 5.0, 20: 0.0})
    """

    def __init__(self, levels: Mapping[float, Any]) -> None:
        if not isinstance(levels, Mapping):
            raise ModelError("Steps takes a dictionary from times to values: {0: 0.0, 10: 5.0}.")
        order = np.argsort(as_floats(list(levels), "The times of Steps"))
        pairs = [*levels.items()]
        super().__init__([pairs[i][0] for i in order], [pairs[i][1] for i in order])

    def __call__(self, t: Value) -> Value:
        xp = array_module(t, self.times, self.values)
        passed = xp.searchsorted(self.times, t, side="right")
        return xp.asarray(self.values)[xp.maximum(passed - 1, 0)]


@jax.tree_util.register_pytree_node_class
class Interpolated(Input):
    """A parameter that follows straight lines between points, and is level beyond them.

    >>> ramp = Interpolated([0, 10], [0.0, 5.0])
    """

    def __call__(self, t: Value) -> Value:
        return array_module(t, self.times, self.values).interp(t, self.times, self.values)
