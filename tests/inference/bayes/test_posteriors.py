"""Posteriors against those that conjugacy or a grid gives exactly."""

import numpy as np
import pytest
from expectations import SIGMAS
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import jaxsim as js
from jaxsim.inference.bayes.priors import Priors

pytestmark = pytest.mark.filterwarnings(
    "error::jaxsim.metropolis.MixingWarning", "error::RuntimeWarning"
)
NET = js.models.birth_death()
COUNTS = np.random.default_rng(0).poisson(30, 50)
CELLS = js.Snapshots({"t": [20] * 50, "X": COUNTS}, time="t", columns="X")
WIDE = {"k": js.LogUniform(0.1, 100)}
GAMMA = stats.gamma(COUNTS.sum(), scale=1 / 50)  # Poisson counts under a prior of 1 / k

BIRTHS = js.Network("0 -> X @ k", params={"k": 1.0})
TIMES, PATH = np.arange(1.0, 7), [1, 4, 4, 7, 8, 11]
COURSE = js.TimeCourse({"t": TIMES, "X": PATH}, time="t", columns="X")


def assert_law(found, name, law):
    """The mean, and the share of draws in each tail and half."""
    draws, ess = np.ravel(found[name]), found.ess[found.names.index(name)]
    assert ess > 200
    assert abs(draws.mean() - law.mean()) < SIGMAS * law.std() / np.sqrt(ess)
    for share in (0.1, 0.5, 0.9):
        error = np.sqrt(share * (1 - share) / ess)
        assert abs(np.mean(draws < law.ppf(share)) - share) < SIGMAS * error


@pytest.fixture(scope="module")
def exact():
    return js.posterior(NET, CELLS, WIDE, seed=0)


def test_poisson_counts_give_a_gamma_law(exact):
    assert exact.samples.shape == (4, 600, 1)
    assert_law(exact, "k", GAMMA)
    assert exact.network.params["k"] == exact.params["k"]


@pytest.mark.slow
def test_particle_marginal_chains_under_a_prior_that_cuts_the_likelihood():
    found = js.posterior(BIRTHS, COURSE, {"k": js.Uniform(0, 2)}, "particles", seed=0, steps=400)
    grid = np.linspace(0, 2, 2001)
    cut = stats.rv_histogram((np.diff(stats.gamma(12, scale=1 / 6).cdf(grid)), grid), density=False)
    assert found.samples.max() <= 2
    assert_law(found, "k", cut)


@pytest.mark.slow
def test_parameters_that_only_act_as_a_ratio_fill_their_ridge():
    at_rest = js.Snapshots({"X": COUNTS}, columns="X")
    priors = {"k": js.LogUniform(1e-3, 1e4), "gamma": js.LogUniform(0.01, 10)}
    found = js.posterior(NET, at_rest, priors, "ode", seed=0, steps=600)
    assert_law(found, "gamma", stats.loguniform(0.01, 10))
    assert np.std(found["k"] / found["gamma"]) < 1.5 * GAMMA.std()


@pytest.mark.slow
def test_bounds_grow_for_a_hidden_species():
    """Y is seen at a tenth of X, which is far above where the network's own value puts it."""
    net = js.Network("0 -> X @ k", params={"k": 20}, observables={"Y": "X/10"})
    seen = js.Snapshots({"t": [1] * 8, "Y": [9.0] * 8}, time="t", columns="Y", noise=js.Normal(1))
    found = js.posterior(net, seen, {"k": js.Uniform(0, 400)}, seed=0)
    grid, x = np.linspace(40, 160, 1201), np.arange(300)
    each = stats.poisson((grid[1:, None] + grid[:-1, None]) / 2).pmf(x) @ stats.norm(x / 10).pdf(9)
    assert_law(found, "k", stats.rv_histogram((each**8, grid), density=False))


@pytest.mark.slow
def test_abc_learns_a_sufficient_summary():
    found = js.abc(NET, CELLS, WIDE, seed=0)
    assert found.converged
    assert found.samples.shape == (1, 1000, 1)
    assert_law(found, "k", GAMMA)


@pytest.mark.parametrize(
    "distance",
    [
        lambda simulated, observed: abs(simulated[-1] - observed[-1]),
        pytest.param(lambda a, b: float(abs(a["X"] - b["X"])[-1]), marks=pytest.mark.slow),
    ],
    ids=["traced", "by name"],
)
def test_abc_that_matches_a_sufficient_count_is_exact(distance):
    found = js.abc(BIRTHS, COURSE, {"k": js.Uniform(0, 10)}, seed=0, distance=distance)
    assert found.tolerance == 0
    assert_law(found, "k", stats.gamma(12, scale=1 / 6))


@pytest.mark.slow
def test_abc_does_not_take_outbreaks_that_died_out_for_the_data(data):
    """The medians and standard deviations are those of `posterior` by particles.

    Each run learns its own summaries, which moves its medians as if it had only 50 draws.
    """
    path = data / "measurements/influenza_boarding_school_1978.csv"
    lines, start = "S + I -> 2 I @ beta/763\nI -> R @ gamma", {"S": 762, "I": 1}
    sir = js.Network(lines, {"beta": 1.0, "gamma": 0.3}, start)
    priors = {"beta": js.LogUniform(0.1, 10), "gamma": js.LogUniform(0.01, 10)}
    course = js.TimeCourse(path, "day", {"I": "in_bed"}, js.Poisson())
    runs = [js.abc(sir, course, priors, seed=seed) for seed in range(4)]
    assert all(found.converged and found.ess[0] > 200 for found in runs)
    for name, median, spread in [("beta", 1.83, 0.12), ("gamma", 0.476, 0.021)]:
        bound = SIGMAS * spread / np.sqrt(200)
        assert abs(np.mean([found.params[name] for found in runs]) - median) < bound
        assert runs[0].std(name) == pytest.approx(spread, SIGMAS / np.sqrt(2 * 200))


