import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsim as js
from jaxsim.network.functions import evaluate
from jaxsim.network.intervals import Interval, enclose
from jaxsim.network.parser import parse

FORMULAS = [
    "sin(3*t) * cos(t) - t",
    "1000*exp(-((t - 1)/0.01)^2)",
    "t^3 - t^2 + abs(t) + 1/(1 + t^2)",
    "1/t + t^-3 + tan(t)",
    "abs(t)^2.5 + 2^t + (2 + sin(t))^t",
    "where(t > 0 and not t >= 2 or t < -3, t, -t^2)",
    "mod(t, 1.5) + rem(t, 0.7) + floor(t)",
    "hill(abs(t), 2, 4) - repress(abs(t), 1, 2.5)",
    "max(t, 1)*min(t, -t) + tanh(t) + cosh(t) + (t == 1) + (t != 2) + factorial(abs(t))",
]
FUNCTIONS = [
    lambda t: jnp.interp(t, np.array([-1.0, 0.0, 0.1, 2.0]), np.array([0.0, 9.0, -4.0, 1.0])),
    lambda t: jax.nn.softplus(np.array([1.0, -2.0]) @ jnp.tanh(t * np.array([0.5, -1.0]))),
    lambda t: jax.lax.cond(t > 0.5, jnp.exp, jnp.negative, t),
    lambda t: jnp.select([jnp.abs(t) < 0.1, t < -2, t > 1], [9.0, t, -4.0], 1.0),
    lambda t: jnp.polyval(np.array([3.0, -2.0, 5.0]), t),
    *(lambda t, text=text: evaluate(parse(text), lambda name: t, t) for text in FORMULAS),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_bounds_hold_and_close_in(function):
    rng = np.random.default_rng(0)
    low = rng.uniform(-5, 5, 400)
    width = 10 ** rng.uniform(-9, 1, 400)
    bound = jax.jit(jax.vmap(lambda a, b: enclose(function, Interval(a, b))))(low, low + width)
    inside = low[:, None] + width[:, None] * np.linspace(0, 1, 300)
    values = jax.jit(jax.vmap(jax.vmap(function)))(inside)
    rounding = 1e-12 * (1 + np.abs(values).max(1))
    assert (bound.low <= values.min(1) + rounding).all()
    assert (bound.high >= values.max(1) - rounding).all()
    assert np.median((bound.high - bound.low)[width < 1e-6]) < 1e-4


def test_an_operation_without_bounds_is_refused_by_name():
    with pytest.raises(js.ModelError, match="'sort'"):
        enclose(lambda t: jnp.sort(jnp.stack([t, -t])), Interval(0.0, 1.0))
