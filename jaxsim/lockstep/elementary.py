"""Elementary functions of a float64 from arithmetic alone, for the fused engine.

LLVM's own are calls to the C library, one lane at a time, and PTX has none.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep.lane import Scalar

_LN2_HIGH = float.fromhex("0x1.62e42fee00000p-1")  # short enough to multiply exactly
_LN2_LOW = 1.9082149292705877e-10
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_FRACTION = (1 << 52) - 1


@jax.jit
def multiply_add(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    """a*b + c. The fused engine knows it by name, and fuses no other product with a sum."""
    return a * b + c


@jax.jit
def float_of_words(high: Scalar, low: Scalar) -> Scalar:
    """The float64 with these two halves. The fused engine knows it by name too."""
    bits = (high.astype(np.uint64) << np.uint64(32)) | low.astype(np.uint64)
    return lax.bitcast_convert_type(bits, np.float64)


@jax.jit
def whole_number(x: Scalar) -> Scalar:
    """As int64, or anything if it does not fit. The fused engine then skips a cast's checks."""
    return x.astype(np.int64)


def polynomial(x: Scalar, coefficients: Sequence[float] | np.ndarray) -> Scalar:
    """Lowest power first, by Estrin's scheme: its products do not wait for each other."""
    terms = list(np.array(coefficients, x.dtype))
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [multiply_add(high, x, low) for low, high in pairs] + terms[len(terms) // 2 * 2 :]
        x = x * x
    return terms[0]


def _bits(x: Scalar) -> Scalar:
    return lax.bitcast_convert_type(x, np.int64)


def _float(bits: Scalar) -> Scalar:
    return lax.bitcast_convert_type(bits, np.float64)


def _high_bits(bits: Scalar, shift: int) -> Scalar:
    return lax.shift_right_logical(bits, np.int64(shift))


def _two_to(k: Scalar) -> Scalar:
    return _float(_bits(k + (_ROUNDER + 1023)) << 52)


def _with_sign(magnitude: Scalar, x: Scalar) -> Scalar:
    return _float(_bits(magnitude) ^ (_bits(x) & np.int64(-(1 << 63))))


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """k and q, such that exp(x) = 2^k (1 + q)."""
    k = jnp.round(x * (1 / math.log(2)))
    r = multiply_add(k, -_LN2_LOW, multiply_add(k, -_LN2_HIGH, x))
    return k, multiply_add(r * r, polynomial(r, [1 / math.factorial(n) for n in range(2, 14)]), r)


def exp(x: Scalar) -> Scalar:
    k, q = _exp_parts(jnp.clip(x, -750.0, 750.0))
    half = jnp.floor(k * 0.5)
    return (1.0 + q) * _two_to(half) * _two_to(k - half)


def expm1(x: Scalar) -> Scalar:
    k, q = _exp_parts(jnp.clip(x, -50.0, 710.0))
    half_scale = _two_to(k - 1.0)
    return jnp.where(k == 0, q, 2.0 * multiply_add(half_scale, q, half_scale - 0.5))


def in_octaves(x: Scalar) -> tuple[Scalar, Scalar]:
    """e and f, such that x = 2^e (1 + f), with 1 + f within a factor sqrt(2) of 1. For x >= 0."""
    root_half = int(np.float64(math.sqrt(0.5)).view(np.int64))
    shifted = _bits(x) + ((1023 << 52) - root_half)
    exponent = _float(_high_bits(shifted, 52) | (1075 << 52)) - (2.0**52 + 1023)
    return exponent, _float((shifted & _FRACTION) + root_half) - 1.0


def octave_series(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Eight coefficients for `polynomial`, which follow a function of such an f."""
    fitted = np.polynomial.Chebyshev.interpolate(function, 7, np.sqrt([0.5, 2]) - 1)
    return fitted.convert(kind=np.polynomial.Polynomial).coef


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """e and r, such that log(x) = e log(2) + r."""
    tiny = x < 2.0**-1022
    exponent, f = in_octaves(jnp.where(tiny, x * 2.0**54, x))
    exponent = jnp.where(tiny, exponent - 54.0, exponent)
    s = f / (2.0 + f)
    series = s * s * polynomial(s * s, [2 / n for n in range(3, 23, 2)])
    rest = multiply_add(s, series - f, f)
    special = jnp.where(x == 0, -np.inf, jnp.where(x > 0, x, np.nan))
    return exponent, jnp.where((x > 0) & (x < np.inf), rest, special)


def log(x: Scalar) -> Scalar:
    exponent, rest = _log_parts(x)
    return multiply_add(exponent, _LN2_HIGH, multiply_add(exponent, _LN2_LOW, rest))


def _log2(x: Scalar) -> Scalar:
    """Exact at powers of 2, so that floor(log2(X)) is right."""
    exponent, rest = _log_parts(x)
    return multiply_add(rest, 1 / math.log(2), exponent)


def log1p(x: Scalar) -> Scalar:
    u = 1.0 + x
    return log(u) + jnp.where((u > 0) & (u < np.inf), (x - (u - 1.0)) / u, 0.0)


def power(x: Scalar, y: Scalar) -> Scalar:
    whole = jnp.floor(y) == y

    def by_squaring() -> Scalar:  # exact where the result is
        def step(carry: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
            result, square, rest = carry
            half = jnp.floor(rest * 0.5)
            return jnp.where(rest > 2 * half, result * square, result), square * square, half

        return lax.while_loop(lambda carry: carry[2] > 0, step, (1.0, x, y))[0]

    def by_logarithm() -> Scalar:
        size = jnp.where((jnp.abs(x) == 1) & (whole | (x == 1)), 1.0, exp(y * log(jnp.abs(x))))
        odd = whole & (jnp.floor(y * 0.5) != y * 0.5)
        size = jnp.where((x < 0) & (x > -np.inf) & ~whole, np.nan, size)
        return jnp.where(odd, _with_sign(size, x), size)

    def any_power(_: Scalar) -> Scalar:
        return lax.cond(whole & (y >= 0) & (y <= 64), by_squaring, by_logarithm)

    # A Hill exponent is small and whole, and fixed for a chain: so are its three bits.
    rest = jnp.where(y >= 4, y - 4, y)
    low = jnp.where((rest == 1) | (rest == 3), x, 1.0) * jnp.where(rest >= 2, x * x, 1.0)
    quick = low * jnp.where(y >= 4, (x * x) * (x * x), 1.0)
    return lax.cond(~(whole & (y >= 0) & (y < 8)), any_power, lambda same: same, quick)


@functools.cache
def _turn_words() -> np.ndarray:
    """The bits of 1/(2 pi), 32 to a word, after two words of zeros."""
    one = 1 << 1400

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(320))

    inverse = one * one // (32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239))
    return np.array([(inverse >> (1400 - 32 * k)) & 0xFFFFFFFF for k in range(-1, 38)], np.uint64)


def _within_a_turn(x: Scalar) -> Scalar:
    """x modulo 2 pi for x above 2^19, by Payne and Hanek's exact reduction."""
    bits = lax.bitcast_convert_type(x, np.uint64)
    mantissa = (bits & np.uint64(_FRACTION)) | np.uint64(1 << 52)
    word, offset = divmod((bits >> np.uint64(52)) - np.uint64(1075 - 64), np.uint64(32))
    words = lax.dynamic_slice(_turn_words(), (word,), (5,))
    mask, half = np.uint64(0xFFFFFFFF), np.uint64(32)
    a, b, c, d = (((words[:4] << half | words[1:]) << offset) >> half) & mask
    high, low = mantissa >> half, mantissa & mask
    turns = mantissa * (a << half | b) + high * c + (low * c >> half) + (high * d >> half)
    return turns.astype(np.int64) * (2 * math.pi / 2.0**64) + (x - x)


def _sine(x: Scalar, phase: float) -> Scalar:
    """sin(x + phase*pi) for x >= 0 and a phase of 0 or 1/2."""
    x = lax.cond(x > 2.0**19, _within_a_turn, lambda same: same, x)
    rounded = multiply_add(x, 1 / math.pi, phase) + _ROUNDER
    k = (rounded - _ROUNDER) - phase
    for piece in (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21):
        x = multiply_add(k, -piece, x)
    series = polynomial(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)])
    return _float(_bits(multiply_add(x * x * x, series, x)) ^ (_bits(rounded) << 63))


