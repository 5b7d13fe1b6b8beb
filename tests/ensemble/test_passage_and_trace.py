import numpy as np
import pytest
from expectations import assert_frequency, assert_mean
from scipy import stats

import jaxsim as js

FORK = js.Network("A -> B @ 1\nA -> C @ 1", initial={"A": 1})


@pytest.mark.parametrize("method", [js.Direct(), js.Rejection(), js.TauLeap()], ids=repr)
def test_schlogl_reference_times(method):
    net, sweep = js.models.schlogl(X=5), {"k4": [2.0, 3.5]}
    passage = js.first_passage(net, "X >= 80", 1e4, n=2000, seed=0, sweep=sweep, method=method)
    assert_mean(passage.times[0], 1.9247068)
    assert_mean(passage.times[1], 28.819036)
    assert (passage.state["X"] == 80).all()
    np.testing.assert_array_equal(passage.probability, 1)
    np.testing.assert_array_equal(passage.mean, passage.times.mean(-1))


def test_chains_that_never_arrive_are_not_averaged_in():
    passage = js.first_passage(FORK, "B >= 1", 1.0, n=50_000, seed=0)
    assert_frequency(np.isfinite(passage.times), 0.43233)
    for probability in (passage.probability, passage.cdf(1.0)):
        assert round(probability * passage.n) == np.isfinite(passage.times).sum()
    assert passage.mean == np.inf
    assert np.isnan(passage.cdf(2.0))
    np.testing.assert_array_equal(passage.state["B"], np.isfinite(passage.times))
    assert np.asarray(passage.state).shape == (50_000, 3)


def test_a_condition_may_hold_at_once_or_depend_on_time():
    assert (js.first_passage(FORK, "A == 1", 5.0, n=3, seed=0, t0=2).times == 2).all()
    times = js.first_passage(FORK, "t*A > 0.5", 5.0, n=20_000, seed=0).times
    assert_frequency(np.isfinite(times), np.exp(-1))
    np.testing.assert_allclose(times[np.isfinite(times)], 0.5, rtol=1e-14)


def test_a_failed_chain_is_neither_in_nor_out():
    net = js.models.birth_death()
    passage = js.first_passage(net, "X > 99", 50, n=5, seed=0, max_firings=9, on_failure="flag")
    assert np.isnan(passage.times).all()
    assert np.isnan(passage.probability)


@pytest.mark.parametrize(
    ("condition", "message"), [("b > 1", "mean 'B'"), ("B + 1", "not a condition")]
)
def test_bad_conditions(condition, message):
    with pytest.raises(js.ModelError, match=message):
        js.first_passage(FORK, condition, 1.0, seed=0)


@pytest.mark.parametrize("method", [js.Direct(), js.NextReaction()], ids=repr)
def test_a_trace_is_the_chain_that_simulate_saves(method):
    net = js.models.gene_expression()
    path = js.trace(net, 20.0, seed=4, method=method)
    run = js.simulate(net, 20.0, seed=4, method=method)
    assert len(path) == run.firings[0] + 1
    assert (path.times[0], path.reactions[0]) == (0, -1)
    np.testing.assert_array_equal(
        path["P"][np.searchsorted(path.times, run.times, "right") - 1], run["P"][0]
    )
    np.testing.assert_array_equal(
        np.diff([path["M"], path["P"]]), net.stoichiometry[:, path.reactions[1:]]
    )


def test_a_long_trace_weighs_by_time():
    path = js.trace(js.models.birth_death(X=10), 2e5, seed=0)
    assert len(path) > 3.9e6  # more than it first makes room for
    pmf = path.pmf("X")
    # A share of the time has a variance of at most 2 p (relaxation time)/(duration).
    exact = stats.poisson(10).pmf(np.arange(len(pmf)))
    assert (np.abs(pmf - exact) < 4.5 * np.sqrt(2 * exact / 2e5)).all()


def test_a_trace_lists_events_but_not_windows():
    net = js.Network("0 -> X @ 1 + sin(t)", events=js.Event(at=5, set={"X": 100}))
    path = js.trace(net, 30.0, seed=0)
    assert list(path.times[path.reactions == -1]) == [0, 5]
    assert (np.diff(path["X"])[path.reactions[1:] == 0] == 1).all()


def test_a_trace_has_limits():
    with pytest.raises(js.SimulationError, match="max_events"):
        js.trace(js.models.birth_death(), 100.0, seed=0, max_events=50)
    with pytest.raises(js.ModelError, match="exact method"):
        js.trace(FORK, 1.0, seed=0, method=js.TauLeap())


def test_a_trace_follows_steps_and_will_not_average_a_ramp():
    inputs = {"u": js.Steps({0: 0, 75: 1}), "v": js.Interpolated([0, 100], [0, 1])}
    net = js.Network("X -> 0 @ 1", inputs, observables={"stepped": "X + u", "ramp": "X + v"})
    path = js.trace(net, 100.0, seed=0)
    assert path.mean("stepped") == 0.25
    with pytest.raises(js.ModelError, match="between events"):
        path.mean("ramp")


def test_a_threshold_counts_though_an_event_resets_it():
    net = js.Network("0 -> X @ 1", events=js.Event(when="X >= 5", set={"X": 0}))
    passage = js.first_passage(net, "X >= 5", 100.0, n=2000, seed=0)
    assert_mean(passage.times, 5)
    assert (passage.state["X"] == 5).all()


def test_a_threshold_counts_if_one_event_crosses_it_and_another_resets_it():
    events = [js.Event(at=1, set={"X": "X + 10"}), js.Event(when="X >= 10", set={"X": 0})]
    found = js.first_passage(js.Network("X -> 0 @ 1", events=events), "X >= 10", 5.0, n=4, seed=0)
    assert (found.times == 1).all() and (found.state["X"] == 10).all()


def test_events_of_one_instant_pass_a_threshold_together():
    events = [js.Event(at=1, set={"X": 10}), js.Event(at=1, set={"X": 0})]
    found = js.first_passage(js.Network("X -> 0 @ 1", events=events), "X >= 10", 5.0, n=4, seed=0)
    assert found.probability == 0


def test_an_extreme_that_drifts_between_firings_is_refused():
    net = js.Network("0 -> X @ 1", observables={"c": "X/2^(t % 1)"})
    with pytest.raises(js.ModelError, match="changes with time between firings"):
        js.simulate(net, 1.0, seed=0, save="min(c)")


def test_a_threshold_that_moves_in_time_counts_though_an_event_resets_it():
    growth = {"V": "exp(0.1*(t - born))"}
    division = js.Event(when="V >= 2", set={"born": "t"})
    cell = js.Network("0 -> X @ 10", {"born": 0}, observables=growth, events=[division])
    passage = js.first_passage(cell, "V >= 2", 50.0, n=8, seed=0)
    np.testing.assert_allclose(passage.times, 10 * np.log(2))
