"""Runs a study under the maximum-entropy closure, at every point of its sweep."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from jaxsim.errors import ModelError, SimulationError, abridge
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.master import study as master
from jaxsim.master.problem import Problem
from jaxsim.master.space import TooLarge
from jaxsim.master.starts import at_counts, unseen
from jaxsim.moments.events import check_events
from jaxsim.moments.maxent import course, steady
from jaxsim.moments.maxent.status import CUT_OFF, explain
from jaxsim.moments.maxent.support import Attempt, Outcome
from jaxsim.moments.study import Study
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.ode.status import raising
from jaxsim.results.distribution import Distribution

MAX_SPECIES = 3
Span = tuple[Value, Value] | None  # the saved times and t0, or None at rest


def _known(tree: Any) -> Any:
    """The same numbers outside any transformation, as under grad; None if they are not known."""
    tree = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)
    return None if is_traced(tree) else tree


def _rehearsed_bounds(study: Study, span: Span) -> dict[str, tuple[int, int]]:
    """Under tracing a support cannot grow. So a plain call sizes it, with room to spare, at the
    values that are known: those of the call, or else the network's own."""
    options = {name: _known(study.options.get(name)) for name in ("params", "initial", "sweep")}
    network, plain = _known(study.nominal), _known(span)
    if network is None or (plain is None and span is not None):
        return {}
    options |= {"bounds": study.options.get("bounds"), "on_failure": "flag"}
    bounds = {}
    with jax.core.eval_context():
        rehearsal = Study(network, study.order, "maxent", options)
        for name, ends in run(rehearsal, plain)["density"].bounds.items():
            start = () if rehearsal.start else (rehearsal.network.initial[name],)
            low, high = min(*ends, *start), max(*ends, *start)
            margin = (high - low) / 4 + 2
            bounds[name] = max(math.floor(low - margin), 0), math.ceil(high + margin)
    return bounds


def _point(attempt: Attempt) -> dict[str, Value]:
    """With a row for each point. States outside the support repeat one inside."""
    support, rows = attempt.support, len(attempt.outcome.status)
    xp = array_module(support.counts, support.live)
    states = xp.where(
        support.live, support.counts, support.counts[:, xp.argmax(support.live), None]
    )
    found = attempt.fields | attempt.outcome._asdict()
    found = found if is_traced(found) else jax.tree.map(np.asarray, found)
    return found | {"states": xp.broadcast_to(states.T, (rows, *states.T.shape))}


def _solved(study: Study, span: Span, bounds: Any) -> dict[str, Value]:
    """The fields and the outcome, with the sweep's axes in front."""
    most = study.limit("max_states", 0) if "max_states" in study.options else None
    options = {name: study.options.get(name) for name in ("params", "initial", "sweep")}
    options["max_states"] = most or 1e6
    tol = 2e-6 if span is not None else 1e-9 if len(study.frame.free) == 1 else 2e-7  # of leaks
    t0 = None if span is None else span[1]
    points = master.Study(study.nominal, options, span, t0=t0, tol=tol, bounds=bounds)

    def alone(problem: Problem) -> dict[str, Value]:
        if span is None:
            values = problem.numbers.values[None]
            attempt = steady.settle(problem, study.order, values, [problem], most)
        else:
            attempt = course.evolve(problem, study.order, study.integrator, *span, most)
        return {name: rows[0] for name, rows in _point(attempt).items()}

    amounts = study.grid.amounts
    shares_start = not set(study.swept.names) & set(study.network.species) and (
        not study.network.assigned if is_traced(amounts) else (amounts == amounts[0]).all()
    )
    if span is None and study.swept.names and study.start is None and shares_start:
        try:
            found = _together(study, points, most)
            if is_traced(found) or not found["status"].any():
                return study.shaped(found)
        except TooLarge:  # a support for each point may still fit
            pass
    return points.each(alone)


def _together(study: Study, points: master.Study, most: float | None) -> dict[str, Value]:
    """A sweep of parameters on one support, each point starting from those before."""
    columns, count = study.columns(), study.points

    def at(point: int) -> Problem:
        network = study.network.with_values({name: x[point] for name, x in columns.items()})
        return Problem(network, points.settings, functools.partial(at_counts, network))

    ends = [at(point) for point in sorted({0, count - 1})]
    return _point(steady.settle(ends[0], study.order, study.grid.values[:, 0], ends, most))


def run(study: Study, span: Span) -> dict[str, Any]:
    """The fields of the result."""
    if len(study.frame.free) > MAX_SPECIES:
        names = abridge(study.network.species[i] for i in study.frame.free)
        raise ModelError(
            f"The maximum-entropy closure takes up to {MAX_SPECIES} species once conserved totals "
            f"are eliminated, and here {len(study.frame.free)} are left: {names}. Use "
            "closure='normal' with order=2."
        )
    check_events(study.structure, study.network.extras, affine=False)
    bounds = dict(study.bounds)
    if is_tracing() and len(bounds) < len(study.frame.free):
        bounds = _rehearsed_bounds(study, span) | bounds
    found = _solved(study, span, bounds)
    outcome = Outcome(*(found.pop(name) for name in Outcome._fields))
    states, xp = found.pop("states"), array_module(*found.values())
    if study.on_failure == "raise":
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(study.swept.shape) :]), outcome)
        words = functools.partial(explain, study.structure)
        found = raising(found, rows, words, study.swept)

    if span is None and is_traced(study.grid.values):  # it has no derivative, and must not give 0
        found["jacobian"] += unseen(study.grid.values)
    failed, leaks = outcome.status != 0, outcome.leaks.sum(-1)
    if span is not None:
        late = (span[0] >= outcome.t[..., None]) & (outcome.status == CUT_OFF)[..., None]
        failed, leaks = (
            late | (failed[..., None] & xp.isnan(found["means"][..., 0])),
            leaks[..., None],
        )
    sound = xp.where(failed, np.nan, 1.0)
    for name in found.keys() - {"values"}:
        found[name] = found[name] * sound[..., *(None,) * (found[name].ndim - sound.ndim)]
    times, origin = (None, np.float64(0)) if span is None else span
    p, origin = found.pop("probabilities"), study.origin(origin)
    return found | {
        "density": Distribution(times, states, p, leaks * sound, found["values"], origin)
    }


@dataclasses.dataclass(frozen=True)
class Reconstruction:
    """Finds the density for a linear network's result, whose moments needed none, when asked."""

    bounds: tuple
    max_states: float | None
    on_failure: str

    def __call__(self, result: Any) -> Distribution:
        options = vars(self) | {"bounds": dict(self.bounds), "initial": result.start}
        study = Study(result.network, result.order, "maxent", options | {"sweep": result.sweep})
        try:
            span = None if result.times is None else (result.times, result.origin.t0)
            # What is known now is worked out now, even inside a caller's jit, since it is kept.
            with contextlib.nullcontext() if is_traced(result) else jax.core.eval_context():
                return run(study, span)["density"]
        except (ModelError, SimulationError) as error:
            raise type(error)(f"The moments are exact, but have no density. {error}") from None
