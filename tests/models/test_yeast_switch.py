import numpy as np
import pytest
from expectations import SIGMAS
from scipy import stats

import jaxsim as js

YEAST = js.models.yeast_switch()
LEAP = js.TauLeap(dt=1.0)
MEDIA = {"GAL": [1, 1, 0], "METH": [1, 0, 0]}


def green(run):
    return np.asarray(run["GFP"] > run["CFP"])


def test_each_medium_has_its_winner_and_the_mean_follows_the_rate_equations():
    equations = js.simulate(YEAST, 1000.0, method=js.ODE(), per_chain=MEDIA)
    assert green(equations)[:, -1].tolist() == [True, False, False]
    for chain, winner in ((0, "GFP"), (2, "CFP")):
        medium = {name: doses[chain] for name, doses in MEDIA.items()}
        cells = js.simulate(YEAST, 1000.0, n=300, seed=0, method=LEAP, params=medium)
        assert (green(cells)[:, -1] == (winner == "GFP")).all()
        # The loser's few molecules repress unevenly, which the rate equations miss by about 1%.
        expected = equations[winner][chain, 30:]
        bound = SIGMAS * cells.standard_error(winner)[30:] + 0.01 * expected
        assert (abs(cells.mean(winner)[30:] - expected) < bound).all()


@pytest.mark.parametrize(
    ("params", "low", "high"),
    [({}, 0.005, 0.1), ({"lambda4": 0.3}, 0.9, 1), ({"K4": 15}, 0.9, 1)],
)
def test_with_galactose_alone_the_parameters_set_the_odds(params, low, high):
    cells = js.simulate(YEAST, 1000.0, n=1000, seed=0, method=LEAP, params={"METH": 0} | params)
    assert low < green(cells)[:, -1].mean() <= high


def test_the_contest_is_fair_between_equal_proteins():
    fair = {"METH": 0, "GAL": 1e6, "lambda4": YEAST.params["lambda2"]}
    cells = js.simulate(YEAST, 1000.0, n=1000, seed=0, method=LEAP, params=fair)
    assert abs(green(cells)[:, -1].mean() - 0.5) < SIGMAS * 0.5 / np.sqrt(1000)


def test_leaping_gives_the_exact_method_s_law():
    leaped, exact = (
        js.simulate(YEAST, 300.0, n=3000, seed=seed, method=method, params={"METH": 0})
        for seed, method in enumerate((LEAP, None))
    )
    for name in ("GFP", "CFP"):
        assert stats.ks_2samp(leaped[name][:, -1], exact[name][:, -1]).pvalue > 1e-5


@pytest.mark.parametrize("method", [LEAP, pytest.param(js.ODE(), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("rate", "leads"), [(0.0, [1, 1, 1, 1]), (0.2, [1, 0, 1, 0])])
def test_the_inputs_flip_the_switch_only_with_active_removal(method, rate, leads):
    params = {
        "GAL": js.Steps({0: 1, 900: 0}),
        "METH": js.Steps({0: 1, 300: 0, 600: 1, 900: 0}),
        "remove_GFP": js.Steps({0: 0, 300: rate, 360: 0, 900: rate, 960: 0}),
        "remove_CFP": js.Steps({0: 0, 600: rate, 660: 0}),
    }
    n = 200 if method is LEAP else 1
    run = js.simulate(YEAST, [300, 600, 900, 1200], n=n, seed=0, method=method, params=params)
    np.testing.assert_allclose(green(run).mean(axis=0), leads, atol=0.02)
