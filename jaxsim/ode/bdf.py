"""Backward differences of orders 1 to 5 on uneven steps, for systems that are dear to factorise.

A Rosenbrock step needs the exact Jacobian. Newton's method here makes do with old factors, which
last for tens of steps. diffrax has no such solver.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxsim.network.functions import Value
from jaxsim.ode.leg import Attempt, Leg, Norm, Solver, growth

_HIGHEST = 5
_MOST_GROWTH = np.array([1, 4, 2, 1.5, 1.3, 1.2, 1])  # by order: faster would be unstable
_NEWTON_TOL, _NEWTON_STEPS = 0.2, 5


def lagrange(times: Value, count: Value, t: Value) -> Value:
    """Weights that carry the last `count` of the values at `times` to `t`, along a polynomial."""
    used = np.arange(len(times)) >= len(times) - count
    pairs = used & used[:, None] & ~np.eye(len(times), dtype=bool)
    gaps = jnp.where(pairs, times[:, None] - times, 1.0)
    return used * jnp.prod(jnp.where(pairs, (t - times) / gaps, 1.0), 1)


def pushed(rows: Value, row: Value) -> Value:
    return jnp.concatenate([rows[1:], row[None]])


class _Past(NamedTuple):
    times: Value  # the newest last
    ys: Value
    order: Value
    age: Value  # steps taken at this order; -1 before the first


class _Matrix(NamedTuple):
    factors: Any
    shift: Value  # that they were made with; infinite to have new ones made
    waste: Value  # Newton steps that fresh factors would have saved
    rate: Value  # by which Newton's steps last shrank


class BDF(Solver):
    def begin(self, leg: Leg, t: Value, y: Value, memory: Any, jumped: Value) -> Any:
        if memory is None:
            shapes = jax.eval_shape(leg.algebra.factors, *leg.point(t, y), t)
            factors = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
            past = _Past(jnp.zeros(_HIGHEST + 1), jnp.zeros((_HIGHEST + 1, len(y))), 1, -1)
            return past, _Matrix(factors, jnp.inf, 0.0, 1.0)
        past, matrix = memory
        order, age = jnp.where(jumped, 1, past.order), jnp.where(jumped, -1, past.age)
        return past._replace(order=order, age=age), matrix

    def step(self, leg: Leg, t0: Value, t1: Value, y: Value, memory: Any, norm: Norm) -> Attempt:
        def along_tangent() -> tuple[Value, Value]:
            back = (t0 - t1) * np.arange(_HIGHEST, -1, -1)
            return t0 + back, y + back[:, None] * leg.rates(t0, y)

        past, matrix = memory
        times, ys = jax.lax.cond(past.age < 0, along_tangent, lambda: past[:2])
        # Polynomials of one degree less than the order, of that degree, and of one more.
        orders = past.order + np.arange(-1, 2)
        weights = jax.vmap(lagrange, (None, 0, None))(times, orders + 1, t1)
        paces = weights[0] / (t1 - times)
        shift, changes = paces.sum(), jnp.vstack([weights, paces]) @ (ys - y)

        def residual(change: Value) -> Value:
            return leg.rates(t1, y + change) - shift * change + changes[3]

        def fresh() -> _Matrix:
            point = stop_gradient((*leg.point(t1, y + changes[1]), shift))
            return _Matrix(leg.algebra.factors(*point), point[-1], 0.0, 0.1)

        stale = ~(jnp.abs(jnp.log(shift / matrix.shift)) < 0.5)
        stale |= matrix.waste > leg.algebra.solves_per_factoring
        matrix = jax.lax.cond(stale, fresh, lambda: matrix)
        change, solved, matrix = _newton(leg, residual, y, changes[1], shift, matrix, norm)

        y1, backwards = y + change, (t1 - times)[::-1]
        pace = jnp.cumsum(1 / backwards)[orders - 1]
        estimates = (change - changes[:3]) / (pace * backwards[orders])[:, None]
        errors = jnp.stack([norm(estimate, y1) for estimate in estimates])
        # What rises from 0 after a late jump could meet no relative tolerance in steps that the
        # clock can tell apart. So the shortest are excused from it, unless something runs away.
        rough = norm(jnp.where(jnp.abs(estimates[1]) < jnp.abs(change), 0.0, estimates[1]), y1)
        excused = (t1 - t0 < 1e-12 * jnp.abs(t1)) & (rough <= 1)
        error = jnp.where(solved, jnp.where(excused, rough, errors[1]), jnp.inf)

        may = jnp.array([past.order > 1, True, (past.order < _HIGHEST) & (error <= 1)])
        may &= (orders == past.order) | (past.age > past.order) | (past.age >= 0) & (error > 1)
        gains = growth(errors * np.array([3.0, 2.0, 3.0]), orders + 1, 1e9)
        best = jnp.where(solved, jnp.argmax(may * gains), 1)
        order, age = orders[best], jnp.where(best == 1, past.age, 0)
        most = jnp.where(error <= 1, jnp.asarray(_MOST_GROWTH)[order], 0.8)
        factor = jnp.clip(gains[best], 1.0 * excused, most)
        factor = jnp.where(solved, factor, jnp.where(stale, 0.25, 1.0))
        taken = _Past(pushed(times, t1), pushed(ys, y1), order, age + 1)
        refused = past._replace(order=order, age=age)
        return Attempt(y1, error, factor, (taken, matrix), (refused, matrix))


def _newton(
    leg: Leg, residual: Any, y: Value, guess: Value, shift: Value, matrix: _Matrix, norm: Norm
) -> tuple[Value, Value, _Matrix]:
    """The change in `y` at which the residual is 0, and whether it was found."""
    # With another shift than the factors have, stiff and slow parts err as much, in opposite ways.
    damping = stop_gradient(2 * matrix.shift / (matrix.shift + shift))

    def improved(carry: tuple) -> tuple:
        change, before, rate, count, _ = carry
        step = damping * leg.algebra.solve(matrix.factors, residual(change))
        size = norm(step, y + change + step)
        rate = jnp.where(count > 0, jnp.maximum(size / (before + 1e-300), 0.3 * rate), rate)
        left = size * jnp.minimum(2 * jnp.maximum(rate, jnp.abs(damping - 1)), 1.0)
        return change + step, size, rate, count + 1, left < _NEWTON_TOL

    def unfinished(carry: tuple) -> Value:
        _, size, rate, count, solved = carry
        return ~solved & (count < _NEWTON_STEPS) & (size < jnp.inf) & ((rate < 0.9) | (count < 2))

    first = guess, 0.0, matrix.rate, 0, False
    change, _, rate, count, solved = jax.lax.while_loop(unfinished, improved, first)
    waste = jnp.where(solved, matrix.waste + count - 1, jnp.inf)
    return change, solved, matrix._replace(waste=waste, rate=rate)
