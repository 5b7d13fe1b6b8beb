"""The meaning of SBML, on models that are written in Antimony for short."""

import math

import antimony
import libsbml
import numpy as np
import pytest
from numpy.testing import assert_allclose
from ode_support import solve

import jaxsim as js


@pytest.fixture
def loaded(tmp_path):
    def load(text, edit=lambda xml: xml, **options):
        antimony.clearPreviousLoads()
        assert antimony.loadAntimonyString(text) >= 0, antimony.getLastError()
        path = tmp_path / "model.xml"
        path.write_text(edit(antimony.getSBMLString(antimony.getMainModuleName())))
        return js.load(path, **options)

    return load


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("plus() + times() + plus(3)", 4),
        ("and() + or() + xor() + xor(true, true, true)", 2),
        ("lt(1, 2, 3) + 2*lt(1, 3, 2) + 4*eq(2, 2, 2) + 8*neq(1, 2) + 16*geq(3, 3, 1)", 29),
        ("implies(false, false) + 2*implies(true, false) + 4*not(0) + 8*and(2, -1)", 13),
        ("quotient(-7, 2) + rem(-7, 2)/10", -3.1),
        ("min(3, 1, 2) + max(4)", 5),
        ("root(3, 27) + sqrt(16) + log(2, 8) + log10(100) + ln(exponentiale)", 13),
        ("sec(1) + csch(1) + cot(1)", 1 / math.cos(1) + 1 / math.sinh(1) + 1 / math.tan(1)),
        ("arccot(-2) + arcsec(2) + arccoth(2)", math.atan(-0.5) + math.acos(0.5) + math.atanh(0.5)),
        ("factorial(5) + ceil(-1.5) + floor(-1.5) + abs(-1)", 118),
        ("avogadro/1e23 + pi", 6.02214179 + math.pi),
        ("piecewise(1, false, 2, true, 3, true, 4)", 2),
        ("piecewise(1, false)", math.nan),
        ("-INF", -math.inf),
        ("piecewise(" + "".join(f"{i}, 77 <= {i}, " for i in range(400)) + "-1)", 77),
        (" + ".join(["1"] * 500), 500),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mathematics(loaded, formula, value):
    mathml = libsbml.writeMathMLToString(libsbml.parseL3Formula(formula)).partition("?>")[2]

    def edit(xml):
        return xml[: xml.index("<math")] + mathml + xml.partition("</math>")[2]

    assert_allclose(loaded("p = 1 + 1", edit).params["p"], value, rtol=1e-14)


def test_species_are_amounts_and_laws_read_concentrations(loaded):
    network = loaded(
        "compartment C = 2; species S in C = 3; J: S => ; k*S; k = 5; T in C := 2*S; species T"
    )
    scope = network.scope(network.amounts)
    assert (scope["S"], scope["T"], scope["J"]) == (6, 12, 15)
    assert list(network.observables) == ["T"]
    assert network.replace(params={"C": 4}).initial == {"S": 12}


def test_a_size_may_follow_from_a_concentration(loaded):
    text = "compartment C = 2*p; species S in C = 3; p = 1"
    assert loaded(text, lambda xml: xml.replace("> p <", "> S <")).initial == {"S": 18}


def test_functions_do_not_capture_names(loaded):
    network = loaded(
        "function f(a, b) a - 2*b end; function g(b, a) f(b, a)*a end; a = 5; b = 1; p = g(a, b)"
    )
    assert network.params["p"] == 3


def test_rules_for_concentrations_in_changing_compartments(loaded):
    network = loaded(
        """compartment C = 1, D; C' = 1; D := exp(time)*C
        species S in C = 1, T in D = 2, U in C = 4
        S' = 3; T' = 1; J: U => ; 1; r := rateOf(U); s := rateOf(S)"""
    )
    run = solve(network, [1], ["S", "T", "r", "s"])
    assert_allclose(np.ravel(list(run.values())), [8, 6 * np.e, -1 / 2 - 3 / 4, 3], rtol=1e-7)


def test_a_concentration_is_set_in_the_size_found_when_the_event_runs(loaded):
    network = loaded(
        """compartment C = 1; species S in C = 1; p = 5
        at 2 after time > 1: S = p, C = 10; at time > 2: C = 3, p = 7"""
    )
    assert solve(network, [4])["S"] == 15


def test_stoichiometry_that_varies(loaded):
    network = loaded("J: => n S; 2; n := time; S = 0; p := n")
    run = solve(network, [3], ["S", "p"])
    assert_allclose([run["S"], run["p"]], [[9], [3]])


def test_equal_priorities_take_turns_at_random(loaded):
    network = loaded(
        """last = 0; a = 0; b = 0
        at time - last >= 0.01, persistent=false, priority=1: last = time, a = a + 1
        at time - last >= 0.01, persistent=false, priority=1: last = time, b = b + 1"""
    )
    run = solve(network, [0.07, 10, 50, 100], ["a", "b"])
    assert (run["a"] + run["b"]).tolist() == [7, 1000, 5000, 10_000]
    assert abs(run["a"][-1] - 5000) < 4 * math.sqrt(2500)


def test_volume_keeps_concentrations_and_ratios(loaded):
    text = """unit substance = 1e-6 mole; compartment C = 2, D = 6; species S in C = 3, T in D = 1
        J: S => T; C*S^2; at time > 1: S = 5"""
    scale = 1e-6 * 6.02214076e23 * 1e-15 / 2
    plain, scaled = (solve(loaded(text, **x), [0, 2]) for x in ({}, {"volume": 1e-15}))
    assert_allclose(list(scaled.values()), scale * np.array(list(plain.values())), rtol=1e-7)
    assert loaded(text, molecules_per_unit=10).initial == {"S": 60, "T": 60}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1; y := delay(x, 1)", "delay csymbol"),
        ("x = 1; var y; 0 = x - y", "algebraic"),
        ("y := normal(0, 1)", "distrib"),
        ("J: A => ; k*A; A = 1", "'k' is used"),
        ("J: A => B; ; A = 1", "no kinetic law"),
    ],
)
def test_what_is_not_simulated_is_refused(loaded, text, words):
    with pytest.raises(js.ModelError, match=words):
        loaded(text)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("<ci> kon </ci>", "<ci> Kon </ci>", "Line .*'Kon' is not defined. Did you mean 'kon'"),
        ('species="A"', 'species="Z"', "no species 'Z'"),
        ('id="kon"', 'id="A"', "used twice"),
        ("<times/>", "<bogus/>", "Line"),
    ],
)
def test_a_faulty_model_is_named(loaded, old, new, words):
    with pytest.raises(js.ModelError, match=words):
        loaded("J: A => ; kon*A; A = 1; kon = 1", lambda xml: xml.replace(old, new))


def test_constraints_are_not_dropped_in_silence(loaded):
    with pytest.warns(UserWarning, match="constraints"):
        loaded("J: A => ; A; A = 1; constraint: A > 0.5")
