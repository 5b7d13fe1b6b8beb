"""A stream of random numbers for each chain, small enough to live in registers."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.errors import ModelError
from jaxsim.lockstep.elementary import float_of_words, multiply_add, octave_series, polynomial
from jaxsim.lockstep.lane import Scalar

u32, i32, f32 = np.uint32, np.int32, np.float32


class Stream(NamedTuple):
    """The state of xoshiro128++ (Blackman and Vigna)."""

    a: Scalar
    b: Scalar
    c: Scalar
    d: Scalar


def _rotate(word: Scalar, by: int) -> Scalar:
    return (word << u32(by)) | (word >> u32(32 - by))


def threefry(key: Any, first: Scalar, second: Scalar) -> tuple[Scalar, Scalar]:
    """Threefry-2x32 with 20 rounds (Salmon and others), on NumPy's or JAX's arrays."""
    keys = key[0], key[1], key[0] ^ key[1] ^ u32(0x1BD11BDA)
    first, second = first + keys[0], second + keys[1]
    for block in range(1, 6):
        for by in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            first = first + second
            second = _rotate(second, by) ^ first
        first, second = first + keys[block % 3], second + keys[(block + 1) % 3] + u32(block)
    return first, second


_threefry = jax.jit(threefry)  # traced once, however many kernels use it


def key_words(seed: Any) -> Any:
    """The two words of a seed, which is a whole number or a JAX key."""
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        if not -(1 << 63) <= int(seed) < 1 << 64:
            raise ModelError("seed must fit in 64 bits.")
        return np.array(divmod(int(seed) % (1 << 64), 1 << 32), u32)
    if isinstance(seed, jax.Array | np.ndarray):
        if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.shape:
            words = jax.random.key_data(seed)
            return words if len(words) == 2 else jax.random.bits(seed, (2,), u32)
        if seed.dtype == u32 and seed.shape == (2,):
            return seed
        if jnp.issubdtype(seed.dtype, np.integer) and not seed.shape:
            return jax.random.key_data(jax.random.key(seed.astype(np.int64), impl="threefry2x32"))
    raise ModelError(f"seed must be a whole number or one JAX key, not {repr(seed)[:60]}.")


def key_for(key: Any, job: Any) -> Any:
    """The key of each job, with its two words along the last axis."""
    xp = jnp if isinstance(key, jax.Array) else np
    if xp is np and job.shape == (1,):  # NumPy's scalars are much quicker than arrays of one
        with np.errstate(over="ignore"):
            return np.array([threefry(key, u32(job[0]), u32(0))])
    return xp.stack(threefry(key[:, None], job.astype(u32), u32(0)), -1)


def stream_for(key: Any, chain: Scalar) -> Stream:
    """The stream of one chain, from Threefry of all the bits of its number."""
    low, high = chain.astype(u32), (chain >> 32).astype(u32) << u32(1)
    return Stream(*_threefry(key, low, high), *_threefry(key, low, high | u32(1)))


def scrambled(stream: Stream) -> Stream:
    """A jump to an unrelated state, which leaves behind any draws that were looked at."""
    words = list(stream)
    for index in (0, 1, 2, 3, 0, 1):
        mixed = (words[index] + words[index - 1] + u32(0x9E3779B9)) * u32(0x85EBCA6B)
        mixed = (mixed ^ (mixed >> u32(15))) * u32(0xC2B2AE35)
        words[index] = mixed ^ (mixed >> u32(16))
    return Stream(*words)


def _following(stream: Stream) -> Stream:
    a, b, c, d = stream
    mixed_c, mixed_d = c ^ a, d ^ b
    return Stream(a ^ mixed_d, b ^ mixed_c, mixed_c ^ (b << u32(9)), _rotate(mixed_d, 11))


@jax.jit
def word(stream: Stream) -> tuple[Stream, Scalar]:
    return _following(stream), _rotate(stream.a + stream.d, 7) + stream.a


def _unit_interval(coarse: Scalar, fine: Scalar) -> Scalar:
    """52 bits in [0, 1): 20 from `coarse`, then all of `fine`."""
    return float_of_words((coarse >> u32(12)) | u32(0x3FF00000), fine) - 1.0


# log(1 + f) = f + f^2 p(f) for 1 + f within a factor sqrt(2) of 1, to float32's precision.
_LOG_SERIES = octave_series(lambda f: (np.log1p(f) - f) / f**2).astype(f32)


class BegunWait(NamedTuple):
    """The first half of the work on a waiting time -log(u): u is 2^exponent (1 + fraction)."""

    exponent: Scalar
    fraction: Scalar


def _begun(coarse: Scalar, fine: Scalar) -> BegunWait:
    """62 bits give v in (0, 1/2) and one more picks u = v or u = 1 - v, so that float32 resolves
    both tails. Each sum takes in one product at most, so all compilers round it alike.
    """
    fraction = ((fine >> u32(1)) | u32(1)).astype(i32).astype(f32)
    v = multiply_add(fraction, f32(2**-31), (coarse & u32(0x7FFFFFFF)).astype(i32).astype(f32))
    v = v * f32(2**-32)
    u = lax.select(coarse.astype(i32) < i32(0), f32(1) - v, v)
    root_half = f32(math.sqrt(0.5)).view(i32)
    shifted = lax.bitcast_convert_type(u, i32) - root_half
    exponent = shifted >> i32(23)
    mantissa = lax.bitcast_convert_type((shifted & i32(0x7FFFFF)) + root_half, f32)
    return BegunWait(exponent.astype(f32), lax.select(exponent == i32(0), -v, mantissa - f32(1)))


def _waiting_time(begun: BegunWait) -> Scalar:
    """Between 5e-20 and 45."""
    exponent, f = begun
    negated_rest = multiply_add(f * f, polynomial(f, -_LOG_SERIES), -f)
    return multiply_add(exponent, f32(-math.log(2)), negated_rest).astype(float)


@jax.jit
def uniform(stream: Stream) -> tuple[Stream, Scalar]:
    """In [0, 1)."""
    stream, coarse = word(stream)
    stream, fine = word(stream)
    return stream, _unit_interval(coarse, fine)


@jax.jit
def exponential(stream: Stream) -> tuple[Stream, Scalar]:
    stream, coarse = word(stream)
    stream, fine = word(stream)
    return stream, _waiting_time(_begun(coarse, fine))


@jax.jit
def begin_wait(stream: Stream) -> BegunWait:
    """For the next `exponential_and_uniform`. Done a firing early, it overlaps with other work."""
    return _begun(stream.a + stream.d, stream.b + stream.c)


@jax.jit
def exponential_and_uniform(
    stream: Stream, begun: BegunWait | None = None
) -> tuple[Stream, Scalar, Scalar]:
    """Both from two steps of the generator, read as its authors advise for floats (xoshiro128+).

    Neither word depends on `stream.c`, which refines both draws beyond their 32nd bit.
    """
    second = _following(stream)
    for_choice, fine = second.a + second.d, stream.b + stream.c
    choice = _unit_interval(for_choice, (for_choice << u32(20)) | (fine & u32(0xFFFFF)))
    return _following(second), _waiting_time(begun or begin_wait(stream)), choice
