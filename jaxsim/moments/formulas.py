"""Runs a study whose closure is a formula, at every point of its sweep."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.master.process import Numbers as Parameters
from jaxsim.master.process import Process
from jaxsim.master.starts import Stationary
from jaxsim.master.timing import timing
from jaxsim.moments import failures
from jaxsim.moments.closed import Closed, Model, closed
from jaxsim.moments.events import check_events
from jaxsim.moments.hierarchy import coordinates, directions
from jaxsim.moments.laws import jumps_with_counts
from jaxsim.moments.monomials import mapped
from jaxsim.moments.study import Study
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input
from jaxsim.network.jumps import for_jumps
from jaxsim.network.structure import Structure
from jaxsim.ode.balance import numbers_of
from jaxsim.ode.equations import Numbers
from jaxsim.ode.method import ODE
from jaxsim.ode.status import OK

_BATCH_ENTRIES = 2**21  # of Jacobians held at once


class Job(NamedTuple):
    model: Model
    before: Model | None  # of a stationary start
    integrator: ODE
    points: int


def check_steady(network: Network, structure: Structure) -> None:
    if structure.events:
        raise ModelError("A model with events has no steady state. Try net.replace(events=[]).")
    plain = tuple(step._replace(bursts=step.bursts[:1]) for step in structure.reactions)
    process = Process(dataclasses.replace(structure, reactions=plain))  # takes one burst each
    if timing(process, Parameters(network.values, dict(network.extras))).varies:
        inputs = [name for name, value in network.extras.items() if isinstance(value, Input)]
        hint = f" Give the input {inputs[0]!r} one value with params=." if inputs else ""
        raise ModelError(f"The rates depend on time, so there is no steady state.{hint}")


def check_laws(model: Model) -> None:
    for step in model.structure.reactions if model.closure != "linear_noise" else ():
        if jumps_with_counts(model.structure, step):
            raise ModelError(
                f"The law of '{step}' jumps with the counts, so it has no Taylor expansion. Use "
                "closure='maxent', which takes exact expectations, or js.master."
            )


def _described(equations: Closed, y: Value, numbers: Numbers) -> dict[str, Value]:
    """The fields of a result. What is below 0 by no more than the tolerance counts as 0."""

    def lifted(x: Value) -> Value:
        return x - jax.lax.stop_gradient(jnp.minimum(x, 0.0))

    order, weights = equations.model.order, equations.frame.weights
    covariance = jnp.where(jnp.isnan(y).any() | (order < 2), jnp.nan, equations.covariance(y))
    covariance = jnp.where(np.eye(len(weights), dtype=bool), lifted(covariance), covariance)
    higher = jnp.zeros((len(weights), max(order - 2, 0)))
    if order > 2 and equations.size:
        higher = jax.vmap(lambda row: mapped(equations.central(y), row[None], order)[3:])(weights)
    means = lifted(equations.means(y, numbers))
    return {"means": means, "covariance": covariance, "higher": higher}


def _start(job: Job, network: Network, start: Any, t0: Value) -> tuple[Numbers, Value, Any]:
    """The conserved totals, the first `y`, and how the search for a stationary start ended."""
    from jaxsim.moments.course import settle

    equations, numbers = closed(job.model), numbers_of(network)
    frame, tracked = equations.frame, equations.system.tracked
    if job.before is not None:
        before, earlier = closed(job.before), numbers_of(start.model(network, t0))
        y, _, ending = settle(job.integrator, before, earlier, before.at_point(earlier.amounts))
        mean = before.means(y, earlier)
        central = mapped(before.central(y), frame.of(before.frame.weights.T).T, job.model.order)
        return numbers._replace(amounts=earlier.amounts), equations.packed(mean, central), ending
    if start is None:
        return numbers, equations.at_point(numbers.amounts), None
    states, weights = start[0], start[1] / start[1].sum()
    mean = weights @ states
    central = weights @ tracked.powers(frame.of(states - mean))
    totals = states[jnp.argmax(weights)]
    return numbers._replace(amounts=totals), equations.packed(mean, central), None


@functools.partial(jax.jit, static_argnums=0)
def _solved(job: Job, network: Network, columns: dict, start: Any, span: Any) -> Any:
    from jaxsim.moments.course import follow, settle  # imports diffrax, which is slow

    equations = closed(job.model)

    def one(point: Value) -> Any:
        own = network.with_values({name: column[point] for name, column in columns.items()})
        rows = [x[point % len(x)] for x in start] if isinstance(start, tuple) else start
        numbers, y, before = _start(job, own, rows, 0.0 if span is None else span[1])
        describe = functools.partial(_described, equations, numbers=numbers)
        if span is None:
            y, jacobian, ending = settle(job.integrator, equations, numbers, y)
            return describe(y) | {"values": numbers.values, "jacobian": jacobian}, ending, before
        path = follow(job.integrator, equations, numbers, y, *span)
        return jax.vmap(describe)(path.y) | {"values": path.values}, path.ending, before

    return _each(one, job.points, len(equations.system.tracked))


def _each(solve: Callable[[Value], Any], points: int, size: int) -> Any:
    if 1 < points <= _BATCH_ENTRIES // size**2:
        return jax.vmap(solve)(np.arange(points))
    return jax.lax.map(solve, np.arange(points))


def run(study: Study, closure: Any, span: tuple[Value, Value] | None) -> dict[str, Value]:
    """The fields of the result, at the times and from the t0 of `span`, or else at rest."""
    model, before = Model(study.structure, study.frame, study.order, closure), None
    check_laws(model)
    check_events(model.structure, study.network.extras)
    start: Any = study.start and getattr(study, "rows", study.start)
    if isinstance(start, Stationary):
        network = start.model(study.network, 0.0 if span is None else span[1])
        structure = for_jumps(network)
        check_steady(network, structure)
        before = Model(structure, coordinates(directions(structure)), study.order, closure)
    job = Job(model, before, study.integrator, math.prod(study.swept.shape))
    found, ending, earlier = _solved(job, study.network, study.columns(), start, span)
    if study.on_failure == "raise":
        if before is not None:
            words = functools.partial(failures.explain, closed(before), True)
            found = failures.raising(found, earlier, study.swept, words)
            ending = ending._replace(status=jnp.where(earlier.status == OK, ending.status, OK))
        words = functools.partial(failures.explain, closed(model), span is None)
        found = failures.raising(found, ending, study.swept, words)
    return study.shaped(found)
