import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expectations import assert_mean
from jax.tree_util import Partial
from scipy import linalg, stats

import jaxsim as js
from jaxsim.inference.particles import _ancestors, particle_filter

NET = js.models.birth_death(X=3)
TIMES = np.array([0.0, 0.4, 1.0, 1.0, 2.5])
SEEN = np.array([3.5, 4.0, 9.0, 7.5, 12.0])
COUNTS = np.arange(80)


def noisy(seen, i, values):
    return jax.scipy.stats.norm.logpdf(seen[i], values["X"], 1.5)


WEIGHT = Partial(noisy, SEEN)


def generator(k, gamma=1.0):
    jumps = np.diag(np.full(79, k), -1) + np.diag(gamma * COUNTS[1:], 1)
    return jumps - np.diag(jumps.sum(0))


def exact(moves, start=COUNTS == 3):
    """By the forward algorithm, given the transition matrix up to each observation."""
    law = start * 1.0
    for move, seen in zip(moves, SEEN, strict=True):
        law = move @ law * stats.norm.pdf(seen, COUNTS, 1.5)
    return law.sum()


def plain_moves(k):
    return [linalg.expm(generator(k) * gap) for gap in np.diff(TIMES, prepend=0)]


def estimates(net, runs=3000, weight=WEIGHT, **options):
    def one(seed):
        return particle_filter(net, TIMES, weight, n=12, seed=seed, **options).log_likelihood

    return np.exp(jax.vmap(one)(jnp.arange(runs)))


def test_the_likelihood_is_unbiased_even_with_few_particles():
    assert_mean(estimates(NET, params={"k": 7.0}), exact(plain_moves(7.0)))


@pytest.mark.slow
def test_a_stationary_start():
    start = js.Stationary(params={"k": 4.0}, bounds={"X": (0, 40)})
    expected = exact(plain_moves(10.0), stats.poisson.pmf(COUNTS, 4.0))
    assert_mean(estimates(NET, initial=start), expected)


def test_an_event_at_an_observation_runs_once_and_its_parameter_lasts():
    net = NET.replace(events=js.Event(at=1.0, set={"k": "k/2", "X": "X + 2"}))
    moves = plain_moves(10.0)
    moves[2], moves[4] = np.eye(80, k=-2) @ moves[2], plain_moves(5.0)[4]
    assert_mean(estimates(net), exact(moves))


@pytest.mark.slow
def test_delays_under_way_are_resampled_with_their_particles():
    net = js.Network(["0 -> X @ 6 after 0.5", "X -> 0 @ 1"], initial={"X": 3})
    off, on = (lambda gap, k=k: linalg.expm(generator(k) * gap) for k in (0.0, 6.0))
    moves = [off(0), off(0.4), on(0.5) @ off(0.1), on(0), on(1.5)]
    assert_mean(estimates(net, max_pending=30), exact(moves))


def test_vmap_scan_and_single_calls_agree():
    def one(k, seed):
        return particle_filter(NET, TIMES, WEIGHT, n=12, seed=seed, params={"k": k}).terms

    rates, keys = jnp.array([5.0, 9.0]), jax.random.split(jax.random.key(0))
    single = [one(k, key) for k, key in zip(rates, keys, strict=True)]
    np.testing.assert_allclose(jax.vmap(one)(rates, keys), single)
    np.testing.assert_allclose(jax.lax.map(lambda pair: one(*pair), (rates, keys)), single)


def test_impossible_data_and_failed_particles_give_minus_infinity():
    def run(weight, **options):
        return particle_filter(NET, TIMES, weight, n=12, seed=0, on_failure="flag", **options)

    lost = run(Partial(noisy, np.array([3.0, 4.0, np.inf, 7.0, 9.0])))
    assert np.isfinite(lost.terms[:2]).all() and (lost.terms[2:] == -np.inf).all()
    assert (lost.ess[:2] >= 1).all() and not lost.ess[2:].any()
    assert run(WEIGHT, params={"k": -1.0}).log_likelihood == -np.inf
    assert run(WEIGHT, params={"k": 1e12}, max_firings=1e3).log_likelihood == -np.inf


@pytest.mark.parametrize("seed", range(3))
def test_resampling_copies_each_particle_its_share_rounded(seed):
    rng = np.random.default_rng(seed)
    weights = rng.exponential(size=50) ** 3 * (rng.random(50) < 0.6)
    copies = np.bincount(jax.jit(_ancestors)(weights.cumsum(), rng.random()), minlength=50)
    assert (np.abs(copies - 50 * weights / weights.sum()) < 1).all()


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (WEIGHT, {"sweep": {"k": [1.0, 2.0]}}, "jax.vmap"),
        (WEIGHT, {"method": js.ODE()}, "random methods"),
        (lambda i, values: values["x"], {}, "Did you mean 'X'"),
        (lambda i, values: jnp.zeros(3), {}, "one for each particle"),
    ],
)
def test_bad_arguments_are_named(weight, options, message):
    with pytest.raises(js.ModelError, match=message):
        particle_filter(NET, TIMES, weight, n=12, seed=0, **options)
