"""The textbook update: each step picks a site at random, and offers to flip it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.lockstep import Buffer, Chain, Scalar
from jaxsim.lockstep.lane import current
from jaxsim.lockstep.random import Stream, word
from jaxsim.metropolis.looping import abreast
from jaxsim.metropolis.spins.program import BITS, KINDS, LIMITS, Replica, State, aside

u8, u32, u64 = np.uint8, np.uint32, np.uint64
_KINDS, _TALLY = Buffer("kinds"), Buffer("tally")
_FINE_BITS = BITS - 8
_MOST_SMALL = 64  # the size up to which a table of neighbours stays in the nearest cache
_HOT = 9  # in 256: from this chance for the costliest flip, a CPU cannot guess which are accepted


def _flip_tables() -> dict[str, np.ndarray]:
    """What a flip of each kind of site adds, with a last row of zeros for one that is refused.

    The tally counts up spins above bit 32, and unlike bonds below.
    """
    up, neighbours = np.divmod(np.arange(KINDS, dtype=np.int64), 5)
    turns = np.append(1 - 2 * up, 0)
    return {
        "changes": turns * np.append((1 << 32) + 4 - 2 * neighbours, 0),
        "turns": turns.astype(np.int8),
    }


@dataclasses.dataclass(frozen=True)
class SingleFlips(Replica):
    """Keeps each site's kind, so that an attempt reads one byte and only a flip writes.

    Lanes draw their random numbers together, and visit their own sites in scalar code.
    """

    on_a_cpu: bool

    @functools.cached_property
    def tables(self) -> Mapping[str, np.ndarray]:  # type: ignore[override]
        tables = _flip_tables()
        if self.size <= _MOST_SMALL:
            around = self._neighbours(np.arange(self.sites), np)
            tables["neighbours"] = np.stack(around, -1).astype(u32).ravel()
        return tables

    @property
    def scratch(self) -> Mapping[str, tuple[int, Any]]:
        own = {"kinds": (self.sites, u8), "coarse": (KINDS, u8), "tally": (1, np.int64)}
        return {**super().scratch, **own}

    @staticmethod
    def width_for(replicas: float) -> int:
        return 0 if replicas < 12 else 4 if replicas < 24 else 8

    def _neighbours(self, site: Scalar, xp: Any) -> list[Scalar]:
        size, sites, column = self.size, self.sites, site % self.size
        return [
            xp.where(column == 0, site + size, site) - 1,
            xp.where(column == size - 1, site - size, site) + 1,
            xp.where(site < size, site + sites, site) - size,
            xp.where(site >= sites - size, site - sites, site) + size,
        ]

    def _flip(self, site: Scalar, accepted: Scalar) -> None:
        kind = _KINDS[site]
        row = jnp.where(accepted, kind, u8(KINDS))
        turn = Buffer("turns")[row]
        _TALLY.add(0, [Buffer("changes")[row]])
        _KINDS[site] = kind + 5 * turn.astype(u8)
        if "neighbours" in self.tables:
            around = Buffer("neighbours").read(4 * lockstep.as_index(site), 4)
        else:
            around = self._neighbours(site, jnp)
        for neighbour in around:
            _KINDS.add(neighbour, [turn])

    def fill(self, chain: Chain, stream: Stream, turned: Scalar, at_random: Scalar) -> Stream:
        def place(site: Scalar, stream: Stream) -> Stream:
            stream, bits = word(stream)
            given = (chain.buffer("start")[site] > 0) ^ (turned != 0)
            up = jnp.where(at_random, bits >> u32(31) != 0, given)
            self._flip(site.astype(u32), up)
            return stream

        coarse = [jnp.minimum(limit >> u32(_FINE_BITS), 255) for limit in LIMITS.read(0, KINDS)]
        Buffer("coarse").write(0, coarse)
        _TALLY[0] = np.int64(0)
        lockstep.for_range(0, self.sites, lambda site, _: _KINDS.write(site, [np.uint8(0)]))
        return lockstep.for_range(0, self.sites, place, stream)

    def update(self, state: State) -> tuple[Scalar, Stream]:
        # Eight random bits settle 255 attempts in 256, and a vector holds many bytes.
        coarse = Buffer("coarse").read(0, KINDS)
        # A wrong guess at a branch costs more than a flip that adds zeros.
        hot = functools.reduce(jnp.minimum, coarse) >= _HOT
        always = jnp.where(hot, u8(255), u8(0)) if self.on_a_cpu and not self.width else u8(0)

        def attempt(_: Scalar, stream: Stream) -> Stream:
            stream, bits = word(stream)
            luck, where = bits.astype(u8), bits & ~u32(255)
            if self.size > _MOST_SMALL:  # 24 bits would favour some sites
                stream, where = word(stream)
            site = ((where.astype(u64) * u64(self.sites)) >> u64(32)).astype(u32)
            kind = _KINDS[site]
            limit = coarse[0] if self.width else Buffer("coarse")[kind]
            for other in range(1, KINDS) if self.width else ():
                limit = jnp.where(kind == other, coarse[other], limit)

            def break_tie() -> None:
                fine = word(aside(stream))[1] >> u32(32 - _FINE_BITS)
                self._flip(site, ((luck.astype(u32) << u32(_FINE_BITS)) | fine) < LIMITS[kind])

            accepted = np.True_ if self.width else luck < limit
            lockstep.only_if(luck < limit | always, lambda: self._flip(site, accepted), rare=True)
            lockstep.only_if(luck == limit, break_tie, rare=True)
            return stream

        return abreast(jnp.minimum(state.wait, 4 * current().burst), attempt, state.own)

    def counts(self, own: Stream) -> tuple[Scalar, Scalar]:
        tally = _TALLY[0]
        return tally.astype(np.int32), (tally >> 32).astype(np.int32)

    def finish(self, chain: Chain, state: State) -> Scalar:
        def report(site: Scalar, _: None) -> None:
            chain.buffer("spins")[site] = jnp.where(_KINDS[site] < 5, -1, 1)

        lockstep.for_range(0, self.sites, report)
        return np.False_
