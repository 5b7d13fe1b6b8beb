import numpy as np
import pytest
from expectations import SIGMAS, assert_mean, assert_moments, assert_poisson

import jaxsim as js

DIMER_DECAY = js.Network(
    "S1 -> 0 @ 1\n2 S1 -> S2 @ 0.001\nS2 -> 2 S1 @ 0.5\nS2 -> S3 @ 0.04", initial={"S1": 100_000}
)
TELEGRAPH = js.Network(
    "Off <-> On @ 0.5, 0.5\nOn -> On + P @ 2e5\nP -> 0 @ 1", initial={"On": 1, "P": 100_000}
)


def assert_close(run, name, mean, std, reference=None):
    """Within 2%, beyond what sampling explains."""
    for of, exact, got in (("mean", mean, run.mean(name)), ("std", std, run.std(name))):
        errors = [result.standard_error(name, of) for result in (run, reference) if result]
        assert (np.abs(got - exact) <= 0.02 * exact + SIGMAS * np.hypot.reduce(errors)).all()


def test_leaps_never_overdraw():
    net = js.Network("A -> B @ 1\n2 C -> D @ 5", initial={"A": 5, "C": 7})
    run = js.simulate(net, np.arange(8), n=10_000, seed=0, method=js.TauLeap(dt=1))
    assert run["A"].min() == 0
    assert run["C"].min() == 1
    assert (run["A"] + run["B"] == 5).all()
    assert (run["C"] + 2 * run["D"] == 7).all()


def test_leaps_keep_the_stationary_variance():
    net = js.models.birth_death(k=1e4, X=1e4)
    run = js.statistics(net, [20.0], n=200_000, seed=0, method=js.TauLeap())
    assert run.fano("X")[0] == pytest.approx(1, abs=0.03)
    assert run.mean("X")[0] == pytest.approx(1e4, abs=SIGMAS * run.standard_error("X")[0])


@pytest.mark.parametrize("method", [js.TauLeap(), js.Hybrid(), js.Hybrid(["A"])], ids=repr)
def test_a_species_that_is_read_but_not_consumed_limits_the_step(method):
    run = js.simulate(js.Network("0 -> A @ 100\n0 -> B ; A"), [10.0], n=2000, seed=0, method=method)
    assert_mean(run["B"], 5000)


def test_langevin_jumps_where_noise_would_cross_zero():
    net = js.Network("0 -> X @ 0.1\nX -> 0 @ 1\nA <-> B @ 1, 0.1", initial={"A": 150})
    run = js.simulate(net, 10.0, n=10_000, seed=0, method=js.Langevin(0.01))
    assert run["X"].dtype == np.float64
    assert_poisson(run["X"][:, -1], 0.1)
    assert min(run["X"].min(), run["A"].min(), run["B"].min()) >= 0
    np.testing.assert_allclose(run["A"] + run["B"], 150, rtol=1e-11)
    assert (run["A"] % 1 != 0).any()
    assert_close(run, "A", *_isomerisation(run.times))


def _isomerisation(times):
    p = (0.1 + np.exp(-1.1 * times)) / 1.1
    return 150 * p, np.sqrt(150 * p * (1 - p))


@pytest.mark.parametrize("mean", [1e-6, 30, 1e9])
def test_leaps_of_any_size(mean):
    net = js.models.birth_death(k=mean, gamma=0)
    n = 20_000_000 if mean < 1 else 100_000
    stats = js.statistics(net, [1.0], n=n, seed=0, method=js.TauLeap(dt=1))
    assert abs(stats.mean("X")[0] - mean) < SIGMAS * np.sqrt(mean / n)
    assert abs(stats.var("X")[0] - mean) < SIGMAS * np.sqrt((mean + 2 * mean**2) / n)


@pytest.mark.parametrize("method", [js.TauLeap(dt=0.7), js.Langevin(0.7)], ids=repr)
def test_a_step_is_cut_to_land_on_a_saved_time(method):
    net = js.models.birth_death(k=1e4, gamma=0, X=1000)
    run = js.simulate(net, [0.25, 1.0, 1.01], n=5000, seed=0, method=method)
    for column, time in enumerate(run.times):
        assert_poisson(run["X"][:, column] - 1000, 1e4 * time)


def test_the_naive_scheme_is_binomial_and_checks_its_step():
    net = js.models.birth_death(k=5, gamma=0)
    run = js.simulate(net, [2.0], n=20_000, seed=0, method=js.FixedStep(0.1))
    assert_moments(run["X"], 10, 5)
    with pytest.raises(js.SimulationError, match=r"above 1.*smaller dt"):
        js.simulate(net, 2.0, seed=0, method=js.FixedStep(0.1), params={"k": 60})


@pytest.mark.slow
def test_dimer_decay_against_the_exact_method():
    times = [1.0, 5.0, 15.0, 30.0]
    exact = js.statistics(DIMER_DECAY, times, n=2000, seed=1)
    leapt = js.statistics(DIMER_DECAY, times, n=8000, seed=0, method=js.TauLeap())
    for name in DIMER_DECAY.species:
        assert_close(leapt, name, exact.mean(name), exact.std(name), exact)


