"""Steps by one of diffrax's solvers."""

from typing import Any

import diffrax
import jax.numpy as jnp

from jaxsim.network.functions import Value
from jaxsim.ode.leg import Attempt, Leg, Norm, Solver, growth


def _term(leg: Leg) -> diffrax.ODETerm:
    return diffrax.ODETerm(lambda t, y, _: leg.rates(t, y))


class Borrowed(Solver):
    """By default an explicit method."""

    def __init__(self, solver: Any = None) -> None:
        self.solver = solver or diffrax.Tsit5()

    def begin(self, leg: Leg, t: Value, y: Value, memory: Any, jumped: Value) -> Any:
        return self.solver.init(_term(leg), t, leg.latest, y, None)

    def step(self, leg: Leg, t0: Value, t1: Value, y: Value, memory: Any, norm: Norm) -> Attempt:
        term = _term(leg)
        y1, estimate, _, after, result = self.solver.step(term, t0, t1, y, None, memory, False)
        error = jnp.where(result == diffrax.RESULTS.successful, norm(estimate, y1), jnp.inf)
        return Attempt(y1, error, growth(error, self.solver.error_order(term)), after, memory)
