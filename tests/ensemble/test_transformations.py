import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expectations import assert_poisson

import jaxsim as js

NET = js.models.birth_death()


def paths(k, seed=0, **options):
    return js.simulate(NET, 2.0, n=40, seed=seed, params={"k": k}, **options)["X"]


@pytest.mark.parametrize("engine", ["fused", "vmap"])
def test_jit_and_vmap_give_the_eager_paths(engine):
    rates, seeds = jnp.array([3.0, 30.0]), jnp.array([4, 5])
    both = jax.jit(jax.vmap(lambda k, seed: paths(k, seed, engine=engine)))
    for got, k, seed in zip(both(rates, seeds), rates, seeds, strict=True):
        np.testing.assert_array_equal(got, paths(k, seed))


def test_nested_vmaps_and_a_sweep_are_one_launch():
    def swept(key, gamma):
        return js.simulate(NET, 2.0, n=3, seed=key, params={"gamma": gamma}, sweep={"k": [1, 9]})[
            "X"
        ]

    nested = jax.vmap(jax.vmap(swept, (None, 0)), (0, None))
    keys, gammas = jax.random.split(jax.random.key(0), 4), jnp.arange(5.0)
    assert jax.jit(nested).lower(keys, gammas).as_text().count("custom_call @xla_buffer") == 1
    np.testing.assert_array_equal(nested(keys, gammas)[3, 2], swept(keys[3], 2.0))


def test_networks_and_results_pass_through_jit():
    net = js.models.birth_death(k=js.Steps({0: 1.0, 1: 30.0}))

    @jax.jit
    def traced(net, end):
        run = js.simulate(net, end, n=200, seed=0)
        return run, run.fano("X"), run.pmf("X", size=40), run.quantile("X", 0.3)

    run, *answers = traced(net, 2.0)
    eager = js.simulate(net, 2.0, n=200, seed=0)
    np.testing.assert_array_equal(run["X"], eager["X"])
    wanted = eager.fano("X"), eager.pmf("X", size=40), eager.quantile("X", 0.3)
    for got, expected in zip(answers, wanted, strict=True):
        np.testing.assert_allclose(got, expected)


def test_feedback_control_in_a_scan():
    def control(final, end):
        rate = jnp.where(final["X"].mean() < 7, 5.0, 0.0)
        run = js.simulate(NET, end[None], initial=final, params={"k": rate, "gamma": 0})
        return run.final, rate

    start = js.simulate(NET, [0.0], n=20_000, seed=0).final
    final, rates = jax.lax.scan(control, start, jnp.arange(1.0, 5.0))
    assert list(rates) == [5, 5, 0, 0]
    assert final.time == 4
    assert_poisson(final["X"], 10)


def test_delays_are_carried_through_a_scan():
    net = js.Network("0 -> X @ 5 after 2.5")
    start = js.simulate(net, [0.0], n=5000, seed=0).final
    final, _ = jax.lax.scan(
        lambda final, end: (js.simulate(net, end[None], initial=final).final, None),
        start,
        jnp.arange(1.0, 5.0),
    )
    np.testing.assert_array_equal(final["X"], js.simulate(net, [4.0], n=5000, seed=0)["X"][:, 0])


def test_statistics_and_first_passage_under_jit():
    def both(k):
        options = {"n": 300, "seed": 0, "params": {"k": k}}
        stats = js.statistics(NET, [1.0, 2.0], histogram=["X"], size=30, **options)
        return stats.var("X"), stats.pmf("X"), js.first_passage(NET, "X >= 9", 2.0, **options).times

    for got, expected in zip(
        jax.jit(jax.vmap(both))(jnp.array([4.0, 9.0])), both(9.0), strict=True
    ):
        np.testing.assert_allclose(got[1], expected)


@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.grad(jax.jit(f)), jax.jacfwd])
def test_a_gradient_is_refused_and_never_zero(transform):
    with pytest.raises(js.ModelError, match="expect"):
        transform(lambda k: paths(k).mean())(3.0)


def test_a_failure_under_jit_has_the_same_message():
    with pytest.raises(jax.errors.JaxRuntimeError, match="propensity of '0 -> X @ k' is -1"):
        jax.jit(lambda k: paths(k).mean())(-1.0).block_until_ready()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: js.simulate(NET, 1.0, n=x, seed=0), "cannot be traced"),
        (lambda x: js.simulate(NET, 1.0, seed=x).pmf("X"), "size="),
        (lambda x: js.statistics(NET, 1.0, seed=x, histogram=["X"]), "size="),
        (lambda x: js.trace(NET, 1.0, seed=x), "under jit"),
    ],
)
def test_what_cannot_be_traced_says_so(call, message):
    with pytest.raises(js.ModelError, match=message):
        jax.jit(call)(3)


def test_stacked_results_say_how_to_take_one():
    run = js.simulate(js.models.birth_death(), 1.0, seed=0, per_chain={"k": [1.0, 2.0]})
    stacked = jax.tree.map(lambda x: np.stack([x, x]), run)
    for call in (stacked.to_pandas, stacked.plot):
        with pytest.raises(js.ModelError, match="several results"):
            call()
    assert jax.tree.map(lambda x: x[0], stacked).to_xarray()["k"].values.tolist() == [1, 2]
