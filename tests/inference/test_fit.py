"""Fits against exact maxima, synthetic truths and published data."""

import itertools

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from expectations import SIGMAS, assert_frequency, assert_mean
from scipy import stats

import jaxsim as js
from jaxsim.inference.fitting.loss import Budget

TRUTH = {"k_on": 0.8, "k_off": 1.5, "km": 25.0}
GENE = js.models.telegraph(**TRUTH)
# Alike in most tests, so that one gradient is compiled.
SHARED = {"free": ["k_on", "k_off", "km"], "bounds": {"M": (0, 79)}}


def cells(seed, count=1000):
    """The telegraph model's stationary law is a Poisson-Beta mixture."""
    random = np.random.default_rng(seed)
    return js.Snapshots({"M": random.poisson(25 * random.beta(0.8, 1.5, count))}, columns="M")


def poisson_beta(data, k_on, k_off, km):
    from scipy.special import betaln, gammaln, hyp1f1

    m = data.values[:, 0]
    logs = m * np.log(km) - gammaln(m + 1) + betaln(k_on + m, k_off) - betaln(k_on, k_off)
    return (logs + np.log(hyp1f1(k_on + m, k_on + k_off + m, -km))).sum()


@pytest.fixture(scope="module")
def best():
    return js.fit(js.models.telegraph(k_on=8.0, k_off=0.15, km=250.0), cells(0), **SHARED)


def test_maximum_and_errors_match_the_closed_form(best):
    point, steps = np.array(list(best.params.values())), 1e-3 * np.diag(list(best.params.values()))

    def at(shift):
        return poisson_beta(cells(0), *(point + shift))

    slope = np.array([at(a) - at(-a) for a in steps]) / 2e-3
    bends = np.array(
        [[at(a + b) - at(a - b) - at(b - a) + at(-a - b) for a in steps] for b in steps]
    )
    covariance = np.linalg.inv(-bends / 4e-6)
    assert best.converged and slope @ covariance @ slope < 1e-5
    assert best.log_likelihood == pytest.approx(at(0), abs=1e-5)
    errors = list(best.standard_errors.values())
    np.testing.assert_allclose(errors, point * np.diag(covariance) ** 0.5, 1e-3)
    assert (best.aic, best.bic) == pytest.approx(3 * np.array([2, np.log(1000)]) - 2 * at(0))
    assert best.network.params == best.params | {"gm": 1.0}


def test_any_optimiser_and_several_starts(best):
    by_adam = js.fit(GENE, cells(0), optimizer=optax.adam(0.05, b1=0.7), **SHARED)
    assert by_adam.converged and by_adam.params == pytest.approx(best.params, 1e-3)
    several = js.fit(GENE, cells(0), starts=2, **SHARED)
    assert several.starts == pytest.approx([best.log_likelihood] * 2, abs=1e-3)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not js.fit(
            GENE, cells(0), optimizer=optax.sgd(1e-9), max_steps=2, **SHARED
        ).converged


def test_a_limit_holds_its_value(best):
    held = js.fit(GENE, cells(0), limits={"km": (1, 20), "k_on": (None, 5)}, **SHARED)
    assert held.converged and held.params["km"] == 20 and held.at_limits == ("km",)
    for name, factor in itertools.product(["k_on", "k_off"], [0.999, 1.001]):
        moved = held.params | {name: held.params[name] * factor}
        assert poisson_beta(cells(0), **moved) < held.log_likelihood < best.log_likelihood


def test_bursts_that_are_not_in_the_data_get_no_small_errors():
    steady = js.Snapshots({"M": np.random.default_rng(0).poisson(10, 2000)}, columns="M")
    with pytest.warns(RuntimeWarning, match="cannot tell k_on, k_off, km apart"):
        found = js.fit(GENE, steady, **SHARED)
    assert set(found.standard_errors.values()) == {np.inf}


