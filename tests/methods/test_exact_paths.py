"""Small cases with known answers, under every exact method."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from expectations import EXACT, assert_frequency, assert_mean, assert_moments, assert_poisson

import jaxsim as js


@dataclasses.dataclass(frozen=True)
class TabledDirect(js.Direct):
    """The direct method as a large network gets it."""

    def is_tabled(self, structure):
        return True


every_method = pytest.mark.parametrize("method", [*EXACT, TabledDirect()], ids=repr)

# Independent reactions in one network: each kernel takes a moment to compile.
CORNERS = js.Network(
    """
    2 X -> Y        @ 1
    2 U -> V        @ 1
    A -> B + B      @ 1
    D -> 0          ; 5
    E -> 0          @ 10
    0 -> H          @ 1
    F + G -> C      @ 1e-10
    """,
    initial={"X": 9, "U": 10, "A": 7, "D": 3, "E": 1, "H": 3e9, "F": 100_000, "G": 100_000},
)


@every_method
def test_corners(method):
    run = js.simulate(CORNERS, [0, 0.002, 1, 60], n=20_000, seed=0, method=method)
    for name, count in {"X": 1, "Y": 4, "U": 0, "V": 5, "B": 14, "D": 0}.items():
        assert (run[name][:, -1] == count).all(), name
    assert run["D"].min() == 0
    assert (run["E"][:, 0] == 1).all()
    assert_frequency(run["E"][:, 1], np.exp(-0.02))
    assert_moments(run["H"][:, 2], 3e9 + 1, 1)
    assert run.var("H")[2] == pytest.approx(np.var(run["H"][:, 2] - 3e9, ddof=1))
    assert_mean(run["C"][:, 2], 1.0)


@every_method
def test_reference_values(method):
    run = js.simulate(js.models.schlogl(), [10.0], n=3000, seed=0, method=method)
    assert_moments(run["X"], 37.146962, 843.28553)
    run = js.simulate(js.models.sir(), [1000.0], n=10_000, seed=0, method=method)
    assert_frequency(run["R"] < 100, 0.33375495)
    assert_mean(run["R"], 627.51189)
    run = js.simulate(js.models.sir(beta=0.3, S=10), [1000.0], n=100_000, seed=0, method=method)
    assert_mean(run["R"], 7.0675992)
    assert_frequency(run["R"] == 1, 0.25)
    assert_frequency(run["R"] == 11, 0.37501122)


@every_method
def test_a_batch_that_raises_a_propensity_a_hundredfold(method):
    net = js.Network("0 -> 100 X @ 1\nX -> 0 @ 4")
    run = js.simulate(net, [3.0], n=5000, seed=0, method=method)
    assert_moments(run["X"], 25, 25 * 101 / 2)


@every_method
def test_a_chain_with_nothing_to_do_fills_every_time(method):
    for values in ({"beta": 0, "nu": 0}, {"I": 0}):
        run = js.simulate(js.models.sir(**values), 1e300, n=3, seed=0, method=method)
        assert (run["S"] == 1000).all()
        assert (run.firings == 0).all()


@every_method
def test_a_path_depends_on_the_seed_and_its_number_alone(method):
    net, options = js.models.sir(I=5), {"seed": 3, "method": method}
    fine = js.simulate(net, np.arange(1001) / 128, n=1000, **options)["I"]
    coarse = js.simulate(net, np.arange(0, 901, 100) / 128, n=10, **options)["I"]
    np.testing.assert_array_equal(coarse, fine[:10, :901:100])
    later = js.simulate(net, np.arange(1001) / 128, n=5, first_chain=700, **options)["I"]
    np.testing.assert_array_equal(later, fine[700:705])


@every_method
def test_an_impossible_propensity_is_named(method):
    net = js.Network(
        "0 -> X @ k\n0 -> Y ; where(X < 3, 1, bad)",
        params={"k": 1.0, "bad": 0.0},
    )
    for bad, shown in ((-1.0, "is -1"), (np.inf, "is inf")):
        with pytest.raises(js.SimulationError, match=rf"At t = \d.*0 -> Y.*{shown}.*X = 3"):
            js.simulate(net, 100.0, seed=0, method=method, params={"bad": bad})
    with pytest.raises(js.SimulationError, match=r"At t = 0,.*0 -> X @ k' is -2"):
        js.simulate(net, 100.0, seed=0, method=method, params={"k": -2})


@every_method
def test_python_propensities_and_observables(method):
    def decay(x, p, t):
        return p["table"][1] * jnp.abs(x["total"] - x["B"])

    net = js.Network(
        [js.Reaction("A -> B", propensity=decay)],
        params={"table": np.array([9.0, 0.5])},
        initial={"A": 20},
        observables={"total": "A + B", "share": "A/total"},
    )
    run = js.simulate(net, [2.0], n=20_000, seed=0, method=method)
    assert_moments(run["A"], 20 / np.e, 20 / np.e * (1 - 1 / np.e))
    assert (run["total"] == 20).all()
    assert run["total"].dtype == np.int64
    np.testing.assert_allclose(run["share"], run["A"] / 20)


@pytest.mark.parametrize("method", [js.Direct(), js.Rejection()], ids=repr)
@pytest.mark.parametrize("index", [0, "X"])
def test_from_arrays(method, index):
    def rates(x, p, t):
        return jnp.array([p["k"] * t, x[index]])

    net = js.Network.from_arrays([[1, -1]], rates, species=["X"], params={"k": 4.0})
    assert_poisson(
        js.simulate(net, [3.0], n=20_000, seed=0, method=method)["X"], 4 * (2 + np.exp(-3))
    )


@pytest.mark.parametrize("method", [js.Direct(), js.Rejection()], ids=repr)
def test_a_slow_reaction_beside_a_fast_one_and_the_reverse(method):
    net = js.Network("0 -> F @ fast\n0 -> S @ slow", {"fast": 1e6, "slow": 1e-3})
    run = js.simulate(net, [1.0], n=40, seed=0, method=method, params={"slow": 5.0})
    assert_poisson(run["F"], 1e6)
    assert_mean(run["S"], 5.0)
    # Once the fast reaction is spent, one that is 1e30 times slower still runs at its rate.
    spent = js.Network("A -> 0 @ 1e27\n0 -> S @ 1e-3", initial={"A": 100})
    assert_poisson(js.simulate(spent, [2e3], n=20_000, seed=0, method=method)["S"], 2.0)


@pytest.mark.slow
def test_one_firing_in_a_billion_is_the_slow_reaction():
    net = js.Network("0 -> F @ 1e6\n0 -> S @ 1e-3")
    slow = js.simulate(net, [100.0], n=64, seed=0)["S"].sum()
    assert 1 <= slow <= 20  # Poisson(6.4) falls outside once in 600 runs


@pytest.mark.slow
def test_an_event_of_probability_1e_minus_9():
    net = js.Network("A -> 0 @ 1e-9", initial={"A": 1})
    stats = js.statistics(net, [1.0], n=10**9, seed=0)
    assert (1 - stats.mean("A")[0]) * stats.n < 7.5  # a 31-bit wait gives about 30


@pytest.mark.parametrize("seed", range(3))
def test_rejection_agrees_with_direct_across_wide_scales(seed):
    """Batches and constants over eight decades move reactions between distant ceilings."""
    rng = np.random.default_rng(seed)
    lines = [f"0 -> {rng.integers(1, 60)} X{i} @ {10 ** rng.uniform(-1, 0.5)}" for i in range(5)]
    for a, b, c in rng.integers(0, 5, (8, 3)):
        lines.append(f"X{a} + X{b} -> X{c} @ {10 ** rng.uniform(-4, 4)}")
    lines.append(f"X0 -> 0 ; {10 ** rng.uniform(-2, 2)}*sqrt(X0*X1)")
    direct, rejection = (
        js.simulate(js.Network(lines), [3.0], n=20_000, seed=k, method=method)
        for k, method in enumerate((js.Direct(), js.Rejection()))
    )
    assert_mean(rejection.firings - direct.firings, 0)
    for name in direct.names:
        assert_mean(rejection[name] - direct[name], 0)


def test_rejection_follows_a_propensity_that_outgrows_all_its_ceilings():
    net = js.Network("X -> 2 X @ 1", initial={"X": 1})
    run = js.simulate(net, [11.0], n=400, seed=0, method=js.Rejection())
    assert_mean(run["X"], np.exp(11))


def test_the_clock_does_not_stall():
    run = js.simulate(js.models.birth_death(k=1, gamma=0), [2e7], n=16, seed=0)
    assert abs(run.mean("X")[0] - 2e7) < 4.5 * np.sqrt(2e7 / 16)


def test_seeds_give_unrelated_ensembles():
    runs = [js.simulate(js.models.birth_death(), 5.0, n=2000, seed=seed)["X"] for seed in range(3)]
    assert len({tuple(path) for run in runs for path in run.tolist()}) == 6000
    correlations = np.corrcoef([run[:, -1] for run in runs])[np.triu_indices(3, 1)]
    assert np.abs(correlations).max() < 4.5 / np.sqrt(2000)


def test_any_name_works():
    net = js.Network(
        "S + N -> Sa @ lambda*gamma\nSa -> E + infect @ beta*pi\nE -> 0 @ γ",
        params={"lambda": 0.5, "gamma": 2, "beta": 1, "pi": 3, "γ": 0},
        initial={"S": 4, "N": 9},
    )
    run = js.simulate(net, [50.0], n=10, seed=0)
    assert (run["infect"] == 4).all()
    assert (run["N"] == 5).all()


def test_the_default_method_follows_the_size_of_the_network():
    chain = js.Network([f"X{i} -> X{i + 1} @ 1" for i in range(600)], initial={"X0": 30})
    run = js.simulate(chain, [3.0], n=5000, seed=0, save=["X0", "X3"])
    assert run.method == js.Rejection()
    assert_mean(run["X3"], 30 * 4.5 * np.exp(-3))
    assert js.simulate(js.models.sir(), 1.0, seed=0).method == js.Direct()
