"""Products with the stochastic matrix of uniformization, in the form that XLA runs fastest.

Vectors lie in buffers with a margin of zeros, several to a buffer, so that a move in a box is a
plain slice and a product is one pass that writes in place.
"""

import jax.numpy as jnp
from jax import lax

from jaxsim.master.links import Links
from jaxsim.network.functions import Value


class Powers:
    """`moves` is the chance of each move from each state in one step."""

    def __init__(self, links: Links, moves: Value) -> None:
        self.links, self.width = links, links.size + 2 * links.margin
        self.stay = 1 - moves.sum(0)
        # Never true, but XLA cannot know: it copies slices at fixed places in place of fusing them.
        self.first = links.margin + (self.stay[0] > 2)
        self.rows = tuple(moves) if links.table is None else (moves,)
        pairs = zip(self.rows, links.shifts, strict=True) if links.table is None else ()
        self.entering = [(jnp.roll(row, shift), shift) for row, shift in pairs]

    def buffer(self, vectors: int = 1) -> Value:
        return jnp.zeros(vectors * self.width)

    def read(self, buffer: Value, slot: Value = 0, shift: int = 0) -> Value:
        start = self.first + slot * self.width + shift
        return lax.dynamic_slice(buffer, (start,), (self.links.size,), allow_negative_indices=False)

    def write(self, buffer: Value, vector: Value, slot: Value = 0) -> Value:
        start = self.first + slot * self.width
        return lax.dynamic_update_slice(buffer, vector, (start,), allow_negative_indices=False)

    def forwards(self, buffer: Value, slot: Value = 0) -> Value:
        """P u."""
        u = self.read(buffer, slot)
        if self.links.table is not None:
            return self.stay * u + self.links.inflow(self.rows[0], u)
        return sum((row * self.read(buffer, slot, -by) for row, by in self.entering), self.stay * u)

    def ahead(self, buffer: Value) -> list[Value]:
        """For each of `rows`, the vector's entries at the targets."""
        if self.links.table is not None:
            return [self.read(buffer)[self.links.table]]
        return [self.read(buffer, 0, shift) for shift in self.links.shifts]

    def backwards(self, buffer: Value) -> Value:
        """The transpose of P times y."""
        parts = [row * there for row, there in zip(self.rows, self.ahead(buffer), strict=True)]
        parts = parts if self.links.table is None else [parts[0].sum(0)]
        return sum(parts, self.stay * self.read(buffer))
