"""How a pytree lies in a flat row of floats, which is all that a kernel reads and writes."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced


@dataclasses.dataclass(frozen=True)
class Layout:
    tree: Any
    shapes: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, example: Any, leading: int = 0) -> "Layout":
        leaves, tree = jax.tree.flatten(example)
        arrays = [x if hasattr(x, "dtype") else np.asarray(x) for x in leaves]
        return cls(tree, tuple((x.shape[leading:], x.dtype) for x in arrays))

    @property
    def width(self) -> int:
        return sum(math.prod(shape) for shape, _ in self.shapes)

    def example(self) -> Any:
        return self.unpack(np.zeros(self.width))

    def pack(self, tree: Any, *leading: int) -> Value:
        xp = jnp if is_traced(tree) else np
        pairs = zip(jax.tree.leaves(tree), self.shapes, strict=True)
        parts = [xp.asarray(x, float).reshape(*leading, math.prod(own)) for x, (own, _) in pairs]
        return xp.concatenate(parts, -1)

    def unpack(self, flat: Value) -> Any:
        leaves, start = [], 0
        for shape, dtype in self.shapes:
            part = flat[..., start : (start := start + math.prod(shape))]
            leaves.append(part.reshape((*flat.shape[:-1], *shape)).astype(dtype))
        return self.tree.unflatten(leaves)

    def read(self, buffer: lockstep.Buffer) -> Any:
        return self.unpack(buffer.read_array(0, self.width))
