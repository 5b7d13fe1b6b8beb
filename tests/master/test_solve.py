import jax
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import linalg, stats

import jaxsim as js
from jaxsim.master.solvers import in_time
from jaxsim.master.study import Study

solve = js.master.solve


def assert_law(found, name, law, index=-1):
    """The L1 error, with what lies beyond the states, is within .error, and that within tol."""
    pmf = found.pmf(name)[index]
    counts = np.arange(len(pmf))
    assert np.abs(pmf - law.pmf(counts)).sum() + law.sf(counts[-1]) <= found.error[index] <= 1e-8
    assert pmf.min() >= 0


def test_poisson_on_a_space_that_grows():
    found = solve(js.models.birth_death(k=300.0), [0.1, 3.0], t0=-1.0)
    for index, t in enumerate((1.1, 4.0)):
        assert_law(found, "X", stats.poisson(300 * -np.expm1(-t)), index)


@pytest.mark.parametrize("method", ["uniformization", "dense", "implicit"])
def test_schlogl_reference(method):
    found = solve(js.models.schlogl(), [0.0, 10.0, 10.0], bounds={"X": (0, 200)}, method=method)
    np.testing.assert_allclose(found.mean("X"), [25, 37.146962, 37.146962], rtol=2e-8)
    np.testing.assert_allclose(found.var("X")[-1], 843.28553, rtol=2e-8)


@pytest.mark.parametrize("reaction", ["0 -> X @ 3", "0 -> geometric(1) X @ 3"])
def test_plain_and_compiled_uniformization_agree(reaction):
    def probabilities(times):
        net = js.Network(f"{reaction}\nX -> 0 @ 1")
        return solve(net, times, 1e-5, {"X": (0, 30)}, method="uniformization").probabilities

    times = np.array([0, 1e-300, 1e-12, 1e-5, 1e-5, 2.0])
    np.testing.assert_allclose(probabilities(times), jax.jit(probabilities)(times), atol=1e-10)


def test_gene_expression_reference():
    found = solve(js.models.gene_expression(), [100.0])
    assert found.mean("P")[0] == pytest.approx(396.40643, rel=3e-8)
    assert found.var("P")[0] == pytest.approx(3595.9222, rel=1e-7)
    assert_law(found, "M", stats.poisson(10 * -np.expm1(-20)))


def test_conserved_totals_and_reachable_states():
    ring = [f"S{i} -> S{(i + 1) % 40} @ 1" for i in range(40)]
    found = solve(js.Network(ring, initial={"S0": 1}), [2.0])
    assert found.states.shape[0] < 200  # not 2^40
    assert found.mean("S3")[0] == pytest.approx(stats.poisson(2).pmf(3))
    found = solve(js.Network("A -> 10 B @ 1", initial={"A": 30}), [0.5])
    assert_law(found, "A", stats.binom(30, np.exp(-0.5)))
    assert found.cov("A", "B")[0] == pytest.approx(-10 * found.var("A")[0])


def test_large_counts_keep_their_variance():
    found = solve(js.Network("0 -> X @ 1", initial={"X": 3e9}), [1.0])
    assert found.mean("X")[0] - 3e9 == pytest.approx(1, abs=1e-5)
    assert found.var("X")[0] == pytest.approx(1)


def test_a_stiff_network_in_two_dimensions():
    net = js.Network("A <-> B @ 1e6, 1e6\nB -> 0 @ 1", initial={"A": 20})
    alive = linalg.expm(np.array([[-1e6, 1e6], [1e6, -1e6 - 1]]))[0, 0]
    for method in (None, "implicit"):
        found = solve(net, [1.0], method=method)
        assert np.abs(found.pmf("A")[0] - stats.binom(20, alive).pmf(range(21))).sum() < 1e-8


def test_bursts():
    found = solve(js.Network("0 -> geometric(3) P @ 2\nP -> 0 @ 1"), [40.0])
    assert_law(found, "P", stats.nbinom(2, 1 / 4))


