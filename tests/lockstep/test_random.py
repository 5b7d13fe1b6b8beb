import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from lockstep_support import apply
from scipy import stats

from jaxsim.lockstep import random, samplers

N = 400_000
RARE = 1e-4  # the chance that a right sampler fails one of these checks


def draws(sampler, *arguments, n=N, engine="fused"):
    return apply(sampler, np.arange(n), *[np.full(n, float(a)) for a in arguments], engine=engine)


def stream(chain):
    return random.stream_for(np.array([0, 7], np.uint32), chain)


def of(sampler):
    return lambda chain, *arguments: sampler(stream(chain), *arguments)[1]


POISSON, BINOMIAL, GEOMETRIC = map(of, (samplers.poisson, samplers.binomial, samplers.geometric))


def assert_follows(sample, law):
    """A chi-square test on bins of about equal chance, with finer ones in the tails."""
    tail = np.array([2e-4, 1e-3, 5e-3])
    edges = np.unique(law.ppf([*tail, *np.linspace(0.02, 0.98, 49), *1 - tail]))
    expected = np.diff([0, *law.cdf(edges), 1]) * len(sample)
    observed = np.bincount(np.searchsorted(edges, sample), minlength=len(expected))
    assert not observed[expected == 0].any()
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > RARE


def test_threefry_is_jaxs():
    key, counter = np.array([1, 2], np.uint32), np.array([3, 4], np.uint32)
    ours = random.threefry(key, counter[:1], counter[1:])
    np.testing.assert_array_equal(np.ravel(ours), threefry_2x32(jnp.asarray(key), counter))


def test_chains_2_to_the_32_apart_differ():
    words = apply(lambda chain: random.word(stream(chain))[1], np.array([5, 5 + 2**32, 5 + 2**33]))
    assert len(set(words)) == 3


def test_waiting_times_are_right_in_both_tails():
    rng = np.random.default_rng(0)
    bits = (2 ** rng.uniform(0, 62, 20_000)).astype(np.uint64)
    side = rng.integers(0, 2, bits.size).astype(np.uint64)
    coarse, fine = (bits >> 31 | side << 31).astype(np.uint32), (bits << 1).astype(np.uint32)
    v = (bits | 1) * 2.0**-63

    def waiting_time(*words):
        return random._waiting_time(random._begun(*words))

    wait = apply(waiting_time, coarse, fine)
    np.testing.assert_allclose(wait, np.where(side, -np.log1p(-v), -np.log(v)), rtol=5e-7)
    np.testing.assert_array_equal(wait, apply(waiting_time, coarse, fine, engine="vmap"))


def test_the_wait_and_the_choice_are_independent():
    wait, choice = draws(lambda chain: random.exponential_and_uniform(stream(chain))[1:])
    cells = np.floor(10 * np.exp(-wait)) * 10 + np.floor(10 * choice)
    assert_follows(cells, stats.randint(0, 100))


def test_one_firing_says_nothing_of_the_next():
    def two_firings(chain):
        following, wait, choice = random.exponential_and_uniform(stream(chain))
        _, next_wait, next_choice = random.exponential_and_uniform(following)
        last_bits = choice * 2.0**40 % 1
        return jnp.exp(-wait), choice, last_bits, jnp.exp(-next_wait), next_choice

    cells = sum(3**place * np.floor(3 * u) for place, u in enumerate(draws(two_firings)))
    assert_follows(cells, stats.randint(0, 3**5))


def test_a_scrambled_stream_is_unrelated():
    def both(chain):
        return [random.uniform(s)[1] for s in (stream(chain), random.scrambled(stream(chain)))]

    before, after = draws(both)
    assert_follows(np.floor(10 * before) * 10 + np.floor(10 * after), stats.randint(0, 100))


def test_normal():
    assert_follows(draws(of(samplers.normal)), stats.norm())


@pytest.mark.parametrize("mean", [1e-3, 0.3, 9.99, 10, 30, 1e3, 1e9, 1e14])
def test_poisson(mean):
    law = stats.poisson(mean) if mean < 1e9 else stats.norm(mean, mean**0.5)
    assert_follows(draws(POISSON, mean), law)


def test_the_poisson_expansion_keeps_its_bound_and_the_sum_is_exact():
    rng = np.random.default_rng(0)
    mean = 10 ** (1 + 4 * rng.uniform(size=50_000) ** 2)
    z = rng.uniform(-9.5, 9.5, mean.size)
    k = apply(lambda mean, z: samplers._summed_from_the_tail(mean, z, True), mean, z)

    def threshold(k):  # the normal value above which the quantile is k or more
        below, above = stats.poisson.cdf(k - 1, mean), stats.poisson.sf(k - 1, mean)
        return np.where(below < 0.5, stats.norm.ppf(below), stats.norm.isf(above))

    assert ((threshold(k) <= z) & (z <= threshold(k + 1))).all()
    claimed = threshold(k) ** 2 <= mean
    x, error = samplers.poisson_quantile(mean[claimed], threshold(k)[claimed])
    assert (np.abs(x - k[claimed]) < error).all()


def test_poisson_with_a_tiny_mean():
    n = 20_000_000
    sample = draws(POISSON, 1e-6, n=n)
    assert stats.binomtest(int(sample.sum()), n, 1e-6).pvalue > RARE
    assert sample.max() == 1


@pytest.mark.parametrize(
    ("trials", "p"),
    [(1, 0.5), (19, 0.5), (20, 0.5), (40, 0.7), (1e3, 0.011), (1e9, 1e-9), (1e9, 0.3), (1e12, 0.9)],
)
def test_binomial(trials, p):
    assert_follows(draws(BINOMIAL, trials, p), stats.binom(int(trials), p))


@pytest.mark.parametrize("mean", [0.1, 5, 1e6])
def test_geometric(mean):
    assert_follows(draws(GEOMETRIC, mean), stats.geom(1 / (1 + mean), loc=-1))


@pytest.mark.parametrize("engine", ["fused", "vmap"])
def test_certain_and_impossible_draws(engine):
    chains = np.arange(5)
    got = apply(POISSON, chains, np.array([0, -1, np.nan, np.inf, 0]), engine=engine)
    np.testing.assert_array_equal(got, [0, np.nan, np.nan, np.nan, 0])
    trials, p = np.array([[50, 50, 0, 2.5, 50], [0, 1, 0.5, 0.5, 1.1]])
    np.testing.assert_array_equal(
        apply(BINOMIAL, chains, trials, p, engine=engine), [0, 50, 0, np.nan, np.nan]
    )
