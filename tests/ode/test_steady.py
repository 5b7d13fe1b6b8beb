import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsim as js
from jaxsim.formats import load
from jaxsim.ode import bifurcation, steady_states

SCHLOGL = js.Network("2X <-> 3X @ 0.15, 0.0015\n0 <-> X @ 20, k4", {"k4": 3.5})
TOGGLE = js.Network(
    "0 -> U ; a/(1 + V^2)\n0 -> V ; a/(1 + U^2)\nU -> 0 @ 1\nV -> 0 @ 1", {"a": 3}, {"U": 1}
)


def test_all_three_states_of_a_bistable_model():
    states = steady_states(SCHLOGL)
    assert_allclose([s.state["X"] for s in states], np.sort(np.roots([-0.0015, 0.15, -3.5, 20])))
    assert [s.stable for s in states] == [True, False, True]


@pytest.mark.parametrize("unit", [1.0, 1e-15])
def test_conserved_totals_are_the_starts(unit):
    binding = js.Network("A + B <-> C @ k, 2", {"k": 1 / unit}, observables={"all": "A + C"})
    (found,) = steady_states(binding, initial={"A": 3 * unit, "B": 2 * unit})
    assert_allclose([found[name] / unit for name in ("A", "B", "C", "all")], [2, 1, 1, 3])
    assert found.stable
    assert_allclose(found.eigenvalues, [-5])


def test_states_on_the_boundary_and_centres():
    states = steady_states(js.Network("X -> 2 X @ 2\nX + Y -> 2 Y @ 0.1\nY -> 0 @ 3"))
    assert_allclose([list(s.state.values()) for s in states], [[0, 0], [30, 20]])
    assert not any(s.stable for s in states)


def test_a_state_where_three_merge_is_found_once():
    (found,) = steady_states(TOGGLE, params={"a": 2})
    assert_allclose([found["U"], found["V"]], 1, rtol=1e-4)


def test_rate_rules_keep_their_totals_and_may_be_negative():
    rules = {"x": "y - x - 5", "y": "x - y + 5"}
    (found,) = steady_states(js.Network("", {"x": 1, "y": 0}, derivatives=rules))
    assert_allclose([found["x"], found["y"]], [-2, 3])


def test_more_species_than_a_kernel_takes():
    ring = [f"0 <-> X{i} @ 6, 1\nX{i} + X{(i + 1) % 17} -> X{(i + 2) % 17} @ 1" for i in range(17)]
    (found,) = steady_states(js.Network(ring), starts=8)
    assert_allclose(list(found.state.values()), 2)


def test_endless_growth_has_none():
    assert steady_states(js.Network("0 -> X ; 1/(1 + X)")) == []


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (js.Network("S + I -> 2 I @ 0.1\nI -> R @ 1", initial={"S": 99, "I": 1}), "continuum"),
        (js.Network("0 <-> X @ t, 1"), "depend on time"),
        (js.Network("0 <-> X @ u, 1", {"u": js.Steps({0: 1, 2: 0})}), "input 'u'"),
        (js.Network("0 <-> X @ 1, 1", events=js.Event(at=1, set={"X": 0})), "events"),
        (js.Network("0 -> X @ 1 after 1"), "delayed"),
    ],
)
def test_refusals(network, words):
    with pytest.raises(js.ModelError, match=words):
        steady_states(network)


def test_the_s_shaped_curve():
    diagram = bifurcation(SCHLOGL, "k4", (2, 5))
    x = np.sort(np.roots([-0.003, 0.15, 0, -20]))[1:]
    assert_allclose(diagram.folds, 0.3 * x - 0.0045 * x**2, rtol=1e-8)
    assert_allclose([fold.state["X"] for fold in diagram.folds], x, rtol=1e-6)
    (branch,) = diagram.branches
    along = branch["X"]
    assert_allclose(branch.values, 0.15 * along - 0.0015 * along**2 + 20 / along)
    assert_allclose(sorted(branch.values[[0, -1]]), [2, 5])
    assert (branch.stable == ((along < x[0] - 1e-4) | (along > x[1] + 1e-4))).all()
    drawn = [line for line in diagram.plot().lines if len(line.get_xdata()) > 2]
    assert [line.get_linestyle() for line in drawn] == ["-", "--", "-"]


