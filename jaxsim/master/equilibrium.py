"""Where the probability ends up, and how long it takes. Gradients are implicit."""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.errors import ModelError, SimulationError
from jaxsim.master import basins, growth
from jaxsim.master.exponential import factor_work
from jaxsim.master.links import Links, summed
from jaxsim.master.modes import stable_states
from jaxsim.master.problem import Problem
from jaxsim.master.space import Space, TooLarge
from jaxsim.master.timing import timing
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import Input, is_traced
from jaxsim.ode.factors import on_host

_FACTORIZATIONS = 10  # what a solve is charged for, with the attempts before it


class LongRun(NamedTuple):
    space: Space
    probabilities: Value
    error: Value
    leaks: Value
    wait: Value  # the mean time to arrive, which is inf if some never do


def _stays(links: Links, rates: Value, going: Value, sources: Value) -> Value:
    """The time spent in each `going` state before leaving them, for each row of sources."""
    targets = links.targets()

    def solve(way: str, _: Any, b: Value) -> Value:
        return on_host(functools.partial(basins.solve, way), b, targets, rates, going, b)

    def product(x: Value) -> Value:
        flowed = jax.vmap(links.applied, (None, 0))(rates, x * going)
        return jax.numpy.where(going, -flowed, x)

    if not is_traced(rates, going, sources):
        return solve("N", None, sources * going)
    solvers = (functools.partial(solve, way) for way in "NT")
    return jax.lax.custom_linear_solve(product, sources * going, *solvers)


def _occupation(links: Links, rates: Value, found: basins.Survey, sources: Value) -> tuple:
    """For each row of sources, the time spent in each state, and what reaches each anchor."""
    xp, states = array_module(rates, sources, *found), np.arange(links.size)
    pins = found.pins if xp is not np else found.pins[found.pins >= 0]
    at_pins, is_anchor = 1.0 * (states == pins[:, None]), found.anchor == states
    going = found.reached & ~is_anchor & ~at_pins.any(0)

    def flowed(rows: Value) -> Value:
        return xp.vectorize(lambda row: links.inflow(rates, row), signature="(n)->(n)")(rows)

    held = xp.concatenate([at_pins, xp.zeros_like(sources)])
    sent = flowed(held) + xp.concatenate([0 * at_pins, sources])
    stays = _stays(links, rates, going, sent)
    stays, ends = stays + held, (sent + flowed(stays)) * ~going

    def eliminate(k: Value, rows: tuple) -> tuple:
        """Replaces a pin by what follows it. Its chance of not coming back is a sum, and not a
        difference from 1 (Grassmann, Taksar and Heyman)."""
        (stays, ends), here = rows, xp.asarray(at_pins)[k]
        onward, arriving = ends[k] * (1 - here), (ends @ here) * (xp.arange(len(ends)) > k)
        visits = arriving[:, None] / xp.where(here.any(), onward.sum(), 1.0)
        return stays + visits * stays[k], ends * (1 - here) + visits * onward

    rows = stays, ends
    if xp is np:
        for k in range(len(pins)):
            rows = eliminate(k, rows)
    else:
        rows = jax.lax.fori_loop(0, len(pins), eliminate, rows)
    return rows[0][len(pins) :], rows[1][len(pins) :] * is_anchor


def _edge_errors(process: Any, space: Space, rates: Value, faces: Value, p: Value) -> Value:
    """For each face, twice the flux that it turns back in the time its species takes to relax."""
    xp, flux = array_module(rates, p), rates * p
    turned = summed(xp.maximum(faces, 0).ravel(), (flux * (faces >= 0)).ravel(), space.limits.size)
    centred = space.counts - (space.counts @ p / xp.maximum(p.sum(), 1e-300))[:, None]
    diffusion = flux.sum(1) @ process.changes**2 / 2
    relaxation = (centred**2 @ p + 1) / xp.where(diffusion > 0, diffusion, 1.0)
    return xp.minimum(2 * turned * xp.repeat(relaxation, 2), 2.0)


