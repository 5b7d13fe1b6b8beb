import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expectations import assert_mean, assert_poisson

import jaxsim as js
from jaxsim.lockstep import choice

GENE, BIRTH_DEATH = js.models.gene_expression(), js.models.birth_death()


def test_the_first_example():
    run = js.simulate(GENE, 100.0, n=20_000, seed=0)
    assert (run.engine, run.method, run.n) == ("fused", js.Direct(), 20_000)
    assert run["P"].shape == (20_000, 101)
    assert run["P"].dtype == np.int64
    assert_mean(run["P"][:, -1], 396.40643)
    assert_mean((run["P"][:, -1] - 396.40643) ** 2, 3595.9222)
    assert not run.status.any()


def test_new_numbers_compile_nothing():
    js.simulate(GENE, 1.0, n=100, seed=0)
    before = choice._fused.cache_info().misses
    js.simulate(js.models.gene_expression(km=3), [1, 2], n=777, seed=5, initial={"P": 3}, t0=0.5)
    js.simulate(GENE, 1.0, n=50, seed=1, sweep={"kp": [1, 2]}, per_chain={"M": np.arange(50)})
    assert choice._fused.cache_info().misses == before


def test_firings_are_counted():
    run = js.simulate(BIRTH_DEATH, [3.0], n=100, seed=0, params={"gamma": 0})
    np.testing.assert_array_equal(run.firings, run["X"][:, 0])


def test_times_may_repeat_and_start_anywhere():
    run = js.simulate(BIRTH_DEATH, [-5, -5, -4, -4], t0=-5, n=10_000, seed=0, initial={"X": 0})
    assert not run["X"][:, :2].any()
    np.testing.assert_array_equal(run["X"][:, 2], run["X"][:, 3])
    assert_poisson(run["X"][:, 2], 10 * (1 - np.exp(-1)))


def test_a_key_is_as_good_as_a_number():
    seeds = 7, np.int32(7), jnp.array(7), jax.random.key(7), jax.random.PRNGKey(7)
    paths = [js.simulate(BIRTH_DEATH, 1.0, n=5, seed=seed)["X"] for seed in seeds]
    assert all(np.array_equal(paths[0], path) for path in paths)


def test_a_sweep_is_a_labelled_grid_of_independent_points():
    sweep = {"k": [5.0, 5.0, 40.0], "X": [0, 100]}
    run = js.simulate(BIRTH_DEATH, [0.0, 1.0], n=5000, seed=0, sweep=sweep)
    assert run["X"].shape == (3, 2, 5000, 2)
    assert run.mean("X").shape == (3, 2, 2)
    for i, k in enumerate(sweep["k"]):
        for j, start in enumerate(sweep["X"]):
            assert_mean(run["X"][i, j, :, 1], k + (start - k) / np.e)
            assert (run["k"][i, j] == k).all()
    assert abs(np.corrcoef(run["X"][:2, 0, :, 1])[0, 1]) < 4.5 / np.sqrt(5000)


def test_each_chain_may_have_its_own_numbers():
    k, start = np.repeat([0.0, 30.0], 4000), np.arange(8000)
    run = js.simulate(
        BIRTH_DEATH, [0, 1], seed=0, params={"gamma": 0}, per_chain={"k": k, "X": start}
    )
    np.testing.assert_array_equal(run["X"][:, 0], start)
    np.testing.assert_array_equal(run["X"][:4000, 1], start[:4000])
    assert_poisson(run["X"][4000:, 1] - start[4000:], 30)


def test_running_extremes_see_every_firing():
    net, save = js.models.sir(I=3), ["max(I)", "min(I)", "I"]
    run = js.simulate(net, [1.0, 30.0], n=4, seed=0, save=save)
    assert run.names == tuple(save)
    for chain in range(4):
        path = js.trace(net, 30.0, seed=0, first_chain=chain)
        early = path["I"][path.times <= 1]
        assert list(run["max(I)"][chain]) == [early.max(), path["I"].max()]
        assert list(run["min(I)"][chain]) == [early.min(), path["I"].min()]
    with pytest.raises(js.ModelError, match="'S' was not saved"):
        run["S"]


def test_a_narrower_dtype_holds_the_same_values_or_fails():
    run = js.simulate(GENE, 10.0, n=50, seed=0, dtype=np.uint8, params={"kp": 0.5})
    assert run["P"].dtype == np.uint8
    np.testing.assert_array_equal(
        run["P"], js.simulate(GENE, 10.0, n=50, seed=0, params={"kp": 0.5})["P"]
    )
    with pytest.raises(js.SimulationError, match=r"too large for the dtype \(P is"):
        js.simulate(GENE, 200.0, n=50, seed=0, dtype=np.uint8)


def test_going_on_is_the_same_as_never_stopping():
    whole = js.simulate(GENE, [2.0, 5.0], n=500, seed=0, sweep={"km": [1, 3]})
    first = js.simulate(GENE, [2.0], n=500, seed=0, sweep={"km": [1, 3]})
    np.testing.assert_array_equal(first.final["P"], whole["P"][..., 0])
    for seed in (None, 0):
        rest = js.simulate(GENE, 5.0, initial=first.final, seed=seed)
        assert rest.times[0] == 2
        np.testing.assert_array_equal(rest["P"][..., -1], whole["P"][..., 1])
    assert (js.simulate(GENE, 5.0, initial=first.final, seed=1)["P"] != rest["P"]).any()


