"""Laws that divide by a count, such as V/(1 + K/X)."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsim as js

SAME = {
    "5/(1 + (K/X)^2)": "5*X^2/(K^2 + X^2)",
    "5/(1 + (K/X)^1.5)": "5*hill(X, K, 1.5)",
    "5/(2 + K/X*(1 + Y))": "5*X/(2*X + K*(1 + Y))",
    "5/((1 + K/X)*(1 + Y/K))": "5*X/(X + K)/(1 + Y/K)",
}


def network(law):
    return js.Network(f"0 <-> X @ 2, 1\n0 -> Y ; {law}\nY -> 0 @ 1", {"K": 3})


@given(st.sampled_from(list(SAME)), st.integers(0, 1000), st.integers(0, 9), st.floats(1e-6, 1e6))
def test_values_are_those_of_the_formula(law, x, y, half):
    found, expected = (
        network(own).replace({"K": half}).propensities([x, y]) for own in (law, SAME[law])
    )
    assert_allclose(found, expected, rtol=1e-13)


def test_two_counts_of_0_give_a_rate_of_0():
    assert network("5/(1 + K/X + K/Y)").propensities([0, 0])[2] == 0


@pytest.mark.parametrize("law", SAME)
def test_the_slope_at_0(law):
    def slopes(own):
        rate = lambda x, half: network(own).replace({"K": half}).propensities(x)[2]  # noqa: E731
        return np.hstack(jax.grad(rate, (0, 1))(np.array([0.0, 1.0]), 3.0))

    assert_allclose(slopes(law), slopes(SAME[law]), equal_nan=False)


def test_linear_noise_from_0():
    law = "5/(1 + (K/X)^1.5)"
    found, expected = (js.moments.linear_noise(network(own), [2.0]) for own in (law, SAME[law]))
    assert_allclose(found.var("Y"), expected.var("Y"), equal_nan=False)


@pytest.mark.parametrize("law", SAME)
def test_a_constant_of_0_leaves_a_slope(law):
    net = network(law.replace("Y/K", "Y")).replace({"K": 0})
    assert np.isfinite(jax.grad(lambda x: net.propensities(x)[2])(np.array([4.0, 1.0]))).all()


def test_a_negative_exponent_represses():
    net = js.Network("0 -> X ; 5/(1 + (3/X)^n)", {"n": -2})
    assert_allclose(net.propensities([[0], [3]]), [[5], [2.5]])


@pytest.mark.parametrize(
    ("law", "half", "rate"),
    [
        ("5/(1 + K/(X/Y))", 3, 5),
        ("5/(1 + K/exp(X))", 3, 5),
        ("5/(1 + (K/X)^1.5)", np.inf, 0),
        ("5/(1 + (K/X)^2000)", 700, 5),
    ],
)
def test_infinite_parts_keep_their_limits(law, half, rate):
    assert network(law).replace({"K": half}).propensities([800, 0])[2] == pytest.approx(rate)
