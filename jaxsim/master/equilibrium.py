"""Stationary laws and mean passage times, on a state space that is large enough."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import numpy as np

from jaxsim.errors import ModelError, SimulationError
from jaxsim.master import growth
from jaxsim.master.exponential import factor_work
from jaxsim.master.limit import limit_of, traced_limit_of
from jaxsim.master.links import no_gradient
from jaxsim.master.modes import resting_places, stable_states, started_near_rest
from jaxsim.master.problem import Problem
from jaxsim.master.space import Space, TooLarge
from jaxsim.master.starts import unseen
from jaxsim.master.timing import timing
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import Input, is_traced

_FACTORIZATIONS = 10  # what a solve is charged for, with the attempts before it
_MOST_DOUBLINGS = 8  # of the bounds, in search of a target


class LongRun(NamedTuple):
    space: Space
    probabilities: Value
    error: Value
    leaks: Value
    wait: Value  # the mean time to arrive, which is inf if some never do
    is_trapped: Value  # as in `Limit`


def _has_shut_doors(space: Space, rates: Value, p: Value, reached: Value, arrived: Value) -> Value:
    """Whether a rate of 0 keeps the chain from some states. Its derivative would miss them."""
    targets = space.links.targets()
    is_new = ((p > 0) & (p[targets] == 0)) | (reached & ~reached[targets])
    return ((rates == 0) & is_new & space.live & ~arrived & space.live[targets]).any()


def _attempt(problem: Problem, limits: np.ndarray) -> LongRun:
    process, space, p = problem.space(limits)
    settings, numbers, zero = problem.settings, problem.numbers, np.float64(0)
    if not is_traced(space):
        problem.check_work(space, _FACTORIZATIONS * factor_work(space.links))
    rates, unsound = process.rates(space.counts, space.live, numbers, zero)
    arrived = process.arrived(space.counts, numbers) & space.is_state
    with np.errstate(all="ignore"):
        solve = traced_limit_of if is_traced(rates, p, space) else limit_of
        limit, leaks, wait, reached, rounding, is_trapped = solve(
            process, space, rates, arrived, p, settings.tol
        )
    xp = array_module(limit)
    if is_traced(numbers.values):
        blind = (numbers.values == 0) & _has_shut_doors(space, rates, limit, reached, arrived)
        limit, wait = (x + unseen(numbers.values, blind) for x in (limit, wait))
    faulty, error = unsound & reached, leaks.sum() + rounding
    error, leaks = no_gradient((error, leaks))
    if settings.on_failure == "raise" and not is_traced(limit):
        if faulty.any():
            raise SimulationError(
                process.explain(space.counts[:, faulty.argmax()], numbers, np.inf)
            )
        if not rounding <= 1e-6:
            raise SimulationError(
                "Escape from a metastable state is too rare for floating point (below 1e-270), so "
                "the long run cannot be told. Counts that may grow for ever look the same. Use "
                "js.master.solve up to a time that matters."
            )
    if settings.passage is not None:  # nothing further out can make an infinite mean finite
        leaks, error = (xp.where(xp.isinf(wait), 0.0, x) for x in (leaks, error))
    return LongRun(space, limit, xp.where(faulty.any(), np.inf, error), leaks, wait, is_trapped)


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
    attempt = functools.partial(_attempt, problem)
    found = growth.grown(problem, attempt, first)
    if not problem.settings.traced and np.isinf(found.wait) and not found.is_trapped:
        wider = _holding_the_target(problem, found.space)
        return found if wider is None else growth.grown(problem, attempt, wider)
    return found


def _holding_the_target(problem: Problem, space: Space) -> np.ndarray | None:
    """Wider limits, if the target lies beyond these: then it may be rare, and not impossible."""
    limits, structure = space.limits, problem.process.structure
    read = structure.names_read(problem.settings.passage)
    is_tied = not read & set(structure.species) <= {problem.species[i] for i in problem.frame.free}
    moves = np.array([is_tied or name in read for name in problem.species])
    for doublings in range(_MOST_DOUBLINGS):
        arrived = problem.process.arrived(space.counts, problem.numbers) & space.is_state
        if arrived.any():
            gaps = np.maximum(limits[0, :, None] - space.counts, space.counts - limits[1, :, None])
            nearest = space.counts[:, np.where(arrived, gaps.max(0), np.inf).argmin()]
            return growth.hull(problem, limits, np.stack([nearest] * 2)) if doublings else None
        low, high = space.limits
        width = np.where(moves, high - low + 1, 0)
        try:
            space = problem.space(problem.limits(low - width, high + width))[1]
        except TooLarge:
            break
    return None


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
        problem = started_near_rest(problem)

    def attempt(limits: np.ndarray) -> LongRun:
        found = _attempt(problem, limits)
        if not settings.traced:
            last.append(found.leaks)
        return found

    # Little flux at the limits says nothing of a basin beyond them.
    is_confined = settings.traced or settings.boundary == "reflecting"
    modes = None if is_confined else resting_places(problem)
    first = None if modes is None else growth.around(problem, modes)
    if not settings.traced and len(problem.frame.free) > 2:  # where a wasted attempt is dear
        course = growth.around(problem, growth.scouted(problem, 0.0, growth.LONG))
        first = course if first is None else growth.hull(problem, first, course)
    try:
        found = growth.grown(problem, attempt, first)
    except TooLarge as refusal:
        hint = "If the counts settle far from their start, give initial= near there."
        if len(last) < 3 or last[-1].sum() < 0.01:
            is_far = first is not None and (problem.start.counts.min(1) < first[0]).any()
            raise TooLarge(f"{refusal} {hint}" if is_far else str(refusal)) from None
        name = problem.species[last[-1].argmax() // 2]
        raise TooLarge(
            f"Probability keeps moving out along {name!r}, so there may be no stationary "
            f"distribution. {hint} {refusal}"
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