@functools.partial(jax.jit, static_argnums=0)
def _traced_limit(*arguments: Any) -> tuple:
    return _limit(*arguments)


def _survey(space: Space, rates: Value, inner: Value, p: Value) -> basins.Survey:
    shapes = basins.Survey(
        space.live, space.face, np.zeros(basins.MOST_PINS, np.int32), np.zeros(())
    )
    return on_host(basins.survey, shapes, space.links.targets(), rates, inner, p)


def _limit(process: Any, space: Space, rates: Value, arrived: Value, p: Value, tol: float) -> tuple:
    links, states = space.links, np.arange(space.links.size)
    xp = array_module(rates, p, space.face)
    faces = xp.where(arrived, -1, space.face)[links.targets()]
    inner = rates * (faces < 0)
    found = _survey(space, rates, inner, p)
    # Closed classes reflect at the limits. Elsewhere, what crosses them is lost.
    closed, anchor = found.anchor >= 0, xp.maximum(found.anchor, 0)
    used, is_anchor = xp.where(closed, inner, rates), found.anchor == states
    stays, ends = _occupation(
        links, used, found, xp.stack([links.inflow(used, 1.0 * is_anchor), p])
    )
    cycle = (stays[0] + is_anchor) * closed
    totals = xp.where(closed, summed(anchor, cycle, links.size)[anchor], 1.0)
    limit = cycle / totals * ends[1][anchor]
    limit = xp.where(limit < 0, 0.0, limit)

    outside = (space.face >= 0) & ~arrived
    inside = limit * space.live
    leaks = summed(xp.maximum(space.face, 0), limit * outside, space.limits.size)
    leaks = leaks + _edge_errors(process, space, rates, faces, inside)
    if process.passage is None:
        return inside, leaks, np.nan, found.reached, found.rounding
    is_whole = summed(anchor, closed * (rates - inner).sum(0), links.size) == 0
    traps = is_anchor & ~arrived & ~outside
    never = (traps & is_whole).any() | ((traps @ ends[1] > tol) & (leaks.sum() <= tol))
    # Losing paths at the limits would cut short the rare long stays, so the wait reflects there.
    again = _survey(space, inner, inner, p)
    time = _occupation(links, inner, again, p[None])[0][0]
    leaks = leaks + _edge_errors(
        process, space, rates, faces, time / xp.maximum(time.sum(), 1e-300)
    )
    return (
        inside,
        leaks,
        xp.where(never, np.inf, time.sum()),
        found.reached,
        found.rounding + again.rounding,
    )


def _attempt(problem: Problem, limits: np.ndarray) -> LongRun:
    process, space, p = problem.space(limits)
    settings, numbers, zero = problem.settings, problem.numbers, np.float64(0)
    if not is_traced(space):
        problem.check_work(space, _FACTORIZATIONS * factor_work(space.links))
    rates, unsound = process.rates(space.counts, space.live, numbers, zero)
    arrived = process.arrived(space.counts, numbers) & space.is_state
    with np.errstate(all="ignore"):
        solve = _traced_limit if is_traced(rates, p, space) else _limit
        limit, leaks, wait, reached, rounding = solve(
            process, space, rates, arrived, p, settings.tol
        )
    xp = array_module(limit)
    faulty, error = unsound & reached, leaks.sum() + rounding
    if is_traced(limit):
        error, leaks = jax.lax.stop_gradient((error, leaks))
    elif settings.on_failure == "raise":
        if faulty.any():
            raise SimulationError(
                process.explain(space.counts[:, faulty.argmax()], numbers, np.inf)
            )
        if not np.isfinite(error):
            raise SimulationError(
                "Escape from a metastable state is too rare for floating point (below 1e-308), so "
                "the long run cannot be told. Use js.master.solve up to a time that matters."
            )
    if settings.passage is not None:  # nothing further out can make an infinite mean finite
        leaks, error = (xp.where(xp.isinf(wait), 0.0, x) for x in (leaks, error))
    return LongRun(space, limit, xp.where(faulty.any(), np.inf, error), leaks, wait)


