"""The checkerboard update, with a lattice to each lane."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsim import lockstep
from jaxsim.lockstep import Buffer, Chain, Scalar
from jaxsim.lockstep.lane import current
from jaxsim.lockstep.random import Stream
from jaxsim.metropolis.looping import copy
from jaxsim.metropolis.spins import words
from jaxsim.metropolis.spins.program import KINDS, LIMITS, Replica, State

_STREAMS = Buffer("streams")


def _settle(step: Any, doubt: words.Doubt) -> Scalar:
    def unsettled(doubt: words.Doubt) -> Scalar:
        return (doubt.bits_left > 0) & (current().count(doubt.spins != 0) > 0)

    return current().together(unsettled, step, doubt).below


@dataclasses.dataclass(frozen=True)
class Checkerboard(Replica):
    """A step is a sweep: all the black sites, then all the white."""

    has_field: bool

    @property
    def packing(self) -> words.Packing:
        return words.Packing(self.size)

    @property
    def scratch(self) -> Mapping[str, tuple[int, Any]]:
        count = self.packing.words
        own = {"words": (2 * count, np.uint32), "streams": (4 * count, np.uint32)}
        return {**super().scratch, **own}

    @staticmethod
    def width_for(replicas: float) -> int:
        return 0 if replicas <= 2 else 2

    def _colour(self, colour: Scalar) -> Buffer:
        return Buffer("words", colour * self.packing.words)

    def fill(self, chain: Chain, stream: Stream, turned: Scalar, at_random: Scalar) -> None:
        count = self.packing.words

        def place(index: Scalar, _: None) -> None:
            given = [chain.buffer("start")[first + index] for first in (0, count)]
            own, spins = words.first_words(self.packing, stream, index, given, turned, at_random)
            _STREAMS.write(4 * index, own)
            Buffer("words").write(index, spins, stride=count)

        lockstep.for_range(0, count, place)

    def update(self, state: State) -> tuple[Scalar, None]:
        limits = LIMITS.read(0, KINDS)

        def half_sweep(colour: Scalar, _: None) -> None:
            these, others = self._colour(colour), self._colour(1 - colour)

            def one(index: Scalar, _: None) -> None:
                own, stream = these[index], Stream(*_STREAMS.read(4 * index, 4))
                unlike = self.packing.unlike(own, others.__getitem__, colour, index)
                groups = words.groups(own, unlike, limits, self.has_field)
                used = self.packing.used(index)
                stream, flips = words.flips(stream, groups, used, _settle)
                these[index] = own ^ flips
                _STREAMS.write(4 * index, stream)

            lockstep.for_range(0, self.packing.words, one)

        lockstep.for_range(0, 2, half_sweep)
        return np.int64(1), None

    def counts(self, own: None) -> tuple[Scalar, Scalar]:
        def add(index: Scalar, totals: Any) -> Any:
            black, white = self._colour(0)[index], self._colour(1).__getitem__
            unlike, up = words.counts(self.packing, black, white, index)
            return totals[0] + unlike, totals[1] + up

        return lockstep.for_range(0, self.packing.words, add, (np.uint32(0), np.uint32(0)))

    def finish(self, chain: Chain, state: State) -> Scalar:
        copy(Buffer("words"), chain.buffer("spins"), 2 * self.packing.words)
        return np.False_