def random_case(seed, size):
    """A network of two species, and its generator on a box, built reaction by reaction."""
    rng, lines = np.random.default_rng(seed), ["0 -> A @ 1.5", "0 -> B @ 0.5"]
    for _ in range(4):
        used = rng.choice(["A", "B"], rng.integers(1, 3))
        made = rng.choice(["A", "B"], rng.integers(0, len(used) + 1))
        lines.append(
            f"{' + '.join(used)} -> {' + '.join(made) or 0} @ {10 ** rng.uniform(-1.5, 1.5)}"
        )
    net = js.Network(lines, initial={"A": rng.integers(4), "B": rng.integers(4)})
    matrix = np.zeros((size,) * 4)
    for state in np.ndindex(size, size):
        for change, rate in zip(net.stoichiometry.T, net.propensities(state), strict=True):
            matrix[*state, *state] -= rate
            if rate and max(state + change) < size:
                matrix[*(state + change), *state] += rate
    return net, matrix.reshape(size**2, -1)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(s, marks=pytest.mark.slow) for s in range(3, 6))]
)
def test_the_error_is_a_bound_on_random_networks(seed):
    net, matrix = random_case(seed, 24)
    start = np.ravel_multi_index(net.amounts.astype(int), (24, 24))
    exact = linalg.expm(matrix)[:, start].reshape(24, 24)
    assert abs(1 - exact.sum()) < 1e-11
    method = ["uniformization", "dense", "implicit"][seed % 3]
    tight = {"bounds": {"A": (0, 4), "B": (0, 4)}, "on_failure": "flag", "method": method}
    for options in ({}, tight):
        found = solve(net, [1.0], **options)
        assert np.abs(found.pmf("A", "B", size=24)[0] - exact).sum() <= found.error[0] + 1e-11
        assert (found.error[0] > 1e-8) == (options is tight)


def test_bounds_that_cut_off_probability():
    net, bounds = js.Network("0 -> X @ 5"), {"X": (0, 5)}
    with pytest.raises(js.SimulationError, match="above X = 5"):
        solve(net, [1.0], bounds=bounds)
    assert solve(net, [1.0], 0.5, bounds).error[0] == pytest.approx(stats.poisson(5).sf(5))
    reflected = solve(net, [1.0], bounds=bounds, boundary="reflecting").pmf("X")[0]
    assert reflected[5] == pytest.approx(stats.poisson(5).sf(4))
    assert reflected.sum() == pytest.approx(1, abs=1e-12)


def test_a_negative_propensity_matters_only_if_reached():
    net = js.Network("0 -> X ; N - X", {"N": 5})
    assert_law(solve(net, [1.0]), "X", stats.binom(5, -np.expm1(-1)))
    with pytest.raises(js.SimulationError, match=r"N - X' is -0\.5 at X = 6"):
        solve(net, [1.0], params={"N": 5.5})


def test_python_propensities_and_sweeps():
    net = js.Network.from_arrays([[1, -1]], lambda x, p, t: [p["k"], x[0]], ["X"], {"k": 1.0})
    found = solve(net, [1.0], sweep={"k": [1.0, 2.0], "X": [0, 1, 3]})
    expected = np.add.outer(np.array([1, 2]) * -np.expm1(-1), np.array([0, 1, 3]) / np.e)
    np.testing.assert_allclose(found.mean("X")[..., 0], expected, rtol=1e-8)


