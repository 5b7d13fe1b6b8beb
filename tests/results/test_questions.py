import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxsim as js
from jaxsim.results.result import rank_of

GENE = js.models.gene_expression()


@pytest.fixture(scope="module")
def run():
    return js.simulate(GENE, [0, 1, 3], n=200, seed=0, sweep={"km": [1.0, 5.0]})


def axes():
    return Figure().subplots()


def test_answers_are_numpys(run):
    m, p = np.asarray(run["M"]), np.asarray(run["P"])
    np.testing.assert_allclose(run.mean("P"), p.mean(1))
    np.testing.assert_allclose(run.std("P"), p.std(1, ddof=1))
    np.testing.assert_allclose(run.cov("M", "P")[1, 2], np.cov(m[1, :, 2], p[1, :, 2])[0, 1])
    np.testing.assert_allclose(run.fano("P")[:, 1:], p[..., 1:].var(1, ddof=1) / p[..., 1:].mean(1))
    assert np.isnan(run.fano("P")[:, 0]).all()
    q = [0, 0.13, 0.5, 1]
    np.testing.assert_array_equal(run.quantile("P", q), np.quantile(p, q, 1, method="inverted_cdf"))
    assert rank_of(0.07, 100) == 7


def test_a_pmf_is_indexed_by_counts(run):
    joint = run.pmf("M", "P")
    assert joint.shape == (2, 3, run["M"].max() + 1, run["P"].max() + 1)
    assert (
        round(200 * joint[0, 1, 1, 2])
        == np.sum((run["M"][0, :, 1] == 1) & (run["P"][0, :, 1] == 2))
        > 0
    )
    np.testing.assert_allclose(joint.sum(-2), run.pmf("P"))
    np.testing.assert_array_equal(run.pmf("P", size=3), run.pmf("P")[..., :3])


def test_exports_are_labelled(run):
    dataset = run.to_xarray()
    assert dataset["P"].dims == ("km", "chain", "time")
    assert dataset["P"].sel(km=5, chain=7, time=3) == run["P"][1, 7, 2]
    assert run.to_pandas().loc[(5.0, 7, 3.0), "P"] == run["P"][1, 7, 2]
    stats = js.statistics(GENE, [1], n=200, seed=0)
    assert stats.to_pandas().loc[1.0, "P_mean"] == stats.mean("P")[0]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda run: run.mean("p"), "Did you mean 'P'"),
        (lambda run: run[0], "no 0"),
        (lambda run: run.quantile("P", 95), "between 0 and 1"),
        (lambda run: run.pmf("P", size=10**7), "limit"),
        (lambda run: run.pmf(), "Name the species"),
        (lambda run: run.plot_histogram("P"), "one point of a sweep"),
    ],
)
def test_mistaken_questions(run, ask, message):
    with pytest.raises(js.ModelError, match=message):
        ask(run)


def test_plots_show_the_answers_and_stack(run):
    single = js.simulate(GENE, 5.0, n=50, seed=0)
    ax = js.statistics(GENE, 5.0, n=50, seed=1).plot("M", ax=single.plot("P", ax=axes()))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["P", "M"]
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), single.mean("P"))
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), single["P"][0])
    swept = run.plot("P", ax=axes())
    assert swept.get_xlabel() == "km"
    np.testing.assert_array_equal(swept.lines[0].get_ydata(), run.mean("P")[:, -1])
    heights, edges, _ = single.plot_histogram("M", ax=axes()).patches[0].get_data()
    np.testing.assert_allclose(
        heights, single.pmf("M")[-1, int(edges[0] + 0.5) : int(edges[-1] + 0.5)]
    )
    passage = js.first_passage(GENE, "P > 5", 2.0, n=50, seed=0)
    np.testing.assert_allclose(passage.plot(axes()).lines[0].get_ydata()[-1], passage.probability)
    path = js.trace(GENE, 5.0, seed=0)
    np.testing.assert_array_equal(path.plot("P", axes()).lines[0].get_ydata()[:-1], path["P"])


def test_names_stay_text():
    name = r"_<b>$\bad$"
    net = js.Network.from_arrays([[1]], lambda x, p, t: [1.0], species=[name])
    run = js.simulate(net, 1.0, n=5, seed=0)
    for page in (run._repr_html_(), net._repr_html_()):
        assert "_&lt;b&gt;" in page
        assert name not in page
    ax = run.plot(ax=axes())
    ax.figure.canvas.draw()
    assert len(ax.get_legend().get_texts()) == 1
