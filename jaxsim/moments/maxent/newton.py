"""The maximum-entropy density whose moments are in balance: at rest, or after an implicit step.

For every polynomial f up to the order, it solves  pace * (E_p[f] - E_target[f]) = E_p[L f],
where L is the generator and log p is a polynomial. A pace of 0 gives the steady state.

Far from the mean such a polynomial easily turns upward, and a spike appears that plain Newton
steps did not see coming. So this is an interior-point method: log p - slack is the polynomial,
with p * slack = barrier, which keeps the tails in sight. The barrier ends at a total of 1e-9.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.scipy.linalg import lu_factor, lu_solve

from jaxsim.moments.maxent.basis import Family, monomials_of, orthonormal
from jaxsim.network.functions import Value
from jaxsim.results.indexing import summed

_BARRIER = 1e-9
_COLD_STEPS, _WARM_STEPS = 500, 20


class Graph(NamedTuple):
    """The support. A move that would leave it leads back to where it started."""

    x: Value  # (free species, states)
    live: Value
    targets: Value  # (moves, states)
    walk: Value  # (moves,): 1 for the moves of a symmetric random walk


class Balance(NamedTuple):
    rates: Value  # (moves, states)
    pace: Value
    target: Value


class Density(NamedTuple):
    p: Value  # 1 at a state outside the support, so that its log is finite
    slack: Value


class Iterate(NamedTuple):
    density: Density
    barrier: Value
    heat: Value  # the rate of a random walk added to the reactions, which is cooled to nothing
    damping: Value  # the pace of a pseudo-time step
    steps: Value
    done: Value
    basis: Value
    used: Value
    jacobian: Value


def _least_barrier(graph: Graph) -> Value:
    return _BARRIER / graph.live.sum()


def _begun(graph: Graph, density: Density, barrier: Value, heat: Value, family: Family) -> Iterate:
    size = len(monomials_of(family))
    blank = jnp.zeros((size, len(graph.live))), jnp.zeros(size, bool), jnp.zeros((size, size))
    numbers = jnp.float64(barrier), jnp.float64(heat), jnp.float64(0)
    return Iterate(density, *numbers, jnp.int32(0), jnp.asarray(False), *blank)


def warm(graph: Graph, guess: Density, family: Family) -> Iterate:
    """From near the answer."""
    return _begun(graph, guess, _least_barrier(graph), 0.0, family)


def flat(graph: Graph, rates: Value, family: Family) -> Iterate:
    """From the uniform law, which is at rest when the random walk drowns the reactions.

    Cooling from there keeps the density smooth, and lets it settle into every basin.
    """
    count, typical = graph.live.sum(), rates.sum() / graph.live.sum()
    high = jnp.where(graph.live, graph.x, -jnp.inf).max(1)
    low = jnp.where(graph.live, graph.x, jnp.inf).min(1)
    density = Density(jnp.where(graph.live, 1 / count, 1.0), jnp.full(len(graph.live), 0.1))
    return _begun(graph, density, 0.1 / count, typical * (high - low).max(initial=0) / 8, family)


def around(graph: Graph, target: Value, family: Family) -> Iterate:
    """From a broad bell over `target`."""
    squares = (graph.x - (graph.x @ target)[:, None]) ** 2
    distance = (squares / (squares @ target + 1)[:, None]).sum(0)
    exponent = jnp.where(
        graph.live, -distance / 2 - (distance / 25) ** (family.order // 2), -jnp.inf
    )
    exponent, barrier = jax.nn.log_softmax(exponent), 1e-2 / graph.live.sum()
    p = jnp.where(graph.live, jnp.exp(exponent) + barrier / (1 - exponent), 1.0)
    return _begun(graph, Density(p, barrier / p), barrier, 0.0, family)


def _generated(graph: Graph, rates: Value, basis: Value) -> Value:
    """L f, for each polynomial f of the basis."""
    rows = basis.T

    def add(total: Value, move: tuple[Value, Value]) -> tuple[Value, None]:
        return total + move[1][:, None] * (rows[move[0]] - rows), None

    unroll = len(rates) if len(rates) <= 16 else 1
    return jax.lax.scan(add, jnp.zeros_like(rows), (graph.targets, rates), unroll=unroll)[0].T


def _newton(graph: Graph, balance: Balance, family: Family, tol: float, now: Iterate) -> Iterate:
    (p, slack), live = now.density, graph.live
    p = jnp.where(live, p / (p @ live), 1.0)
    weights = live * p / (1 + slack)
    weights /= (total := weights.sum())
    basis, used = orthonormal(graph.x, weights, family)
    used = used.at[0].set(False)  # the constant only normalises

    generated = _generated(graph, balance.rates + now.heat * graph.walk[:, None], basis)
    jacobian = (generated * weights) @ basis.T
    excess = now.barrier / p - jnp.log(p)
    excess -= (basis @ (weights * excess)) @ basis
    residual = generated @ (live * p / total + weights * excess)
    residual += balance.pace * basis @ (balance.target - live * p) / total
    shift = jnp.where(used, balance.pace + now.damping, 1.0)
    factors = lu_factor(jnp.diag(shift) - jacobian * used)
    coefficients = lu_solve(factors, residual * used)

    # Past a fold, Newton's step points against the flow. Then go with the flow, in pseudo-time.
    swaps = jnp.sum(factors[1] != np.arange(len(shift))) + jnp.sum(jnp.diag(factors[0]) < 0)
    size = jnp.linalg.norm(coefficients)
    wild = ~(size < 1) | ((swaps % 2 == 1) & (balance.pace == 0) & (size > 1e-3))
    growth = live * (coefficients @ basis + excess) / (1 + slack)
    easing = live * (now.barrier / (p * slack) - 1 - growth)
    lengths = [jnp.minimum(1, 0.95 / jnp.maximum(-x.min(), 1e-9)) for x in (growth, easing)]
    moved = Density(p * (1 + lengths[0] * growth), slack * (1 + lengths[1] * easing))
    density = jax.tree.map(lambda new, old: jnp.where(wild, old, new), moved, Density(p, slack))
    length = jnp.where(wild, 0.0, jnp.minimum(*lengths))

    speed = jnp.abs(jnp.diag(jacobian)).max() + balance.pace
    eased = now.damping * jnp.where(size > 0.1, 2 * size, jnp.maximum(4 * size**2, 1e-6))
    damping = jnp.where(length > 0.5, eased, now.damping)
    damping = jnp.where(wild, jnp.maximum(4 * now.damping, 1e-3 * speed), damping)

    least, close = _least_barrier(graph), (length > 0.9) & (size < 0.3)
    gap = (density.p * density.slack) @ live / live.sum()
    lower = jnp.clip(gap / 4, least, now.barrier)
    cooler = jnp.where(now.heat > 1e-3 * (balance.rates @ (live * p)).sum(), now.heat / 4, 0.0)
    arrived = (now.barrier <= least) & (now.heat == 0) & (now.damping <= 1e-9 * speed)
    return Iterate(
        density,
        jnp.where(close, lower, now.barrier),
        jnp.where(close, cooler, now.heat),
        damping,
        now.steps + 1,
        arrived & (length == 1) & ((live * p) @ growth**2 < tol**2),
        basis,
        used,
        jacobian,
    )


def converge(
    graph: Graph, balance: Balance, family: Family, tol: float, start: Iterate, cold: Value
) -> Iterate:
    """Has no derivatives: see `differentiated`."""
    graph, balance, start = stop_gradient((graph, balance, start))

    def unfinished(now: Iterate) -> Value:
        sound = jnp.isfinite(now.density.p.sum() + now.damping)
        return ~now.done & sound & (now.steps < jnp.where(cold, _COLD_STEPS, _WARM_STEPS))

    return jax.lax.while_loop(
        unfinished, lambda now: _newton(graph, balance, family, tol, now), start
    )


def differentiated(graph: Graph, balance: Balance, found: Iterate) -> tuple[Value, Value]:
    """The solution with its implicit derivatives: p, and exp(polynomial), which has no barrier."""
    (p, slack), live, basis = found.density, graph.live, found.basis
    p = jnp.where(live, p / (p @ live), 1.0)

    def tilted(coefficients: Value) -> Value:
        push, growth = live * (coefficients @ basis), jnp.zeros(len(p))
        for _ in range(2):  # Newton steps from the solution, which make three derivatives exact
            lost = slack * jnp.exp(-growth)
            growth += (push - growth - slack + lost) / (1 + lost)
        return live * p * jnp.exp(growth)

    def residual(coefficients: Value) -> Value:
        q = tilted(coefficients)
        flows = balance.rates * q * (graph.targets != np.arange(len(q)))
        change = summed(graph.targets.ravel(), flows.ravel(), len(q)) - flows.sum(0)
        moments = basis @ (change + balance.pace * (balance.target - q))
        return jnp.where(found.used, moments, coefficients).at[0].set(q.sum() - 1)

    def tangent_solve(slope: Any, b: Value) -> Value:
        return jnp.linalg.solve(jax.jacfwd(slope)(jnp.zeros(len(basis))), b)

    zero = jax.lax.custom_root(residual, jnp.zeros(len(basis)), lambda _, c: c, tangent_solve)
    exponent = jnp.where(live, jnp.log(p) - slack + zero @ basis, -jnp.inf)
    return tilted(zero), jax.nn.softmax(exponent)
