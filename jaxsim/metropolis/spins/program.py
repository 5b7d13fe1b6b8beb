"""What the two kinds of update share: when a replica records, and how it starts.

A site's *kind* is 5 if it is up, plus the number of its neighbours that are up. Each job has a
threshold for each kind: a flip is accepted if 31 random bits make a number below it.
"""

import abc
import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.lockstep import Buffer, Chain, Scalar
from jaxsim.lockstep.random import Stream, stream_for, word
from jaxsim.metropolis.looping import copy
from jaxsim.network.functions import Value, array_module

KINDS = 10
BITS = 31
LIMITS = Buffer("limits")  # a lane's own copy of its thresholds


class Shuffle(enum.IntEnum):
    """What is done at random to the spins that a replica is given."""

    NOTHING = 0
    SIGN = 1
    EACH_SPIN = 2


class Plan(NamedTuple):
    """Counted in the update's own steps: flips or sweeps."""

    first_record: Scalar
    period: Scalar
    shuffle: Scalar


class State(NamedTuple):
    wait: Scalar  # steps until the next record
    recorded: Scalar
    own: Any


def thresholds(temperatures: Value, coupling: Value, field: Value, share: float) -> Value:
    """For each temperature and kind of site: `share` of Metropolis's probability, times 2^31."""
    xp = array_module(temperatures, coupling, field)
    up, neighbours = np.divmod(np.arange(KINDS), 5)
    cost = 2 * (2 * up - 1) * (coupling * (2 * neighbours - 4) + field)
    with np.errstate(over="ignore"):
        probability = xp.exp(-xp.maximum(cost, 0) / temperatures[:, None])
    return xp.round(probability * share * 2.0**BITS).astype(np.uint32)


def aside(stream: Stream) -> Stream:
    """An unrelated stream for rare extra draws: as `random.scrambled`, in one round."""
    products = (part * np.uint32(0x9E3779B1) for part in (stream.c, stream.a, stream.d, stream.b))
    return Stream(*(product ^ (product >> np.uint32(16)) for product in products))


def alternates(coupling: Value, field: Value) -> Value:
    """Whether the ground states are the two checkerboards."""
    return abs(field) < -4 * coupling


def turning_thresholds(temperatures: Value, coupling: Value, field: Value, sites: int) -> Value:
    """For each temperature, the weight of the phase that is against the field, times 2^31.

    A cold lattice never turns over by itself. The phases' magnetization is Onsager's and Yang's.
    """
    xp = array_module(temperatures, coupling, field)
    with np.errstate(over="ignore", divide="ignore"):
        ordered = xp.maximum(1 - xp.sinh(2 * coupling / temperatures) ** -4, 0) ** 0.125
        chance = 1 / (1 + xp.exp(2 * sites * abs(field) * ordered / temperatures))
    chance = xp.where(alternates(coupling, field), 0.5, chance)
    return xp.round(chance * 2.0**BITS).astype(np.uint32)


def first_stream(
    key: Any, number: Scalar, shuffle: Scalar, turning: Scalar
) -> tuple[Stream, Scalar]:
    """A replica's stream, and a word of ones if its start is to be turned over, or else zeros."""
    stream, bits = word(stream_for(key, number))
    turns = (shuffle == Shuffle.SIGN.value) & (~bits >> np.uint32(1) < turning)
    return stream, -turns.astype(np.uint32)


@dataclasses.dataclass(frozen=True)
class Replica(lockstep.Program):
    """One lattice. It records its energy and magnetization per spin."""

    size: int
    width: int  # in vectors; it changes no result

    @property
    def sites(self) -> int:
        return self.size**2

    @property
    def vectors(self) -> int:
        return self.width

    @staticmethod
    @abc.abstractmethod
    def width_for(replicas: float) -> int:
        """The fastest width for so many replicas on each core."""

    @property
    def scratch(self) -> Mapping[str, tuple[int, Any]]:
        return {"limits": (KINDS, np.uint32)}

    @abc.abstractmethod
    def fill(self, chain: Chain, stream: Stream, turned: Scalar, at_random: Scalar) -> Any:
        """Lays out the first spins, and returns the update's own state."""

    @abc.abstractmethod
    def update(self, state: State) -> tuple[Scalar, Any]:
        """Takes at most `state.wait` steps. Returns how many, and the update's own state."""

    @abc.abstractmethod
    def counts(self, own: Any) -> tuple[Scalar, Scalar]:
        """Of bonds between unlike spins, and of up spins."""

    def start(self, chain: Chain) -> State:
        plan = Plan(*chain.buffer("plan").read(0, 3))
        key, turning = chain.buffer("key").read(0, 2), chain.buffer("turning")[0]
        stream, turned = first_stream(key, chain.number, plan.shuffle, turning)
        copy(chain.buffer("thresholds"), LIMITS, KINDS)
        own = self.fill(chain, stream, turned, plan.shuffle == Shuffle.EACH_SPIN.value)
        return State(plan.first_record, np.int64(0), own)

    def advance(self, chain: Chain, state: State) -> tuple[State, Scalar]:
        taken, own = self.update(state)
        due = state.wait == taken

        def record() -> None:
            terms = chain.buffer("terms").read(0, 2)
            values = per_spin(*self.counts(own), self.sites, *terms)
            for name, value in zip(("energy", "magnetization"), values, strict=True):
                chain.buffer(name)[state.recorded] = value

        lockstep.only_if(due, record)
        wait = jnp.where(due, Buffer("plan")[1], state.wait - taken)
        state = state._replace(wait=wait, recorded=state.recorded + due, own=own)
        return state, state.recorded < chain.buffer("energy").width

    def progress(self, chain: Chain, state: State) -> Scalar:
        first, period = Buffer("plan").read(0, 2)
        done = first + state.recorded * period - state.wait
        return done / (first + (chain.buffer("energy").width - 1) * period)


def per_spin(
    unlike: Value, up: Value, sites: int, coupling: Value, field: Value
) -> tuple[Value, Value]:
    """The energy and the magnetization."""
    magnetization = (2.0 * up.astype(float) - sites) / sites
    bonds = 2.0 * (sites - unlike.astype(float)) / sites
    return -coupling * bonds - field * magnetization, magnetization