def test_rates_that_only_enter_as_a_product_are_named():
    net = js.Network("0 <-> A @ a*b, 1\n0 <-> B @ c, 1", {"a": 1.0, "b": 3.0, "c": 1.0, "idle": 1})
    counts = np.random.default_rng(0).poisson([4, 2], (5000, 2))
    data = js.Snapshots(pd.DataFrame(counts, columns=["A", "B"]), columns=["A", "B"])
    with pytest.warns(RuntimeWarning, match="cannot tell a, b apart|do not determine idle"):
        found = js.fit(net, data, ["a", "b", "c", "idle"], bounds={"A": (0, 25), "B": (0, 20)})
    assert found.confounded == (("a", "b"), ("idle",)) and "a, b" in repr(found)
    assert found.params["a"] * found.params["b"] == pytest.approx(counts[:, 0].mean(), 1e-5)
    error = pytest.approx((counts[:, 1].mean() / 5000) ** 0.5, 1e-3)
    assert found.standard_errors == {"a": np.inf, "b": np.inf, "c": error, "idle": np.inf}


def test_a_budget_ends_a_descent_once_doubling_the_work_gains_little():
    budget, works = Budget(1e12, 1e6, 100.0), 1e6 * 2.1 ** np.arange(1, 20)
    taken = []
    for work in filter(budget.allows, works):
        budget.note(work, 1e8 / work)
        taken.append(1e8 / work)
    assert budget.is_spent and taken[-3] - taken[-2] > 0.05 > taken[-2] - taken[-1]


