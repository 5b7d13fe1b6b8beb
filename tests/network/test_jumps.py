import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsim as js
from jaxsim.network.expression import Symbol
from jaxsim.network.jumps import for_jumps
from jaxsim.network.parser import parse
from jaxsim.network.reaction import Step, parse_line

STATE = {"A": 5.0, "B": 3.0, "I": 2.0}


def reversible(equation, law):
    step = parse_line(f"{equation} ; {law}")[0]._replace(reversible=True)
    return js.Network([step, "A + B + I -> 0 @ 0"], {"k": 2}, observables={"net": "A - B/k"})


@pytest.mark.parametrize(
    ("equation", "law", "expected"),
    [
        ("A -> B", "k*A - k*B", [10, 6]),
        ("A -> B", "3*(k*(A - B/4)/(1 + A + B))", [10 / 3, 0.5]),
        ("A -> B", "-k*(B - A)", [10, 6]),
        ("A -> B", "k*net", [10, 3]),
        ("A -> B", "k*A*(1 - B/(4*A))", [10, 1.5]),
        ("A -> B", "where(t < 1, A - B, A)", [5, 3]),
        ("0 -> A", "k - 3*A", [2, 15]),
        ("A -> 0", "k*(A - 1)", [10, 2]),
        ("2 A -> B", "k*A*(A - 1)/2 - B", [20, 3]),
        ("2 A -> 3 A", "A*(A - 1) - A*(A - 1)*(A - 2)/6", [20, 10]),
        ("2 A -> B", "k*A*(A - 1)/2", [20]),
        ("2 A -> 0", "k*(A^2 - A)", [40]),
        ("A -> B", "k*A*(1 - I/(k + I))", [5]),
        ("A -> B", "max(A - B, 0) + (A - B)^2", [6]),
        ("A -> B", "A*(1 - exp(-k*B))", [5 * (1 - np.exp(-6))]),
        ("A -> B", "A*(1 - k*exp(-B))", [5 * (1 - 2 * np.exp(-3))]),
        ("A -> B", "A*(1 - (1 - k/10)^B)", [2.44]),
        ("0 -> B", "13*(1 - B^2/(k^2 + B^2))", [4]),
        ("A -> 0", "A + I + k - sqrt((A + I + k)^2 - 4*A*I)", [9 - 41**0.5]),
        ("A -> B", "k*A*(1 - B/(B + k)) - B", [4, 3]),
        ("A -> B", "1e30*A - 1e-30*B", [5e30, 3e-30]),
        ("A -> B", "A - where(k == 2, B, 0)", [5, 3]),
        ("0 -> B", "k - B/6e23", [2, 5e-24]),
        ("0 -> B", "1 - (B/6e11)/(k + B/6e11)", [1]),
        ("A -> 2 A", "k*A*(1 - (A + B)/20)", [10, 4]),
    ],
)
def test_net_laws_are_split(equation, law, expected):
    network = reversible(equation, law)
    jumping = network.restructured(for_jumps(network))
    assert_allclose(jumping.propensities(STATE)[:-1], expected)
    drifts = (net.stoichiometry @ net.propensities(STATE) for net in (network, jumping))
    assert_allclose(*drifts)
    assert not any(step.reversible for step in jumping.reactions)
    assert for_jumps(network.replace(params={"k": 3})) is jumping.structure


@pytest.mark.parametrize(
    "law", ["log(A/B)", "(A - B)^3", "tanh(A - B)", "(A - B)*(k - B)", "A - k"]
)
def test_laws_that_cannot_be_split(law):
    with pytest.raises(js.ModelError, match=r"cannot be split.*js\.ODE"):
        for_jumps(reversible("A -> B", law))


def test_constant_coefficients_are_folded_and_guarded():
    step = Step((), (("A", parse("2*n")),), law=parse("k"))
    network = js.Network([step], {"n": 1.5, "k": 7})
    folded = network.restructured(for_jumps(network))
    assert folded.reactions[0].products == (("A", 3.0),)
    assert folded.propensities([0]) == 7
    assert np.isnan(folded.replace(params={"n": 2}).propensities([0]))
    assert for_jumps(network.replace(params={"n": -1})).reactions[0].reactants == (("A", 2.0),)

    loaded = network.restructured(dataclasses.replace(network.structure, nominal=(("n", 1.5),)))
    assert jax.jit(lambda net: for_jumps(net).reactions[0].products[0][1])(loaded) == 3


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (js.Network("A -> 0.5 B @ 1"), "0.5 of 'B'"),
        (js.Network("A -> 0 @ k", {"k": 1}, derivatives={"k": "1"}), "'k' follows a rate rule"),
        (js.Network([Step((), (("A", Symbol("A")),), law=parse(1))]), "changes during a run"),
    ],
)
def test_refusals(network, words):
    with pytest.raises(js.ModelError, match=words):
        for_jumps(network)


@pytest.mark.parametrize(
    ("text", "directions"),
    [
        ("species $X; X := T - B; J: X -> B; k*X", 1),
        ("E := T - B - 2*A; J: A -> B; k*E", 1),
        ("species $R; R := T - B; J: R + A -> B; k*R*A - B", 2),
        ("J: A -> B; k*A*(T - B) - B", 2),
        ("J: A -> B; k*A*(T - B)", 1),
        ("J: -> B; k*(1 - B/30)", 2),
        ("J: -> B; k*(T - B)", 2),
        ("species $T; J: A -> B; k*A*(T - B)", 1),
        ("species $X; X := T - A; J: A -> X; k*A - X", 2),
        ("species $T; J: A -> T; k*A/(1 + A + T) - k*T/(1 + A + T)", 2),
        ("species $T; d := T - B; J: T -> B; k*d", 2),
        ("v := k*(T - B); J: -> B; v", 2),
        ("v := T - k*B; J: -> B; v", 2),
        ("J: B -> 2 B; k*B*(T - B)", 2),
    ],
)
def test_what_is_left_of_a_total_is_an_amount(tmp_path, text, directions):
    """Antimony's plain arrow marks a reaction as reversible."""
    (path := tmp_path / "model.ant").write_text(f"species A = 5, B = 3; T = 20; k = 2; {text}")
    network = js.load(path)
    jumping = network.restructured(for_jumps(network))
    rates = jumping.propensities(network.initial)
    assert len(rates) == directions
    if text.endswith("- B"):
        assert_allclose(rates, [2 * 5 * 17, 3])


def test_a_gene_written_as_one_less_itself_stays_single(tmp_path):
    (path := tmp_path / "gene.ant").write_text("J1: -> G; 3*(1 - G); J2: G -> ; G; G = 0")
    assert_allclose(js.master.stationary(js.load(path)).var("G"), 3 / 16)