def sin(x: Scalar) -> Scalar:
    return _with_sign(_sine(jnp.abs(x), 0.0), x)


def cos(x: Scalar) -> Scalar:
    return _sine(jnp.abs(x), 0.5)


def tanh(x: Scalar) -> Scalar:
    less_one = expm1(-2.0 * jnp.abs(x))
    return _with_sign(jnp.abs(less_one / (less_one + 2.0)), x)


def cosh(x: Scalar) -> Scalar:
    root = exp(0.5 * jnp.abs(x))
    return 0.5 * root * root + 0.5 / (root * root)


def atan(x: Scalar) -> Scalar:
    steep = jnp.abs(x) > 1
    s = jnp.where(steep, 1.0 / jnp.abs(x), jnp.abs(x))
    for _ in range(2):  # each halves the angle
        s = s / (1.0 + jnp.sqrt(1.0 + s * s))
    angle = 4.0 * s * polynomial(s * s, [(-1) ** n / (2 * n + 1) for n in range(12)])
    return _with_sign(jnp.where(steep, math.pi / 2 - angle, angle), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    level = (y == 0) & (x == x)
    slope = jnp.where(level, 0.0, jnp.where(jnp.abs(y) == jnp.abs(x), 1.0, jnp.abs(y / x)))
    return _with_sign(jnp.where(_bits(x) < 0, math.pi - atan(slope), atan(slope)), y)


def asinh(x: Scalar) -> Scalar:
    a = jnp.abs(x)
    moderate = log1p(a + a * a / (1.0 + jnp.sqrt(1.0 + a * a)))
    return _with_sign(jnp.where(a > 1e9, log(a) + math.log(2), moderate), x)


def lgamma(x: Scalar) -> Scalar:
    z = jnp.where(x < 0, 1.0 - x, x)
    small = z < 10
    rising = functools.reduce(lambda product, k: product * (z + k), range(1, 10), z)
    w = jnp.where(small, z + 10.0, z)
    stirling = (w - 0.5) * (log(w) - 1.0) + (0.5 * math.log(2 * math.pi) - 0.5) + stirling_tail(w)
    value = jnp.where((z == 1) | (z == 2), 0.0, stirling - log(jnp.where(small, rising, 1.0)))

    def reflected() -> Scalar:
        return math.log(math.pi) - log(jnp.abs(sin(math.pi * (x - jnp.round(x))))) - value

    return jnp.where(jnp.abs(x) == np.inf, np.inf, lax.cond(x < 0, reflected, lambda: value))


def stirling_tail(x: Scalar) -> Scalar:
    """What Stirling's formula leaves out of log(x!), for x of 10 or more."""
    terms = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
    inverse = 1.0 / x
    return inverse * polynomial(inverse * inverse, terms)


def _erf_series(x: Scalar) -> Scalar:
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(26)]
    return 2 / math.sqrt(math.pi) * x * polynomial(x * x, terms)


