import numpy as np
import pytest
from expectations import SIGMAS

import jaxsim as js

GENE = js.Network(
    js.models.gene_expression().reactions,
    js.models.gene_expression().params,
    observables={"gap": "P - 20*M", "ratio": "P/(1 + M)"},
)


def assert_same_pmf(ours, theirs):
    """On a GPU, the same tallies may be divided by n with another rounding."""
    np.testing.assert_array_max_ulp(np.asarray(ours), np.asarray(theirs), 1)


def assert_same_answers(stats, run, histograms=()):
    for name in run.names:
        np.testing.assert_allclose(stats.mean(name), run.mean(name), rtol=1e-11, atol=1e-11)
        for other in run.names[:4]:
            np.testing.assert_allclose(stats.cov(name, other), run.cov(name, other), 1e-9, 1e-9)
        for of in ("mean", "var", "std"):
            got, expected = (result.standard_error(name, of) for result in (stats, run))
            np.testing.assert_allclose(got, expected, rtol=1e-7, atol=1e-7)
    for names in histograms:
        assert_same_pmf(stats.pmf(*names), run.pmf(*names))
        q = [0, 0.05, 0.5, 1]
        np.testing.assert_array_equal(stats.quantile(names[0], q), run.quantile(names[0], q))


@pytest.mark.parametrize("method", [js.Direct(), js.Rejection(), js.TauLeap()], ids=repr)
def test_they_are_those_of_the_paths(method):
    options = {"n": 3000, "seed": 0, "method": method, "sweep": {"km": [0.5, 2.0]}}
    stats = js.statistics(GENE, [0, 5, 20], histogram=["gap", ("M", "P")], **options)
    run = js.simulate(GENE, [0, 5, 20], **options)
    assert_same_answers(stats, run, [("M",), ("P", "M")])
    np.testing.assert_array_equal(stats.quantile("gap", 0.1), run.quantile("gap", 0.1))
    np.testing.assert_array_equal(stats.firings, run.firings.sum(-1))


def test_continuous_paths_extremes_and_own_numbers():
    options = {"seed": 0, "method": js.Langevin(0.1), "per_chain": {"km": np.linspace(5, 50, 900)}}
    options["save"] = ["P", "max(M)"]
    stats = js.statistics(GENE, 3.0, histogram="P", **options)
    run = js.simulate(GENE, 3.0, **options)
    assert_same_answers(stats, run)
    assert_same_pmf(stats.pmf("P"), run.pmf("P"))


def test_the_rate_equations():
    options = {"method": js.ODE(), "per_chain": {"km": np.linspace(1, 9, 7)}}
    stats = js.statistics(GENE, [1, 3], histogram=["P"], **options)
    run = js.simulate(GENE, [1, 3], **options)
    assert_same_answers(stats, run)
    assert_same_pmf(stats.pmf("P"), run.pmf("P"))


@pytest.mark.slow
def test_many_names_and_the_vmap_engine():
    chain = js.Network([f"X{i} -> X{i + 1} @ 5" for i in range(14)], initial={"X0": 30})
    run = js.simulate(chain, [1.0], n=50, seed=0)
    for engine in ("fused", "vmap"):
        stats = js.statistics(chain, [1.0], n=50, seed=0, engine=engine, histogram=["X3"])
        assert_same_answers(stats, run, [("X3",)])


def test_huge_counts_keep_their_variance():
    net = js.models.birth_death(k=1, gamma=0, X=3e9)
    stats = js.statistics(net, [1.0], n=100_000, seed=0, histogram=["X"])
    assert abs(stats.mean("X")[0] - 3e9 - 1) < SIGMAS * stats.standard_error("X")[0]
    assert abs(stats.var("X")[0] - 1) < SIGMAS * stats.standard_error("X", "var")[0]
    assert stats.quantile("X", 0.5)[0] == 3e9 + 1
    with pytest.raises(js.ModelError, match="bins"):
        stats.pmf("X")


def test_a_histogram_grows_for_values_that_the_first_chains_never_had():
    net = js.Network("0 -> geometric(3000) X @ 1e-3")
    options = {"n": 5000, "seed": 0}
    stats, run = (
        js.statistics(net, [1.0], histogram=["X"], **options),
        js.simulate(net, [1.0], **options),
    )
    assert run["X"][:50].max() == 0 < run["X"].max()
    assert_same_pmf(stats.pmf("X"), run.pmf("X"))


def test_a_given_size_cuts_the_tail_off_and_quantiles_in_it_are_unknown():
    stats = js.statistics(GENE, [20.0], n=2000, seed=0, histogram={"P": 200})
    run = js.simulate(GENE, [20.0], n=2000, seed=0)
    assert_same_pmf(stats.pmf("P"), run.pmf("P", size=200))
    assert stats.quantile("P", 0.1) == run.quantile("P", 0.1)
    assert np.isnan(stats.quantile("P", 0.9))


