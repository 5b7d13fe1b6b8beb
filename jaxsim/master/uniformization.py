"""exp(tA) p as a Poisson mixture of powers of a stochastic matrix P, without forming P.

The series is summed by Horner's rule, u <- P u + w p, in pairs of steps that write into each
other's buffers. Its gradient runs the steps backwards from a fixed number of checkpoints.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxsim.master.links import Links
from jaxsim.master.powers import Powers
from jaxsim.network.functions import Value

_CHECKPOINTS, _CHECKPOINT_BYTES = 240, 2.5e8
_ROUNDING = 2.0**-53
_KEPT = "uniformization"


class _Room(NamedTuple):
    """How many vectors a gradient keeps. All are cleared first, so more is not always faster."""

    slots: int  # marks made on the way forwards
    fan: int  # marks between two of those, and again between two of these
    tape: int  # pairs of steps between two of the last


def _room(size: int, gaps: int) -> _Room:
    slots = min(_CHECKPOINT_BYTES / (8 * size * gaps), -(-_CHECKPOINTS // gaps), 96)
    slots = max(int(slots), 1)
    return _Room(slots, 8, 8) if size > 300_000 else _Room(slots, 16, 40)


class _Sum(NamedTuple):
    """Between two pairs of steps."""

    even: Value  # a buffer that holds u
    odd: Value  # and one for what comes between
    weight: Value  # of the next term, not normalised
    total: Value
    term: Value


class _Marks(NamedTuple):
    vectors: Value
    numbers: Value  # (slots, 3): the rest of each _Sum


class _Series:
    def __init__(self, links: Links, moves: Value, p: Value, mean: Value) -> None:
        self.powers, self.p, self.mean = Powers(links, moves), p, mean

    def first(self, pairs: Value) -> _Sum:
        zeros = self.powers.buffer()
        return _Sum(zeros, zeros, jnp.float64(1), jnp.float64(0), 2.0 * pairs - 1)

    def advance(self, state: _Sum, pairs: Value, keeping: bool = False) -> _Sum:
        """If `keeping`, each vector goes to the next slot of its buffer."""
        powers, p = self.powers, self.p

        def pair(k: Value, s: _Sum) -> _Sum:
            slot, following = (k, k + 1) if keeping else (0, 0)
            second = s.weight * s.term / self.mean
            odd = powers.write(s.odd, powers.forwards(s.even, slot) + s.weight * p, slot)
            even = powers.write(s.even, powers.forwards(odd, slot) + second * p, following)
            return _Sum(
                even,
                odd,
                second * (s.term - 1) / self.mean,
                s.total + s.weight + second,
                s.term - 2,
            )

        return lax.fori_loop(0, pairs, pair, state)

    def marks(self, slots: int) -> _Marks:
        return _Marks(self.powers.buffer(slots), jnp.zeros((slots, 3)))

    def record(
        self, marks: _Marks, state: _Sum, stride: Value, count: Value, pairs: Value
    ) -> tuple:
        """Marks the state `count` times, `stride` pairs apart, and stops after `pairs`."""

        def keep(k: Value, carry: tuple) -> tuple:
            (vectors, numbers), s = carry
            vectors = self.powers.write(vectors, self.powers.read(s.even), k)
            marks = _Marks(vectors, numbers.at[k].set(jnp.stack(s[2:])))
            return marks, self.advance(s, jnp.minimum(stride, pairs - k * stride))

        return lax.fori_loop(0, count, keep, (marks, state))

    def marked(self, marks: _Marks, k: Value) -> _Sum:
        zeros = self.powers.buffer()
        return _Sum(
            self.powers.write(zeros, self.powers.read(marks.vectors, k)), zeros, *marks.numbers[k]
        )


class _Undoing(NamedTuple):
    late: Value  # buffers that hold the cotangents of the pair last undone
    early: Value
    d_rows: tuple[Value, ...]
    d_p: Value
    fresh: Value  # 1 until the first pair is undone, then 0
    tapes: tuple[Value, Value]  # scratch for the innermost level


def _undo_taped(
    series: _Series, cotangent: Value, state: _Sum, pairs: Value, carry: _Undoing
) -> _Undoing:
    powers, (even, odd) = series.powers, carry.tapes
    even = powers.write(even, powers.read(state.even))
    last = series.advance(state._replace(even=even, odd=odd), pairs, keeping=True)
    ratios = (state.term - jnp.arange(2 * len(odd) // powers.width - 1)) / series.mean
    weights = jnp.append(state.weight, jnp.maximum(ratios, 0.0)).cumprod()

    def undo(back: Value, carry: tuple) -> tuple:
        (late, early, d_rows, d_p, fresh), slot = carry, pairs - 1 - back
        # Both are written before anything reads them, or XLA would copy them to be safe.
        late = powers.write(late, powers.backwards(early) + fresh * cotangent)
        early = powers.write(early, powers.backwards(late))
        d_rows = powers.with_slopes(d_rows, slot, (last.even, early), (last.odd, late))
        w_a, w_b = weights[2 * slot], weights[2 * slot + 1]

        def add(zero: Value, d_p: Value) -> Value:
            return d_p + w_a * powers.read(early, zero) + w_b * powers.read(late, zero)

        # Most terms lie far below the mean. A loop of one turn or none skips them without a copy.
        d_p = lax.fori_loop(0, 1 * (w_a + w_b > 1e-30 * last.total), add, d_p)
        return late, early, d_rows, d_p, 0 * fresh

    undone = lax.fori_loop(0, pairs, undo, carry[:5])
    return _Undoing(*undone, (last.even, last.odd))  # type: ignore[call-arg]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(room: _Room, links: Links, moves: Value, p: Value, mean: Value, pairs: Value) -> Value:
    series = _Series(links, moves, p, mean)
    last = series.advance(series.first(pairs), pairs)
    return series.powers.read(last.even) / last.total


def _stride(room: _Room, pairs: Value) -> Value:
    return jnp.maximum(-(-pairs // room.slots), 8)


def _forward(room: _Room, links: Links, moves: Value, p: Value, mean: Value, pairs: Value) -> tuple:
    series, stride = _Series(links, moves, p, mean), _stride(room, pairs)
    marks, last = series.record(
        series.marks(room.slots), series.first(pairs), stride, -(-pairs // stride), pairs
    )
    result = series.powers.read(last.even) / last.total
    result, *kept = checkpoint_name((result, marks, last.total), _KEPT)
    return result, (links, moves, p, mean, pairs, *kept)


def _backward(room: _Room, saved: tuple, cotangent: Value) -> tuple:
    links, moves, p, mean, pairs, marks, total = saved
    series, seed = _Series(links, moves, p, mean), cotangent / total
    powers, (_, fan, tape) = series.powers, room
    pairs = pairs * (cotangent != 0).any()  # nothing reads a trial step

    def unwind(state_at: Any, stride: Value, pairs: Value, undo: Any, carry: Any) -> Any:
        def one(back: Value, carry: Any) -> Any:
            k = -(-pairs // stride) - 1 - back
            return undo(state_at(k), jnp.minimum(stride, pairs - k * stride), carry)

        return lax.fori_loop(0, -(-pairs // stride), one, carry)

    def undo_levels(state: _Sum, pairs: Value, carry: tuple) -> tuple:
        """`carry` ends in scratch marks for each level. One that is not needed takes no steps."""
        if len(carry) == 1:
            return (_undo_taped(series, seed, state, pairs, carry[0]),)
        count = -(-pairs // (tape * fan ** (len(carry) - 2)))
        stride = -(-pairs // count)
        own, _ = series.record(carry[-1], state, stride, count, (count - 1) * stride)
        return *unwind(
            functools.partial(series.marked, own), stride, pairs, undo_levels, carry[:-1]
        ), own

    def undo_any(state: _Sum, pairs: Value, carry: tuple) -> tuple:
        """Beyond what the levels hold, each part is found again from the start."""
        most = tape * fan**2
        return unwind(lambda k: series.advance(state, k * most), most, pairs, undo_levels, carry)

    tapes = powers.buffer(tape + 1), powers.buffer(tape)
    first = _Undoing(
        powers.buffer(),
        powers.buffer(),
        powers.no_slopes(),
        jnp.zeros_like(p),
        jnp.float64(1),
        tapes,
    )
    carry = first, series.marks(fan), series.marks(fan)
    last = unwind(
        functools.partial(series.marked, marks), _stride(room, pairs), pairs, undo_any, carry
    )[0]
    return None, powers.joined(last.d_rows), last.d_p, None, None


_summed.defvjp(_forward, _backward)


def terms(mean: Value, tail: Value, xp: Any = jnp) -> Value:
    """A count that a Poisson variable passes with a chance below `tail`, by Bernstein's bound."""
    nats = -xp.log(tail)
    return mean + nats / 3 + xp.sqrt(nats**2 / 9 + 2 * nats * mean)


def uniformize(links: Links, rates: Value, p: Value, gaps: Value, accuracy: Value) -> tuple:
    """The distribution after each of the successive `gaps`, and a bound on its L1 error."""
    fastest = lax.stop_gradient(rates.sum(0).max())
    tail = jnp.minimum(accuracy / (4 * len(gaps)), 1e-11)
    room = _room(links.size, len(gaps))

    # The scaled rates are cheaper to work out again than to keep, and the series is not.
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)

    @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
    def cross(p: Value, gap: Value) -> tuple[Value, tuple]:
        mean = lax.stop_gradient(jnp.maximum(fastest * gap, 0.01))
        pairs = (terms(mean, tail) // 2 + 1).astype(int)
        p = _summed(room, links, rates * (gap / mean), p, mean, pairs)
        return p, (p, 2 * tail + 4 * _ROUNDING * pairs)

    _, (saved, errors) = lax.scan(cross, p, gaps)
    return saved, errors.cumsum()
