"""A mean and covariance carried from one time to the next, as a Kalman filter needs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.moments.closed import Model, closed
from jaxsim.moments.events import check_events
from jaxsim.moments.formulas import check_laws
from jaxsim.moments.hierarchy import MAX_EQUATIONS, check_order, coordinates
from jaxsim.moments.study import Study
from jaxsim.network import Network
from jaxsim.network.arguments import check_inputs, saved_times
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats
from jaxsim.ode import rows
from jaxsim.ode.course import Job, Start
from jaxsim.ode.equations import numbers_of
from jaxsim.ode.method import ODE

Revise = Callable[[Value, Value, Value, Value, Value], tuple[Value, Value]]


def propagate(
    net: Network,
    mean: Any,
    covariance: Any,
    times: Any,
    t0: Any = 0.0,
    revise: Revise | None = None,
    *,
    closure: str = "linear_noise",
    integrator: ODE | None = None,
) -> tuple[Value, Value]:
    """The means and covariances of all species at `times`, from those at `t0`.

    After each time it goes on from `revise(index, mean, covariance, values, t)`, where `values`
    are the parameters as events have left them. What it returns comes before those revisions,
    and is NaN from where it fails. It is a plain JAX function: put it under `jax.jit`.

    >>> net = js.Network("A -> 0 @ 1")
    >>> js.moments.propagate(net, [100.0], [[100.0]], [1.0])[1].round(4).tolist()
    [[[36.7879]]]
    """
    study, (times, t0) = Study(net, 2, closure, {"integrator": integrator}), saved_times(times, t0)
    mean, covariance = as_floats(mean, "The mean"), as_floats(covariance, "The covariance")
    size = len(net.species)
    if closure == "maxent" or (mean.shape, covariance.shape) != ((size,), (size, size)):
        raise ModelError(
            f"propagate takes the mean and covariance of all {size} species, and any closure "
            "but 'maxent'."
        )
    # A revision may change conserved totals, so none is eliminated.
    order = check_order(2, size, MAX_EQUATIONS)
    model = Model(study.structure, coordinates(np.eye(size)), order, closure)
    check_laws(model)
    check_events(model.structure, net.extras)
    check_inputs(net, t0)
    equations, numbers, upper = closed(model), numbers_of(net), np.triu_indices(size)
    job = Job(study.integrator, equations)

    def interval(carry: tuple, stop: tuple[Value, Value]) -> tuple[tuple, tuple[Value, Value]]:
        (mean, covariance), values, memory, start = carry
        (index, end), y = stop, jnp.append(mean, covariance[upper])
        own = numbers._replace(amounts=np.zeros(size), values=values)
        saved, last = rows.solve_one(job, Start(own, start, y, memory), end[None])
        y = equations.split(saved[:, 0])[0]
        found = y[:size], equations.covariance(y)
        revised = found if revise is None else revise(index, *found, last.values, end)
        return (tuple(revised), last.values, last.memory, end), found

    first = (mean, covariance), numbers.values, job.blank_memory(numbers, t0), t0
    return jax.lax.scan(interval, first, (np.arange(len(times)), times))[1]
