"""Exact draws from the usual distributions. Each takes a stream and returns it with the draw."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep.elementary import polynomial, stirling_tail
from jaxsim.lockstep.lane import Scalar
from jaxsim.lockstep.random import Stream, exponential, uniform, word

Drawn = tuple[Stream, Scalar]
_STRAIGHT_STEPS = 16
_ROUNDING = 1e-8  # in a quantile
_SMALL_MEAN = 10.0  # below it, a draw walks up from 0


def _until_accepted(
    attempt: Callable[[Stream], tuple[Stream, Scalar, Scalar]], stream: Stream
) -> Drawn:
    def going(carry: tuple[Any, ...]) -> Scalar:
        (a, b, c, d), _, accepted = carry
        return ~accepted & (a | b | c | d != 0)  # an idle lane's stream is zeros for ever

    start = stream, np.float64(0), np.False_
    return lax.while_loop(going, lambda carry: attempt(carry[0]), start)[:2]


def _open_uniform(stream: Stream) -> Drawn:
    """32 bits in (0, 1): enough for a test of acceptance."""
    stream, bits = word(stream)
    return stream, (bits.astype(np.int32).astype(float) + (2.0**31 + 0.5)) * 2.0**-32


@jax.jit
def normal(stream: Stream) -> Drawn:
    """Box and Muller's transform."""
    stream, radius = exponential(stream)
    stream, turn = _open_uniform(stream)
    angle = math.pi * (turn - 0.5)
    sine = polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)])
    return stream, jnp.sqrt(2.0 * radius) * angle * sine


@jax.jit
def geometric(stream: Stream, mean: Scalar) -> Drawn:
    """On 0, 1, 2, ..."""
    stream, u = uniform(stream)
    return stream, jnp.floor(jnp.log1p(-u) / -jnp.log1p(1.0 / mean)) + jnp.where(
        mean < 0, np.nan, 0
    )


