import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsim as js
from jaxsim.moments import closures
from jaxsim.moments.closed import Model, closed
from jaxsim.moments.study import Study

GENE = js.models.gene_expression()
DECAY = js.Network("A -> 0 @ 1", initial={"A": 100})
DIMERS = js.Network(
    "0 -> P @ k\n2 P <-> D @ 0.05, 1\nP -> 0 @ 1\nD -> 0 @ 0.2", {"k": 20.0}, {"P": 5, "D": 5}
)


def system_of(net, order):
    study = Study(net, order, "normal", {})
    return closed(Model(study.structure, study.frame, order, "normal")).system


@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("normal", stats.norm(7, 2)),
        ("poisson", stats.poisson(7)),
        ("gamma", stats.gamma(3, scale=2)),
        ("lognormal", stats.lognorm(0.3, scale=5)),
        ("derivative_matching", stats.lognorm(0.3, scale=5)),
    ],
)
def test_each_formula_is_exact_for_its_own_law(name, law):
    system, mean = system_of(js.models.schlogl(), 3), np.array([law.mean()])
    central = system.needed.shifted(np.array([law.moment(k) for k in range(6)]), -mean)
    found = jax.jit(closures.FORMULAS[name], static_argnums=0)(system, mean, central[:4])
    np.testing.assert_allclose(found, central, rtol=1e-6, atol=1e-8)


def test_gene_expression():
    result = js.moments.solve(GENE, 100.0)
    assert (result.mean("P")[-1], result.var("P")[-1]) == pytest.approx((396.40643, 3595.9222))
    assert js.moments.solve(GENE, 100.0, closure="maxent").var("P")[-1] == pytest.approx(3595.9222)
    rest = js.moments.linear_noise(GENE)
    assert (rest.mean("P"), rest.var("P"), rest.cov("M", "P")) == pytest.approx((400, 3600, 80))
    np.testing.assert_allclose(rest.eigenvalues, [-0.05, -0.1, -0.2, -0.25, -0.4])


def test_steady_states_on_any_time_scale():
    net, g = js.Network("0 <-> X @ 100*g, g", {"g": 1}), [1e-9, 1, 1e9]
    rest = js.moments.stationary(net, closure="normal", sweep={"g": g})
    assert rest.order == 2
    np.testing.assert_allclose([rest.mean("X"), rest.var("X")], 100, rtol=1e-7)
    np.testing.assert_allclose(rest.relaxation_times[:, 0], np.reciprocal(g))


def test_large_counts_keep_their_digits():
    result = js.moments.solve(DECAY, [1e-9], initial={"A": 3e9})
    assert result.var("A")[0] == pytest.approx(3, rel=1e-7)


def test_a_result_without_a_density(tmp_path):
    result = js.moments.solve(GENE, 100.0)
    result.save(tmp_path / "gene.nc")
    np.testing.assert_array_equal(js.open(tmp_path / "gene.nc").cov("M", "P"), result.cov("M", "P"))
    assert result.to_pandas().shape == (101, 4)
    assert len(result.plot().lines) == 2
    assert "396.406" in result._repr_html_()
    assert js.moments.linear_noise(GENE).plot().get_ylabel() == "stationary amount"
    with pytest.raises(js.ModelError, match="no distribution"):
        result.pmf("P")
    with pytest.raises(js.ModelError, match="steady state"):
        _ = result.eigenvalues


def test_a_law_that_ignores_an_empty_pool_is_refused():
    net = js.Network("X -> 0 ; 5", initial={"X": 3})
    with pytest.raises(js.SimulationError, match=r"At t = 0\.\d+, 'X' may be running out"):
        js.moments.solve(net, 2.0)
    assert js.moments.solve(net, 2.0, initial={"X": 1000}).mean("X")[-1] == pytest.approx(990)
    flagged = js.moments.solve(net, 2.0, on_failure="flag")
    assert flagged.failed[-1] and not flagged.failed[0] and np.isnan(flagged.var("X")[-1])


@pytest.mark.slow
def test_impossible_moments_name_the_time_and_the_point():
    net = js.Network("2 X -> 0 @ k", {"k": 1.0}, {"X": 3})
    words = r"With k = 1: At t = \S+, the variance of 'X' is negative"
    with pytest.raises(js.SimulationError, match=words):
        js.moments.solve(net, 50.0, closure=lambda mu: 40 * mu[1], sweep={"k": [0.0, 1.0]})
    with pytest.raises(js.SimulationError, match="no steady state"):
        js.moments.stationary(js.Network("0 -> X @ 1"), order=2)