def test_a_distribution_as_the_start():
    net = js.Network("A -> B @ 1")
    start = js.Distribution.from_pmf(net, "A", stats.poisson(3).pmf(range(25)))  # totals differ
    half = solve(net, [0.5], initial=start)
    assert_law(solve(net, [0.5], initial=half), "B", stats.poisson(3 * -np.expm1(-1)))
    with pytest.raises(js.ModelError, match="outside its bounds"):
        solve(net, [1.0], bounds={"A": (0, 4)}, initial=start)
    with pytest.raises(js.ModelError, match=r"sums to 0\.9,"):
        js.Distribution.from_pmf(net, "A", [0.5, 0.4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"X": (30, 90)}}, "outside its bounds"),
        ({"bounds": {"Y": (0, 9)}}, "not a species"),
        ({"bounds": {"X": 9}}, "two whole numbers"),
        ({"bounds": {"X": (0, 10**9)}}, r"1,000,000,001 states.*max_states=.*js\.statistics"),
        ({"bounds": {"X": (0, 3000)}, "method": "uniformization", "max_work": 1e9}, "max_work="),
        ({"initial": {"X": 0.5}}, "count of 'X' is 0.5"),
        ({"tol": 0}, "tol must be"),
        ({"boundary": "reflecting"}, "needs bounds"),
        ({"method": "krylov"}, "method must be"),
        ({"parms": {}}, "Did you mean 'params'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(js.ModelError, match=message):
        solve(js.models.schlogl(), 1.0, **options)


def test_what_is_refused():
    with pytest.raises(js.ModelError, match="Save fewer times"):
        solve(js.Network("0 -> X @ 1"), np.linspace(0, 1, 10**6), bounds={"X": (0, 10**6)})
    with pytest.raises(js.ModelError, match=r"states.*js\.statistics"):
        solve(js.models.vilar(), 10.0)
    with pytest.raises(js.ModelError, match="after 2' has a delay"):
        solve(js.Network("0 -> X @ 1 after 2"), 1.0)
    events = {
        "triggered by the counts": js.Event(when="X > 3", set={"X": 0}),
        "random assignment": js.Event(at=1, set={"X": "poisson(3)"}),
        "'k' from the counts": js.Event(at=1, set={"k": "X"}),
        "does not just compare t": js.Event(when="sin(t) > 0.5", set={"X": 0}),
    }
    for message, event in events.items():
        with pytest.raises(js.ModelError, match=message):
            solve(js.models.birth_death().replace(events=event), 2.0)


@pytest.mark.parametrize(
    ("rate", "mean"),
    [
        ("1000*exp(-((t-50)/0.01)^2)", 10 * np.sqrt(np.pi)),
        pytest.param("0.002*t", 10.0, marks=pytest.mark.slow),
        pytest.param(
            "0.1*t/(1 + t) + where(abs(t - 37) < 1e-3, 500, 0)",
            11 - 0.1 * np.log(101),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_rates_that_vary(rate, mean):
    found = solve(js.Network(f"0 -> X @ {rate}"), [100.0], bounds={"X": (0, 60)})
    assert_law(found, "X", stats.poisson(mean))


def test_inputs_and_events():
    events = [
        js.Event(every=0.1, set={"N": "N + 1"}),
        js.Event(when="t >= 0.25", set={"X": "binomial(X, 0.5)", "gain": "2*gain"}),
    ]
    params = {"k": js.Steps({0: 0.0, 0.1: 10.0, 0.3: 0.0}), "gain": 1.0}
    net = js.Network("0 -> X @ k*gain", params, {"N": 0}, {"scaled": "gain*N"}, events)
    found = solve(net, [0.25, 0.3], bounds={"X": (0, 25), "N": (0, 3)}, method="uniformization")
    assert_law(found, "X", stats.poisson(0.75), 0)
    assert_law(found, "X", stats.poisson(1.75), 1)
    np.testing.assert_allclose(found.mean("scaled"), [4, 6])


def test_an_event_that_makes_half_a_molecule():
    net = js.models.birth_death().replace(events=js.Event(at=1, set={"X": "X/2"}))
    with pytest.raises(js.SimulationError, match=r"At t = 1, an event .* not whole"):
        solve(net, [2.0], bounds={"X": (0, 40)}, method="uniformization")


def test_a_filter_revises_the_distribution_at_each_time():
    def keep_even(index, counts, live, p, values, t):
        p = p * live * (counts[0] % 2 == index % 2)
        return p / p.sum()

    times = np.array([1.0, 2.0])
    options = {"on_failure": "flag"}
    study = Study(js.Network("0 -> X @ 1"), options, bounds={"X": (0, 2)}, method="uniformization")
    found = study.each(lambda problem: in_time(problem, times, 0.0, Partial(keep_even)))
    np.testing.assert_allclose(found["probabilities"][1, :3] * np.e, [2 / 3, 2 / 3, 2 / 3])
    np.testing.assert_allclose(found["error"], np.cumsum([1 - 2.5 / np.e, 1 - 2 / np.e]))


def test_a_quotient_is_rounded_as_in_numpy():
    net = js.Network("0 -> X @ k", {"k": js.Steps({0: 1.0, 5: 2.0})})
    passage = js.master.first_passage(net, "X/100 > 0.35", [20.0])
    np.testing.assert_allclose(passage.cdf, stats.poisson(35).sf(35), atol=1e-8)


def test_a_capacity_is_not_passed_by_rounding():
    def mean(room):
        net = js.Network(f"X -> 2 X ; (1 + sin(t)/2)*X*{room}\nX -> 0 @ 0.2", initial={"X": 5})
        return js.master.solve(net, [10.0], bounds={"X": (0, 60)}).mean("X")

    np.testing.assert_allclose(mean("(1 - 0.02*X)"), mean("(50 - X)*0.02"), rtol=1e-7)
