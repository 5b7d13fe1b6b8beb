"""The SIR model in a town and in a household, against dynamic programming."""

import functools

import numpy as np
import pytest
from expectations import SIGMAS, assert_frequency, assert_mean
from scipy import optimize

import jaxsim as js

TOWN, HOUSEHOLD = js.models.sir(), js.models.sir(beta=0.3, S=10)


@functools.cache
def outbreaks(beta, susceptible):
    """The susceptibles left, the peak and the final size."""
    net = js.models.sir(beta=beta, S=susceptible)
    run = js.simulate(net, [1e3], n=20_000, seed=0, save=["S", "I", "R", "max(I)"])
    assert not run["I"].any()
    return tuple(np.asarray(run[name][:, -1]) for name in ("S", "max(I)", "R"))


def kind(left, has_peaked):
    """0: like the rate equations; 1: dies at the start; 2: ends early; 3: reaches everyone."""
    return np.select([left == 0, np.logical_not(has_peaked), left >= 3], [3, 1, 2], 0)


@functools.cache
def household_kinds(left=10, ill=1, has_peaked=False):
    if not ill:
        return np.eye(4)[kind(left, has_peaked)]
    infection = 0.3 * left / (0.3 * left + 1)
    more = household_kinds(left - 1, ill + 1, has_peaked or ill >= 2) if left else 0
    return infection * more + (1 - infection) * household_kinds(left, ill - 1, has_peaked)


@pytest.mark.parametrize("net", [TOWN, HOUSEHOLD], ids=["town", "household"])
def test_the_rate_equations_follow_from_r0(net):
    start = net.initial["S"]
    infections, recoveries = net.propensities(net.amounts)
    assert infections / recoveries == pytest.approx(3)
    run = js.simulate(net, np.linspace(0, 60, 6001), method=js.ODE())
    left = optimize.brentq(lambda s: np.log(s / start) + 3 * (start + 1 - s) / start, 1e-9, start)
    assert run.mean("S")[-1] == pytest.approx(left, rel=1e-6)
    assert run.mean("I").max() == pytest.approx(1 + start * (2 - np.log(3)) / 3, rel=1e-4)


def test_a_town_has_a_minor_or_a_major_outbreak():
    left, peak, size = outbreaks(0.003, 1000)
    assert_frequency(size < 100, 0.33375495)
    assert_mean(size, 627.51189)
    assert not ((size >= 100) & (size < 800)).any()
    assert left.min() > 0
    assert_frequency(peak < 3, 4 / 13)  # the gambler's ruin, to within 1e-3


def test_a_household_has_every_final_size():
    size = outbreaks(0.3, 10)[2]
    assert_mean(size, 7.0675992)
    assert_frequency(size == 1, 0.25)
    assert_frequency(size == 11, 0.37501122)
    assert set(size) == set(range(1, 12))
    pmf = js.master.solve(HOUSEHOLD, [60.0]).pmf("R")[-1]
    found = pmf @ np.arange(12), pmf[1], pmf[11]
    assert found == pytest.approx((7.0675992, 0.25, 0.37501122), abs=2e-7)


def test_a_household_shows_all_four_outcomes():
    left, peak, _ = outbreaks(0.3, 10)
    assert household_kinds().min() > 0.05
    for number, probability in enumerate(household_kinds()):
        assert_frequency(kind(left, peak >= 3) == number, probability)


@pytest.mark.slow
def test_an_outbreak_below_the_threshold_is_rare():
    @functools.cache
    def reaches_30(left, ill):
        if ill in (0, 30) or left < 700:  # so long an outbreak is rarer by far
            return float(ill == 30)
        infection = 4e-4 * left / (4e-4 * left + 1)
        more, fewer = reaches_30(left - 1, ill + 1), reaches_30(left, ill - 1)
        return infection * more + (1 - infection) * fewer

    exact = [reaches_30(left, 1) for left in range(700, 1001, 20)][-1]  # in turn, to stay shallow
    found = js.switching.rare(TOWN, "I >= 30", 200.0, seed=0, params={"beta": 4e-4})
    assert exact < 2e-12
    assert abs(found.probability - exact) <= SIGMAS * found.standard_error <= 0.25 * exact
