import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from expectations import assert_frequency, assert_poisson
from scipy import stats

import jaxsim as js
from jaxsim.cli import main
from jaxsim.ensemble import starts

PAIR = js.Network(
    "0 <-> A @ k, 1\n0 <-> B @ 2, 1", {"k": 4.0}, observables={"total": "A + B", "_$x<": "k*A/8"}
)


@pytest.fixture(scope="module")
def settled():
    return js.master.stationary(PAIR)


@pytest.fixture(scope="module")
def course():
    return js.master.solve(PAIR, [0.0, 1.0, 40.0])


def test_questions(settled, course):
    counts = np.arange(12)
    joint = np.outer(stats.poisson(2).pmf(counts[:5]), stats.poisson(4).pmf(counts))
    np.testing.assert_allclose(settled.pmf("B", "A", size=(5, 12)), joint, atol=1e-9)
    np.testing.assert_allclose(
        course.pmf("total", size=12)[-1], stats.poisson(6).pmf(counts), atol=1e-9
    )
    np.testing.assert_array_equal(
        course.quantile("A", [0.1, 0.9])[:, -1], stats.poisson(4).ppf([0.1, 0.9])
    )
    assert settled.cov("total", "B") == pytest.approx(2)
    assert jax.jit(lambda d: d.mean("_$x<"))(settled) == pytest.approx(2)
    with pytest.raises(js.ModelError, match="not counts"):
        settled.pmf("_$x<")
    with pytest.raises(js.ModelError, match="Did you mean 'total'"):
        settled.mean("totl")


def test_samples(course):
    drawn = course.sample(20_000, seed=0, time=1.0)
    assert_poisson(drawn["A"], 4 * -np.expm1(-1))
    assert_frequency(drawn["B"] == 0, np.exp(2 * np.expm1(-1)))
    np.testing.assert_array_equal(course.sample(10, seed=0, time=1.0)["A"], drawn["A"][:10])


def test_saving_and_tables(settled, course, tmp_path):
    for result in (settled, course):
        result.save(tmp_path / "result.nc")
        again = js.open(tmp_path / "result.nc")
        np.testing.assert_array_equal(again.pmf("A", "B"), result.pmf("A", "B"))
        assert repr(again) == repr(result)
        assert result.to_pandas()["A_mean"].iloc[-1] == pytest.approx(4)
        assert "_$x&lt;" in result._repr_html_()
    assert course.to_xarray()["B_pmf"].sel(time=40.0, B_count=0) == pytest.approx(np.exp(-2))


def test_plots(settled, course):
    swept = js.master.stationary(js.models.birth_death(), sweep={"k": [2.0, 9.0]})
    np.testing.assert_allclose(swept.plot().lines[0].get_ydata(), [2, 9])
    heat = settled.plot_joint("A", "B").collections[0].get_array()
    assert heat[0, 1] == pytest.approx(4 * np.exp(-6))
    assert course.plot_evolution("B").collections[0].get_array()[0, 0] == pytest.approx(1)
    assert swept.plot_evolution("X").get_xlabel() == "k"
    ax = course.plot_histogram("A", ax=settled.plot())
    assert len(ax.patches) == 5
    ax.figure.canvas.draw()
    plt.close("all")


def test_paths_start_from_the_stationary_law():
    net = js.models.birth_death()
    options = {
        "seed": 3,
        "initial": js.Stationary(params={"k": 4.0}),
        "sweep": {"k": [4.0, 9.0], "gamma": [1.0, 0.5]},
    }
    run = js.simulate(net, [0.0, 1.0], n=4000, **options)
    assert_poisson(run["X"][1, 1, :, 0], 8)
    assert_poisson(run["X"][0, 0, :, 1], 4)  # which fails if a start shares its path's draws
    assert_poisson(run["X"][1, 0, :, 1], 9 - 5 / np.e)
    assert (run["X"][0, 0, :, 0] != run["X"][1, 0, :, 0]).any()
    piece = js.simulate(net, [0.0, 1.0], n=10, first_chain=100, **options)
    np.testing.assert_array_equal(piece["X"], run["X"][:, :, 100:110])
    with pytest.raises(js.ModelError, match="per_chain= varies 'k'"):
        js.simulate(net, 1.0, seed=0, initial=js.Stationary(), per_chain={"k": [1.0, 2.0]})


