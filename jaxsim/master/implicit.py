"""exp(tA) p by L-stable implicit steps, for stiff problems.

A step is the (5, 6) Padé approximant, of order 11, in partial fractions: three complex solves.
Steps come in pairs, whose solves also bound their error (see `pade`). Lengths are powers of two, so
that factors can be used again.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.master import pade, tridiagonal
from jaxsim.master.links import Links, flow_matrix
from jaxsim.master.stepping import allowance, loop
from jaxsim.network.functions import Value
from jaxsim.ode import factors
from jaxsim.ode.host import on_host

_WHOLE = 2**60  # a gap, in the units that positions within it are counted in
_MOST_STEPS = 100_000
_ROUGH = 1e4  # jumps in a step, from which its solves are refined


def _sparse_solve(way: str, targets: Value, rates: Value, shifts: Value, b: Value) -> np.ndarray:
    from scipy import sparse

    def make(shift: complex) -> Value:
        matrix = sparse.diags_array(shift + rates.sum(0)) - flow_matrix(targets, rates)
        return factors.factorize(matrix)

    name = factors.digest(targets, rates)
    # Even gaps differ by rounding, and should share their factors all the same.
    solvers = [factors.factors((name, f"{z:.13e}"), functools.partial(make, z)) for z in shifts]
    return np.stack([lu.solve(row, way) for lu, row in zip(solvers, b, strict=True)])


def _resolvent(links: Links, rates: Value, shifts: Value) -> Callable[[Value], Value]:
    """The function from p to (shift - A)^-1 p, for each shift."""
    if links.is_tridiagonal:
        line = tridiagonal.eliminated(*lax.stop_gradient((*links.up_and_down(rates), shifts)))

    def product(x: Value) -> Value:
        return shifts[:, None] * x - jax.vmap(links.applied, (None, 0))(rates, x)

    def solve(way: str, _: object, b: Value) -> Value:
        if links.is_tridiagonal:
            return tridiagonal.solved(line, way, b)
        solver = functools.partial(_sparse_solve, way)
        return on_host(solver, b, links.targets(), rates, shifts, b)

    def resolved(p: Value) -> Value:
        b = jnp.broadcast_to(p + 0j, (len(shifts), links.size))
        return lax.custom_linear_solve(product, b, *(functools.partial(solve, way) for way in "NT"))

    return resolved


def _missed(links: Links, rates: Value, shifts: Value, b: Value, parts: Value) -> Value:
    """What a solve lost to rounding, which grows with the jumps in a step."""
    flow = jax.vmap(functools.partial(links.net_flow, rates))
    return b - shifts[:, None] * parts + flow(parts.real) + 1j * flow(parts.imag)


def _pair(links: Links, rates: Value, p: Value, length: Value, bold: bool) -> tuple[Value, Value]:
    """The distribution after two steps of half the `length`, and a bound on their error."""
    weights = pade.fractions()
    shifts = 2 * weights.poles / length
    resolved = _resolvent(links, rates, shifts)
    is_rough = lax.stop_gradient(length * (rates.sum(0) @ jnp.abs(p))) > _ROUGH

    def step(p: Value, _: None = None) -> tuple[Value, Value]:
        # Solving for the change keeps rounding in proportion to it.
        flow = links.net_flow(rates, p)
        parts = resolved(flow)
        given = lax.stop_gradient((rates, shifts, flow, parts))

        def refinement() -> Value:
            return lax.stop_gradient(resolved(_missed(links, *given)))

        parts += lax.cond(is_rough, refinement, lambda: 0 * given[-1])
        return p + _combined(weights.step, parts), parts

    end, (early, late) = lax.scan(step, p, length=2)
    total, gain = p.sum(), pade.GAIN
    miss = _combined(weights.first + weights.moved * weights.step, early)
    miss += _combined(weights.second, late)
    if bold:  # every change of the rates stirs up stiff modes, which the steps are trusted to damp
        miss, gain = step(miss)[0], 2.0
    # The total is known, and is what rounding spoils first.
    error = gain * jnp.abs(miss - end * (miss.sum() / total)).sum()
    return end * (total / end.sum()), lax.stop_gradient(error)


def _combined(weights: np.ndarray, parts: Value) -> Value:
    return sum((weight * part).real for weight, part in zip(weights, parts, strict=True))


class _March(NamedTuple):
    p: Value
    wish: Value  # the length of the next step
    error: Value
    steps: Value
    done: Value


def integrate(
    links: Links, rates: Value, p: Value, gaps: Value, accuracy: Value, bold: bool = False
) -> tuple:
    """The distribution after each of the successive `gaps`, and a bound on its L1 error.

    Steps start short and at most double, which keeps gradients right where p itself is at rest.
    A `bold` call is one short part of a longer run, and first tries it in one step. Its error is
    only an estimate.
    """
    leaving = lax.stop_gradient(rates.sum(0))

    def cross(state: _March, interval: tuple) -> tuple[_March, tuple]:
        gap, later = interval
        fixed = lax.stop_gradient(gap)

        def attempt(s: _March) -> _March:
            power = jnp.clip(jnp.floor(jnp.log2(s.wish / fixed) + 1e-6), -60, 0).astype(int)
            part = jnp.minimum(_WHOLE >> -power, jnp.where(s.done > 0, s.done & -s.done, _WHOLE))
            length = gap * (part / _WHOLE)
            fine, error = _pair(links, rates, s.p, length, bold)
            before, after, h = lax.stop_gradient((s.p, fine, length))
            remaining = later + fixed * (1 - s.done / _WHOLE)
            noise = 1e-14 + 5e-13 * jnp.abs(after - before).sum()
            allowed = jnp.maximum(allowance(accuracy - s.error, h, remaining, s.steps), noise)
            good = error <= allowed
            return _March(
                jnp.where(good, fine, s.p),
                jnp.where(
                    good,
                    jnp.where(error < allowed / 256 + noise / 4, jnp.maximum(2 * h, s.wish), h),
                    h / 2,
                ),
                s.error + jnp.where(good, error + 2e-15, 0.0),
                s.steps + 1,
                s.done + part * good,
            )

        first = state._replace(done=jnp.where(gap > 1e-150, 0, _WHOLE))
        last = loop(
            lambda s: (s.done < _WHOLE) & (s.steps < _MOST_STEPS + len(gaps)),
            attempt,
            first,
            len(p) * len(gaps),
        )
        return last, (last.p, jnp.where(last.done < _WHOLE, jnp.inf, last.error))

    whole = lax.stop_gradient(gaps.sum())
    wish = whole if bold else 1 / jnp.maximum(leaving @ jnp.abs(lax.stop_gradient(p)), 1 / whole)
    first = _March(p, wish, jnp.float64(0), jnp.int64(0), jnp.int64(0))
    return lax.scan(cross, first, (gaps, whole - lax.stop_gradient(gaps.cumsum())))[1]
