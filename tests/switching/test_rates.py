"""`rates` against exact mean passage times."""

import jax
import numpy as np
import pytest
from expectations import SIGMAS
from switching_support import assert_honest

import jaxsim as js
from jaxsim.switching import TooFewEvents, rates

SCHLOGL, SETS = js.models.schlogl(), ("X < 20", "X > 60")
FLIP = js.Network("A <-> B @ up, down", {"up": 2.0, "down": 0.5}, {"A": 1})
ENDS = "A > 0", "B > 0"


def schlogl_rates(k4):
    """A chain enters each set at its edge."""
    passages = (19, "X > 60"), (61, "X < 20")
    return [
        1 / js.master.first_passage(js.models.schlogl(k4=k4, X=x), goal, [0.01]).mean
        for x, goal in passages
    ]


def assert_rates(found, expected, rtol):
    assert (np.abs(found.rates - expected) <= SIGMAS * found.standard_errors).all(), found.rates
    assert (found.standard_errors <= 1.3 * rtol * found.rates).all()


@pytest.fixture(scope="module")
def swept():
    return rates(SCHLOGL, *SETS, seed=0, sweep={"k4": [3.4, 3.8]}, rtol=0.03)


def test_schlogl_matches_the_master_equation(swept):
    assert_rates(swept, [schlogl_rates(3.4), schlogl_rates(3.8)], 0.03)
    assert swept.up.shape == swept.down_standard_error.shape == (2,)
    assert swept.up[0] > swept.down[0]
    assert swept.fraction_high[1] < 0.5


def test_a_point_does_not_depend_on_the_others(swept):
    alone = rates(SCHLOGL, *SETS, seed=0, params={"k4": 3.4}, rtol=0.03)
    assert alone.up == pytest.approx(swept.up[0], rel=1e-12)
    assert f"up = {alone.up:.4g} ±" in repr(alone)
    assert len(alone.to_pandas()) == 1


def test_results_are_saved_tabled_and_drawn(swept, tmp_path):
    swept.save(tmp_path / "rates.nc")
    np.testing.assert_array_equal(js.open(tmp_path / "rates.nc").down, swept.down)
    assert list(swept.to_pandas()["up"]) == list(swept.up)
    assert swept.plot().get_xlabel() == "k4"


def test_errors_are_honest_when_stays_are_far_from_exponential():
    # Most stays end at once, by a step back over the edge, and a few last a hundred times longer.
    net = js.Network("Deep <-> A @ 0.02, 0.1 \n A <-> B @ 2, 1", initial={"A": 1})
    found = rates(net, "B < 1", "B > 0", seed=0, sweep={"A": np.ones(60)}, rtol=0.07)
    assert_honest(found.rates, found.standard_errors, [2 / (1 + 0.1 / 0.02), 1.0])


def test_a_slow_start_is_left_out():
    # Until S is gone, which takes several stays, switching up is three times as fast.
    net = js.Network("A <-> B @ 1 + 2*S, 1 \n S -> 0 @ 0.3", initial={"A": 1, "S": 1})
    assert_rates(rates(net, *ENDS, seed=0), [1.0, 1.0], 0.01)


def test_too_few_transitions_are_reported():
    with pytest.warns(TooFewEvents, match="Too few transitions to estimate `up` at k4 = 8,"):
        found = rates(SCHLOGL, *SETS, seed=0, sweep={"k4": [3.5, 8]}, budget=5e8, rtol=0.1)
    assert np.isfinite(found.rates[0]).all()
    assert np.isnan([found.up[1], found.up_standard_error[1], found.down[1]]).all()
    assert "too few transitions" in repr(found)


def test_the_quick_direction_is_timed_when_there_is_no_way_back():
    starts, sweep = [{"A": 1}, {"A": 0, "B": 1}], {"up": [0.0, 2.0], "down": [0.0, 0.5]}
    with pytest.warns(TooFewEvents, match="came to rest.*no way back"):
        found = rates(FLIP, *ENDS, seed=0, sweep=sweep, initial=starts)
    expected = np.stack(np.meshgrid(*sweep.values(), indexing="ij"), -1)
    np.testing.assert_array_equal(np.isnan(found.rates), expected == 0)
    assert not (np.abs(found.rates - expected) > SIGMAS * found.standard_errors).any()
    assert found.from_start[1, 0, 0]
    assert not found.from_start[1, 1].any()


def test_under_jit_and_vmap():
    def up(value):
        return rates(FLIP, *ENDS, seed=0, params={"up": value}, rtol=0.05).up

    values = np.array([1.0, 3.0])
    np.testing.assert_allclose(jax.jit(jax.vmap(up))(values), [up(value) for value in values])


@pytest.mark.parametrize(
    ("net", "sets", "options", "message"),
    [
        (FLIP, ("A > 0", "B >= 0"), {}, "both hold"),
        (FLIP, ("A + 1", "B > 0"), {}, "not a condition"),
        (FLIP, ("A > 0", "b > 0"), {}, "high=: 'b'.*Did you mean 'B'"),
        (FLIP, ENDS, {"seed": None}, "needs a seed"),
        (FLIP, ENDS, {"rtol": 0}, "rtol"),
        (FLIP, ENDS, {"budget": np.nan}, "budget"),
        (FLIP, ENDS, {"n": 3}, "32 or more"),
        (FLIP, ENDS, {"method": js.ODE()}, "random methods"),
        (FLIP, ENDS, {"params": {"up": js.Steps({0: 1, 5: 2})}}, "the input 'up'"),
        (js.Network("A <-> B @ t, 1"), ENDS, {}, "reads t"),
    ],
)
def test_refusals(net, sets, options, message):
    with pytest.raises(js.ModelError, match=message):
        rates(net, *sets, **({"seed": 0} | options))


def test_a_failing_chain_is_explained():
    with pytest.raises(js.SimulationError, match=r"propensity of .* is -1.* at down = -1"):
        rates(FLIP, *ENDS, seed=0, sweep={"down": [1.0, -1.0]})


@pytest.mark.slow
def test_events_and_delays_go_on_across_crossings():
    # B turns into A on the next multiple of 1, and A into B after a wait and a delay of 2.
    reset = js.Event(every=1, set={"A": "A + B", "B": 0})
    net = js.Network("A -> B @ k after 2", {"k": 3.0}, {"A": 1}, events=[reset])
    down = 1 / (1 - np.exp(-3)) - 1 / 3
    assert_rates(rates(net, *ENDS, seed=0), [1 / (2 + 1 / 3), 1 / down], 0.01)
    with pytest.warns(TooFewEvents, match="`up`"):  # nothing but events, for ever
        assert np.isnan(rates(net, *ENDS, seed=0, params={"k": 0}, budget=1e8).up)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"method": js.Hybrid()}, {"method": js.Rejection()}, {"engine": "vmap"}], ids=str
)
def test_other_methods_and_engines(options):
    assert_rates(rates(FLIP, *ENDS, seed=0, rtol=0.03, **options), [2.0, 0.5], 0.03)


def test_a_hidden_variable_that_outlasts_the_run_gives_no_rate():
    net = js.Network("A -> B @ 0.1 + 10*E\nB -> A @ 1\nF <-> E @ 1e-9, 1e-9", initial={"A": 1})
    starts = [{"E": 1, "F": 0}, {"E": 0, "F": 1}]
    with pytest.warns(js.switching.TooFewEvents, match="no one value"):
        found = js.switching.rates(net, "A == 1", "B == 1", seed=0, initial=starts, budget=1e8)
    assert np.isnan(found.rates).all()