def test_statistics_start_from_a_distribution():
    net = js.models.birth_death()
    start = js.Distribution.from_pmf(net, "X", [0.5, 0.0, 0.5])
    run = js.simulate(net, [0.0, 1.0], n=3000, seed=0, initial=start)
    assert_frequency(run["X"][:, 0] == 2, 0.5)
    summed = js.statistics(net, [0.0, 1.0], n=3000, seed=0, initial=start)
    np.testing.assert_allclose(summed.mean("X"), run.mean("X"))
    with pytest.raises(js.ModelError, match="first_chain="):
        js.simulate(net, 1.0, n=10**13, seed=0, initial=start)
    with pytest.raises(js.ModelError, match="species are M, P"):
        js.simulate(js.models.gene_expression(), 1.0, seed=0, initial=start)


def test_statistics_draw_their_starts_in_batches(monkeypatch):
    net, sizes, draw = js.models.birth_death(), [], starts.drawn
    start = js.Distribution.from_pmf(net, "X", [0.5, 0.0, 0.5])
    options = {"n": 1000, "seed": 0, "initial": start, "first_chain": 7}
    rates = np.linspace(1, 9, 1000)
    run = js.simulate(net, [0.0, 1.0], per_chain={"k": rates}, **options)

    def pmf(rates):
        kept = {"histogram": "X", "size": 30, "per_chain": {"k": rates}}
        return js.statistics(net, [0.0, 1.0], **kept, **options).pmf("X", size=30)

    monkeypatch.setattr(starts, "_NUMBERS_A_BATCH", 0)
    monkeypatch.setattr(starts, "drawn", lambda *given: sizes.append(len(given[3])) or draw(*given))
    for found in (pmf(rates), jax.jit(pmf)(rates)):
        np.testing.assert_allclose(found, run.pmf("X", size=30), atol=1e-12)
    assert max(sizes) == 256


def test_a_stationary_start_holds_the_rates_at_t0():
    lines = ["0 -> X @ ramp*(1 + t)", js.Reaction("X -> 0", lambda x, p, t: t * x["X"])]
    net = js.Network(lines, {"ramp": js.Interpolated([0, 4], [0.0, 8.0])})
    start = js.Stationary()
    assert js.master.stationary(start.model(net, 2.0)).mean("X") == pytest.approx(6)
    found = js.statistics(net, [2.0], t0=2.0, initial=start, method=js.ODE())
    assert found.mean("X")[0] == pytest.approx(6)


def test_the_rate_equations_start_from_the_mean():
    run = js.simulate(
        js.models.birth_death(), [0.0], method=js.ODE(), initial=js.Stationary({"k": 2.5})
    )
    assert run["X"][0, 0] == pytest.approx(2.5)


def test_the_command_line(tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["master", "birth_death", *map(str, arguments)])
        return stop.value.code, "".join(capsys.readouterr())

    code, text = run("--sweep", "k=4,9")
    assert (code, text.splitlines()[2].split()) == (0, ["X", "9", "9", "3"])
    table, picture = tmp_path / "out.csv", tmp_path / "out.png"
    assert run("--until", 1, "--points", 2, "--set", "k=2", "-o", table, "--plot", picture)[0] == 0
    assert pd.read_csv(table)["X_mean"].iloc[-1] == pytest.approx(2 - 2 / np.e)
    assert picture.stat().st_size > 1000
    code, text = run("--bounds", "X=0:5")
    assert code == 1
    assert "Widen --bounds" in text


@pytest.mark.parametrize("timing", [{"at": 2}, {"every": 1}])
@pytest.mark.slow
def test_a_start_does_not_repeat_its_last_event(timing):
    net = js.Network("0 -> X @ 3", events=[js.Event(**timing, set={"X": "X + 10"})])
    law = js.master.solve(net, [2.0])
    for solve in (js.master.solve, js.moments.solve, js.simulate):
        seed = {"seed": 0} if solve is js.simulate else {}
        with pytest.raises(js.ModelError, match="would run again"):
            solve(net, [2.5], initial=law, t0=2.0, **seed)
    pieces = js.master.solve(net, [2.5], initial=js.master.solve(net, [2.2]), t0=2.2)
    assert pieces.mean("X") == pytest.approx(law.mean("X") + 1.5)
