"""Runs a study whose closure is a formula, at every point of its sweep."""

import dataclasses
import functools
from typing import Any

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
from jaxsim.moments.resting import settle
from jaxsim.moments.study import Study
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input, is_traced
from jaxsim.network.jumps import for_jumps
from jaxsim.network.structure import Structure
from jaxsim.ode import rows
from jaxsim.ode.course import Job, Start
from jaxsim.ode.equations import Numbers, numbers_of
from jaxsim.ode.status import Ending, raising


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


@functools.partial(jax.jit, static_argnums=0)
def _higher(equations: Closed, y: Value) -> Value:
    """The central moments of each species from the third on."""

    def of_one(central: Value, weights: Value) -> Value:
        return mapped(central, weights[None], equations.model.order)[3:]

    each = jnp.vectorize(of_one, signature="(m),(f)->(k)")
    return each(equations.central(y)[..., None, :], equations.frame.weights)


def _described(equations: Closed, y: Value, numbers: Numbers) -> dict[str, Value]:
    """The fields of a result. What is below 0 by no more than the tolerance counts as 0."""
    xp, order = jnp if is_traced(y, numbers) else np, equations.model.order
    y = xp.asarray(y)

    def lifted(x: Value) -> Value:
        return x - jax.lax.stop_gradient(xp.minimum(x, 0.0)) if xp is jnp else np.maximum(x, 0.0)

    means, covariance = lifted(equations.means(y, numbers)), equations.covariance(y)
    covariance = xp.where(np.eye(means.shape[-1], dtype=bool), lifted(covariance), covariance)
    unknown = xp.isnan(y).any(-1)[..., None, None] | (order < 2)
    higher = np.zeros((*means.shape, max(order - 2, 0)))
    return {
        "means": means,
        "covariance": xp.where(unknown, np.nan, covariance),
        "higher": _higher(equations, y) if order > 2 and equations.size else higher,
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _from_distribution(equations: Closed, points: int, states: Value, weights: Value) -> tuple:
    """For each point, counts with the start's conserved totals, and the first `y`."""

    def one(point: Value) -> tuple[Value, Value]:
        counts, p = states[point % len(states)], weights[point % len(weights)]
        mean, frame = (p := p / p.sum()) @ counts, equations.frame
        central = p @ equations.system.tracked.powers(frame.of(counts - mean))
        return counts[jnp.argmax(p)], equations.packed(mean, central)

    return jax.lax.map(one, np.arange(points))


@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0))
def _carried_over(before: Closed, after: Closed, y: Value, totals: Value) -> Value:
    """The same moments, in the variables of other equations."""
    change = after.frame.of(before.frame.weights.T).T
    mean = before.frame.amounts(y[: before.free], totals)
    return after.packed(mean, mapped(before.central(y), change, after.model.order))


def _from_rest(study: Study, equations: Closed, stationary: Stationary, t0: Value) -> tuple:
    """Likewise, for a start at the closure's own steady state."""
    network = stationary.model(study.network, t0)
    structure = for_jumps(network)
    check_steady(network, structure)
    frame = coordinates(directions(structure))
    before = closed(equations.model._replace(structure=structure, frame=frame))

    def numbers_at(_: Value, values: dict[str, Value]) -> tuple[Value, Value]:
        return numbers_of(stationary.model(study.network.with_values(values), t0))[:2]

    table = jax.vmap(numbers_at)(np.arange(study.points), study.columns())
    y, _, ending = settle(
        study.integrator, before, Start(Numbers(*table, dict(network.extras)), t0)
    )
    y = _checked(study, before, True, y, ending)
    return table[0], _carried_over(before, equations, y, table[0])


def _checked(study: Study, equations: Closed, steady: bool, found: Any, ending: Ending) -> Any:
    words = functools.partial(failures.explain, equations, steady)
    return raising(found, ending, words, study.swept) if study.on_failure == "raise" else found


def run(study: Study, closure: Any, span: tuple[Value, Value] | None) -> dict[str, Value]:
    """The fields of the result, at the times and from the t0 of `span`, or else at rest."""
    model = Model(study.structure, study.frame, study.order, closure)
    check_laws(model)
    check_events(model.structure, study.network.extras)
    equations, t0 = closed(model), np.float64(0) if span is None else span[1]
    amounts, values, y = study.grid.amounts[:, 0], study.grid.values[:, 0], None
    if isinstance(study.start, Stationary):
        amounts, y = _from_rest(study, equations, study.start, t0)
    elif study.start is not None:
        amounts, y = _from_distribution(equations, study.points, *study.rows)
    start = Start(Numbers(amounts, values, dict(study.network.extras)), t0, y)
    if span is None:
        y, jacobian, ending = settle(study.integrator, equations, start)
        found = {"values": values, "jacobian": jacobian}
    else:
        saved, last = rows.solve(Job(study.integrator, equations), start, span[0])
        y, values = equations.split(saved.mT)
        found, ending, amounts = {"values": values}, last.ending, amounts[:, None]
    found |= _described(equations, y, Numbers(amounts, values, {}))
    return study.shaped(_checked(study, equations, span is None, found, ending))
