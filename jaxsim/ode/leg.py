"""The equations from one stop to the next, and what a solver makes of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxsim.network.functions import Value
from jaxsim.network.rates import Scope
from jaxsim.ode.equations import Numbers
from jaxsim.ode.linear import Algebra

# From a change in `y` and the new `y`: the worst of that change, in units of the tolerance.
Norm = Callable[[Value, Value], Value]


class Leg(NamedTuple):
    algebra: Algebra
    numbers: Numbers
    earliest: Value
    latest: Value
    slack: Value = 0.0  # how far below 0 rounding may leave each variable

    def inside(self, t: Value) -> Value:
        """Keeps a time off the ends, where rates may jump. Its derivative stays 1."""
        clipped = jnp.minimum(jnp.maximum(t, self.earliest), self.latest)
        return stop_gradient(clipped) + (t - stop_gradient(t))

    def point(self, t: Value, y: Value) -> tuple[Value, Value, Numbers]:
        """The arguments of the equations."""
        if self.algebra.equations.needs_sign:
            y = y - stop_gradient(jnp.where((y < 0) & (y > -self.slack), y, 0.0))
        return self.inside(t), y, self.numbers

    def rates(self, t: Value, y: Value) -> Value:
        return self.algebra.rates(*self.point(t, y))

    def scope(self, t: Value, y: Value) -> Scope:
        return self.algebra.equations.scope(self.inside(t), y, self.numbers)


class Attempt(NamedTuple):
    y: Value
    error: Value  # in units of the tolerance
    growth: Value  # of the step that should follow
    if_taken: Any = None  # the solver's memory
    if_refused: Any = None


class Solver:
    def begin(self, leg: Leg, t: Value, y: Value, memory: Any, jumped: Value) -> Any:
        """Its memory at the start of a leg, from that at the end of the last, or from None.

        Unless something has `jumped`, the two legs meet smoothly.
        """
        return None

    def step(self, leg: Leg, t0: Value, t1: Value, y: Value, memory: Any, norm: Norm) -> Attempt:
        raise NotImplementedError


def growth(error: Value, order: Value, most: Value = 6.0) -> Value:
    """For an error that is in proportion to the step to the power `order`."""
    return jnp.clip(0.85 * jnp.exp(-jnp.log(error + 1e-30) / order), 0.1, most)
