"""A binary min-heap in a lane's scratch memory."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep.lane import Buffer, Scalar, as_index, loop


class Heap(NamedTuple):
    """Keys, each with a whole number. If `indexed`, `places[item]` says where an item is."""

    name: str
    indexed: bool = False

    @property
    def keys(self) -> Buffer:
        return Buffer(f"{self.name}.keys")

    @property
    def items(self) -> Buffer:
        return Buffer(f"{self.name}.items")

    @property
    def places(self) -> Buffer:
        return Buffer(f"{self.name}.places")

    def scratch(self, size: int) -> dict[str, tuple[int, Any]]:
        arrays = {self.keys.name: (size + 1, np.float64), self.items.name: (size + 1, np.int32)}
        return arrays | ({self.places.name: (size + 1, np.int32)} if self.indexed else {})

    def put(self, place: Scalar, key: Scalar, item: Scalar) -> None:
        self.keys[place], self.items[place] = key, item
        if self.indexed:
            self.places[item] = place

    def rise(self, hole: Scalar, key: Scalar, item: Scalar) -> None:
        """Fills a hole with an entry whose key is no larger than those below it."""

        def parent(place: Scalar) -> Scalar:
            return jnp.maximum(place - 1, 0) >> 1

        def step(place: Scalar) -> Scalar:
            self.put(place, self.keys[parent(place)], self.items[parent(place)])
            return parent(place)

        end = loop(
            lambda place: (place > 0) & (key < self.keys[parent(place)]), step, as_index(hole)
        )
        self.put(end, key, item)

    def sink(self, hole: Scalar, key: Scalar, item: Scalar, size: Scalar) -> None:
        """Fills a hole with an entry whose key is no smaller than those above it."""

        def least_child(place: Scalar) -> tuple[Scalar, Scalar, Scalar]:
            left = jnp.minimum(2 * place + 1, size)
            right = jnp.maximum(jnp.minimum(left + 1, size - 1), 0)
            child = jnp.where(self.keys[right] < self.keys[left], right, left)
            return place, child, (left < size) & (self.keys[child] < key)

        def step(carry: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
            place, child, _ = carry
            self.put(place, self.keys[child], self.items[child])
            return least_child(child)

        self.put(loop(lambda carry: carry[2], step, least_child(as_index(hole)))[0], key, item)
