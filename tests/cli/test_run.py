import shlex

import numpy as np
import pandas as pd
import pytest
from expectations import assert_poisson

import jaxsim as js
from jaxsim.cli import main, options


@pytest.fixture
def jaxsim(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line):
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(line))
        return ended.value.code, *capsys.readouterr()

    return call


def test_the_main_job(jaxsim, tmp_path):
    js.models.birth_death(gamma=0.1, k=1).to_sbml("model.xml")
    code, _, errors = jaxsim("run model.xml --until 50 -n 100000 --seed 0 --plot run.png -o run.nc")
    assert (code, errors) == (0, "")
    run = js.open("run.nc")
    assert (run.engine, run["X"].shape) == ("fused", (100_000, 101))
    assert_poisson(run["X"][:, -1], 10 * (1 - np.exp(-5)))
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_and_the_csv_are_pythons_result(jaxsim):
    run = js.simulate(
        js.models.birth_death(k=3, X=7), [0, 1, 2], n=50, seed=1, sweep={"gamma": [1, 2]}
    )
    line = "run birth_death --until 2 --points 3 -n 50 --seed 1"
    line += " --set k=3 --set X=7 --sweep gamma=1:2:2"
    rows = [row.split() for row in jaxsim(line)[1].splitlines()[1:]]
    expected = [[1, 2], [2, 2], run.mean("X")[:, -1], run.std("X")[:, -1]]
    np.testing.assert_allclose(np.array(rows, float).T, expected, rtol=1e-5)
    assert jaxsim(line + " -o run.csv")[0] == 0
    np.testing.assert_array_equal(pd.read_csv("run.csv")["X"], np.ravel(run["X"]))


@pytest.mark.parametrize("method", options.METHODS)
def test_every_method_has_a_name(jaxsim, method):
    step = "--dt 0.001" * (method in ("fixed-step", "langevin"))
    code, table, _ = jaxsim(f"run birth_death --until 1 -n 2000 --seed 0 --method {method} {step}")
    assert code == 0
    assert float(table.split()[-2]) == pytest.approx(6.3212, abs=4.5 * np.sqrt(6.3212 / 2000))


def test_a_name_is_no_spreadsheet_formula(jaxsim, tmp_path):
    blocks = {"species": "1 @c::A() 5", "reactions": "1 1 0 1.0"}
    text = "".join(f"begin {name}\n{line}\nend {name}\n" for name, line in blocks.items())
    (tmp_path / "model.net").write_text(text)
    assert jaxsim("run model.net --until 1 --seed 0 -o run.csv")[0] == 0
    assert list(pd.read_csv("run.csv")) == ["chain", "time", "'@c::A()"]


def test_info_and_models(jaxsim):
    assert "2 X -> 3 X @ k1" in jaxsim("info schlogl")[1]
    assert jaxsim("--version")[:2] == (0, f"jaxsim {js.__version__}\n")
    assert "--max-firings" in jaxsim("run --help")[1]
    assert [line.split()[0] for line in jaxsim("models")[1].splitlines()] == js.models.__all__


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("run shlogl --until 1 --seed 0", 2, "Did you mean 'schlogl'"),
        ("run missing.xml --until 1 --seed 0", 2, "missing.xml"),
        ("run sir --until 1", 2, "--seed 0"),
        ("run sir --until -1 --seed 0", 2, "--until"),
        ("run sir --until 1 --seed 0 -n many", 2, "-n needs a number"),
        ("run sir --until 1 --seed 0 --set bta=1", 2, "Did you mean 'beta'"),
        ("run sir --until 1 --seed 0 --set beta", 2, "NAME="),
        ("run sir --until 1 --seed 0 --sweep beta=1:2", 2, "FIRST:LAST:COUNT"),
        ("run sir --until 1 --seed 0 --method tauleap", 2, "'tau-leap'"),
        ("run sir --until 1 --seed 0 --method langevin", 2, "--dt"),
        ("run sir --until 1 --seed 0 -o run.txt", 2, ".nc or .csv"),
        ("run sir --until 1 --seed 0 --plot nowhere/run.png", 2, "does not exist"),
        ("run sir --until 1 --seed 0 --set nu=-1", 1, "'I -> R @ nu' is -1"),
    ],
)
def test_mistakes_get_one_line(jaxsim, tmp_path, line, code, message):
    ended, printed, errors = jaxsim(line)
    assert (ended, printed, errors.count("\n")) == (code, "", 1)
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_moments(jaxsim):
    code, printed, _ = jaxsim("moments schlogl")
    assert code == 0 and "40.2568" in printed and "maxent closure of order 12" in printed
    assert jaxsim("moments gene_expression --until 100 -o gene.csv")[0] == 0
    assert pd.read_csv("gene.csv")["P_var"].iloc[-1] == pytest.approx(3595.9222)
    assert "d<X>/dt = k - gamma*<X>" in jaxsim("moments birth_death --equations")[1]
    code, _, errors = jaxsim("moments vilar --closure normal --order 9")
    assert code == 2 and "--max-equations" in errors
    assert "Did you mean 'linear-noise'" in jaxsim("moments sir --closure linear")[2]
