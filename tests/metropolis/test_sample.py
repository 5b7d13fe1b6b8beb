"""The sampler against densities whose moments are known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expectations import SIGMAS, assert_mean
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

import jaxsim as js
from jaxsim.metropolis import Adaptive, MixingWarning, Proposal, diagnostics, sample
from jaxsim.metropolis.traced import trace

pytestmark = pytest.mark.filterwarnings("error::jaxsim.metropolis.MixingWarning")


def components(x, y):
    first = -((x + 10 * y - 1) ** 2) - (x - 0.1 * y + 2) ** 2
    return first, -((x - 5 * y + 2) ** 2) - (x + 0.2 * y - 1) ** 2


def two_gaussians(point):
    return jnp.logaddexp(*components(*point))


def gaussian(x, mean, whitening):
    return -jnp.sum((whitening @ (x - mean)) ** 2) / 2


def gamma3(x):
    return 2 * jnp.log(x) - x  # NaN below 0


def two_peaks(x):
    return jnp.logaddexp(np.log(3) - (x - 20) ** 2 / 2, -((x + 20) ** 2) / 2)


def assert_average(values, expected):
    """Chains are independent, so their means give the standard error."""
    assert_mean(np.asarray(values).mean(1), expected)


@pytest.fixture(scope="module")
def mixture():
    return sample(two_gaussians, [-2, 0.3], 2000, n=512, seed=0, names=["x", "y"])


def test_two_gaussians_from_one_component(mixture):
    assert mixture.samples.shape == (512, 2000, 2)
    x, y = np.moveaxis(np.asarray(mixture.samples), -1, 0)
    first, second = components(x, y)
    assert_average(1 / (1 + np.exp(second - first)), 52 / 153)
    x, y = x + 0.08568165, y - 0.48179592
    for values, expected in (x, 0), (y, 0), (x * x, 2.3008919), (x * y, 0.22137755):
        assert_average(values, expected)
    assert_average(y * y, 0.04532113)


def test_reported_figures_describe_the_draws(mixture):
    x = np.asarray(mixture["x"])
    np.testing.assert_allclose(mixture.acceptance, (np.diff(x) != 0).mean(1), atol=1e-3)
    np.testing.assert_allclose(mixture.cov(), np.cov(np.reshape(mixture.samples, (-1, 2)).T))
    between_chains = x.mean(1).std() / np.sqrt(len(x))
    assert mixture.standard_error("x") == pytest.approx(between_chains, rel=SIGMAS / np.sqrt(1024))
    assert mixture.mixed
    assert not mixture.nan_proposals.any()


def test_a_chain_depends_on_neither_n_nor_thin_nor_steps(mixture):
    few = sample(two_gaussians, [-2, 0.3], 1504, n=7, seed=0, thin=5)
    np.testing.assert_array_equal(few.samples, mixture.samples[:7, 4:1500:5])
    np.testing.assert_array_equal(few.proposal_covariance, mixture.proposal_covariance)


@pytest.mark.slow
def test_the_engines_agree():
    fused, vmapped = (
        sample(two_gaussians, [-2, 0.3], 1000, n=16, seed=1, engine=engine)
        for engine in ("fused", "vmap")
    )
    assert (fused.engine, vmapped.engine) == ("fused", "vmap")
    np.testing.assert_allclose(fused.samples, vmapped.samples, atol=1e-3)


@settings(max_examples=15)
@given(st.floats(-7, 7), st.floats(-7, 7), st.floats(-0.999, 0.999), st.floats(-300, 300))
def test_any_units_correlation_and_distance(first, second, correlation, distance):
    scales = 10.0 ** np.array([first, second])
    root = scales[:, None] * np.linalg.cholesky([[1, correlation], [correlation, 1]])
    mean, whitening = root @ [distance, 1], np.linalg.inv(root)
    chains = sample(gaussian, [0, 0], 500, n=128, seed=0, args=(mean, whitening))
    white = (np.asarray(chains.samples) - mean) @ whitening.T
    assert_average(white.sum(-1), 0)
    assert_average((white**2).sum(-1), 2)


def test_no_chain_is_left_in_the_mouth_of_a_funnel():
    """The mean and log deviation of 50 values about 1,000, whose variance is 0.01."""

    def posterior(x):
        return -50 * x[1] - 25 * ((x[0] - 1000) ** 2 + 0.01) * jnp.exp(-2 * x[1])

    chains = sample(posterior, [0, 0], 1000, n=128, seed=0)
    assert_average(np.exp(-2 * np.asarray(chains[1])), 49 / (50 * 0.01))


def test_nine_dimensions():
    rotation = stats.ortho_group.rvs(9, random_state=0)
    whitening = np.geomspace(0.1, 10, 9)[:, None] * rotation
    chains = sample(gaussian, np.ones(9), 2000, n=64, seed=0, args=(np.zeros(9), whitening))
    for white in np.moveaxis(np.asarray(chains.samples) @ whitening.T, -1, 0):
        assert_average(white**2, 1)


def test_a_fixed_step_is_gaussian():
    chains = sample(lambda x: -x * x / 2, 0.0, 2000, n=512, seed=0, proposal=3.0)
    assert_mean(chains.acceptance, 2 / np.pi * np.arctan(2 / 3))


def test_nothing_adapts_without_warm_up():
    guess = np.array([[2.0, 0.2], [0.2, 0.05]])
    chains = sample(two_gaussians, [0, 0], 2000, seed=0, warmup=0, proposal=Adaptive(guess))
    np.testing.assert_allclose(chains.proposal_covariance, guess * 2.38**2 / 2)


def test_proposals_of_nan_density_are_rejected_and_counted():
    chains = sample(gamma3, 1.0, 2000, n=256, seed=0, proposal=2.0)
    assert chains.samples.min() > 0
    assert_average(chains[0], 3)
    below_zero = stats.gamma(3).expect(lambda x: stats.norm.cdf(-x / 2))
    assert_mean(chains.nan_proposals / 2000, below_zero)


def test_an_asymmetric_proposal():
    scaling = Proposal(lambda z, x: x * jnp.exp(z), lambda y, x: -jnp.log(y), noise="normal")
    chains = sample(gamma3, 1.0, 1000, n=256, seed=0, proposal=scaling)
    assert chains.engine == "fused"
    assert_average(chains[0], 3)  # 2, without Hastings's ratio


@pytest.mark.slow
def test_a_proposal_that_takes_a_key():
    def independent(key, x):
        y = 4 * jax.random.exponential(key)
        return y, (y - x) / 4

    assert_average(sample(gamma3, 1.0, 300, n=128, seed=0, proposal=independent, warmup=50)[0], 3)


@pytest.mark.slow
def test_a_noisy_density_gives_the_exact_target():
    def estimate(x, key):
        spread = 1 + 0.4 * jnp.tanh(x)
        return -x * x / 2 + spread * jax.random.normal(key) - spread**2 / 2

    chains = sample(estimate, 0.0, 1500, n=128, seed=0, noisy=True)
    assert_average(chains[0], 0)
    assert_average(chains[0] ** 2, 1)


@pytest.mark.slow
def test_a_density_that_cannot_be_fused():
    with pytest.warns(js.EngineWarning, match="sort"):
        chains = sample(lambda x: -jnp.sum(jnp.sort(x) ** 2), [0, 1], 500, n=64, seed=0)
    assert_average(chains[1] ** 2, 0.5)


def test_separate_modes_are_reported_and_tempering_joins_them():
    with pytest.warns(MixingWarning, match="x0: R-hat"):
        stuck = sample(two_peaks, np.tile([[-20.0], [20.0]], (8, 1)), 1000, seed=0)
    assert stuck.rhat > 5
    assert "NOT MIXED" in repr(stuck)
    chains = sample(two_peaks, -20, 1000, n=128, seed=0, temperatures=np.geomspace(1, 200, 6))
    assert_average(chains[0] > 0, 0.75)
    assert_average((abs(chains[0]) - 20) ** 2, 1)
    assert chains.swap_acceptance.shape == (5,)


def test_chains_that_never_move_or_are_short_are_reported():
    with pytest.warns(MixingWarning, match="0% of"):
        assert sample(gamma3, 1.0, 100, seed=0, proposal=1e12).rhat == np.inf
    with pytest.warns(MixingWarning, match="effective"):
        sample(gamma3, 1.0, 2, seed=0, proposal=1.0)


@pytest.mark.slow
def test_under_jit_and_vmap_with_a_traced_closure():
    def run(centre):
        return sample(lambda x: -((x - centre) ** 2) / 2, 0.0, 500, n=64, seed=0)

    both = jax.jit(jax.vmap(run))(jnp.array([-3.0, 5.0]))
    assert_average(both.samples[0, ..., 0], -3)
    np.testing.assert_allclose(both.samples[1], run(5.0).samples, atol=1e-6)
    assert both.mixed.all()
    assert both.ess.shape == (2, 1)


def test_a_changed_closure_is_not_served_from_the_cache():
    centre = np.zeros(1)

    def log_density(x):
        return -jnp.sum((x - centre) ** 2) / 2

    for value in (0.0, 7.0):
        centre = np.full(1, value)
        assert_average(sample(log_density, [0], 300, n=64, seed=0)[0], value)


def test_functions_share_a_kernel_only_if_they_compute_the_same():
    def traced(power=2, level=1.0, first=0):
        inner = jax.jit(lambda x: jax.nn.relu(x[first] - x[1 - first]) ** power)
        function = lambda x: jax.lax.cond(x[0] > 0, inner, lambda x: level * x.sum(), x)  # noqa: E731
        return trace("f", function, (np.zeros(2),), (), function)[0]

    assert traced() == traced()
    assert len({traced(), traced(power=3), traced(level=2.0), traced(first=1)}) == 4


def test_diagnostics_of_an_autoregression():
    noise = np.random.default_rng(0).normal(size=(64, 4200))
    traces = signal.lfilter([1], [1, -0.8], noise)[:, 200:]
    # An estimate that sums some 25 lags has a relative variance of 4 * 25 / draws.
    margin = SIGMAS * np.sqrt(100 / traces.size)
    assert diagnostics.autocorrelation_time(traces) == pytest.approx(9, rel=margin)
    assert diagnostics.split_rhat(traces) < 1.01
    assert diagnostics.split_rhat(traces + np.linspace(0, 5, 4000)) > 1.2


def test_export_and_plots(mixture, tmp_path):
    small = dataclasses.replace(mixture, samples=mixture.samples[:, :20])
    assert small.to_xarray()["y"].dims == ("chain", "draw")
    assert small.to_pandas().shape == (512 * 20, 2)
    small.save(tmp_path / "chains.nc")
    again = js.open(tmp_path / "chains.nc")
    np.testing.assert_array_equal(again.samples, small.samples)
    assert (again.names, again.seed, repr(again)) == (("x", "y"), 0, repr(small))
    assert small.plot_density().get_ylabel() == "y"
    assert small.plot("x").get_xlabel() == "draw"
    assert "&lt;" in dataclasses.replace(small, names=("<a>", "b"))._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 0.0}, r"start, \[0\].* zero"),
        ({"start": -1.0}, r"start, \[-1\].* NaN"),
        ({"start": np.nan}, "finite"),
        ({"start": np.ones((3, 1)), "n": 5}, "3 rows"),
        ({"start": [1.0, 2.0]}, "one number"),
        ({"seed": None}, "seed"),
        ({"thin": 11}, "thin"),
        ({"proposal": -1.0}, "positive"),
        ({"proposal": [[-1.0]]}, "positive definite"),
        ({"proposal": lambda key, x: jnp.ones(3)}, "shape"),
        ({"temperatures": [1, 0]}, "positive"),
        ({"temperatures": [2, 4]}, "from 1"),
        ({"log_density": np.log}, "jax.numpy"),
    ],
)
def test_bad_arguments(options, message):
    arguments = {"log_density": gamma3, "start": 1.0, "steps": 10, "seed": 0, "proposal": 1.0}
    with pytest.raises(js.ModelError, match=message):
        sample(**arguments | options)


def test_an_infinite_density_stops_the_run():
    with pytest.raises(js.SimulationError, match=r"\+inf"):
        sample(lambda x: jnp.where(x > 2, jnp.inf, -x * x), 0.0, 100, seed=0)
