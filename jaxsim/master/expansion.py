"""Uniformization for rates that are polynomials in time.

Let the generator be mean * sum(A_k s^k) for s from 0 to 1. The Taylor series of exp(mean s) p(s)
makes p(1) a Poisson mixture of vectors v, where v[n + 1] = v[n] + sum(f(n, k) A_k v[n - k]) and
f(n, k) = n! / (n - k)! / mean^k. With A_0 alone, that is plain uniformization.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.master.links import Links
from jaxsim.master.powers import Powers
from jaxsim.master.uniformization import terms
from jaxsim.network.functions import Value

DEGREE = 7
_RING = DEGREE + 1
_TAPE_NUMBERS = 2e7
_LEAST_TAIL = 1e-17


def _most_terms(links: Links) -> int:
    """A gradient keeps them all."""
    return int(np.clip(_TAPE_NUMBERS / links.size, 64, 512))


def most_jumps(links: Links) -> float:
    """The greatest `mean`: `terms`, turned round."""
    nats, count = -math.log(_LEAST_TAIL), _most_terms(links) - _RING
    return count + 2 * nats / 3 - math.sqrt(4 * nats**2 / 9 + 2 * nats * count)


class _Series:
    """`level` is A_0, and `higher` the others for the `varying` moves alone."""

    def __init__(
        self, varying: tuple, links: Links, level: Value, higher: Value, mean: Value, count: Value
    ) -> None:
        self.powers, self.higher, self.count = Powers(links, level), tuple(higher), count
        self.varying = varying
        n = np.arange(_most_terms(links) + _RING, dtype=float)
        self.factors = (np.maximum(n[:, None] - np.arange(DEGREE), 0) / mean).cumprod(1)
        weights = jnp.append(1.0, mean / n[1:]).cumprod() * (n < count)
        self.weights = weights * jnp.exp(-mean)

    def summed(self, p: Value, slots: int) -> tuple[Value, Value]:
        """The mixture, and a buffer in which v[n] is at n modulo `slots`."""
        powers = self.powers

        def term(n: Value, carry: tuple) -> tuple:
            tape, newest, total, spares = carry
            slot = lax.rem(n, slots)
            tape = powers.write(tape, newest, slot)
            flows = sum(
                self.factors[n, k] * rates * powers.read(tape, lax.rem(n - 1 - k + slots, slots))
                for k, rates in enumerate(self.higher)
            )
            gained, spares = powers.net_of(flows, self.varying, spares)
            total += self.weights[n] * powers.read(tape, slot)
            return tape, powers.forwards(tape, slot) + gained, total, spares

        first = powers.buffer(slots), p, jnp.zeros_like(p), powers.spares(self.varying)
        tape, _, total, _ = lax.fori_loop(0, self.count, term, first)
        return total, tape

    def last_terms(self, tape: Value, slots: int) -> Value:
        """The weighted lengths of the vectors that the first missing terms would be made of."""
        last = jnp.maximum(self.count - 1 - np.arange(_RING), 0)
        sizes = [jnp.abs(self.powers.read(tape, n % slots)).sum() for n in last]
        return jnp.stack(sizes) * self.weights[last]

    def transposed(self, tape: Value, cotangent: Value) -> tuple:
        powers = self.powers

        def undo(back: Value, carry: tuple) -> tuple:
            (later, gains, newest, d_rows, d_higher), n = carry, self.count - 1 - back
            later = powers.write(later, newest)
            gain = powers.gains(later, self.varying)
            gains = lax.dynamic_update_index_in_dim(gains, gain, n % _RING, 0)
            felt = [self.factors[n + k + 1, k] * gains[(n + k + 1) % _RING] for k in range(DEGREE)]
            pulled = powers.links.total(sum(map(jnp.multiply, self.higher, felt)))
            newest = self.weights[n] * cotangent + powers.backwards(later) + pulled
            d_higher = tuple(
                d + powers.read(tape, n) * x for d, x in zip(d_higher, felt, strict=True)
            )
            return later, gains, newest, powers.with_slopes(d_rows, n, (tape, later)), d_higher

        gains, d_higher = (
            jnp.zeros((_RING, *self.higher[0].shape)),
            jax.tree.map(jnp.zeros_like, self.higher),
        )
        first = powers.buffer(), gains, jnp.zeros_like(cotangent), powers.no_slopes(), d_higher
        _, _, d_p, d_rows, d_higher = lax.fori_loop(0, self.count, undo, first)
        return powers.joined(d_rows), jnp.stack(d_higher), d_p


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(varying: tuple, given: tuple, p: Value) -> tuple[Value, Value]:
    series = _Series(varying, *given)
    total, tape = series.summed(p, _RING)
    return total, series.last_terms(tape, _RING)


def _forward(varying: tuple, given: tuple, p: Value) -> tuple:
    series, slots = _Series(varying, *given), _most_terms(given[0])
    total, tape = series.summed(p, slots)
    return (total, series.last_terms(tape, slots)), (given, tape)


def _backward(varying: tuple, saved: tuple, cotangents: tuple) -> tuple:
    ((*given, count), tape), (cotangent, _) = saved, cotangents
    series = _Series(varying, *given, count * (cotangent != 0).any())  # type: ignore[call-arg]
    d_level, d_higher, d_p = series.transposed(tape, cotangent)
    return (None, d_level, d_higher, None, None), d_p


_summed.defvjp(_forward, _backward)


def expanded(
    links: Links,
    varying: tuple[int, ...],
    level: Value,
    higher: Value,
    p: Value,
    jumps: Value,
    accuracy: Value,
) -> tuple[Value, Value]:
    """p after unit time, and a bound on what the series leaves out.

    The rates are `level`, plus higher[k - 1] s^k for the `varying` moves. No state is left faster
    than `jumps`, and if that is over `most_jumps`, the bound is infinite.
    """
    fits = jumps <= most_jumps(links)
    mean = jnp.where(fits, jnp.maximum(jumps, 1.0), 1.0)
    tail = jnp.clip(accuracy / 100, _LEAST_TAIL, 1e-12)
    count = terms(mean, tail).astype(int) + _RING
    level, higher = level * fits / mean, higher * fits / mean
    total, last = _summed(varying, (links, level, higher, mean, count), p)
    # The integral of the residual, in which each of the last vectors meets some of the A_k.
    norms = 1 + 2 * jnp.abs(level).sum(0).max() + 2 * jnp.abs(higher).sum((0, 1)).max()
    residual = norms * mean * (last / (count - np.arange(_RING) - mean)).sum()
    error = residual + 2.0**-51 * count
    return total, lax.stop_gradient(jnp.where(fits, error, jnp.inf))