@pytest.mark.slow
def test_a_function_as_the_closure():
    assert js.moments.equations(DIMERS, 2).higher == ("P^3", "P^2*D")

    def normal(mu):
        _, p, d, pp, pd, _ = mu
        return jnp.array([3 * pp * p - 2 * p**3, pp * d + 2 * pd * p - 2 * p**2 * d])

    own, named = js.moments.solve(DIMERS, 5.0, closure=normal), js.moments.solve(DIMERS, 5.0)
    np.testing.assert_allclose(own.covariance, named.covariance, rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(own.mean("D"), js.master.solve(DIMERS, 5.0).mean("D"), rtol=2e-3)


@pytest.mark.slow
def test_inputs_events_bursts_and_observables_are_exact_in_a_linear_network():
    net = js.Network(
        "0 -> geometric(2) P @ k\nP -> Q @ g\nQ -> 0 @ 1",
        {"k": js.Steps({0: 1.0, 1: 3.0}), "g": 1.0},
        observables={"total": "P + Q", "both": "P*Q"},
        events=[
            js.Event(every=1.5, set={"P": "binomial(P, 0.3)"}),
            js.Event(at=2, set={"g": 2, "Q": "2*Q + 1"}),
        ],
    )
    start, times = js.Distribution.from_pmf(net, "P", [0.5, 0, 0, 0.5]), [0, 1.5, 2, 3.2]
    found = js.moments.solve(net, times, order=3, initial=start)
    exact = js.master.solve(net, times, initial=start, tol=1e-11)
    np.testing.assert_allclose(found.var("total"), exact.var("total"), rtol=1e-6)
    np.testing.assert_allclose(found.mean("both"), exact.mean("both"), rtol=1e-6, atol=1e-12)
    pmf = exact.pmf("P")
    np.testing.assert_allclose(found.moment("P", 3), pmf @ np.arange(pmf.shape[1]) ** 3, rtol=1e-6)


@pytest.mark.slow
def test_gradients_in_time_and_at_rest():
    def loss(x):
        start = js.Stationary(params={"k": x[1]})
        return js.moments.solve(DIMERS, [1.0], params={"k": x[0]}, initial=start).var("D")[0]

    x = np.array([20.0, 10.0])
    differences = [(loss(x + step) - loss(x - step)) / 2e-3 for step in 1e-3 * np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(x), differences, rtol=1e-4)
    slope = jax.grad(lambda a: js.moments.solve(DECAY, [1.0], initial={"A": a}).mean("A")[0])(1.0)
    assert slope == pytest.approx(np.exp(-1))


def test_propagate_goes_on_from_each_revision():
    def halve(index, mean, covariance, values, t):
        return mean / 2, covariance / 2

    means, covariances = js.moments.propagate(
        DECAY, [100.0], [[100.0]], [1.0, 1.0, 2.0], 0.0, halve
    )
    expected = np.array([100, 50, 25]) * np.exp([-1, -1, -2])
    np.testing.assert_allclose([means[:, 0], covariances[:, 0, 0]], [expected] * 2, rtol=1e-7)


def test_an_observable_is_unknown_only_where_it_jumps_within_the_spread():
    net = js.Network("0 <-> M @ k, 1", {"k": 1}, observables={"some": "M > 0"})
    found = js.moments.linear_noise(net, sweep={"k": [1, 100]})
    with pytest.warns(RuntimeWarning, match="'some' jumps"):
        np.testing.assert_array_equal(found.mean("some"), [np.nan, 1])


def test_a_start_without_noise_spoils_no_later_gradient():
    def spread(k):
        found = js.moments.solve(js.models.birth_death(X=0), 2.0, params={"k": k})
        return found.std("X")[-1] + found.fano("X")[-1]

    share = 1 - np.exp(-2)
    np.testing.assert_allclose(jax.grad(spread)(10.0), np.sqrt(share / 10) / 2, rtol=1e-5)


def test_an_observable_is_unknown_near_its_corner():
    observables = {"near": "abs(X - 10)", "guarded": "max(0, X)", "far": "min(X, 99)"}
    net = js.Network("0 -> X @ 10\nX -> 0 @ 1", initial={"X": 10}, observables=observables)
    result = js.moments.solve(net, [1.0])
    np.testing.assert_allclose([result.mean("guarded"), result.mean("far")], 10)
    assert js.moments.solve(net, [1.0], 1).mean("far") == pytest.approx(10)
    capped = js.Network("A <-> B @ 1, 1", initial={"A": 10}, observables={"left": "max(10 - B, 0)"})
    assert js.moments.solve(capped, [20.0]).mean("left") == pytest.approx(5)
    with pytest.warns(RuntimeWarning, match="corner"):
        assert np.isnan(result.mean("near"))