def test_pieces_merge_into_the_whole():
    def piece(first, n, **options):
        options = {"seed": 0, "histogram": ["P"]} | options
        return js.statistics(GENE, [2, 10], n=n, first_chain=first, **options)

    merged = piece(0, 100) + piece(100, 1) + piece(101, 899)
    assert merged.n == 1000
    assert_same_answers(merged, js.simulate(GENE, [2, 10], n=1000, seed=0), [("P",)])
    assert (merged + piece(0, 10, seed=1)).n == 1010
    with pytest.raises(js.ModelError, match="same chains"):
        merged + piece(999, 5)
    with pytest.raises(js.ModelError, match="differ in the model"):
        merged + piece(1000, 5, params={"km": 3})


def test_failed_chains_make_later_answers_nan():
    options = {"n": 200, "seed": 0, "max_firings": 60, "on_failure": "flag"}
    stats = js.statistics(GENE, [0.5, 4], histogram=["M"], **options)
    assert list(np.isnan(stats.mean("P"))) == list(np.isnan(stats.pmf("M")[:, 0])) == [False, True]
    assert stats.failed == np.count_nonzero(js.simulate(GENE, [0.5, 4], **options).status) > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.statistics(GENE, 1.0, seed=0).pmf("P"), r"histogram=\['P'\]"),
        (lambda: js.statistics(GENE, 1.0, seed=0, histogram=["p"]), "Did you mean 'P'"),
        (lambda: js.statistics(GENE, 1.0, seed=0, histogram={"P": 10**7}), "limit"),
        (lambda: js.statistics(GENE, 1.0, seeds=0), "Did you mean 'seed'"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(js.ModelError, match=message):
        call()


def test_a_checkpoint_of_another_study_is_left_alone(tmp_path):
    path = tmp_path / "study.nc"
    options = {"n": 500, "seed": 0, "checkpoint": path}
    first = js.statistics(GENE, 1.0, **options)
    saved = path.read_bytes()
    np.testing.assert_array_equal(js.statistics(GENE, 1.0, **options).var("P"), first.var("P"))
    for change in ({"seed": 1}, {"n": 501}, {"params": {"km": 3}}, {"method": js.Rejection()}):
        with pytest.raises(js.ModelError, match="not a checkpoint of this study"):
            js.statistics(GENE, 1.0, **options | change)
    assert path.read_bytes() == saved
    path.write_text("notes")
    with pytest.raises(js.ModelError, match="left as it is"):
        js.statistics(GENE, 1.0, **options)
    assert path.read_text() == "notes"


def test_quantiles_of_a_fraction_are_refused_rather_than_rounded():
    net = js.Network("0 <-> X @ 10, 1", observables={"share": "X/(10 + X)", "many": "X > 10"})
    found = js.statistics(net, [5.0], n=500, seed=0, histogram=["share", "many"])
    assert found.quantile("many", [0.1, 0.9]).ravel().tolist() == [0, 1]
    with pytest.raises(js.ModelError, match="too coarse"):
        found.quantile("share", 0.5)


def test_a_piece_with_cut_bins_leaves_them_unknown():
    def piece(n, **options):
        return js.statistics(js.models.birth_death(), [9.0], n=n, seed=0, histogram="X", **options)

    whole, merged = piece(400), piece(200, size=12) + piece(200, first_chain=200)
    assert_same_pmf(merged.pmf("X"), whole.pmf("X")[:, :12])
    assert np.isnan(merged.pmf("X", size=14)[0, 12:]).all()
    assert np.isnan(merged.quantile("X", 0.95))
    uncut = piece(200, size=60) + piece(200, first_chain=200)
    assert_same_pmf(uncut.pmf("X", size=70), whole.pmf("X", size=70))


@pytest.mark.parametrize(
    "option", [{"initially": True}, {"persistent": False}, {"scales": {"X": 2}}]
)
def test_an_events_options_tell_studies_apart(option, tmp_path):
    def study(seed=0, checkpoint=None, **options):
        net = js.Network("0 -> X @ 1", events=[js.Event(when="X < 1", set={"X": 5}, **options)])
        return js.statistics(net, [1.0], n=8, seed=seed, checkpoint=checkpoint)

    plain = study(checkpoint=tmp_path / "study.nc")
    with pytest.raises(js.ModelError, match="not a checkpoint of this study"):
        study(checkpoint=tmp_path / "study.nc", **option)
    with pytest.raises(js.ModelError, match="differ in the model"):
        plain + study(seed=1, **option)


def test_a_formula_is_not_its_value_under_a_sweep():
    net, sweep = js.models.birth_death(), {"k": [10.0, 20.0]}
    tied, fixed = (
        js.statistics(net, [1.0], n=8, seed=seed, sweep=sweep, params={"gamma": gamma})
        for seed, gamma in enumerate(["k/10", 1.0])
    )
    with pytest.raises(js.ModelError, match="differ in the model"):
        tied + fixed


def test_values_that_vary_by_chain_are_not_recorded_or_rounded_away():
    options = {"method": js.ODE(), "per_chain": {"k": [0.1, 0.4]}, "histogram": "X"}
    stats = js.statistics(js.models.birth_death(), [9.0], **options)
    assert '"k"' not in stats.to_xarray().attrs["parameters"]
    for question in lambda: stats.quantile("X", 0.5), stats.plot_histogram:
        with pytest.raises(js.ModelError, match="too coarse"):
            question()
