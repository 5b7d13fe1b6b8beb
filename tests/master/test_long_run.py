import numpy as np
import pytest
from scipy import integrate, stats

import jaxsim as js

stationary, first_passage = js.master.stationary, js.master.first_passage
TWO_BASINS = js.Network("0 -> X ; where(X < 60, 10, 200)\nX -> 0 @ 1")


def test_schlogl_reference():
    net, sweep = js.models.schlogl(X=5), {"k4": [2, 3.5, 5]}
    found = stationary(net, sweep=sweep)
    np.testing.assert_allclose(found.mean("X"), [85.484563, 40.202082, 4.6763689], rtol=2e-8)
    np.testing.assert_allclose(found.var("X"), [121.104877, 840.669551, 6.7417918], rtol=2e-8)
    passage = first_passage(net, "X >= 80", [1.0], bounds={"X": (0, 79)}, sweep=sweep)
    np.testing.assert_allclose(passage.mean, [1.9247068, 28.819036, 5.1493391e6], rtol=3e-8)


def test_telegraph_is_poisson_beta():
    pmf = stationary(js.models.telegraph(k_on=2.0, k_off=3.0)).pmf("M")
    counts = np.arange(len(pmf))
    exact, _ = integrate.quad_vec(
        lambda x: stats.poisson.pmf(counts, 30 * x) * stats.beta.pdf(x, 2, 3), 0, 1, epsrel=1e-12
    )
    assert np.abs(pmf - exact).sum() < 1e-8


def test_gene_expression_reference():
    found = stationary(js.models.gene_expression())
    np.testing.assert_allclose([found.mean("P"), found.var("P")], [400, 3600], rtol=1e-8)


def test_a_conserved_total_is_binomial():
    pmf = stationary(js.Network("A <-> B @ 3e8, 1e8", initial={"A": 50})).pmf("B")
    np.testing.assert_allclose(pmf, stats.binom(50, 0.75).pmf(range(51)), rtol=1e-9)


def test_a_far_basin_is_found():
    assert stationary(TWO_BASINS).mean("X") == pytest.approx(199.9933, abs=5e-5)
    with pytest.raises(js.SimulationError, match="above X = 55"):
        stationary(TWO_BASINS, bounds={"X": (0, 55)})
    inside = stationary(TWO_BASINS, bounds={"X": (0, 55)}, boundary="reflecting")
    assert inside.mean("X") == pytest.approx(10)


def test_a_far_basin_counts_in_a_mean_passage_time():
    """From 1 to 0 it is sum(weights of 1 and up) / (weight of 0 * its birth rate)."""
    weights = np.cumprod(np.where(np.arange(500) < 60, 10, 200) / np.arange(1, 501))
    passage = first_passage(TWO_BASINS, "X <= 0", [0.0], initial={"X": 1})
    assert passage.mean == pytest.approx(weights.sum() / 10, rel=1e-7)


def test_the_error_shows_a_cut_tail():
    found = stationary(js.models.birth_death(), 0.5, {"X": (0, 22)})
    true = 2 * stats.poisson(10).sf(22)
    assert true <= found.error <= 30 * true


def test_closed_classes():
    fork = js.Network("A -> B @ 1\nA -> C @ 3\nB -> B + X @ 8\nX -> 0 @ 1", initial={"A": 1})
    found = stationary(fork)
    np.testing.assert_allclose([found.mean("B"), found.mean("X")], [0.25, 2], rtol=1e-8)
    logistic = js.Network("X -> 2 X @ 2\n2 X -> X @ 0.01\nX -> 0 @ 1", initial={"X": 10})
    assert stationary(logistic).pmf("X")[0] == pytest.approx(1, abs=1e-8)
    left = stationary(js.models.sir(beta=0.3, S=10)).pmf("S")
    np.testing.assert_allclose(left[[10, 0]], [0.25, 0.37501122], rtol=2e-8)


def test_extinction_far_below_the_peak():
    net = js.Network("X -> 2 X @ 2\n2 X -> X @ c\nX -> 0 @ 1", {"c": 1e-3}, {"X": 1000})
    assert stationary(net).pmf("X")[0] == pytest.approx(1, abs=1e-8)
    with pytest.raises(js.SimulationError, match="below X = 600"):
        stationary(net, bounds={"X": (600, 1400)})
    with pytest.raises(js.SimulationError, match="too rare for floating point"):
        stationary(net, params={"c": 2e-4})


