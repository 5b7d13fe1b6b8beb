"""What error control alone would miss: deep troughs, and windows on a steady course."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from ode_support import solve
from scipy.integrate import solve_ivp

import jaxsim as js
from jaxsim.ode.regrowth import regrowing

SEIR = """
0 -> S @ 400
S + I -> E + I @ 5e-8
E -> I @ 0.5
I -> 0 @ 0.1
S -> 0 @ 4e-5
"""


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        (SEIR, {"S", "E", "I"}),
        ("X -> 2 X ; X*(1 - (X/9)^2)\nX -> Dead @ 1\n0 -> X @ 0", {"X"}),
        ("A -> B @ 1\nB -> C @ 1", set()),
        ("A -> X @ 1\nX -> 2 X ; hill(X, 1, 2)", {"A", "X"}),
        ("S -> I ; S*(1 - exp(-I))\nI -> 0 @ 1", set()),
    ],
)
def test_which_variables_may_regrow(lines, names):
    net = js.Network(lines)
    assert regrowing(net.structure, net.species) == names


def test_a_population_comes_back_from_1e_minus_40():
    net = js.Network("X -> 2 X @ 1\nX <-> 0 @ d, 0", {"d": js.Steps({0: 2, 100: 0})}, {"X": 100})
    assert_allclose(solve(net, [200.0])["X"], 100, rtol=1e-4)
    assert_allclose(js.moments.solve(net, [200.0]).mean("X"), 100, rtol=1e-4)


@pytest.mark.parametrize(
    "loss",
    ["X -> 0 ; 1 - exp(-X)", js.Reaction("X -> 0", propensity=lambda x, *_: 1 - jnp.exp(-x["X"]))],
    ids=["formula", "function"],
)
def test_rounding_noise_in_a_dying_population_is_not_followed(loss):
    net = js.Network(["X -> 2 X @ 0.1", loss], initial={"X": 3})
    assert_allclose(solve(net, [100.0])["X"], 0, atol=1e-12)


def test_an_epidemic_returns_on_time_and_settles():
    net = js.Network(SEIR, initial={"S": 1e7, "E": 10, "I": 10})

    def rates(_, z):  # in the logarithms of E and I
        s, ratio = z[0], np.exp(z[1] - z[2])
        return 400 - 5e-8 * s * np.exp(z[2]) - 4e-5 * s, 5e-8 * s / ratio - 0.5, 0.5 * ratio - 0.1

    start = 1e7, np.log(10), np.log(10)
    exact = solve_ivp(rates, (0, 3e4), start, "DOP853", rtol=1e-11, atol=1e-11, max_step=5).y
    assert exact[2].min() < -100
    assert_allclose(solve(net, [3e4])["S"], exact[0, -1], rtol=1e-5)
    at_rest = js.moments.linear_noise(net)
    assert_allclose([at_rest.mean("S"), at_rest.mean("I")], [2e6, 3200], rtol=1e-6)
    near = js.moments.linear_noise(net, initial={"S": 2e6, "E": 640, "I": 3200})
    assert_allclose(at_rest.var("I"), near.var("I"), rtol=1e-5)


@pytest.mark.parametrize(
    ("law", "total"),
    [
        ("where(age > 30 and age < 35, 10, 0)", 50),
        ("where(age % 24 < 1, 1, 0)", 5),
        ("exp(-(age - 50)*(age - 50))", np.sqrt(np.pi)),
        ("tanh(9*(age - 60)) - tanh(9*(age - 61))", 2),
    ],
)
def test_a_window_in_a_steadily_growing_variable_is_not_stepped_over(law, total):
    net = js.Network(f"0 -> age @ 1\n0 -> Y ; {law}")
    assert_allclose(solve(net, [100.0])["Y"], total, rtol=1e-4)