@pytest.mark.slow
def test_abc_says_when_its_budget_was_too_small():
    with pytest.warns(RuntimeWarning, match="max_simulations"):
        found = js.abc(NET, CELLS, WIDE, seed=0, n=250, max_simulations=3000)
    assert found.simulations <= 3000
    assert "NOT CONVERGED" in repr(found)


@pytest.mark.slow
def test_abc_says_when_the_priors_cannot_reach_the_data():
    with pytest.warns(RuntimeWarning, match="widen the priors"):
        js.abc(BIRTHS, COURSE, {"k": js.Uniform(20, 21)}, seed=0, n=250)


@given(st.floats(1e-6, 1e3), st.floats(1.1, 1e6), st.sampled_from([js.Uniform, js.LogUniform]))
def test_a_prior_keeps_its_mass_in_the_samplers_coordinates(low, ratio, law):
    priors = Priors.of({"k": law(low, low * ratio)})
    ends = priors.points(priors.quantiles(np.array([[0.2], [0.7]])))
    mass = integrate.quad(lambda x: np.exp(priors.log_density(np.array([x]))), *ends[:, 0])[0]
    assert mass == pytest.approx(0.5)


def test_export_and_plots(exact, tmp_path):
    assert exact.to_xarray()["k"].dims == ("chain", "draw")
    exact.save(tmp_path / "posterior.nc")
    assert repr(js.open(tmp_path / "posterior.nc")) == repr(exact)
    assert exact.plot().get_xlabel() == "k"
    assert exact.plot_trace().get_xlabel() == "draw"
    assert "rhat" in exact._repr_html_()


@pytest.mark.parametrize("infer", [js.posterior, js.abc])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": {}}, "dictionary"),
        ({"priors": {"K": js.Uniform(0, 1)}}, "'k'"),
        ({"priors": {"k": (1, 2)}}, "js.Uniform"),
        ({"priors": {"k": js.Normal(1)}}, "js.Uniform"),
        ({"priors": {"X": js.Uniform(0, 5)}}, "whole count"),
        ({"seed": None}, "seed"),
        ({"n": 0}, "n must"),
    ],
)
def test_bad_arguments(infer, options, message):
    with pytest.raises(js.ModelError, match=message):
        infer(NET, CELLS, **{"priors": WIDE, "seed": 0} | options)


@pytest.mark.parametrize("ends", [(2, 1), (0, 1), (1, np.inf), ("1", 2)])
def test_bad_priors(ends):
    with pytest.raises(js.ModelError, match="low"):
        js.LogUniform(*ends)


@pytest.mark.slow
def test_data_far_out_in_the_tail_of_the_prior():
    laws = pytest.importorskip("numpyro.distributions")
    found = js.posterior(NET, CELLS, {"k": laws.Gamma(2.0, 2.0)}, seed=0)
    assert_law(found, "k", stats.gamma(2 + COUNTS.sum(), scale=1 / 52))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_rates_that_can_swap_places_give_both_modes_equal_weight(seed):
    net = js.Network("A -> B @ a\nB -> C @ b", {"a": 3, "b": 0.1}, {"A": 1000})
    t = np.linspace(0.5, 20, 20)
    c = 1000 * (1 - (3 * np.exp(-0.1 * t) - 0.1 * np.exp(-3 * t)) / 2.9)
    course = js.TimeCourse({"t": t, "C": c}, time="t", columns="C", noise=js.Normal(3))
    priors = dict.fromkeys("ab", js.LogUniform(0.01, 10))
    found = js.posterior(net, course, priors, "ode", seed=seed, steps=4000)
    assert abs(np.mean(found["a"] > found["b"]) - 0.5) < SIGMAS * 0.5 / np.sqrt(found.ess.min())


@pytest.mark.slow
def test_unequal_modes_are_weighed_by_their_mass():
    """The rate is 30 at k = 20 and at k = 80, where the prior is a quarter as dense."""
    net = js.Network("0 -> X @ abs(k - 50)\nX -> 0 @ 1", {"k": 20})
    found = js.posterior(net, CELLS, WIDE, seed=0)
    grid = np.linspace(0.1, 100, 10_000)
    mass = GAMMA.pdf(abs(grid - 50)) * abs(grid - 50) / grid
    share = mass[grid > 50].sum() / mass.sum()
    error = np.sqrt(share * (1 - share) / found.ess[0])
    assert abs(np.mean(found["k"] > 50) - share) < SIGMAS * error


@pytest.mark.slow
def test_one_numpyro_prior():
    law = pytest.importorskip("numpyro.distributions").LogNormal(3.0, 100.0)
    assert_law(js.posterior(NET, CELLS, {"k": law}, seed=0), "k", GAMMA)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_mirror_mode_that_takes_two_swaps(seed):
    net = js.Network("A -> 0 @ a\nB -> 0 @ b", {"a": 1, "b": 1}, {"A": 1, "B": 1}, {"Y": "A + B"})
    t = np.geomspace(0.05, 40, 30)
    y = 70 * np.exp(-2 * t) + 30 * np.exp(-0.1 * t)
    priors = dict.fromkeys("abAB", js.LogUniform(0.01, 100))
    course = js.TimeCourse({"t": t, "Y": y}, "t", "Y", js.Normal(0.5))
    found = js.posterior(net, course, priors, "ode", seed=seed)
    assert abs(np.mean(found["a"] > found["b"]) - 0.5) < SIGMAS * 0.5 / np.sqrt(found.ess.min())
