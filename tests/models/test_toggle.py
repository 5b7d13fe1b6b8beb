"""The toggle switch on its pitchfork, and where it is bistable."""

import numpy as np
import pytest
from expectations import SIGMAS, assert_mean

import jaxsim as js

CLASSROOM, BISTABLE = js.models.toggle_switch(k_on=5e-6, k_off=0.2), js.models.toggle_switch()
REDUCED = js.Network(
    ["0 <-> X @ g/(1 + (Y/K)^2), k", "0 <-> Y @ g/(1 + (X/K)^2), k"],
    params={"g": 40, "k": 0.1, "K": 100},
    initial={"X": 300, "Y": 200},
)
LOW, HIGH = "X - Y < -277", "X - Y > 277"
SWITCHES, SWITCHES_ERROR = 8.1, 2.8 / np.sqrt(200)  # in t = 1e5, by an independent simulation


@pytest.fixture(scope="module")
def switching():
    return js.switching.rates(BISTABLE, LOW, HIGH, seed=0, rtol=0.1)


def test_the_classroom_values_sit_on_the_pitchfork():
    (only,) = js.ode.steady_states(CLASSROOM)
    assert (only.state["X"], only.state["Y"]) == pytest.approx((200, 200), abs=0.05)
    assert np.abs(only.eigenvalues).min() < 1e-6


def test_stronger_binding_makes_it_bistable():
    stable = [own.state for own in js.ode.steady_states(BISTABLE) if own.stable]
    found = sorted((state["X"], state["Y"]) for state in stable)
    np.testing.assert_allclose(found, [(26.795, 373.205), (373.205, 26.795)], atol=1e-3)


@pytest.mark.slow
def test_the_reduction_is_the_limit_of_fast_binding():
    times = np.linspace(0, 100, 11)
    start = {"Dx": 0.2, "Cx": 0.8, "Dy": 0.1, "Cy": 0.9}  # binding at equilibrium
    short = js.simulate(REDUCED, times, method=js.ODE()).mean("X")
    net = BISTABLE.replace(params={"k_on": 0.1, "k_off": 1e3}, initial=start)
    # What is left is the two molecules that a bound gene holds.
    assert np.abs(js.simulate(net, times, method=js.ODE()).mean("X") - short).max() < 2
    for K, count in ((199.0, 2), (201.0, 1)):
        assert sum(own.stable for own in js.ode.steady_states(REDUCED, params={"K": K})) == count


def test_it_switches_eight_times_in_1e5(switching):
    for rate, error in zip(1e5 * switching.rates, 1e5 * switching.standard_errors, strict=True):
        assert abs(rate - SWITCHES) <= SIGMAS * np.hypot(error, SWITCHES_ERROR)


@pytest.mark.slow
def test_long_paths_switch_as_often_and_have_two_peaks():
    run = js.simulate(BISTABLE, np.linspace(0, 1e5, 20_001), n=64, seed=0, save=["X", "Y"])
    lead = np.asarray(run["X"] - run["Y"])
    counts = [np.count_nonzero(np.diff(np.sign(own[np.abs(own) > 277]))) for own in lead]
    error = np.hypot(np.std(counts) / np.sqrt(len(counts)), SWITCHES_ERROR)
    assert abs(np.mean(counts) - SWITCHES) <= SIGMAS * error
    assert_mean((lead[:, 10_000:] > 0).mean(1), 0.5)
    density = np.histogram(lead, [-400, -300, -50, 50, 300, 400], density=True)[0]
    assert min(density[0], density[4]) > 20 * density[2]


def test_on_the_pitchfork_the_lead_changes_within_1000():
    lead = js.simulate(CLASSROOM, 1000.0, n=200, seed=0, save=["X", "Y"])
    assert (np.asarray(lead["X"] - lead["Y"]).min(1) < -100).mean() > 0.8


@pytest.mark.slow
def test_the_reduction_loses_the_switching(switching):
    start = {"X": 373, "Y": 27}
    full = js.switching.rare(BISTABLE, LOW, 300.0, seed=0, initial=start, rtol=0.2)
    short = js.switching.rare(REDUCED, LOW, 300.0, seed=0, initial=start, rtol=0.15)
    assert 0.3 < full.probability / (300 * switching.down) < 1.5
    assert 0 < short.probability < 1e-9 * full.probability
