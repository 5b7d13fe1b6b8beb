"""The coefficients of an implicit step, and of a bound on its error.

With z = hA, a step is r(z) = P(z) / Q(z), the (5, 6) Padé approximant of exp(z), with Q monic. Two
steps miss by exp(2z) - r(z)^2 = g(z) s(z), where s = z^12 / Q^2. Then g is entire: it is exp(2z)
plus the integral of exp(uz) rho(u) over u from 0 to 2, for a polynomial rho. No exp(uz) lengthens a
vector in the L1 norm, so the error is at most (1 + the integral of |rho|) |s(z) p|. And s has the
poles of the two steps, so s(z) p is a sum of vectors that they have already solved for.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

GAIN = 6.83  # 1 + the integral of |rho|, rounded up


class Fractions(NamedTuple):
    """Each is a weight for z / (pole - z). Conjugates are left out: take the real part."""

    poles: np.ndarray
    step: np.ndarray  # r(z) - 1
    first: np.ndarray  # s(z) p is these on p,
    second: np.ndarray  # plus these on r(z) p,
    moved: float  # plus this times r(z) p - p


def polynomials() -> tuple[np.ndarray, np.ndarray]:
    """P and Q, from the highest power down."""
    terms = [(k, math.factorial(11 - k) // 120) for k in range(6, -1, -1)]
    top = [math.comb(5, k) * size for k, size in terms]
    bottom = [math.comb(6, k) * size * (-1) ** k for k, size in terms]
    return np.array(top), np.array(bottom)


@functools.cache
def fractions() -> Fractions:
    top, bottom = (x.astype(np.longdouble) for x in polynomials())
    poles, slope = np.roots(bottom.astype(float)).astype(np.clongdouble), np.polyder(bottom)
    poles -= np.polyval(bottom, poles) / np.polyval(slope, poles)  # the fractions cancel, so polish
    # The weights of 1 / (pole - z) in r, and in the square root of s.
    r, root = (-x / np.polyval(slope, poles) for x in (np.polyval(top, poles), poles**6))
    at_others = (1 - np.eye(6)) / (poles - poles[:, None] + np.eye(6))
    second = root**2 / r
    first = 2 * root * (1 + at_others @ root) - second * (at_others @ r) - r * (at_others @ second)
    upper = poles.imag > 0
    weights = [(2 * x / poles)[upper].astype(complex) for x in (r, first, second)]
    return Fractions(poles[upper].astype(complex), *weights, float(weights[2].sum().real))  # type: ignore[call-arg]