def test_saving_plotting_and_the_bar(best, tmp_path, capsys):
    best.save(tmp_path / "fit.nc")
    again = js.open(tmp_path / "fit.nc")
    assert repr(again) == repr(best) == repr(jax.tree.map(lambda leaf: leaf, best))
    assert again.to_pandas().loc["km", "high"] == best.intervals()["km"][1]
    counts, model = again.plot().lines[0].get_data()
    assert counts @ model == pytest.approx(cells(0).values.mean(), 0.03)
    plt.close("all")
    js.fit(GENE, cells(0), progress=True, **SHARED)
    assert "evaluations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": ["Km"]}, "Did you mean 'km'"),
        ({"free": []}, "free= takes"),
        ({"free": ["Off"]}, "whole count"),
        ({"limits": {"gm": (0, 1)}}, "not free"),
        ({"limits": {"km": (2, 1)}}, "lowest, highest"),
        ({"starts": 0}, "starts must be"),
        ({"optimizer": "adam"}, "one of optax's"),
        ({"bonds": {}}, "Did you mean 'bounds'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(js.ModelError, match=message):
        js.fit(GENE, cells(0), **SHARED | options)


@pytest.mark.slow
def test_data_that_the_start_rules_out_are_named():
    data = js.Snapshots({"t": [0, 0], "X": [0, 4]}, "t", "X")
    with pytest.raises(js.ModelError, match=r"row 1.*X = 4 at t = 0.*js.Stationary"):
        js.fit(js.models.birth_death(), data, "k")


@pytest.mark.slow
def test_intervals_cover_the_truth():
    fits = [js.fit(GENE, cells(seed), **SHARED) for seed in range(1, 61)]
    for name, truth in TRUTH.items():
        values, errors = np.array([(f.params[name], f.standard_errors[name]) for f in fits]).T
        assert_mean((np.log(values / truth) * values / errors) ** 2, 1.0)
        ends = np.array([found.intervals()[name] for found in fits])
        assert_frequency((ends[:, 0] < truth) & (truth < ends[:, 1]), 0.95)


@pytest.mark.slow
def test_errors_allow_for_cells_that_are_not_gaussian():
    """For Poisson cells, the Gaussian fit solves mean(x^2) = k^2 + k, whose variance is known."""
    counts = np.random.default_rng(0).poisson(0.5, 20_000)
    found = js.fit(
        js.models.birth_death(), js.Snapshots({"X": counts}, columns="X"), "k", "moments"
    )
    error = (counts**2).std() / (2 * found.params["k"] + 1) / 20_000**0.5
    assert found.standard_errors["k"] == pytest.approx(error, 1e-3)


@pytest.mark.slow
def test_an_input_and_a_pytree_are_fitted_as_by_linear_regression():
    def drift(x, p, t):
        return 9 + p["w"]["slope"] * t + p["w"]["bend"][0] * t**2

    start = {"u": js.Steps({0: 1.0, 1: 1.0}), "w": {"bend": np.zeros(1), "slope": 0.5}}
    net = js.Network(["0 -> X @ u", js.Reaction("0 -> X", propensity=drift)], start)
    t = np.linspace(0.1, 2, 20)
    design = np.stack([np.minimum(t, 1), np.maximum(t - 1, 0), t**3 / 3, t**2 / 2], 1)
    x = design @ [3, 8, 1, -2] + np.random.default_rng(0).normal(0, 0.01, 20)
    course = js.TimeCourse({"t": t, "X": 9 * t + x}, "t", "X", js.Normal(0.01))
    found = js.fit(net, course, ["u", "w"], "ode")
    assert found.free == ("u[0]", "u[1]", "w[0]", "w[1]")
    errors = 0.01 * np.diag(np.linalg.inv(design.T @ design)) ** 0.5
    np.testing.assert_allclose(list(found.standard_errors.values()), errors, 1e-2)
    for params in (found.params, found.network.params):
        fitted = np.r_[params["u"].values, params["w"]["bend"], params["w"]["slope"]]
        assert np.abs((fitted - np.linalg.lstsq(design, x)[0]) / errors).max() < 0.05


@pytest.mark.slow
def test_fit_by_particles():
    counts = np.random.default_rng(0).poisson(10 * (1 - np.exp(-1)), 30)
    data = js.Snapshots({"t": np.ones(30), "X": counts}, "t", "X")
    found = js.fit(js.models.birth_death(k=100.0), data, "k", "particles", particles=1000)
    exact, error = np.array([counts.mean(), (counts.mean() / 30) ** 0.5]) / (1 - np.exp(-1))
    assert found.converged and found.params["k"] == pytest.approx(exact, abs=error / 4)
    assert found.standard_errors["k"] == pytest.approx(error, 0.15)


@pytest.mark.slow
def test_inside_numpyro():
    numpyro = pytest.importorskip("numpyro")
    net, counts = js.models.birth_death(), np.array([3, 8, 5, 7, 6])
    data = js.Snapshots({"t": np.ones(5), "X": counts}, "t", "X")

    def model():
        k = numpyro.sample("k", numpyro.distributions.Gamma(2.0, 0.2))
        numpyro.factor("cells", js.log_likelihood(net, data, {"k": k}, bounds={"X": (0, 63)}))

    sampler = numpyro.infer.NUTS(model)
    chain = numpyro.infer.MCMC(sampler, num_warmup=200, num_samples=1000, progress_bar=False)
    chain.run(jax.random.key(0))
    draws = np.asarray(chain.get_samples()["k"])
    exact = stats.gamma(2 + counts.sum(), scale=1 / (0.2 + 5 * (1 - np.exp(-1))))
    effective = numpyro.diagnostics.effective_sample_size(draws[None])
    assert abs(draws.mean() - exact.mean()) < SIGMAS * exact.std() / effective**0.5
    assert abs(draws.std() / exact.std() - 1) < SIGMAS / (2 * effective) ** 0.5


def dusp1(data, time="time_min", **where):
    return js.Snapshots(data / "measurements/dusp1_smfish.csv", time, {"M": "rna_nuc"}, where=where)


@pytest.mark.slow
def test_dusp1_at_time_zero_from_ten_times_off(data):
    untreated = dusp1(data, time_min=0)
    for a, b, c in itertools.product([0.1, 10], repeat=3):
        start = {"k_on": 1.24837 * a, "k_off": 15.4764 * b, "km": 218.160 * c}
        found = js.fit(GENE, untreated, start, initial=js.Stationary())
        assert found.converged and found.log_likelihood == pytest.approx(-3002.33146, abs=1e-4)
        assert "barely tell k_off and km apart" in repr(found)


@pytest.mark.slow
def test_influenza_from_ten_times_off(data):
    path = data / "measurements/influenza_boarding_school_1978.csv"
    flu = js.TimeCourse(path, "day", {"I": "in_bed"}, js.Normal("sd"))
    lines = "S + I -> 2 I @ beta/763\nI -> R @ gamma"
    for a, b in itertools.product([0.1, 10], repeat=2):
        sir = js.Network(lines, {"beta": 1.67 * a, "gamma": 0.44 * b}, {"S": 762, "I": 1})
        found = js.fit(sir, flu, ["beta", "gamma", "sd"], via="ode")
        assert [round(found.params[name], 2) for name in sir.params] == [1.67, 0.44]


@pytest.mark.slow
def test_dusp1_induction_predicts_the_other_replicate(data):
    lines = "Off <-> On @ k_on*(1 + a*t*exp(-r*t)), k_off\nOn -> On + M @ km\nM -> 0 @ gm"
    start = {"k_on": 0.01, "k_off": 0.3, "km": 5.0, "gm": 0.01, "a": 0.5, "r": 0.03}
    gene, rest = js.Network(lines, start, {"Off": 1}), js.Stationary()
    found = js.fit(gene, dusp1(data, replicate=1), list(start), initial=rest)
    held_out = dusp1(data, replicate=2)
    score = js.log_likelihood(found.network, held_out, bounds=found.bounds, initial=rest, tol=1e-5)
    # No constant model can beat the held-out counts' own histogram, nor a Poisson law at each time.
    counts, times = held_out.values[:, 0].astype(int), held_out.times
    histogram = np.log(np.bincount(counts)[counts] / len(counts)).sum()
    means = pd.Series(counts).groupby(times).transform("mean")
    assert found.converged and score > max(histogram, stats.poisson.logpmf(counts, means).sum())


def test_first_bounds_too_tight_for_a_scaled_observable():
    net = js.Network("0 <-> X @ k, 1", {"k": 50.0}, observables={"y": "0.1*X"})
    seen = np.random.default_rng(0).poisson(0.1 * np.random.default_rng(1).poisson(200, 100))
    found = js.fit(net, js.Snapshots({"y": seen}, columns="y", noise=js.Poisson()), "k")
    assert abs(found.params["k"] - 200) <= SIGMAS * np.sqrt(22 / 100) / 0.1


def test_a_rate_that_starts_at_zero_stays_a_rate():
    net = js.Network("0 -> X @ b\nX -> 0 @ 1", {"b": 0.0}, {"X": 10})
    course = js.TimeCourse({"t": [1, 2, 3], "X": [2, 0, 0]}, "t", "X", noise=js.Normal(1.0))
    assert js.fit(net, course, "b", via="ode").params["b"] == 0


def test_a_threshold_on_a_count_is_refused():
    net = js.Network("0 -> X ; where(X < K, k, 1)\nX -> 0 @ 1", {"k": 20, "K": 8.5})
    with pytest.raises(js.ModelError, match="'K' is a threshold"):
        js.fit(net, js.Snapshots({"X": [9, 12]}, columns="X"), ["k", "K"])


def test_a_value_that_starts_at_zero_gets_its_error():
    net = js.Network("X -> 0 @ 1", {"c": 0.0}, {"X": 1}, observables={"y": "X + c"})
    times = np.arange(1.0, 26)
    seen = np.exp(-times) + 3000 + np.random.default_rng(0).normal(0, 400, 25)
    course = js.TimeCourse({"t": times, "y": seen}, "t", "y", noise=js.Normal(400.0))
    found = js.fit(net, course, "c", via="ode")
    assert found.params["c"] == pytest.approx(np.mean(seen - np.exp(-times)), abs=0.1)
    assert found.standard_errors["c"] == pytest.approx(400 / 5, rel=1e-3)


def test_normal_noise_cannot_shrink_onto_whole_numbers():
    seen = js.Snapshots(
        {"X": np.random.default_rng(0).poisson(20, 200)}, columns="X", noise=js.Normal("s")
    )
    with pytest.raises(js.ModelError, match="without limit as 's' falls"):
        js.fit(js.Network("0 <-> X @ k, 1", {"k": 15}), seen, ["k", "s"])


@pytest.mark.parametrize(
    ("level", "start", "limits"), [(150, 1.0, (-1000, 1000)), (1, 0.0, (None, None))]
)
def test_errors_do_not_depend_on_the_size_of_a_signed_start(level, start, limits):
    net = js.Network("0 -> X @ k", {"k": 50, "b": start}, observables={"Y": "X + b"})
    t = np.linspace(0, 15, 31)
    course = js.TimeCourse({"t": t, "Y": 100 * t + level}, "t", "Y", js.Normal(40))
    found = js.fit(net, course, ["k", "b"], "ode", limits={"b": limits})
    design = np.column_stack([t, np.ones(31)]) / 40
    np.testing.assert_allclose(found.covariance, np.linalg.inv(design.T @ design), rtol=1e-3)


def test_signed_values_that_only_act_as_a_sum_are_named():
    net = js.Network("0 -> X @ 1", {"a": 0, "b": 0}, observables={"Y": "X + a + b"})
    course = js.TimeCourse({"t": [1, 2, 3], "Y": [9, 2, 4]}, "t", "Y", js.Normal(40))
    with pytest.warns(RuntimeWarning):
        assert set(js.fit(net, course, ["a", "b"], "ode").unidentifiable) == {"a", "b"}


@pytest.mark.parametrize(("start", "rate"), [(0.0, 1e-3), (0.0, 1e-7), (1.0, 1e-5)])
def test_a_start_many_decades_too_fast(start, rate):
    t = np.linspace(0, 2 / rate, 21)
    course = js.TimeCourse({"t": t, "X": 100 * np.exp(-rate * t)}, "t", "X", js.Normal(3))
    found = js.fit(js.Network("X -> 0 @ g", {"g": start}, {"X": 80}), course, ["g", "X"], "ode")
    assert found.params == pytest.approx({"g": rate, "X": 100}, 1e-4)


@pytest.mark.slow
def test_a_very_sharp_value_leaves_the_others_their_errors():
    since = np.linspace(0.05, 1, 20)
    y = 1000 * np.maximum(since - 0.37, 0) + np.random.default_rng(0).normal(0, 3, 20)
    net = js.Network("0 -> X @ 1000*(t > T)", {"T": 2020.36})
    course = js.TimeCourse({"t": 2020 + since, "X": y}, "t", "X", js.Normal("sd"), t0=2020)
    found = js.fit(net, course, ["T", "sd"], "ode")
    assert found.standard_errors["sd"] == pytest.approx(found.params["sd"] / np.sqrt(40), 1e-3)


@pytest.mark.parametrize("limits", [(-1e6, 1e6), (-np.inf, np.inf)])
def test_a_tiny_start_of_the_wrong_sign(limits):
    net = js.Network("0 -> X @ k", {"k": 1e5, "b": 1e-6}, observables={"Y": "X + b"})
    course = js.TimeCourse({"t": [1, 2, 3], "Y": [-2e5, -1e5, 0]}, "t", "Y", js.Normal(1e4))
    found = js.fit(net, course, ["k", "b"], "ode", limits={"b": limits})
    assert found.params == pytest.approx({"k": 1e5, "b": -3e5}, 1e-3)


@pytest.mark.slow
def test_a_ridge_is_followed_to_its_end():
    net = js.Network("S -> P ; V*S/(K + S)", {"V": 8e-9, "K": 2e-6}, {"S": 1e-5})
    run = js.simulate(net, np.linspace(60, 3000, 25), method=js.ODE())
    course = js.TimeCourse({"t": run.times, "S": run["S"][0]}, "t", "S", js.Normal(1e-7))
    assert js.fit(net, course, {"V": 1, "K": 1e-3}, "ode").params == pytest.approx(
        net.params, 1e-3, 0
    )


@pytest.mark.slow
def test_particles_find_a_maximum_on_a_limit():
    t = np.repeat([0.5, 1.5, 3.0], 10)
    x = np.random.default_rng(0).poisson(5 * t)
    cells = js.Snapshots({"t": t, "X": x}, "t", "X")
    net = js.models.birth_death(k=5.0)
    found = js.fit(
        net, cells, ["k", "gamma"], "particles", limits={"gamma": (1, 10)}, particles=2000
    )
    exposure = -np.expm1(-t).sum()
    assert found.params["k"] == pytest.approx(x.sum() / exposure, abs=x.sum() ** 0.5 / exposure / 2)
    assert np.isnan(found.standard_errors["gamma"])
