"""The textbook update: each step picks a site at random, and offers to flip it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.lockstep import Buffer, Chain, Scalar
from jaxsim.lockstep.lane import current
from jaxsim.lockstep.random import Stream, word
from jaxsim.metropolis.looping import abreast
from jaxsim.metropolis.spins.program import Replica, State

u32, u64, i32 = np.uint32, np.uint64, np.int32
_KINDS = Buffer("kinds")


class Tally(NamedTuple):
    stream: Stream
    unlike: Scalar
    up: Scalar


@dataclasses.dataclass(frozen=True)
class SingleFlips(Replica):
    """Keeps each site's kind, so that an attempt reads one byte and only a flip writes."""

    @property
    def scratch(self) -> Mapping[str, tuple[int, Any]]:
        return {"kinds": (self.sites, np.int8)}

    @property
    def vectors(self) -> int:
        return 8

    def _neighbours(self, site: Scalar, column: Scalar) -> list[Scalar]:
        size, sites = i32(self.size), i32(self.sites)
        return [
            jnp.where(column == 0, site + size, site) - 1,
            jnp.where(column == size - 1, site - size, site) + 1,
            jnp.where(site < size, site + sites, site) - size,
            jnp.where(site >= sites - size, site - sites, site) + size,
        ]

    def _turn(self, site: Scalar, column: Scalar, change: Scalar) -> None:
        """`change` is 1 to turn a spin up, or -1."""
        _KINDS.add(site, [5 * change])
        for neighbour in self._neighbours(site, column):
            _KINDS.add(neighbour, [change])

    def fill(self, chain: Chain, stream: Stream, turned: Scalar, at_random: Scalar) -> Tally:
        def place(site: Scalar, tally: Tally) -> Tally:
            stream, bits = word(tally.stream)
            given = (chain.buffer("start")[site] > 0) ^ (turned != 0)
            up = jnp.where(at_random, bits >> u32(31) != 0, given).astype(i32)
            unlike = tally.unlike + up * (4 - 2 * _KINDS[site].astype(i32))
            self._turn(site.astype(i32), (site % self.size).astype(i32), up)
            return Tally(stream, unlike, tally.up + up)

        lockstep.for_range(0, self.sites, lambda site, _: _KINDS.write(site, [np.int8(0)]))
        return lockstep.for_range(0, self.sites, place, Tally(stream, i32(0), i32(0)))

    def update(self, state: State) -> tuple[Scalar, Tally]:
        def attempt(_: Scalar, tally: Tally) -> Tally:
            stream, where = word(tally.stream)
            stream, luck = word(stream)
            scaled = where.astype(u64) * u64(self.size)
            row = (scaled >> u64(32)).astype(i32)
            column = ((scaled.astype(u32).astype(u64) * u64(self.size)) >> u64(32)).astype(i32)
            site = row * i32(self.size) + column
            kind = _KINDS[site.astype(u32)].astype(i32)
            threshold = state.thresholds[0]
            for other, own in enumerate(state.thresholds[1:], start=1):
                threshold = jnp.where(kind == other, own, threshold)
            flips = luck >> u32(1) < threshold
            change = jnp.where(kind < 5, i32(1), i32(-1))
            lockstep.only_if(flips, lambda: self._turn(site, column, change), rare=True)
            unlike = jnp.where(kind < 5, 4 - 2 * kind, 2 * kind - 14)
            return Tally(
                stream,
                tally.unlike + jnp.where(flips, unlike, 0),
                tally.up + jnp.where(flips, change, 0),
            )

        return abreast(jnp.minimum(state.wait, 4 * current().burst), attempt, state.own)

    def counts(self, own: Tally) -> tuple[Scalar, Scalar]:
        return own.unlike, own.up

    def finish(self, chain: Chain, state: State) -> Scalar:
        def report(site: Scalar, _: None) -> None:
            chain.buffer("spins")[site] = jnp.where(_KINDS[site] < 5, -1, 1)

        lockstep.for_range(0, self.sites, report)
        return np.False_
