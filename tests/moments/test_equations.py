import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsim as js

SIDE = st.lists(st.sampled_from("ABC"), max_size=3).map(lambda names: " + ".join(names) or "0")


@settings(max_examples=25)
@given(st.lists(st.tuples(SIDE, SIDE), min_size=1, max_size=4), st.integers(1, 4))
def test_the_matrices_are_the_generator_on_monomials(reactions, order):
    lines = [f"{left} -> {right} @ {0.5 + i}" for i, (left, right) in enumerate(reactions)]
    net = js.Network([*lines, "A -> B @ 0.3"])
    net = net.replace(initial={name: 4 + i for i, name in enumerate(net.species)})
    equations = js.moments.equations(net, order)
    free = [net.species.index(name) for name in equations.species]
    size = len(equations.moments)

    def monomials(x):
        return np.prod(x[free] ** equations.exponents, axis=1)

    for x in (net.amounts, net.amounts + net.stoichiometry[:, -1]):
        jumps = [monomials(x + change) - monomials(x) for change in net.stoichiometry.T]
        found = equations.A @ monomials(x)[:size] + equations.A_higher @ monomials(x)[size:]
        np.testing.assert_allclose(found, (net.propensities(x) @ jumps)[:size], atol=1e-5)


def test_conserved_totals_are_eliminated():
    equations = js.moments.equations(js.models.michaelis_menten(), 2)
    assert equations.moments == ("1", "S", "E", "S^2", "S*E", "E^2")
    assert equations.higher == ("S^2*E", "S*E^2")
    assert equations.eliminated == {"C": "10 - E", "P": "-S + E"}
    assert js.moments.equations(js.models.gene_expression(), 5).A_higher.shape == (21, 0)


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("line", ["2 X -> 0 @ {}", "X -> 0 ; {}*X*(X - 1)"])
def test_a_constant_of_0_or_1_is_like_a_symbol(value, line):
    plain = js.moments.equations(js.Network(line.format(value)), 3)
    symbol = js.moments.equations(js.Network(line.format("k"), {"k": value}), 3)
    assert plain.higher == symbol.higher == ("X^4",)
    np.testing.assert_array_equal(plain.A, symbol.A)
    np.testing.assert_array_equal(plain.A_higher, symbol.A_higher)


def test_bursts_bring_their_own_moments():
    equations = js.moments.equations(js.Network("0 -> geometric(3) P @ 2"), 2)
    np.testing.assert_allclose(equations.A, [[0, 0, 0], [6, 0, 0], [2 * 21, 12, 0]])


@pytest.mark.slow
def test_other_laws_are_expanded():
    found = js.moments.equations(js.Network("0 -> X ; 2/(1 + X)"), 1, about={"X": 1})
    np.testing.assert_allclose(np.append(found.A[1], found.A_higher[1]), [1.75, -1, 0.25])
    cubic = js.Reaction("0 -> X", propensity=lambda x, p, t: jnp.power(x["X"], 3))
    found = js.moments.equations(js.Network([cubic], initial={"X": 2}), 2)
    np.testing.assert_allclose(found.A_higher, [[0, 0], [1, 0], [1, 2]], atol=1e-12)


def test_latex():
    net = js.Network("2 my_X -> 0 @ k1\n0 -> my_X @ 1e-7", {"k1": 1})
    shown = js.moments.equations(net, 1)._repr_latex_()
    assert r"- 2\,{k_{1}} \langle \mathrm{my\_X}^{2} \rangle + 1 \cdot 10^{-7}" in shown
    assert js.moments.equations(js.models.vilar(), 2)._repr_latex_().count("&=") == 14


CHAIN = js.Network([f"X{i} -> X{i + 1} @ 1" for i in range(100)])


@pytest.mark.parametrize(
    ("net", "options", "words"),
    [
        (CHAIN, {}, "5,150 moment equations, and the limit is 5,000 .max_equations"),
        (js.Network("0 -> X @ 1 after 2"), {}, "after 2' has a delay"),
        (js.Network("X -> geometric(X) Y @ 1"), {}, "burst size"),
        (js.Network("0 -> X ; where(X < 60, 10, 200)"), {}, "no Taylor expansion"),
        (js.models.schlogl(), {"order": 0}, "whole number"),
        (js.models.schlogl(), {"order": 2.5}, "whole number"),
        (js.models.schlogl(), {"closure": "lognorm"}, "Did you mean 'lognormal'"),
        (js.models.schlogl(), {"bounds": {"X": (0, 9)}}, "goes with closure='maxent'"),
        (js.models.schlogl(), {"closure": "maxent", "bounds": {"X": (0, 9)}}, "outside its bounds"),
        (js.models.schlogl(), {"initial": {"X": -1}}, "'X' is -1"),
        (js.models.schlogl(), {"parms": {}}, "Did you mean 'params'"),
        (js.models.schlogl(), {"closure": lambda mu: mu}, "returned 3 values, and needs 2"),
        (js.models.vilar(), {"closure": "maxent"}, "up to 3 species"),
        (js.models.sir().replace(events=js.Event(when="I > 9", set={"S": 0})), {}, "triggered by"),
        (js.models.sir().replace(events=js.Event(at=1, set={"S": "floor(S/2)"})), {}, "not linear"),
    ],
)
def test_refusals(net, options, words):
    with pytest.raises(js.ModelError, match=words):
        js.moments.solve(net, 1.0, **options)


def test_only_a_level_model_has_a_steady_state():
    with pytest.raises(js.ModelError, match="depend on time"):
        js.moments.stationary(js.Network("0 -> X @ 1 + sin(t)\nX -> 0 @ 1"))
    with pytest.raises(js.ModelError, match="events"):
        js.moments.stationary(js.models.schlogl().replace(events=js.Event(at=1, set={"X": 0})))