@pytest.mark.parametrize("method", [js.Hybrid(), js.Hybrid(["P"]), js.TauLeap()], ids=repr)
def test_a_telegraph_gene_with_many_proteins(method):
    run = js.statistics(TELEGRAPH, [12.0], n=20_000, seed=0, method=method)
    assert_close(run, "P", 1e5, np.sqrt(1e5 + 1e10 / 2))


def test_the_hazard_follows_the_flow():
    net = js.Network("0 -> P @ 1e4\nG -> 0 @ 1e-4*P", initial={"G": 1})
    run = js.simulate(net, [1.0, 2.0], n=100_000, seed=0, method=js.Hybrid(["P"]))
    np.testing.assert_allclose(run["P"], np.broadcast_to([1e4, 2e4], (run.n, 2)))
    for column, time in enumerate(run.times):
        assert_mean(run["G"][:, column], np.exp(-(time**2) / 2))


def test_hybrid_keeps_totals_as_species_change_sides():
    net = js.Network("A -> B @ 1\nB -> C @ 1", initial={"A": 20_000})
    run = js.simulate(net, 15.0, n=200, seed=0, method=js.Hybrid())
    np.testing.assert_allclose(run["A"] + run["B"] + run["C"], 20_000, rtol=1e-11)
    assert (run["B"][:, 10] % 1 != 0).all()
    assert (run["B"][:, -1] % 1 == 0).all()


@pytest.mark.parametrize("method", [js.TauLeap(), js.Langevin(0.01)], ids=repr)
def test_a_steep_feedback_against_the_exact_method(method):
    net = js.Network("0 -> X ; 4000*repress(X, 2000, 8)\nX -> 0 @ 1")
    exact = js.statistics(net, [0.5, 3.0], n=20_000, seed=1)
    run = js.statistics(net, [0.5, 3.0], n=20_000, seed=0, method=method)
    assert_close(run, "X", exact.mean("X"), exact.std("X"), exact)


@pytest.mark.parametrize("method", [js.TauLeap(), js.Hybrid(), js.Langevin(0.01)], ids=repr)
def test_a_blow_up_is_an_error(method):
    with pytest.raises(js.SimulationError, match=r"At t = .*X"):
        js.simulate(js.models.schlogl(k1=1, k2=0), 100.0, seed=0, method=method)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: js.TauLeap(epsilon=1.5), "epsilon"),
        (lambda: js.TauLeap(dt=0), "dt"),
        (lambda: js.Langevin(-1), "dt"),
        (lambda: js.FixedStep("0.1"), "dt"),
        (lambda: js.Hybrid(["p"]), "Did you mean 'P'"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(js.ModelError, match=message):
        js.simulate(TELEGRAPH, 1.0, seed=0, method=make())


def test_a_flow_ends_on_its_whole_total():
    net = js.Network("A -> B @ 1", initial={"A": 5000})
    passage = js.first_passage(net, "B >= 5000", 40.0, n=500, seed=0, method=js.Hybrid())
    assert_mean(passage.times, np.sum(1 / np.arange(1, 5001)))


def test_a_fractional_amount_can_be_divided():
    halving = js.Event(at=1, set={"P": "binomial(P, 0.5)"})
    net = js.Network("0 -> P @ 1000.5", initial={"P": 2000}, events=halving)
    run = js.simulate(net, [1.0], n=4000, seed=0, method=js.Hybrid())
    assert_moments(run["P"], 1500.25, 750)


@pytest.mark.parametrize("method", [js.TauLeap(), js.Hybrid()])
def test_a_rate_that_is_flat_above_a_capacity_holds_the_count_there(method):
    net = js.Network("0 -> X ; max(5000 - X, 0)\nX -> 0 @ 0.0002", initial={"X": 100})
    found = js.simulate(net, [100.0], n=200, seed=0, method=method)["X"]
    # The count falls short by a Poisson number of mean 1.
    assert abs(found.mean() - 4999) < SIGMAS / np.sqrt(200)


def test_leaps_follow_an_extreme_that_no_rate_reads():
    falling = js.Interpolated([0, 10], [2000.0, 0])
    net = js.Network("0 -> In @ k\n0 -> Out @ 1000", {"k": falling}, None, {"Q": "In - Out"})
    leaping, exact = (
        js.simulate(net, [10.0], n=200, seed=0, method=method, save="max(Q)").mean("max(Q)")
        for method in (js.TauLeap(), None)
    )
    assert leaping == pytest.approx(exact, js.TauLeap().epsilon)


@pytest.mark.parametrize("method", [js.TauLeap(), js.Hybrid()])
def test_leaps_do_not_span_the_periods_of_a_weak_wave(method):
    net = js.Network("0 -> X @ 1e5*(1 + 0.04*cos(2*pi*t))", initial={"X": 1e7})
    run = js.simulate(net, np.arange(1.0, 11), n=100, seed=0, method=method)
    assert run.mean("X")[-1] - 1e7 == pytest.approx(1e6, 0.1 * 0.04)
