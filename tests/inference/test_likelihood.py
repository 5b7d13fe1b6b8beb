"""Each route's likelihood against one worked out by hand."""

import jax
import numpy as np
import pandas as pd
import pytest
from expectations import assert_mean
from scipy import linalg, stats

import jaxsim as js

NET = js.models.birth_death(k=8.0, gamma=0.5)
BOUNDS = {"X": (0, 63)}
CELLS = pd.DataFrame({"t": [1, 1, 1, 4, 4, 4, 4], "X": [5, 7, 7, 12, 15, np.nan, 18]})
COURSE = pd.DataFrame({"t": [0.5, 1.0, 2.0, 2.0, 3.5], "X": [4, np.nan, 9, 11, 14]})
COUNTS = np.arange(100)


def mean_at(t, k=8.0):
    return 2 * k * (1 - np.exp(-np.asarray(t) / 2))


def filtered(table, density, k=8.0):
    """The forward algorithm, with dense matrices."""
    flows = np.diag(np.full(99, k), -1) + np.diag(0.5 * COUNTS[1:], 1)
    flows -= np.diag(flows.sum(0))
    p = 1.0 * (COUNTS == 0)
    for gap, y in zip(np.diff(table.t, prepend=0), table.X, strict=True):
        p = linalg.expm(flows * gap) @ p * (1 if np.isnan(y) else density(y))
    return np.log(p.sum())


def course(noise, table=COURSE, **options):
    return js.TimeCourse(table, time="t", columns="X", noise=noise, **options)


def test_snapshots_of_a_poisson_process():
    cells, seen = js.Snapshots(CELLS, time="t", columns="X"), CELLS.dropna()
    exact = stats.poisson.logpmf(seen.X, mean_at(seen.t)).sum()
    gaussian = stats.norm.logpdf(seen.X, mean_at(seen.t), mean_at(seen.t) ** 0.5).sum()
    assert js.log_likelihood(NET, cells, bounds=BOUNDS) == pytest.approx(exact, abs=1e-7)
    assert js.log_likelihood(NET, cells, via="ode") == pytest.approx(exact, abs=1e-6)
    assert js.log_likelihood(NET, cells, via="moments") == pytest.approx(gaussian, abs=1e-6)


def test_a_later_call_keeps_nothing_that_has_changed():
    cells, seen = js.Snapshots(CELLS, time="t", columns="X"), CELLS.dropna()
    bounds = dict(BOUNDS)
    for net, params, t0, k in [
        (NET, {"k": 5.0}, 0.0, 5.0),
        (NET, None, 0.0, 8.0),
        (NET.replace(params={"k": 6.0}), None, 0.0, 6.0),
        (NET, None, 0.5, 8.0),
    ]:
        exact = stats.poisson.logpmf(seen.X, mean_at(seen.t - t0, k)).sum()
        found = js.log_likelihood(net, cells, params, bounds=bounds, t0=t0)
        assert found == pytest.approx(exact, abs=1e-7)
    bounds["X"] = (0, 16)
    with pytest.raises(js.ModelError, match="outside"):
        js.log_likelihood(NET, cells, bounds=bounds, t0=0.5)
    assert js.log_likelihood(NET, cells, bounds=BOUNDS, t0=0.5) == found


@pytest.mark.slow
def test_bounds_grow_to_hold_a_model_far_from_the_data():
    cells, seen = js.Snapshots(CELLS, time="t", columns="X"), CELLS.dropna()
    exact = stats.poisson.logpmf(seen.X, mean_at(seen.t, 40.0)).sum()
    assert js.log_likelihood(NET, cells, {"k": 40.0}) == pytest.approx(exact, abs=1e-6)


def test_gradient_and_failed_points_under_jit():
    cells, seen = js.Snapshots(CELLS, time="t", columns="X"), CELLS.dropna()
    both = jax.jit(
        jax.value_and_grad(lambda k: js.log_likelihood(NET, cells, {"k": k}, bounds=BOUNDS))
    )
    assert both(8.0)[1] == pytest.approx((seen.X - mean_at(seen.t)).sum() / 8, abs=1e-6)
    assert [both(k)[0] for k in (-1.0, 0.0, 100.0, np.nan, np.inf)] == [-np.inf] * 5


@pytest.mark.parametrize("k", [-1.0, 0.0, np.nan, np.inf])
def test_failed_points_in_a_plain_call(k):
    assert js.log_likelihood(NET, js.Snapshots({"X": [9, 20]}, columns="X"), {"k": k}) == -np.inf


