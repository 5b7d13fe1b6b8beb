"""The checkerboard update of 32 spins at once, one to a bit.

Two rows hold one site of each colour in each column, so a word has one colour of 32 columns of a
pair of rows. All the black words come first, then the white. The functions here work alike on one
word in a lane and on an array of all words.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep import Scalar
from jaxsim.lockstep.random import Stream, stream_for, word
from jaxsim.metropolis.spins.program import BITS, aside
from jaxsim.network.functions import Value, array_module

u32 = np.uint32
Read = Callable[[Scalar], Scalar]  # the word at an index

# Always taking a flip that costs nothing would trap stripes in a cycle, for ever.
SHARE_OFFERED = 15 / 16
_STRAIGHT_BITS = 9  # these settle all but one spin in 512
_EVEN_COLUMNS = u32(0x55555555)


@dataclasses.dataclass(frozen=True)
class Packing:
    size: int

    @property
    def across(self) -> int:
        return -(-self.size // 32)

    @property
    def words(self) -> int:
        """Of one colour."""
        return self.across * self.size // 2

    def _is_last(self, index: Scalar) -> Scalar:
        return lax.rem(index, np.int64(self.across)) == self.across - 1

    def _top_bit(self, is_last: Scalar) -> Scalar:
        return jnp.where(is_last, u32((self.size - 1) % 32), u32(31))

    def used(self, index: Scalar) -> Scalar:
        """The bits of a word that hold spins. The others are kept at 0."""
        return ~u32(0) >> (u32(31) - self._top_bit(self._is_last(index)))

    def unlike(self, own: Scalar, read: Read, colour: Scalar, index: Scalar) -> list[Scalar]:
        """Where each of the four neighbours differs. `read` gives words of the other colour."""
        across, words = self.across, self.words
        is_first, is_last = self._is_last(index + across - 1), self._is_last(index)
        beside = read(index)
        before = read(jnp.where(is_first, index + across, index) - 1) if across > 1 else beside
        after = read(jnp.where(is_last, index - across, index) + 1) if across > 1 else beside
        above = read(jnp.where(index < across, index + words, index) - across)
        below = read(jnp.where(index >= words - across, index - words, index) + across)
        in_top_row = _EVEN_COLUMNS << jnp.asarray(colour, u32)
        neighbours = (
            beside,
            (above & in_top_row) | (below & ~in_top_row),
            (beside << u32(1)) | (before >> self._top_bit(is_first)),
            (beside >> u32(1)) | ((after & u32(1)) << self._top_bit(is_last)),
        )
        return [(own ^ neighbour) & self.used(index) for neighbour in neighbours]

    def packed(self, spins: Value) -> Value:
        """Spins of shape (..., size, size) as (..., words of both colours)."""
        xp, lead = array_module(spins), spins.shape[:-2]
        pairs = (spins > 0).reshape(*lead, 1, -1, 2, self.size)
        bits = xp.where(self._in_top_row(), pairs[..., 0, :], pairs[..., 1, :])
        bits = xp.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -self.size % 32)])
        return xp.packbits(bits.reshape(*lead, -1), -1, "little").view(u32)

    def unpacked(self, words: Value) -> Value:
        xp, lead = array_module(words), words.shape[:-1]
        bits = xp.unpackbits(words.view(np.uint8), -1, bitorder="little").astype(np.int8)
        bits = bits.reshape(*lead, 2, self.size // 2, 1, -1)[..., : self.size]
        black, white = bits[..., 0, :, :, :], bits[..., 1, :, :, :]
        is_black = self._in_top_row()[:, 0].astype(np.int8)
        return (2 * (white ^ ((white ^ black) & is_black)) - 1).reshape(*lead, self.size, self.size)

    def _in_top_row(self) -> np.ndarray:
        """By colour and column."""
        return np.arange(2)[:, None, None] == np.arange(self.size) % 2


def first_words(
    packing: Packing, stream: Stream, index: Scalar, given: Any, turned: Scalar, at_random: Scalar
) -> tuple[Stream, list[Scalar]]:
    """The stream that serves an index in both colours, and its first two words of spins."""
    own = stream_for((stream.a, stream.b), index)
    own = own._replace(c=own.c ^ stream.c, d=own.d ^ stream.d)
    found = []
    for spins in given:
        own, bits = word(own)
        found.append(jnp.where(at_random, bits, spins ^ turned) & packing.used(index))
    return own, found


def groups(
    own: Scalar, unlike: Sequence[Scalar], thresholds: Sequence[Scalar], has_field: bool
) -> list[tuple[Scalar, Scalar]]:
    """Masks of the spins that share a threshold, with that threshold."""
    a, b, c, d = unlike
    if not has_field:
        # Only a spin with none or one frustrated bond costs energy to flip.
        opposed = thresholds[4] < thresholds[0]  # a negative coupling
        a, b, c, d = (bond ^ jnp.where(opposed, ~u32(0), u32(0)) for bond in unlike)
        some, several = a | b | c | d, (a & b) | (c & d) | ((a | b) & (c | d))
        costly = [jnp.minimum(thresholds[kind], thresholds[4 - kind]) for kind in (0, 1, 2)]
        return list(zip((~some, some & ~several, several), costly, strict=True))
    odd, four = a ^ b ^ c ^ d, a & b & c & d
    two = (a & b) ^ (c & d) ^ ((a ^ b) & (c ^ d))
    by_count = ~(odd | two | four), odd & ~two, two & ~odd, odd & two, four
    down = [(mask & ~own, thresholds[count]) for count, mask in enumerate(by_count)]
    return down + [(mask & own, thresholds[9 - count]) for count, mask in enumerate(by_count)]


class Doubt(NamedTuple):
    """A comparison of each spin's random number with its threshold, from the top bit down."""

    bits_left: Scalar
    spins: Scalar  # those whose bits have all matched so far
    below: Scalar
    stream: Stream


def flips(
    stream: Stream,
    groups: Sequence[tuple[Scalar, Scalar]],
    used: Scalar,
    settle: Callable[[Callable[[Doubt], Doubt], Doubt], Scalar],
) -> tuple[Stream, Scalar]:
    """Which spins flip. `settle` repeats a step until no bit or no doubt is left: see `Doubt`."""

    def step(doubt: Doubt) -> Doubt:
        stream, bits = word(doubt.stream)
        place = doubt.bits_left - u32(1)
        ones = (mask & -((limit >> place) & u32(1)) for mask, limit in groups)
        limit = functools.reduce(operator.or_, ones)
        settled = doubt.spins & (bits ^ limit)
        return Doubt(place, doubt.spins ^ settled, doubt.below | (settled & limit), stream)

    doubt = Doubt(u32(BITS), used, u32(0), stream)
    for _ in range(_STRAIGHT_BITS):
        doubt = step(doubt)
    # The rest come from a side stream, so the main one does not depend on how many were drawn.
    return doubt.stream, settle(step, doubt._replace(stream=aside(doubt.stream)))


def counts(packing: Packing, black: Scalar, white: Read, index: Scalar) -> tuple[Scalar, Scalar]:
    """Of unlike bonds and of up spins. Every bond has one black end."""
    unlike = sum(map(lax.population_count, packing.unlike(black, white, 0, index)))
    return unlike, lax.population_count(black) + lax.population_count(white(index))