def test_a_pitchfork_is_no_fold():
    diagram = bifurcation(TOGGLE, "a", (1, 4))
    assert (len(diagram.branches), diagram.folds) == (2, [])
    even = next(branch for branch in diagram.branches if np.allclose(branch["U"], branch["V"]))
    assert (even.stable == (even.values < 2)).all()


def test_a_closed_branch():
    ring = js.Network("0 -> X ; 1 - (X - 3)^2 - (k - 2)^2", {"k": 2})
    diagram = bifurcation(ring, "k", (0, 4))
    assert len(diagram.branches) == 1
    assert_allclose(diagram.folds, [1, 3])


def test_a_branch_ends_where_an_amount_reaches_zero():
    epidemic = js.Network("S + I -> 2 I @ 0.1\nI -> S @ 1", initial={"S": 5})
    diagram = bifurcation(epidemic, "S", (1, 30))
    clear, endemic = sorted(diagram.branches, key=lambda branch: branch["I"].max())
    assert (clear.stable == (clear.values < 10)).all()
    assert_allclose(endemic["I"], endemic.values - 10, atol=1e-6)
    assert_allclose(endemic.values.min(), 10, atol=1e-4)


@pytest.mark.parametrize(("name", "limits"), [("K4", (1, 2)), ("k4", (2, 1)), ("k4", 3)])
def test_bad_ranges(name, limits):
    with pytest.raises(js.ModelError, match="'k4'"):
        bifurcation(SCHLOGL, name, limits)


@pytest.mark.slow
def test_the_lac_operon(data):
    lac = load(data / "biomodels/BIOMD0000000065.xml")
    states = steady_states(lac, initial={"L_e": 0.04})
    assert_allclose([s["A"] for s in states], [5.897e-3, 3.759e-2, 0.2358], rtol=1e-3)
    assert [s.stable for s in states] == [True, False, True]
    assert_allclose(bifurcation(lac, "L_e", (0, 0.1)).folds, [0.028, 0.062], atol=1e-3)


def test_growth_as_a_root_makes_zero_unstable():
    net = js.Network("X -> 2 X ; 2*X^n\nX -> 0 @ 0.5", {"n": 0.75})
    assert [(round(x["X"]), x.stable) for x in steady_states(net)] == [(0, False), (256, True)]
    assert steady_states(net, params={"n": 2})[0].stable
    pair = js.Network("0 -> X ; 3*sqrt(X*Y)\n0 -> Y ; X/(1 + X)\nX -> 0 @ 1\nY -> 0 @ 1")
    assert [x.stable for x in steady_states(pair)] == [False, True]


def test_a_diagram_goes_on_past_a_corner():
    text = "S + I -> 2 I @ b\nI -> S @ 1\nI -> S ; min(2*I, 100)"
    diagram = js.ode.bifurcation(
        js.Network(text, {"b": 0.001}, {"S": 990, "I": 10}), "b", (5e-4, 5e-3)
    )
    assert diagram.folds[-1] == pytest.approx(3 / 950)
    (treated,) = (own for own in diagram.branches if 1 < own["I"].max() < 51)
    np.testing.assert_allclose(treated["I"], 1000 - 3 / treated.values, atol=1e-5)


def test_a_branch_that_goes_off_to_infinity_has_no_false_folds():
    runaway = js.Network("0 -> T ; d*exp(T)\nT -> 0 @ 1", {"d": 0.2})
    assert js.ode.bifurcation(runaway, "d", (0, 1)).folds == [pytest.approx(np.exp(-1))]
