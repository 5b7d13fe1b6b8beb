"""exp(tA) p by L-stable implicit steps, for stiff problems.

A step is the (5, 6) Padé approximant, of order 11, in partial fractions: three complex solves.
Each is checked against two of half the length. Those are kept, and are charged with a quarter of
the difference: their own error is a 2,000th of it, or a 25th in the stiffest modes. Lengths are
powers of two, so that factors can be used again.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.master import factors
from jaxsim.master.links import Links, flow_matrix
from jaxsim.master.stepping import allowance, loop
from jaxsim.network.functions import Value

_WHOLE = 2**60  # a gap, in the units that positions within it are counted in
_MOST_STEPS = 100_000


@functools.cache
def _fractions() -> tuple[np.ndarray, np.ndarray]:
    """exp(z) is nearly the real part of sum(weights / (poles - z))."""
    powers = range(6, -1, -1)
    top = np.array([math.comb(5, k) * math.factorial(11 - k) for k in powers], np.longdouble)
    bottom = np.array(
        [math.comb(6, k) * math.factorial(11 - k) * (-1) ** k for k in powers], np.longdouble
    )
    poles, slope = np.roots(bottom.astype(float)), np.polyder(bottom)
    poles = poles[poles.imag > 0].astype(np.clongdouble)
    poles -= np.polyval(bottom, poles) / np.polyval(slope, poles)  # the fractions cancel, so polish
    weights = -2 * np.polyval(top, poles) / np.polyval(slope, poles)
    return poles.astype(complex), weights.astype(complex)


def _sparse_solve(way: str, targets: Value, rates: Value, shifts: Value, b: Value) -> np.ndarray:
    from scipy import sparse

    def matrix(shift: complex) -> Value:
        return sparse.diags_array(shift + rates.sum(0)) - flow_matrix(targets, rates)

    name = factors.digest(targets, rates)
    # Even gaps differ by rounding, and should share their factors all the same.
    solvers = [factors.factors((name, f"{z:.13e}"), functools.partial(matrix, z)) for z in shifts]
    return np.stack([lu.solve(row, way) for lu, row in zip(solvers, b, strict=True)])


def _resolved(links: Links, rates: Value, shifts: Value, p: Value) -> Value:
    """(shift - A)^-1 p, for each shift."""
    b = jnp.tile(p.astype(complex), (len(shifts), 1))
    if links.is_tridiagonal:
        up, down = (rates[np.array(links.shifts) == by].sum(0) for by in (1, -1))
        below, above = (
            jnp.broadcast_to(-x + 0j, b.shape) for x in (jnp.roll(up, 1), jnp.roll(down, -1))
        )
        return lax.linalg.tridiagonal_solve(
            below, shifts[:, None] + up + down, above, b[..., None]
        )[..., 0]

    def product(x: Value) -> Value:
        return shifts[:, None] * x - jax.vmap(links.applied, (None, 0))(rates, x)

    def solve(way: str, _: object, b: Value) -> Value:
        solver = functools.partial(_sparse_solve, way)
        return factors.on_host(solver, b, links.targets(), rates, shifts, b)

    return lax.custom_linear_solve(product, b, *(functools.partial(solve, way) for way in "NT"))


def _step(links: Links, rates: Value, p: Value, length: Value) -> Value:
    poles, weights = _fractions()
    new = (weights[:, None] * _resolved(links, rates, poles / length, p)).real.sum(0)
    return new * (p.sum() / new.sum())  # the total is known, and is what rounding spoils first


class _March(NamedTuple):
    p: Value
    wish: Value  # the length of the next step
    error: Value
    steps: Value
    done: Value


def integrate(
    links: Links, rates: Value, p: Value, gaps: Value, accuracy: Value, bold: bool = False
) -> tuple:
    """The distribution after each of the successive `gaps`, and its estimated L1 error.

    Steps start short and at most double, which keeps gradients right where p itself is at rest.
    A `bold` call is one short part of a longer run, and first tries it in one step.
    """
    leaving = lax.stop_gradient(rates.sum(0))

    def cross(state: _March, interval: tuple) -> tuple[_March, tuple]:
        gap, later = interval
        fixed = lax.stop_gradient(gap)

        def attempt(s: _March) -> _March:
            power = jnp.clip(jnp.floor(jnp.log2(s.wish / fixed) + 1e-6), -60, 0).astype(int)
            part = jnp.minimum(_WHOLE >> -power, jnp.where(s.done > 0, s.done & -s.done, _WHOLE))
            length = gap * (part / _WHOLE)
            fine = _step(links, rates, _step(links, rates, s.p, length / 2), length / 2)
            still, before, h = lax.stop_gradient((rates, s.p, length))
            error = jnp.abs(lax.stop_gradient(fine) - _step(links, still, before, h)).sum() / 4
            remaining = later + fixed * (1 - s.done / _WHOLE)
            noise = 2e-13 + 2e-16 * h * (leaving @ jnp.abs(before))
            allowed = jnp.maximum(allowance(accuracy - s.error, h, remaining, s.steps), noise)
            good = error <= allowed
            return _March(
                jnp.where(good, fine, s.p),
                jnp.where(
                    good,
                    jnp.where(error < allowed / 256 + noise / 4, jnp.maximum(2 * h, s.wish), h),
                    h / 2,
                ),
                s.error + jnp.where(good, error + 4e-14, 0.0),
                s.steps + 1,
                s.done + part * good,
            )

        first = state._replace(done=jnp.where(gap > 1e-150, 0, _WHOLE))
        last = loop(
            lambda s: (s.done < _WHOLE) & (s.steps < _MOST_STEPS + len(gaps)), attempt, first, len(p) * len(gaps)
        )
        return last, (last.p, jnp.where(last.done < _WHOLE, jnp.inf, last.error))

    whole = lax.stop_gradient(gaps.sum())
    wish = whole if bold else 1 / jnp.maximum(leaving @ jnp.abs(lax.stop_gradient(p)), 1 / whole)
    first = _March(p, wish, jnp.float64(0), jnp.int64(0), jnp.int64(0))
    return lax.scan(cross, first, (gaps, whole - lax.stop_gradient(gaps.cumsum())))[1]
