"""The states that a solver works on.

They are a box over the free species, with a rim that catches what leaves it, or else a list of
those that can be reached. Both end in two sinks for each species, below and above its limits.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, NoReturn

import numpy as np

from jaxsim.errors import ModelError, abridge
from jaxsim.master.frame import Frame, Rows, rows_of
from jaxsim.master.links import Links, flow_matrix, reachable
from jaxsim.master.process import Process
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.results.indexing import ranges

INSIDE, IMPOSSIBLE = -1, -2
OTHER_METHODS = "js.statistics or js.simulate (sampled paths), or js.moments (means and variances)"
_MOST_SHIFTS = 48  # each is unrolled
_WORTH_LISTING = 6  # how much slower a listed state is than one in a box
_MOST_CACHED = 200_000
_MOVES_A_STATE = 20  # on average, in a space of the greatest size


class TooLarge(ModelError):
    """The state space, or the work on it, is past a limit."""


class Space(NamedTuple):
    counts: Value  # (species, states)
    face: Value  # INSIDE, IMPOSSIBLE, or the limit that was passed: 2 * species, + 1 if above
    links: Links
    limits: Value  # (2, species)
    corner: Value  # (species,): a state's key is strides @ (counts - corner)
    strides: Value
    keys: Value  # of a list, in rising order; None for a box

    @property
    def live(self) -> Value:
        return self.face == INSIDE

    @property
    def is_state(self) -> np.ndarray:
        """False for the sinks."""
        return np.arange(self.links.size) < self.links.size - self.limits.size

    def locate(self, counts: Value) -> Value:
        """The index of each state, or of the sink for the limit that it is beyond."""
        xp, first_sink = array_module(counts, *self[3:]), self.links.size - self.limits.size
        face = faces(counts, self.limits)
        steps = xp.round(counts - self.corner[:, None]).astype(np.int64)
        index = (self.strides[:, None] * steps).sum(0)
        if self.keys is not None:
            index = xp.searchsorted(self.keys, index)
        return xp.where(face >= 0, first_sink + face, xp.clip(index, 0, first_sink - 1))


def faces(counts: Value, limits: Value) -> Value:
    xp, face = array_module(counts, limits), np.full(counts.shape[1], INSIDE, np.int32)
    for species, count in enumerate(counts):
        face = xp.where(count < limits[0, species], np.int32(2 * species), face)
        face = xp.where(count > limits[1, species], np.int32(2 * species + 1), face)
    return xp.where(_is_possible(counts), face, np.int32(IMPOSSIBLE))


def _is_possible(counts: Value) -> Value:
    return ((counts > -1e-6) & (abs(counts - counts.round()) < 1e-6)).all(0)


def refuse_size(process: Process, frame: Frame, limits: Value, size: float, why: str) -> NoReturn:
    names, (low, high) = process.structure.species, limits * process.unit
    ranges = abridge(f"{names[i]} from {low[i]:.10g} to {high[i]:.10g}" for i in sorted(frame.free))
    amount = f"{size:,.0f}" if size < 1e15 else f"{size:.3g}"
    raise TooLarge(
        f"The state space ({ranges}) has about {amount} states, {why} Use {OTHER_METHODS}."
    )


def _listed(frame: Frame, start: np.ndarray, limits: np.ndarray, most: int) -> np.ndarray | None:
    """The counts within the limits and the conserved totals, if there are no more than `most`."""
    low, high = (ends[frame.free] - start[frame.free] for ends in limits)
    ends = frame.weights * low, frame.weights * high
    counts = start[:, None]
    for axis, weight in enumerate(frame.weights.T):
        # The range of this species that leaves the later ones some way to meet every limit.
        later = [pick(*ends)[:, axis + 1 :].sum(1) for pick in (np.maximum, np.minimum)]
        first, last = np.full(counts.shape[1], low[axis]), np.full(counts.shape[1], high[axis])
        for i in np.flatnonzero(weight):
            a, b = ((limits[side, i] - later[side][i] - counts[i]) / weight[i] for side in (0, 1))
            first = np.maximum(first, np.ceil(np.minimum(a, b) - 1e-6))
            last = np.minimum(last, np.floor(np.maximum(a, b) + 1e-6))
        lengths = np.maximum(last - first + 1, 0)
        if lengths.sum() > most:
            return None
        lengths = lengths.astype(int)
        counts = np.repeat(counts, lengths, 1) + weight[:, None] * ranges(first, lengths)
    return counts[:, faces(counts, limits) == INSIDE].round()


def _with_sinks(counts: Value, face: Value, start: Value) -> tuple[Value, Value]:
    xp, sinks = array_module(counts, face), np.arange(2 * len(start), dtype=np.int32)
    counts = xp.concatenate([counts, start[:, None] + 0.0 * sinks], 1)
    return xp.maximum(counts.round(), 0.0), xp.concatenate([face, sinks])


class _Plan(NamedTuple):
    """The box with its rim."""

    corner: np.ndarray
    strides: np.ndarray
    shape: tuple[int, ...]  # over the free species, the longest first
    axes: np.ndarray  # their places in the frame


def _plan(process: Process, frame: Frame, limits: np.ndarray, rim: bool) -> _Plan:
    changes = process.changes * rim
    corner = np.maximum(limits[0] + changes.min(0, initial=0), 0)
    far = np.minimum(limits[1] + changes.max(0, initial=0), frame.ceiling)
    lengths = (far - corner + 1)[frame.free]
    axes = np.argsort(-lengths, kind="stable")
    shape = tuple(int(length) for length in lengths[axes])
    strides = np.zeros(len(corner), np.int64)
    if math.prod(shape) < 2**62:
        strides[frame.free[axes]] = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
    return _Plan(corner, strides, shape, axes)


def _box(process: Process, frame: Frame, start: Value, limits: np.ndarray, plan: _Plan) -> Space:
    size = math.prod(plan.shape)
    steps = np.indices(plan.shape, float).reshape(-1, size)
    first = start + frame.weights @ (plan.corner[frame.free] - start[frame.free])
    counts = first[:, None] + frame.weights[:, plan.axes] @ steps
    counts, face = _with_sinks(counts, faces(counts, limits), start)
    shifts = tuple((process.changes @ plan.strides).tolist())
    links = Links(None, shifts, len(face), math.prod(plan.shape[1:]))
    return Space(counts, face, links, limits, plan.corner, plan.strides, None)


def _list(process: Process, counts: np.ndarray, limits: np.ndarray, plan: _Plan) -> Space:
    keys = plan.strides @ (counts - plan.corner[:, None]).astype(np.int64)
    counts, keys = counts[:, np.argsort(keys)], np.sort(keys)
    counts, face = _with_sinks(counts, np.full(len(keys), INSIDE, np.int32), counts[:, 0])
    links = Links(None, (), len(face), -(-len(keys) // max(plan.shape, default=1)))
    space = Space(counts, face, links, limits, plan.corner, plan.strides, keys)
    table = np.stack([space.locate(counts + change[:, None]) for change in process.changes])
    section = len(keys) if process.bursts and len(plan.shape) == 1 else links.section
    links = dataclasses.replace(links, table=table.astype(np.int32), section=section)
    return space._replace(links=links)


def _within_reach(process: Process, space: Space, starts: np.ndarray) -> np.ndarray:
    """The states that some choice of rates could reach."""
    able = [_is_possible(space.counts + change[:, None]) for change in process.changes]
    flows = flow_matrix(space.links.targets(), (np.array(able) & space.live) * 1.0)
    sources = np.zeros(space.links.size, bool)
    sources[space.locate(starts)] = True
    return reachable(flows, sources) & space.live


def build(process: Process, frame: Frame, starts: Value, limits: np.ndarray, most: int) -> Space:
    """The states within `limits` that the columns of `starts` can lead to, or some more."""
    size = math.prod((limits[1] - limits[0] + 1)[frame.free])
    if is_traced(starts) or size > _MOST_CACHED or starts.shape[1] > 1:
        return _build(process, frame, starts, limits, most)
    parts = tuple(frame.free.tolist()), rows_of(frame.weights), tuple(frame.ceiling.tolist())
    return _remembered(process, parts, rows_of(starts), rows_of(limits), most)


@functools.lru_cache(maxsize=16)
def _remembered(process: Process, frame: tuple, starts: Rows, limits: Rows, most: int) -> Space:
    whole = Frame(np.array(frame[0], int), np.array(frame[1]), np.array(frame[2]))
    return _build(process, whole, np.array(starts), np.array(limits), most)


def _build(process: Process, frame: Frame, starts: Value, limits: np.ndarray, most: int) -> Space:
    start, plan = starts[:, 0], _plan(process, frame, limits, True)
    whole, moves = math.prod(plan.shape), len(process.changes)
    size = math.prod((limits[1] - limits[0] + 1)[frame.free])
    allowed = min(most, most * _MOVES_A_STATE // moves)
    with_moves = f" with {moves:,} moves from each" if allowed < most else ""
    past = f"and the limit{with_moves} is {allowed:,} (max_states=)."
    fits_a_box = not process.bursts and moves <= _MOST_SHIFTS and size <= allowed
    is_full = len(frame.free) == len(start) and size > _MOST_CACHED and whole < 2 * size
    if is_traced(starts) and size > allowed:
        refuse_size(process, frame, limits, size, past)
    if is_traced(starts) and not fits_a_box:
        return _tabled_box(process, frame, start, limits)
    if is_traced(starts) or (fits_a_box and is_full):
        return _box(process, frame, start, limits, plan)

    tight = _plan(process, frame, limits, False)
    counts = _listed(frame, start, limits, allowed) if size < 2**62 else None
    if counts is None:
        refuse_size(process, frame, limits, size, past)
    listed = _list(process, counts, limits, tight)
    kept = listed.live if process.structure.events else _within_reach(process, listed, starts)
    if not fits_a_box or whole > _WORTH_LISTING * kept.sum() + 64:
        same = (kept == listed.live).all()
        return listed if same else _list(process, listed.counts[:, kept], limits, tight)
    box = _box(process, frame, start, limits, plan)
    box.face[box.locate(listed.counts[:, listed.live & ~kept])] = IMPOSSIBLE
    return box


def _tabled_box(process: Process, frame: Frame, start: Value, limits: np.ndarray) -> Space:
    """For a traced start and too many moves to unroll."""
    box = _box(process, frame, start, limits, _plan(process, frame, limits, False))
    after = (box.counts[:, None] + process.changes.T[:, :, None]).reshape(len(start), -1)
    table = box.locate(after).reshape(-1, box.links.size)
    return box._replace(links=dataclasses.replace(box.links, table=table, shifts=()))
