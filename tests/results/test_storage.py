import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import jaxsim as js

SAVED = Path(__file__).parent / "format1"
NET = js.Network(
    "0 -> geometric(b) X @ k\nX -> time @ g after 0.5",
    params={"k": js.Steps({0: 4.0, 1: 9.0}), "b": 2.0, "g": "b/4"},
    observables={"ratio": "X/(1 + time)"},
    events=js.Event(every=0.75, set={"X": "binomial(X, 0.5)"}, name="division"),
)
SWEPT = {"n": 6, "seed": 3, "sweep": {"b": [1.0, 3.0]}}
RESULTS = {
    "ensemble": lambda: js.simulate(NET, [0, 1, 2], max_firings=16, on_failure="flag", **SWEPT),
    "statistics": lambda: js.statistics(NET, [1, 2], histogram=[("X", "time")], **SWEPT),
    "passage": lambda: js.first_passage(NET, "X > 9", 2.0, method=js.TauLeap(0.05), **SWEPT),
    "trace": lambda: js.trace(NET, 2.0, seed=3),
    "ode": lambda: js.simulate(js.models.birth_death(), [0, 1], method=js.ODE(rtol=1e-7)),
}


def assert_same(opened, result):
    assert jax.tree.structure(opened) == jax.tree.structure(result)
    for ours, theirs in zip(*map(jax.tree.leaves, (opened, result)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_opens_whole(kind, tmp_path):
    result = RESULTS[kind]()
    result.save(tmp_path / "résultat.nc")
    assert_same(js.open(tmp_path / "résultat.nc"), result)


def test_files_of_format_1_open():
    """Never write these files again: they stand for what users have saved."""
    run, stats, passage, path, ode = (js.open(SAVED / f"{kind}.nc") for kind in RESULTS)
    assert str(run.network) == str(NET)
    assert (run.seed, run.method, passage.method) == (3, js.Direct(), js.TauLeap(0.05))
    with xr.open_dataset(SAVED / "ensemble.nc") as plain:
        np.testing.assert_array_equal(run["X"], plain["X"].fillna(-1))
    assert 0 < np.count_nonzero(run.status) < run.status.size
    onward = js.simulate(run.network, [2, 3], initial=run.final, on_failure="flag")
    np.testing.assert_array_equal(onward["X"][..., 0], run["X"][..., -1])
    with xr.open_dataset(SAVED / "statistics.nc") as plain:
        counts = np.arange(stats.pmf("X").shape[-1])
        np.testing.assert_allclose(stats.pmf("X") @ counts, plain["X_mean"])
    np.testing.assert_array_equal(passage.state["X"] > 9, np.isfinite(passage.times))
    assert path.times[path.reactions == -1][0] == 0
    assert ode["X"][0, 1] == pytest.approx(10 * (1 - np.exp(-1)))


def test_an_earlier_release_does_not_hand_on_its_next_firing():
    """Its stream may now give another wait, which could end before the time that was saved."""
    run = js.open(SAVED / "undisturbed.nc")
    onward = js.simulate(run.network, [1.0], initial=run.final)
    assert not onward.firings.any()


def test_distributions_of_format_1_open():
    """Birth and death with k = 2 from X = 0: Poisson, with the first birth after a wait of 1/2."""
    law, arrival, density = (
        js.open(SAVED / f"{kind}.nc") for kind in ("law", "arrival", "density")
    )
    assert law.pmf("X")[-1, 0] == pytest.approx(np.exp(-2 * (1 - np.exp(-1))))
    assert arrival.mean == pytest.approx(0.5)
    assert np.trapezoid(density.density("X"), density.grid("X")) == pytest.approx(1, abs=0.01)


def test_a_file_is_plain_netcdf_and_the_run_goes_on_from_it(tmp_path):
    run = js.simulate(NET, [1.0], n=9, seed=5, params={"b": 4})
    run.save(tmp_path / "run.nc")
    with xr.open_dataset(tmp_path / "run.nc") as plain:
        assert plain["time"].dims == ("chain", "time_")
        assert (plain.attrs["seed"], plain.attrs["method"]) == ("5", "Direct()")
        assert '"b": 4.0' in plain.attrs["parameters"]
        assert "X -> time @ g after 0.5" in plain.attrs["model"]
        assert plain.attrs["jax_version"] == jax.__version__
    opened = js.open(tmp_path / "run.nc")
    ours, theirs = (js.simulate(r.network, [3.0], initial=r.final)["X"] for r in (opened, run))
    np.testing.assert_array_equal(ours, theirs)


def test_awkward_names_and_python_functions(tmp_path):
    names = ["@c:A(b!1)/x", "jaxsim", "_c:A(b!1)_x"]
    net = js.Network.from_arrays(np.eye(3), lambda x, p, t: p["w"], names, {"w": np.arange(3.0)})
    run = js.simulate(net, 2.0, n=4, seed=0, dtype=np.uint8)
    run.save(tmp_path / "run.nc")
    opened = js.open(tmp_path / "run.nc")
    assert_same(dataclasses.replace(opened, origin=None), dataclasses.replace(run, origin=None))
    with pytest.raises(js.ModelError, match="was not saved"):
        js.simulate(opened.network, 1.0, seed=0)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(self, path, *arguments, **options):
        Path(path).write_text("half")
        raise OSError("no space left")

    (tmp_path / "run.nc").write_text("old")
    monkeypatch.setattr(xr.Dataset, "to_netcdf", full_disk)
    with pytest.raises(js.ModelError, match="no space left"):
        js.simulate(js.models.birth_death(), 1.0, seed=0).save(tmp_path / "run.nc")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_what_is_no_result_is_refused(tmp_path):
    whole = (SAVED / "ensemble.nc").read_bytes()
    for content in (b"", b"<sbml/>", whole[: len(whole) // 2]):
        (tmp_path / "bad.nc").write_bytes(content)
        with pytest.raises(js.ModelError, match=r"bad\.nc is not a whole result"):
            js.open(tmp_path / "bad.nc")
    xr.Dataset(attrs={"jaxsim_format": 99}).to_netcdf(tmp_path / "new.nc", engine="h5netcdf")
    with pytest.raises(js.ModelError, match="upgrade"):
        js.open(tmp_path / "new.nc")
    with pytest.raises(js.ModelError, match="no such file"):
        js.open(tmp_path / "missing.nc")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("fit", "k = 10.6 ± 1.5"),
        ("posterior", "k = 10.87, 95% from 8.353 to 15.12"),
        ("abc", "k = 10.37, 95% from 8.051 to 14.47"),
        ("sensitivity", "mean X in k, gamma, 100 chains"),
        ("chains", "4 chains of 20 draws, x0, 38% accepted"),
        ("lattices", "2 replicas of 4 x 4, T = 2, 10 records"),
        ("rates", "up = 0.2135 ± 0.027, down = 0.278 ± 0.044"),
        ("rare", "probability = 1.404e-05 ± 2.4e-06"),
        ("moments", "normal closure of order 2"),
    ],
)
def test_what_release_0_2_saved_opens_as_it_was_shown_then(name, shown, tmp_path):
    opened = js.open(SAVED / f"{name}.nc")
    assert shown in repr(opened)
    opened.save(tmp_path / "again.nc")
    again = js.open(tmp_path / "again.nc")
    assert again.to_xarray().identical(opened.to_xarray())
