"""Products with the stochastic matrix of uniformization, in the form that XLA runs fastest.

Vectors lie in buffers with a margin of zeros, several to a buffer, so that a move in a box is a
plain slice and a product is one pass that writes in place.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.master.links import Links
from jaxsim.network.functions import Value

_BLOCK = 2048  # states: a few vectors of these stay in a core's cache


class Powers:
    """`moves` is the chance of each move from each state in one step."""

    def __init__(self, links: Links, moves: Value) -> None:
        self.links = links
        is_cached = links.table is None and jax.default_backend() == "cpu"
        self.blocks = max(links.size // _BLOCK, 1) if is_cached else 1
        self.block = -(-links.size // self.blocks)
        self.width = self.blocks * self.block + 2 * links.margin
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

    def spares(self, moves: tuple[int, ...]) -> tuple[Value, ...]:
        return tuple(self.buffer() for _ in moves if self.links.table is None)

    def net_of(self, flows: Value, moves: tuple[int, ...], spares: tuple) -> tuple[Value, tuple]:
        """What each state gains by flows along some moves, and the `spares` to use next time."""
        some = self.links.only(moves)
        if some.table is not None:
            return some.net_of(flows), spares
        spares = tuple(map(self.write, spares, flows))
        pairs = zip(spares, some.shifts, strict=True)
        return sum(self.read(own, 0, -by) - self.read(own) for own, by in pairs), spares

    def gains(self, buffer: Value, moves: tuple[int, ...]) -> Value:
        """By how much the vector is greater at the target of each of some moves."""
        here = self.read(buffer)
        if self.links.table is not None:
            return here[self.links.only(moves).table] - here
        return jnp.stack([self.read(buffer, 0, self.links.shifts[move]) - here for move in moves])

    def backwards(self, buffer: Value) -> Value:
        """The transpose of P times y."""
        parts = [row * there for row, there in zip(self.rows, self.ahead(buffer), strict=True)]
        parts = parts if self.links.table is None else [parts[0].sum(0)]
        return sum(parts, self.stay * self.read(buffer))

    def no_slopes(self) -> tuple[Value, ...]:
        return tuple(jnp.zeros((*row.shape[:-1], self.blocks * self.block)) for row in self.rows)

    def joined(self, slopes: tuple[Value, ...]) -> Value:
        """In the shape of `moves`."""
        return jnp.stack(slopes)[..., : self.links.size].reshape(-1, self.links.size)

    def with_slopes(self, slopes: tuple[Value, ...], slot: Value, *sides: tuple) -> tuple:
        """Adds the derivative of y P u by each of `rows`, for each pair of buffers (u, y).

        XLA makes one pass for each row, so they take a block at a time while it is in the cache.
        """
        if self.links.table is not None:
            ends = [(self.read(u, slot), self.read(y), self.ahead(y)[0]) for u, y in sides]
            return (sum((u * (there - here) for u, here, there in ends), slopes[0]),)

        def add(k: Value, slopes: tuple) -> tuple:
            def part(buffer: Value, start: Any) -> Value:
                place = (start + k * self.block,)
                return lax.dynamic_slice(buffer, place, (self.block,), allow_negative_indices=False)

            def added(slope: Value, by: int) -> Value:
                total = part(slope, 0)
                for u, y in sides:
                    gain = part(y, self.first + by) - part(y, self.first)
                    total += part(u, self.first + slot * self.width) * gain
                place = (k * self.block,)
                return lax.dynamic_update_slice(slope, total, place, allow_negative_indices=False)

            return tuple(map(added, slopes, self.links.shifts))

        return lax.fori_loop(0, self.blocks, add, slopes) if self.blocks > 1 else add(0, slopes)