def test_bounds_that_do_not_hold():
    cells = js.Snapshots(CELLS, time="t", columns="X")
    with pytest.warns(RuntimeWarning, match="above X = 63"):
        assert js.log_likelihood(NET, cells, {"k": 100.0}, bounds=BOUNDS) == -np.inf
    with pytest.raises(js.ModelError, match=r"row 6: the count of 'X', 18, is outside"):
        js.log_likelihood(NET, cells, bounds={"X": (0, 16)})
    with pytest.raises(js.ModelError, match=r"needs bounds= for X.*The data suggest"):
        jax.grad(lambda k: js.log_likelihood(NET, cells, {"k": k}))(8.0)


def test_a_model_too_large_lists_the_other_routes():
    cells = js.Snapshots({"t": [50], "A": [900]}, time="t", columns="A")
    with pytest.raises(js.ModelError, match=r"moments.*particles.*ode"):
        js.log_likelihood(js.models.vilar(), cells)


@pytest.mark.slow
def test_joint_counts_with_missing_values_conditions_and_a_stationary_start():
    net = js.Network("0 <-> A @ k, 1\n0 <-> B @ 2, 1", {"k": 1.0}, observables={"S": "A + B"})
    table = pd.DataFrame({"dose": [1, 1, 3, 3], "A": [1, np.nan, 4, 2], "S": [3, 2, np.nan, 2]})
    cells = js.Snapshots(table, columns=["A", "S"], conditions={"k": "dose"})
    exact = stats.poisson.logpmf([1, 2, 2, 4, 2, 0], [1, 2, 3, 3, 3, 2]).sum()
    assert js.log_likelihood(net, cells, {"k": 50.0}) == pytest.approx(exact, abs=1e-7)
    with pytest.raises(js.ModelError, match=r"row 0: the count of 'S', 90, is outside"):
        js.log_likelihood(
            net, js.Snapshots({"S": [90]}, columns="S"), bounds=dict.fromkeys("AB", (0, 40))
        )


@pytest.mark.slow
def test_an_input_after_a_stationary_start():
    net = NET.replace(params={"k": js.Steps({0: 8.0, 2: 0.0})})
    cells, seen = js.Snapshots(CELLS, time="t", columns="X"), CELLS.dropna()
    at_two = 16 + (4 - 16) * np.exp(-np.minimum(seen.t, 2) / 2)
    exact = stats.poisson.logpmf(seen.X, at_two * np.exp(-np.maximum(seen.t - 2, 0) / 2)).sum()
    for via in ("master", "ode"):
        found = js.log_likelihood(net, cells, via=via, initial=js.Stationary(params={"k": 2.0}))
        assert found == pytest.approx(exact, abs=1e-6)


@pytest.mark.slow
def test_conditions_that_set_initial_counts():
    net = js.Network("A -> 0 @ 1", {"n": 1.0}, {"A": "2*n"})
    table = {"t": [1, 1], "n": [2, 5], "A": [1, 6]}
    cells = js.Snapshots(table, time="t", columns="A", conditions={"n": "n"})
    exact = stats.binom.logpmf([1, 6], [4, 10], np.exp(-1))
    assert js.log_likelihood(net, cells) == pytest.approx(exact.sum(), abs=1e-7)
    for n, count, own in zip(table["n"], table["A"], exact, strict=True):
        cell = js.Snapshots({"t": [1], "A": [count]}, "t", "A")
        assert js.log_likelihood(net, cell, {"n": n}) == pytest.approx(own, abs=1e-7)


@pytest.mark.slow
def test_a_stationary_start_sets_the_counts_that_follow_from_its_values():
    net = js.Network("A <-> B @ 1, 2", {"n": 10}, {"A": "2*n"})
    cells = js.Snapshots({"B": [3, 9]}, columns="B", initial=js.Stationary(params={"n": 6}))
    exact = stats.binom.logpmf([3, 9], 12, 1 / 3).sum()
    assert js.log_likelihood(net, cells) == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize(
    ("noise", "level", "density"),
    [
        (js.Normal(2.5), 2.5, lambda y, x: stats.norm.logpdf(y, x, 2.5)),
        (js.Poisson(), None, stats.poisson.logpmf),
        (js.NegativeBinomial(3), 3.0, lambda y, x: stats.nbinom.logpmf(y, 3, 3 / (3 + x))),
        (js.NegativeBinomial(20), 20.0, lambda y, x: stats.nbinom.logpmf(y, 20, 20 / (20 + x))),
        (js.NegativeBinomial(1e12), 1e12, stats.poisson.logpmf),
    ],
)
def test_noise_laws(noise, level, density):
    y, x = np.meshgrid([0.0, 1, 7, 12, 300], [0.0, 0.2, 9, 250])
    np.testing.assert_allclose(noise.log_density(y, x, level), density(y, x), 1e-8, 1e-8)
    draws = np.asarray(noise.sample(jax.random.key(0), np.full(20_000, 9.0), level))
    assert_mean(draws, 9.0)
    assert_mean((draws - 9) ** 2, noise.variance(9.0, 0.0, level))