def _invert(stream: Stream, first: Scalar, ratio: Callable[[Scalar], Scalar]) -> Drawn:
    """Walks up from 0, given P(0) and P(k)/P(k - 1)."""
    stream, u = uniform(stream)

    def step(carry: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        k, mass, rest = carry
        return k + 1.0, mass * ratio(k + 1.0), rest - mass

    # The first steps are taken in a straight line, which costs less than a loop that lanes leave.
    mass = first
    passed: Scalar = np.float64(0)
    for k in range(1, _STRAIGHT_STEPS + 1):
        u, mass = u - mass, mass * ratio(float(k))
        passed += jnp.where(u >= 0, 1.0, 0.0)
    # Rounding can leave a sliver that no outcome owns; the walk ends where the mass does.
    start = passed, mass, u
    return stream, lax.while_loop(lambda c: (c[2] >= c[1]) & (c[1] > 1e-17), step, start)[0]


def _log_poisson_mass(k: Scalar, mean: Scalar) -> Scalar:
    """In a form that does not cancel at large means."""
    # Stirling's series needs a large argument, so small k borrow from k + 10.
    small = k < 10
    m = jnp.where(small, k + 10.0, k)
    rising = jnp.where(small, math.prod((k + i for i in range(2, 11)), start=k + 1.0), 1.0)
    at_m = (m - mean) - m * jnp.log1p((m - mean) / mean) - stirling_tail(m)
    scale = jnp.where(small, rising / mean**10, 1.0)
    return at_m + 0.5 * jnp.log(scale * scale / (2 * math.pi * m))


def _by_size(stream: Stream, mean: Scalar, small: Any, large: Any) -> Drawn:
    """Each branch gets a mean in its own range, since vmap runs both on every lane."""
    is_large = (mean >= _SMALL_MEAN) & (mean < 2.0**62)
    stream, k = lax.cond(is_large, large, small, stream, is_large)
    return stream, jnp.where((mean >= 0) & (mean < 2.0**62), k, np.nan)


def poisson_quantile(mean: Scalar, z: Scalar) -> tuple[Scalar, Scalar]:
    """The quantile that matches a normal `z`, as a series in 1/sqrt(mean), and its error bound.

    After Giles (2016), with one more term. The bound, found numerically, holds for a mean of 10 or
    more and z^2 up to the mean.
    """
    root, square = jnp.sqrt(mean), z * z
    inverse = 1.0 / root
    first = (square + 2.0) * (1 / 6) * (1.0 - z * inverse * (1 / 12))
    second = polynomial(square, [-8 / 405, 7 / 810, 1 / 270])
    third = z * polynomial(square, [671 / 38880, -4 / 1215, -23 / 17280])
    x = mean + (root * z + first + inverse**2 * (second + inverse * third))
    return x, polynomial(square, [1 / 100, 1 / 50, 1 / 200, 1 / 400]) * inverse**4 + _ROUNDING


def _summed_from_the_tail(mean: Scalar, z: Scalar, wanted: Scalar) -> Scalar:
    """The same quantile exactly, in some sqrt(mean) steps."""
    upper, reach = z > 0, (jnp.abs(z) + 7.0) * jnp.sqrt(mean)
    k = jnp.floor(jnp.where(upper, mean + reach + z * z + 15.0, jnp.maximum(mean - reach, 0.0)))
    tail = jnp.where(wanted, 0.5 * lax.erfc(jnp.abs(z) * math.sqrt(0.5)), 0.0)

    def step(carry: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        k, mass, rest = carry
        ratio = jnp.where(upper, k, mean) / jnp.where(upper, mean, k + 1.0)
        return k + jnp.where(upper, -1.0, 1.0), mass * ratio, rest - mass

    start = k, jnp.exp(_log_poisson_mass(k, mean)), tail
    return lax.while_loop(lambda c: (c[2] > c[1]) & (c[1] > 0), step, start)[0]


@jax.jit
def poisson(stream: Stream, mean: Scalar) -> Drawn:
    """By inversion, which unlike rejection takes all lanes the same few steps."""

    def small(stream: Stream, is_large: Scalar) -> Drawn:
        own = jnp.where(is_large, 0.0, mean)
        return _invert(stream, jnp.exp(-own), lambda k: own * (1.0 / k))

    def large(stream: Stream, is_large: Scalar) -> Drawn:
        own = jnp.where(is_large, mean, _SMALL_MEAN)
        stream, z = normal(stream)
        x, error = poisson_quantile(own, z)
        k = jnp.floor(x - error)
        in_doubt = (k != jnp.floor(x + error)) | (z * z > own)
        return stream, lax.cond(
            in_doubt, lambda: _summed_from_the_tail(own, z, in_doubt), lambda: k
        )

    return _by_size(stream, mean, small, large)


@jax.jit
def binomial(stream: Stream, trials: Scalar, probability: Scalar) -> Drawn:
    """By inversion for a small mean, and else by Hörmann's transformed rejection (1993)."""
    p = jnp.minimum(probability, 1.0 - probability)
    valid = (p >= 0) & (trials >= 0) & (trials == jnp.floor(trials))

    def small(stream: Stream, is_large: Scalar) -> Drawn:
        n = jnp.where(is_large | ~valid, 0.0, trials)
        odds = p / (1.0 - p)
        stream, k = _invert(
            stream, jnp.exp(n * jnp.log1p(-p)), lambda k: odds * jnp.maximum(n + 1.0 - k, 0.0) / k
        )
        return stream, jnp.minimum(k, n)

    def large(stream: Stream, is_large: Scalar) -> Drawn:
        n, q = jnp.where(is_large, trials, 100.0), jnp.where(is_large, p, 0.5)
        spread = jnp.sqrt(n * q * (1.0 - q))
        b = 1.15 + 2.53 * spread
        a, scale = -0.0873 + 0.0248 * b + 0.01 * q, (2.83 + 5.1 / b) * spread

        def log_weight(k: Scalar) -> Scalar:
            return _log_poisson_mass(k, n * q) + _log_poisson_mass(n - k, n * (1.0 - q))

        at_mode = log_weight(jnp.floor((n + 1.0) * q))

        def attempt(stream: Stream) -> tuple[Stream, Scalar, Scalar]:
            stream, u = uniform(stream)
            stream, v = _open_uniform(stream)
            margin = 0.5 - jnp.abs(u - 0.5)
            k = jnp.floor((2.0 * a / margin + b) * (u - 0.5) + n * q + 0.5)

            def exactly() -> Scalar:
                height = jnp.log(v * scale / (a / (margin * margin) + b))
                return (k >= 0) & (k <= n) & (height <= log_weight(k) - at_mode)

            sure = (margin >= 0.07) & (v <= 0.92 - 4.2 / b)
            return stream, k, lax.cond(sure, lambda: np.True_, exactly)

        return _until_accepted(attempt, stream)

    stream, k = _by_size(stream, jnp.where(valid, trials * p, np.nan), small, large)
    return stream, jnp.where(probability > 0.5, trials - k, k)


def draw(stream: Stream, name: str, *arguments: Scalar) -> Drawn:
    """A draw by the name that formulas use. Impossible arguments give NaN."""
    first, *others = (jnp.asarray(argument, float) for argument in arguments)
    if name == "normal":
        stream, z = normal(stream)
        return stream, jnp.where(others[0] >= 0, first + others[0] * z, np.nan)
    if name == "uniform":
        stream, u = uniform(stream)
        return stream, first + (others[0] - first) * u
    if name == "exponential":
        stream, wait = exponential(stream)
        return stream, jnp.where(first >= 0, first * wait, np.nan)
    sampler: Any = {"binomial": binomial, "poisson": poisson, "geometric": geometric}[name]
    return sampler(stream, first, *others)
