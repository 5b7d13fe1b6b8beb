"""The public solvers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from jaxsim.errors import ModelError, SimulationError
from jaxsim.master import equilibrium
from jaxsim.master.marching import Revise
from jaxsim.master.problem import Problem
from jaxsim.master.space import TooLarge
from jaxsim.master.study import Options, Point, Study, described
from jaxsim.master.timing import timing_of
from jaxsim.master.transient import evolve
from jaxsim.network import Network
from jaxsim.network.arguments import check_inputs, check_network, saved_times
from jaxsim.network.conditions import parse_condition
from jaxsim.network.expression import show
from jaxsim.network.functions import Value, array_module
from jaxsim.results.arrival import Arrival
from jaxsim.results.distribution import Distribution

Bounds = Mapping[str, tuple[int, int]] | None
_LEAST_FOR_A_MEAN = 300_000  # states that the search for a mean passage time may always use


def in_time(problem: Problem, times: Value, t0: Value, revise: Revise = None) -> Point:
    check_inputs(problem.network, t0)
    course = evolve(problem, times, t0, revise)
    return described(problem, course, course.values)


def at_rest(problem: Problem) -> Point:
    return described(problem, equilibrium.settle(problem), problem.numbers.values)


def solve(
    net: Network,
    times: Any,
    tol: float = 1e-8,
    bounds: Bounds = None,
    *,
    t0: float = 0.0,
    method: str | None = None,
    **options: Unpack[Options],
) -> Distribution:
    """The distribution at `times`, by finite state projection. Its `error` bounds the L1 error.

    Args:
        times: an end time, for 101 even points from `t0`, or a non-decreasing array.
        tol: the L1 error that may be added to the start's.
        bounds: the lowest and highest count of some species. The others' are found, except under
            jit, vmap or grad, where they must follow from conserved totals.
        method: "uniformization", "dense" or "implicit"; by default the cheapest.
        boundary: "reflecting" blocks every reaction that would leave `bounds`.
        params: values to use in place of the network's.
        initial: counts to use in place of the network's, a `Distribution` or `Stationary()`.
        sweep: values of parameters or initial counts; each name adds a leading axis.
        max_states: the most states, 5e6 by default.
        max_work: the most estimated operations, 1e12 by default: about a quarter of an hour.
        on_failure: "raise", or "flag" to leave a failure to show in `error`.

    >>> decay = js.Network("A -> 0 @ 1", initial={"A": 2})
    >>> js.master.solve(decay, [0.5]).pmf("A").round(4)
    array([[0.1548, 0.4773, 0.3679]])
    """
    times, start = saved_times(times, t0)
    study = Study(net, options, times, t0=start, tol=tol, bounds=bounds, method=method)
    found = study.each(lambda problem: in_time(problem, times, start))
    return Distribution(times=times, origin=study.origin(start), **found)


def stationary(
    net: Network, tol: float = 1e-8, bounds: Bounds = None, **options: Unpack[Options]
) -> Distribution:
    """The distribution that the start settles to. Takes the arguments of `solve`.

    With several closed classes, such as absorbing states, each has the probability of ending in
    it. `error` is an estimate.

    >>> round(float(js.master.stationary(js.models.birth_death()).fano("X")), 6)
    1.0
    """
    study = Study(net, options, tol=tol, bounds=bounds)
    if 2 < tol < np.inf and not bounds:
        raise ModelError(
            f"tol = {tol:g} allows any answer. A stationary law has no time: for the distribution "
            "at one, use js.master.solve."
        )
    return Distribution(times=None, origin=study.origin(np.float64(0)), **study.each(at_rest))


def _mean_wait(problem: Problem, states: int) -> tuple[Value, str]:
    """The mean time to arrive, or NaN and why."""
    unknown = np.float64(np.nan)
    if reason := equilibrium.why_unsteady(problem):
        return unknown, f"{reason}, so the mean needs all of time. Integrate 1 - cdf instead."
    most = min(problem.settings.max_states, max(_LEAST_FOR_A_MEAN, 4 * states))
    problem.settings = dataclasses.replace(problem.settings, max_states=most)
    try:
        found = equilibrium.waiting(
            problem if problem.settings.traced else problem.without_tallies()
        )
    except TooLarge as why:
        return unknown, f"The mean may be infinite: some paths stray far before they arrive. {why}"
    except SimulationError as failure:
        return unknown, str(failure)
    xp, space = array_module(found.wait, found.error), found.space
    in_reach = (problem.process.arrived(space.counts, problem.numbers) & space.is_state).any()
    # Given bounds that stop short of a rare target look like an infinite wait.
    read = np.isin(
        problem.species, [*problem.process.structure.names_read(problem.settings.passage)]
    )
    ties = problem.frame.weights != 0
    is_cut_off = ~(in_reach | found.is_trapped) & (read @ ties @ ties.T @ problem.is_given)
    known = (found.error <= problem.settings.tol) & ~(xp.isinf(found.wait) & is_cut_off)
    why_not = (
        "Some paths meet the bounds before they arrive, so the mean is unknown. Widen bounds=."
    )
    wait = array_module(found.wait, known).where(known, found.wait, unknown)
    return wait, "" if known is np.True_ else why_not


def first_passage(
    net: Network,
    condition: str,
    times: Any,
    tol: float = 1e-8,
    bounds: Bounds = None,
    *,
    t0: float = 0.0,
    method: str | None = None,
    **options: Unpack[Options],
) -> Arrival:
    """The law of the first time at which `condition` holds. Takes the arguments of `solve`.

    `cdf` has one value for each of `times`. `mean` is over all time, counted from `t0`.

    >>> passage = js.master.first_passage(js.Network("0 -> X @ 2"), "X >= 3", [1.0])
    >>> passage.cdf.round(4), round(float(passage.mean), 6)
    (array([0.3233]), 1.5)
    """
    if isinstance(times, str):
        raise ModelError("The condition comes before the times: first_passage(net, 'X >= 80', 10).")
    times, start = saved_times(times, t0)
    formula = parse_condition(check_network(net).structure, condition)
    study = Study(
        net, options, times, t0=start, tol=tol, bounds=bounds, method=method, passage=formula
    )
    structure, reasons = study.network.structure, []
    changing = structure.names_read(formula) & set(structure.changing_params)
    if changing or timing_of(structure, dict(study.network.extras), (formula,)).varies:
        raise ModelError(
            f"The condition {show(formula)!r} changes with time, and the master equation needs a "
            "fixed set of states to arrive in. Use js.first_passage."
        )

    def passage(problem: Problem) -> Point:
        check_inputs(problem.network, start)
        course = evolve(problem, times, start)
        wait, reason = _mean_wait(problem, course.space.links.size)
        reasons.append(reason)
        return {"cdf": course.arrived, "error": course.error, "wait": wait}

    found = study.each(passage)
    return Arrival(
        times=times,
        origin=study.origin(start),
        condition=show(formula),
        obstacle=max(reasons),
        **found,
    )