def test_time_course_by_the_master_equation():
    exact = filtered(COURSE, lambda y: stats.norm.pdf(y, COUNTS, 1.5))
    found = js.log_likelihood(NET, course(js.Normal("sd")), {"sd": 1.5})
    assert found == pytest.approx(exact, abs=1e-7)


@pytest.mark.slow
def test_replicates_are_independent_systems():
    table = pd.DataFrame({"t": [1, 2, 3, 3, 1], "X": [6, 9, 13, 10, 4], "well": list("aaabb")})
    with pytest.raises(js.ModelError, match="replicates='well'"):
        js.log_likelihood(NET, course(None, table))
    wells = table.sort_values("t").groupby("well")
    exact = sum(filtered(own, lambda y: y == COUNTS) for _, own in wells)
    found = js.log_likelihood(NET, course(None, table, replicates="well"))
    assert found == pytest.approx(exact, abs=1e-7)


@pytest.mark.slow
def test_time_course_by_the_kalman_filter():
    mean = variance = exact = 0.0
    for gap, y in zip(np.diff(COURSE.t, prepend=0), COURSE.X, strict=True):
        kept, born = np.exp(-gap / 2), mean_at(gap)
        mean, variance = mean * kept + born, variance * kept**2 + mean * kept * (1 - kept) + born
        if not np.isnan(y):
            exact += stats.norm.logpdf(y, mean, np.sqrt(variance + 4))
            gain = variance / (variance + 4)
            mean, variance = mean + gain * (y - mean), variance * (1 - gain)
    found = js.log_likelihood(NET, course(js.Normal(2.0)), via="moments")
    assert found == pytest.approx(exact, abs=1e-6)


def estimates(data, count, **options):
    def estimate(key):
        return js.log_likelihood(NET, data, via="particles", seed=key, **options)

    return np.asarray(jax.vmap(estimate)(jax.random.split(jax.random.key(1), count)))


def test_particle_likelihood_of_a_time_course_is_unbiased():
    exact = filtered(COURSE, lambda y: stats.poisson.pmf(y, COUNTS))
    assert_mean(np.exp(estimates(course(js.Poisson()), 4000, particles=8) - exact), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [None, js.Poisson()], ids=repr)
def test_particle_likelihood_of_snapshots_is_unbiased(noise):
    cells = js.Snapshots(CELLS, time="t", columns="X", noise=noise)
    start = js.Stationary(params={"k": 1.0})
    exact = js.log_likelihood(NET, cells, initial=start)
    assert_mean(
        np.exp(estimates(cells, 4000, particles=12, initial=start, bounds=BOUNDS) - exact), 1.0
    )


@pytest.mark.parametrize(
    ("noise", "options", "message"),
    [
        (None, {"via": "ode"}, "needs the TimeCourse's noise="),
        (None, {"via": "moment"}, "Did you mean 'moments'"),
        (None, {"via": "particles"}, "needs a seed"),
        (None, {"particles": 5}, "no use for particles="),
        (None, {"params": {"K": 1.0}}, "Did you mean 'k'"),
        (None, {"t0": 1.0}, "row 0: the time 0.5 is before"),
        (js.Normal("sd"), {}, "'sd', which has no value"),
    ],
)
def test_refusals(noise, options, message):
    with pytest.raises(js.ModelError, match=message):
        js.log_likelihood(NET, course(noise), **options)


@pytest.mark.parametrize(
    ("via", "logs"),
    [
        ("master", stats.poisson.logpmf([9, 12], 10)),
        ("moments", stats.norm.logpdf([12, 15], 13, 10**0.5)),
    ],
)
def test_an_event_at_the_start_comes_before_its_measurements(via, logs):
    net = js.Network("0 <-> X @ 10, 1", events=[js.Event(at=0, set={"X": "X + 3"})])
    cells = js.Snapshots({"t": [0, 0], "X": [12, 15]}, "t", "X", initial=js.Stationary())
    assert js.log_likelihood(net, cells, via=via) == pytest.approx(logs.sum(), abs=1e-5)


def test_rate_equations_come_to_rest_however_slowly():
    net = js.Network("0 <-> X @ 1e-7, 1e-8\n0 <-> Y @ 1e6, 1")
    found = js.log_likelihood(net, js.Snapshots({"X": [9, 12]}, columns="X"), via="ode")
    assert found == pytest.approx(stats.poisson(10).logpmf([9, 12]).sum())