@pytest.mark.parametrize("method", [js.Direct(), js.Rejection()], ids=repr)
def test_going_on_with_new_parameters_forgets_the_firing_that_was_due(method):
    options = {"method": method, "params": {"k": 0.1, "gamma": 0}}
    first = js.simulate(BIRTH_DEATH, [1.0], n=50_000, seed=0, **options)
    options["params"]["k"] = 2.0
    assert_poisson(js.simulate(BIRTH_DEATH, [2.0], initial=first.final, **options)["X"], 2.1)


def test_one_chain_can_branch_into_many():
    trunk = js.simulate(BIRTH_DEATH, [1.0], seed=0, params={"gamma": 0})
    branches = js.simulate(BIRTH_DEATH, [2.0], n=10_000, initial=trunk.final, params={"gamma": 0})
    assert_poisson(branches["X"] - trunk["X"], 10)


def test_a_blow_up_is_caught_early():
    net = js.Network("2 X -> 3 X @ 1", initial={"X": 10})
    with pytest.raises(js.SimulationError, match=r"At t = 0\.\d+, X is blowing up") as caught:
        js.simulate(net, 100.0, n=1000, seed=0)
    assert int(str(caught.value).split("X = ")[1].split(".")[0]) < 2e7


def test_fast_growth_on_a_limited_supply_is_no_blow_up():
    net = js.Network("2 X + F -> 3 X @ 1e-6", initial={"X": 10, "F": 3_000_000})
    assert js.simulate(net, [100.0], seed=0, max_firings=1e8)["F"][0, 0] == 0


def test_failures_can_be_flagged():
    options = {"n": 400, "seed": 0, "params": {"gamma": 0}}
    free = js.simulate(BIRTH_DEATH, [0.1, 2.0], **options)
    run = js.simulate(BIRTH_DEATH, [0.1, 2.0], max_firings=20, on_failure="flag", **options)
    failed = free.firings > 20
    np.testing.assert_array_equal(run.status, np.where(failed, js.Status.MAX_FIRINGS, js.Status.OK))
    np.testing.assert_array_equal(run["X"][:, 1], np.where(failed, -1, free["X"][:, 1]))
    for answer in (run.mean("X"), run.var("X"), run.quantile("X", 0.5), run.pmf("X")[:, 3]):
        assert list(np.isnan(answer)) == [False, True]
    again = js.simulate(BIRTH_DEATH, [2.1], initial=run.final, on_failure="flag")
    np.testing.assert_array_equal(again.status != 0, failed)
    with pytest.raises(js.SimulationError, match=r"max_firings = 20.*at k = 100"):
        js.simulate(BIRTH_DEATH, 2.0, seed=0, max_firings=20, sweep={"k": [0, 100]})


def test_a_count_with_a_rounding_error_is_whole():
    assert js.simulate(BIRTH_DEATH, [0], seed=0, initial={"X": 24.999999999999996})["X"][0, 0] == 25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"initial": {"X": 0.5}}, "'X' is 0.5"),
        ({"initial": {"X": -1}}, "'X' is -1"),
        ({"initial": {"X": 1e17}}, r"'X' is 1e\+17"),
        ({"params": {"K": 1}}, "Did you mean 'k'"),
        ({"params": {"X": 1}}, "initial="),
        ({"save": ["x"]}, "Did you mean 'X'"),
        ({"seed": None}, "needs a seed"),
        ({"seed": 0.5}, "seed must be"),
        ({"n": 0}, "n must be"),
        ({"n": 2.5}, "n must be"),
        ({"n": 10**11}, "GB.*js.statistics"),
        ({"times": [2, 1]}, "not decrease"),
        ({"times": -1}, "before the start"),
        ({"times": np.inf}, "finite"),
        ({"times": []}, "non-empty"),
        ({"method": "direct"}, r"js.Direct\(\)"),
        ({"method": js.Direct}, r"js.Direct\(\)"),
        ({"engine": "gpu"}, "'fused'"),
        ({"on_failure": "ignore"}, "'flag'"),
        ({"dtype": "text"}, "dtype"),
        ({"sweep": {"k": 3}}, "flat"),
        ({"sweep": {"kk": [3]}}, "Did you mean 'k'"),
        ({"per_chain": {"k": [1, 2]}, "n": 3}, "2 values"),
        ({"net": "0 -> X @ 1"}, "js.Network"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(js.ModelError, match=message):
        js.simulate(**{"net": BIRTH_DEATH, "times": 1.0, "seed": 0, **options})


def test_it_is_refused_without_64_bit_numbers():
    with jax.enable_x64(False), pytest.raises(js.ModelError, match="64-bit"):
        js.simulate(BIRTH_DEATH, 1.0, seed=0)


def test_rate_equations_through_simulate():
    run = js.simulate(BIRTH_DEATH, [1.0], n=3, method=js.ODE(), sweep={"k": [1.0, 2.0]})
    rest = js.simulate(BIRTH_DEATH, [2.0], method=js.ODE(), initial=run.final)
    assert rest["X"].shape == (2, 3, 1)
    np.testing.assert_allclose(rest.mean("X")[:, 0], np.array([1, 2]) * (1 - np.exp(-2)), rtol=1e-6)
    slope = jax.grad(
        lambda x: js.simulate(BIRTH_DEATH, [1.0], method=js.ODE(), initial={"X": x})["X"].sum()
    )
    assert slope(5.0) == pytest.approx(np.exp(-1), rel=1e-6)


def test_a_sweep_is_drawn_in_order():
    run = js.simulate(js.models.birth_death(), 1.0, method=js.ODE(), sweep={"k": [3.0, 1.0, 2.0]})
    x, y = run.plot().lines[0].get_data()
    assert list(x) == [1, 2, 3] and (np.diff(y) > 0).all()
