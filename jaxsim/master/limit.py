"""Where the probability on one state space ends up, and when. Derivatives are implicit."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.master import classes
from jaxsim.master.classes import Chain, Stays
from jaxsim.master.process import Process
from jaxsim.master.space import Space
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.ode.host import on_host
from jaxsim.results.indexing import summed


class Limit(NamedTuple):
    probabilities: Value
    leaks: Value  # the error that is due to each face
    wait: Value  # the mean time to arrive, which is inf if some never do
    reached: Value
    rounding: Value
    is_trapped: Value = False  # whether wider bounds could not make an infinite wait finite


def _stays(chain: Chain) -> Stays:
    return (
        _traced_stays(False, chain) if is_traced(chain) else classes.stays(*map(np.asarray, chain))
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _traced_stays(for_derivatives: bool, chain: Chain) -> Stays:
    like = Stays(chain.p, np.zeros(len(chain.p), int), chain.inside[0], np.zeros(()))
    return on_host(functools.partial(classes.stays, for_derivatives=for_derivatives), like, *chain)


@_traced_stays.defjvp
def _stays_slope(_: bool, primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Stays, Stays]:
    """The unknowns are the times and the flows along the moves: see `elimination` for why."""
    (chain,), (change,) = primals, tangents
    found = _traced_stays(True, chain)
    anchor, targets, moves = found.anchor, chain.targets, len(chain.targets)
    allowed = found.reached & (chain.inside | (anchor < 0))
    rates = chain.rates * allowed
    moving, arrives = rates.any(0), (anchor[targets] == anchor) & (anchor[targets] != targets)

    def balance(unknowns: tuple) -> tuple:
        time, flows = unknowns
        lost = flows.sum(0) - summed(targets.ravel(), (flows * arrives).ravel(), len(time))
        return jnp.where(moving, lost, time), flows - rates * time

    def solve(_: Any, given: tuple) -> tuple:
        def on_factors(sources: Value, flows: Value, *rest: Value) -> Value:
            return classes.factors_of(*rest).time_with_flows(sources, flows)

        time = on_host(on_factors, chain.p, *given, anchor, *chain)
        return time, given[1] + rates * time

    def solve_transposed(_: Any, given: tuple) -> tuple:
        def on_factors(rewards: Value, *rest: Value) -> tuple:
            return classes.factors_of(*rest).earned_with_gains(rewards, moves)

        rewards = given[0] + (rates * given[1]).sum(0)
        earned, gains = on_host(on_factors, given, rewards, anchor, *chain)
        return earned, given[1] + gains

    flows = change.rates * (allowed * found.time)
    sources = change.p * (moving & (anchor < 0))
    # JAX transposes the solve only if each part of its right side depends on a tangent.
    given = sources + 0 * flows[0], flows + 0 * sources
    time = jax.lax.custom_linear_solve(balance, given, solve, solve_transposed)[0]
    time -= found.time * summed(anchor + 1, time * (anchor >= 0), len(time) + 1)[anchor + 1]
    none = np.zeros(len(time), jax.dtypes.float0)
    return found, Stays(time, none, none, jnp.zeros(()))


def _by_face(space: Space, face: Value, amounts: Value) -> Value:
    return (face == np.arange(space.limits.size)[:, None]) @ amounts


def _edge_errors(process: Process, space: Space, rates: Value, face: Value, p: Value) -> Value:
    """For each face, twice the flux that it turns back in the time its species takes to relax."""
    xp, turned = array_module(rates, p), _by_face(space, face, space.links.inflow(rates, p))
    centred = space.counts - (space.counts @ p / xp.maximum(p.sum(), 1e-300))[:, None]
    diffusion = rates @ p @ process.changes**2 / 2
    relaxation = (centred**2 @ p + 1) / xp.where(diffusion > 0, diffusion, 1.0)
    return xp.minimum(2 * turned * relaxation.repeat(2), 2.0)


def limit_of(
    process: Process, space: Space, rates: Value, arrived: Value, p: Value, tol: float
) -> Limit:
    """Closed classes reflect at the limits. Elsewhere, what crosses them is lost."""
    links, xp = space.links, array_module(rates, p, space.face)
    face = xp.where(arrived, -1, space.face)
    chain = Chain(
        space.counts, process.changes, links.targets(), rates, (face < 0)[links.targets()], p
    )
    time, anchor, reached, rounding = _stays(chain)
    closed = anchor >= 0
    entering = closed * (p + links.inflow(rates, time * ~closed))
    ended = summed(anchor + 1, entering, links.size + 1)
    limit = time * ended[anchor + 1]

    inside = limit * space.live
    leaks = _by_face(space, face, limit)
    leaks += _edge_errors(process, space, rates, face, inside)
    if process.passage is None:
        return Limit(inside, leaks, np.nan, reached, rounding)
    is_whole = summed(anchor + 1, (rates * ~chain.inside).sum(0), links.size + 1)[anchor + 1] == 0
    traps = closed & ~arrived & (face < 0)
    is_trapped = (traps & is_whole).any()
    never = is_trapped | ((traps @ limit > tol) & (leaks.sum() <= tol))
    # Losing paths at the limits would cut short the rare long stays, so the wait reflects there.
    again = _stays(chain._replace(rates=rates * chain.inside))
    time = again.time * (again.anchor < 0)
    leaks += _edge_errors(process, space, rates, face, time / xp.maximum(time.sum(), 1e-300))
    wait = xp.where(never, np.inf, time.sum())
    return Limit(inside, leaks, wait, reached, rounding + again.error, is_trapped)


traced_limit_of = jax.jit(limit_of, static_argnums=0)