def test_a_tail_keeps_its_relative_accuracy():
    pmf = stationary(js.models.birth_death(), bounds={"X": (0, 2000)}).pmf("X")
    np.testing.assert_allclose(pmf[:200], stats.poisson(10).pmf(range(200)), rtol=1e-11)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (js.Network("0 -> X @ 1"), "goes on for ever"),
        (js.Network("0 -> X @ 2\nX -> 0 ; 1"), "may be no stationary"),
        (js.Network("X -> 2 X @ 2\nX -> 0 @ 1", initial={"X": 1}), "may be no stationary"),
        (js.Network("0 <-> X @ 1 + sin(t), 1"), "depend on time"),
        (js.Network("0 <-> X @ 1, 1", events=js.Event(every=1, set={"X": 0})), "has events"),
    ],
)
def test_there_is_none(net, message):
    with pytest.raises(js.ModelError, match=message):
        stationary(net, max_states=20_000)


def test_a_passage_that_may_never_happen():
    passage = first_passage(
        js.Network("A -> B @ 1\nA -> C @ 1", initial={"A": 1}), "B >= 1", [0.0, 1.0]
    )
    np.testing.assert_allclose(passage.cdf, [0, -np.expm1(-2) / 2], atol=1e-9)
    assert passage.mean == np.inf


def test_a_passage_with_other_species_unbounded():
    net = js.Network("0 -> X @ 2\n0 -> Y @ 20")
    passage = first_passage(net, "X >= 3", [0.5, 2.0])
    np.testing.assert_allclose(passage.cdf, stats.gamma(3, scale=0.5).cdf([0.5, 2.0]), atol=1e-8)
    assert passage.mean == pytest.approx(1.5, rel=1e-7)
    assert first_passage(js.models.birth_death(), "X <= 0", [1.0]).mean == 0


def test_a_passage_under_an_input_has_no_mean():
    net = js.Network("0 -> X @ k", {"k": js.Steps({0: 1.0, 1: 3.0})})
    passage = first_passage(net, "X >= 1", [2.0], method="dense")
    assert passage.probability == pytest.approx(-np.expm1(-4))
    with pytest.raises(js.ModelError, match="depend on time"):
        _ = passage.mean
    with pytest.raises(js.ModelError, match="changes with time"):
        first_passage(net, "X >= t", [2.0])


def test_a_linear_network_need_not_climb_from_its_start():
    found = stationary(js.Network("0 <-> X @ 1e7, 1"))
    np.testing.assert_allclose([found.mean("X"), found.var("X")], 1e7, rtol=1e-6)


def test_a_mean_wait_far_beyond_the_first_bounds():
    queue, below = js.Network("0 <-> X @ 10, 1"), np.arange(90)
    exact = (stats.poisson.cdf(below, 10) / stats.poisson.pmf(below, 10)).sum() / 10
    assert js.master.first_passage(queue, "X >= 90", 1.0).mean == pytest.approx(exact)
    assert js.master.first_passage(queue, "X < 0", 1.0).mean == np.inf


def test_a_tally_does_not_change_a_mean_wait():
    plain, counted = (js.Network(f"0 -> X @ 10\nX -> {sink} @ 1") for sink in ("0", "D"))
    means = [js.master.first_passage(net, "X >= 20", 1.0).mean for net in (plain, counted)]
    assert means[1] == pytest.approx(means[0])


@pytest.mark.parametrize("beside", ["A -> 0 @ 0", "A -> B @ 1\nA -> C @ 1", "2 A -> 0 @ 1"])
def test_a_far_basin_is_found_beside_reactions_that_stop(beside):
    text = "0 -> X ; 20 + 2000*hill(X, 200, 6)\nX -> 0 @ 1\n"
    x = np.arange(4000.0)
    logs = np.cumsum(np.log((20 + 2000 * x**6 / (200.0**6 + x**6)) / (x + 1)))
    exact = np.average(x + 1, weights=np.exp(logs - logs.max()))
    law = js.master.stationary(js.Network(text + beside, initial={"A": 2}))
    np.testing.assert_allclose(law.mean("X"), exact, rtol=1e-8)


def test_hosts_and_vectors_die_out_together():
    text = "S + V -> I + V @ 3/320\nU + I -> V + I @ 3/320\nI -> S @ 1\nV -> U @ 1"
    law = js.master.stationary(js.Network(text, initial={"S": 107, "I": 213, "U": 107, "V": 213}))
    assert law.mean("I") < 1e-9


def test_a_count_that_runs_away_past_a_barrier_has_no_law():
    inhibited = js.Network("0 -> X @ 100\nX -> 0 ; 400*X/(20 + X + X^2/50)")
    with pytest.raises(js.ModelError, match="no stationary"):
        js.master.stationary(inhibited, max_states=50_000)


def test_bounds_short_of_a_rare_target_leave_the_mean_unknown():
    net = js.Network("0 -> X @ 10\nX -> 0 @ 1")
    passage = js.master.first_passage(net, "X >= 55", [1.0], bounds={"X": (0, 50)})
    with pytest.raises(js.ModelError, match="Widen bounds"):
        _ = passage.mean