def _erfc_fraction(x: Scalar) -> Scalar:
    """Laplace's continued fraction, for x of 1.5 or more."""
    x = jnp.minimum(x, 30.0)  # beyond, the result is 0

    def deeper(_: Scalar, carry: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        top, bottom, term = carry  # kept apart, to divide only once
        return multiply_add(x, top, term * bottom), top, term - 0.5

    top, bottom, _ = lax.fori_loop(0, 100, deeper, (x, np.float64(1), np.float64(50)))
    return exp(-x * x) * (bottom / (math.sqrt(math.pi) * top))


def erf(x: Scalar) -> Scalar:
    return lax.cond(
        jnp.abs(x) < 1.5, _erf_series, lambda x: _with_sign(1 - _erfc_fraction(jnp.abs(x)), x), x
    )


def erfc(x: Scalar) -> Scalar:
    return lax.cond(x >= 1.5, _erfc_fraction, lambda x: 1.0 - erf(x), x)


def remainder(x: Scalar, y: Scalar) -> Scalar:
    """C's fmod, exactly: long division in binary."""
    divisor = jnp.abs(y)

    def subtract(rest: Scalar) -> Scalar:
        aligned = _float((_bits(rest) & ~_FRACTION) | (_bits(divisor) & _FRACTION))
        return rest - jnp.where(aligned > rest, 0.5 * aligned, aligned)

    defined = (divisor >= 2.0**-1022) & (jnp.abs(x) < np.inf)
    start = jnp.where(defined, jnp.abs(x), np.nan)
    return _with_sign(lax.while_loop(lambda rest: rest >= divisor, subtract, start), x)


FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    **{f.__name__: f for f in (exp, expm1, log, log1p, sin, cos, tanh, cosh, atan, asinh)},
    **{f.__name__: f for f in (lgamma, erf, erfc)},
    "atan2": atan2,
    "pow": power,
    "rem": remainder,
    "exp2": lambda x: power(jnp.float64(2), x),
    "log2": _log2,
    "one_minus_square": lambda x: (1.0 + x) * (1.0 - x),
    "rsqrt": lambda x: 1.0 / jnp.sqrt(x),
    "cbrt": lambda x: _with_sign(exp(log(jnp.abs(x)) / 3), x),
    "logistic": lambda x: 1.0 / (1.0 + exp(-x)),
    "tan": lambda x: sin(x) / cos(x),
    "sinh": lambda x: tanh(x) * cosh(x),
    "asin": lambda x: atan(x / jnp.sqrt((1.0 - x) * (1.0 + x))),
    "acos": lambda x: 2.0 * atan(jnp.sqrt((1.0 - x) / (1.0 + x))),
    "acosh": lambda x: asinh(jnp.sqrt(x - 1.0) * jnp.sqrt(x + 1.0)),
    "atanh": lambda x: _with_sign(0.5 * log1p(2.0 * jnp.abs(x) / (1.0 - jnp.abs(x))), x),
}