def why_unsteady(problem: Problem) -> str | None:
    if problem.process.structure.events:
        return "The model has events (net.replace(events=[]) drops them)"
    if not timing(problem.process, problem.numbers).varies:
        return None
    inputs = [name for name, value in problem.numbers.extras.items() if isinstance(value, Input)]
    hint = f" (params= can give the input {inputs[0]!r} one value)" if inputs else ""
    return f"The rates depend on time{hint}"


def waiting(problem: Problem) -> LongRun:
    """For a mean passage time, in which a basin that is rarely entered may still weigh most."""
    modes = None if problem.settings.traced else stable_states(problem)
    if modes is not None:
        modes = modes[:, ~problem.process.arrived(modes, problem.numbers)]
    first = growth.around(problem, modes) if modes is not None and modes.size else None
    return growth.grown(problem, functools.partial(_attempt, problem), first)


def _refuse_endless(problem: Problem) -> None:
    """A constant source of a species that nothing removes is the plainest way to have no rest."""
    structure = problem.process.structure
    never_lowered = (problem.process.directions >= 0).all(0) & ~problem.is_given
    sources = [
        step
        for step in structure.reactions
        if step.constant and not step.reactants and structure.is_level(step.constant)
        if problem.process.scope((), problem.numbers, 0.0).number(step.constant) > 0
    ]
    for step, i in itertools.product(sources, np.flatnonzero(never_lowered)):
        if problem.species[i] in dict((*step.products, *step.bursts)):
            raise ModelError(
                f"There is no stationary distribution: '{step}' goes on for ever, and "
                f"nothing removes {problem.species[i]!r}. Use js.master.solve."
            )


def settle(problem: Problem) -> LongRun:
    """The stationary distribution that the start leads to."""
    if reason := why_unsteady(problem):
        raise ModelError(f"{reason}, so there is no stationary distribution. Use js.master.solve.")
    settings = problem.settings
    last: list[Value] = []  # the leaks of each attempt
    if not settings.traced:
        _refuse_endless(problem)

    def attempt(limits: np.ndarray) -> LongRun:
        found = _attempt(problem, limits)
        if not settings.traced:
            last.append(found.leaks)
        return found

    # Little flux at the limits says nothing of a basin beyond them.
    modes = None if settings.traced or settings.boundary == "reflecting" else stable_states(problem)
    first = None if modes is None else growth.around(problem, modes)
    if not settings.traced and len(problem.frame.free) > 2:  # where a wasted attempt is dear
        course = growth.around(problem, growth.scouted(problem, 0.0, growth.LONG))
        first = course if first is None else growth.hull(problem, first, course)
    try:
        found = growth.grown(problem, attempt, first)
    except TooLarge as refusal:
        if len(last) < 3 or last[-1].sum() < 0.01:
            raise
        name = problem.species[last[-1].argmax() // 2]
        raise TooLarge(
            f"Probability keeps moving out along {name!r}, so there may be no stationary "
            f"distribution. {refusal}"
        ) from None
    if modes is not None:
        found = _with_far_basins(problem, found, modes)
    probabilities = problem.held_to_tol(found.probabilities, found.error, found.leaks)
    return found._replace(probabilities=probabilities, error=found.error + problem.start.error)


def _with_far_basins(problem: Problem, found: LongRun, modes: np.ndarray) -> LongRun:
    """Adds to the error what lies around stable states that the given bounds leave out."""
    beyond = np.stack([modes.min(1) < problem.given[0], modes.max(1) > problem.given[1]])
    if not beyond.any() or found.error > problem.settings.tol:
        return found
    leaks = np.where(beyond.T.ravel(), 2.0, 0.0)
    with contextlib.suppress(TooLarge):
        whole = settle(problem.unbounded())
        counts = whole.space.counts
        out = np.stack([counts < problem.given[0, :, None], counts > problem.given[1, :, None]], 1)
        leaks = 2 * (out @ whole.probabilities).ravel()
    return found._replace(error=found.error + leaks.sum(), leaks=found.leaks + leaks)
