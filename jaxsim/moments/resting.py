"""The steady state of closed moment equations: where their course ends up."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import lu_factor, lu_solve

from jaxsim.moments.closed import Closed
from jaxsim.moments.failures import RESTLESS
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced
from jaxsim.ode import rows
from jaxsim.ode.course import Job, Start
from jaxsim.ode.equations import Numbers
from jaxsim.ode.method import ODE
from jaxsim.ode.status import OK, Ending

_TIMES = 10.0 ** np.arange(-12, 31)
_STEPS_A_DECADE = 5000, 100_000  # the most, for many equations and for few


def settle(method: ODE, equations: Closed, start: Start) -> tuple[Value, Value, Ending]:
    """For each row: the steady state that it goes to, the scaled Jacobian there, and the ending.

    Its derivatives are implicit. They are NaN if it is one of a continuum of steady states, since
    then the equations at rest do not say how it moves.
    """
    most = int(np.clip(2e7 / max(equations.size, 1) ** 3, *_STEPS_A_DECADE))
    job = Job(dataclasses.replace(method, max_steps=min(method.max_steps, most)), equations)
    fixed = jax.lax.stop_gradient(start) if is_traced(start) else start
    saved, last = rows.solve(job, fixed._replace(t0=np.float64(0)), _TIMES)
    return _ended(equations, method.rtol, start.numbers, saved[:, : equations.size], last.ending)


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.vmap, in_axes=(None, None, Numbers._make([0, 0, None]), 0, 0))
def _ended(equations: Closed, rtol: Value, numbers: Numbers, course: Value, ending: Ending) -> Any:
    # It is at rest once nothing moves over a decade of time that the slowest reaction has long had.
    rates = jnp.abs(equations.couplings(0.0, numbers.amounts + 1, numbers)[1:])
    slowest = jnp.min(rates, where=rates > 1e-14 * rates.max(initial=0.0), initial=jnp.inf)
    ys, times = course.T[1:], _TIMES[1:]
    sizes = jnp.abs(ys) + jax.vmap(equations.scales)(ys, jnp.abs(ys))
    still = (jnp.abs(ys - course.T[:-1]) <= 100 * rtol * sizes).all(1) & (times * slowest >= 100)
    failure = jnp.where(ending.status == OK, RESTLESS, ending.status)
    ending = ending._replace(status=jnp.where(still.any(), OK, failure))
    y, jacobian = _as_root(equations, numbers, ys[jnp.argmax(still)])
    return y * jnp.where(still.any(), 1.0, jnp.nan), jacobian, ending


def _as_root(equations: Closed, numbers: Numbers, y: Value) -> tuple[Value, Value]:
    sizes = jnp.abs(y) + equations.scales(y, jnp.abs(y))

    def tangent_solve(slope: Any, b: Value) -> Value:
        matrix = jax.jacfwd(slope)(jnp.zeros(len(y))) * sizes
        largest = jnp.abs(matrix).max(1, initial=0.0)
        factors = lu_factor(matrix / largest[:, None])
        regular = jnp.abs(jnp.diag(factors[0])).min(initial=1.0) > 1e-14
        return lu_solve(factors, b / largest) * sizes * jnp.where(regular, 1.0, jnp.nan)

    rates = functools.partial(equations.rates, 0.0, numbers=numbers)
    root = jax.lax.custom_root(rates, y, lambda _, y: y, tangent_solve)
    return root, equations.jacobian(0.0, root, numbers) * sizes / sizes[:, None]
