import contextlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsim as js
from jaxsim.network.jumps import for_jumps


@pytest.mark.parametrize("left", ["2A", "2 A", "2*A", "A + A"])
@pytest.mark.parametrize("right", ["0", "∅", ""])
def test_spellings_agree(left, right):
    network = js.Network(f"{left} -> {right} @ 3  # pairs")
    assert network.stoichiometry.tolist() == [[-2]]
    assert network.propensities({"A": 5}) == 60


def test_a_named_pair():
    network = js.Network("bind: A + B <-> C @ kon, koff", {"kon": 1e-10, "koff": 2})
    assert [step.name for step in network.reactions] == ["bind", "bind_reverse"]
    assert_allclose(network.propensities([100_000, 100_000, 3]), [1, 6])


def test_a_whole_propensity_is_zero_when_it_cannot_fire():
    assert js.Network("2 X -> 0 ; 5").propensities([[2], [1]]).tolist() == [[5], [0]]


def test_any_identifier_is_a_name():
    params = {"lambda": 2, "pi": 3, "gamma": 5, "t": 7}
    network = js.Network("S + Sa -> E + I + γ @ lambda*pi*gamma*t", params)
    assert network.propensities({"S": 1, "Sa": 1}, t=100) == 210


def test_time_inputs_and_observables():
    params = {"u": js.Steps({10: 5, 0: 1}), "v": js.Interpolated([0, 10], [0, 2])}
    network = js.Network(
        "0 -> A @ u\n0 -> B @ v\n0 -> C ; t*all", params, observables={"all": "A + B"}
    )
    found = network.propensities([1, 2, 0], np.array([5, 10, 20]))
    assert_allclose(found, [[1, 1, 15], [5, 2, 30], [5, 2, 60]])


def test_python_propensities():
    uptake = js.Reaction("S -> P", lambda x, p, t: p["w"]["v"].sum() * x["S"])
    assert js.Network([uptake], {"w": {"v": jnp.ones(3)}}).propensities({"S": 2}) == 6
    arrays = js.Network.from_arrays([[1, -2]], lambda x, p, t: [p["k"], x[0]], ["X"], {"k": 4}, [1])
    assert arrays.propensities([[1], [3]]).tolist() == [[4, 0], [4, 3]]
    branching = js.Reaction("S -> P", lambda x, p, t: 1.0 if x["S"] > 1 else 0.0)
    with pytest.raises(js.ModelError, match=r"jnp\.where"):
        js.Network([branching]).propensities([[1, 0], [2, 0]])


def test_starting_formulas_follow_overrides_until_overridden():
    network = js.Network("A -> 0 @ k", {"k": "1/tau", "tau": 2}, {"A": "10*k"})
    assert network.replace(params={"tau": 5}).initial == {"A": 2}
    assert network.replace(initial={"A": 1}).replace(params={"tau": 5}).initial == {"A": 1}
    assert network.initial == {"A": 5}


def test_it_is_an_immutable_pytree():
    network = js.Network("2 A -> 0 @ k", {"k": 2}, {"A": 4})
    slopes = jax.grad(lambda net: net.propensities(net.amounts)[0])(network)
    assert (slopes.params, slopes.initial) == ({"k": 12}, {"A": 14})
    assert str(pickle.loads(pickle.dumps(network))) == str(network)
    with pytest.raises(AttributeError):
        network.values = 1


def test_html_is_escaped():
    assert "A &lt; 1" in js.Network("0 -> A ; A < 1")._repr_html_()


@pytest.mark.parametrize(
    ("lines", "options", "words"),
    [
        ("A -> B @ km\n\nB -> 0 @ Km", {"params": {"km": 1}}, "Line 3.*Did you mean 'km'"),
        ("A -> 0 @ 2*A", {}, "A -> 0 ; 2"),
        ("A -> B", {}, "rate is missing"),
        ("A -> B -> C @ 1", {}, "one arrow"),
        ("A <-> B @ 1", {}, "takes two"),
        ("A <-> B @ 1, 2 after 3", {}, "one way"),
        ("geometric(2) A -> 0 @ 1", {}, "burst"),
        ("A - B -> 0 @ 1", {}, "Expected a species"),
        ("1000 A -> 0 @ 1", {}, "at most"),
        ("0 -> A @ poisson(1)", {}, "only an event"),
        ("# nothing", {}, "no reactions"),
        ("A -> 0 @ 1", {"params": {"A": 1}}, "both"),
        ("Aa -> 0 @ 1", {"initial": {"aA": 1}}, "Did you mean 'Aa'"),
        ("A -> 0 @ k", {"params": {"k": [1, 2]}}, "sweep="),
        ("A -> 0 @ k", {"params": {"k": None}}, "numeric"),
        ("A -> 0 @ k", {"params": {"k": np.nan}}, "NaN"),
        ("A -> 0 @ 1", {"observables": {"x": "y", "y": "x"}}, "each other"),
        ("A -> 0 @ 1", {"events": js.Event(at=1, set={"a": 0})}, "Did you mean 'A'"),
        ("A -> 0 @ 1", {"events": js.Event(at="A", set={})}, "when="),
        (
            "A -> 0 @ 1",
            {"events": js.Event(at="u", set={}), "params": {"u": js.Steps({0: 1})}},
            "times an event",
        ),
    ],
)
def test_errors(lines, options, words):
    with pytest.raises(js.ModelError, match=words):
        js.Network(lines, **options)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: js.Event(set={}), "exactly one"),
        (lambda: js.Event(every=0, set={}), "positive"),
        (lambda: js.Event(at=1, delay=-1, set={}), "0 or more"),
        (lambda: js.Steps([1, 2]), "dictionary"),
        (lambda: js.Interpolated([1, 1], [0, 1]), "increasing"),
        (lambda: js.Interpolated([1, 2], [0]), "one value for each"),
        (lambda: js.Network.from_arrays([[1, -1]], print, ["A", "B"]), "Rows are species"),
        (lambda: js.Network("A -> 0 @ 1").replace(params={"A": 1}), "initial="),
    ],
)
def test_other_errors(make, words):
    with pytest.raises(js.ModelError, match=words):
        make()


SIDES = st.sampled_from(["0", "A", "2 A + B", "0.5 B", "0 A", "geometric(k) A", "A +", "(", "k"])
RATES = st.lists(st.sampled_from([*"ABkt2+-*/,()", " after ", "1e999", "log("]), max_size=4)


@settings(max_examples=400)
@given(SIDES, st.sampled_from(["->", "<->"]), SIDES, st.sampled_from("@;"), RATES)
def test_any_line_is_read_or_refused(left, arrow, right, mark, rate):
    with contextlib.suppress(js.ModelError):
        network = js.Network(f"{left} {arrow} {right} {mark} {''.join(rate)}", {"k": 1})
        rates = network.propensities(np.ones(len(network.species)))
        assert rates.shape == network.stoichiometry.shape[1:]
        assert len(for_jumps(network).reactions) == len(rates)


def test_a_formula_that_would_not_follow_what_it_reads_is_refused():
    net = js.Network("0 -> X @ k", {"k": "2*dose", "dose": 1})
    changes = (
        {"params": {"dose": js.Steps({0: 1, 5: 0})}},
        {"params": {"k": "2*t"}},
        {"events": js.Event(at=5, set={"dose": 0})},
    )
    for change in changes:
        with pytest.raises(js.ModelError, match=r"'k' is worked out once.*observables="):
            net.replace(**change)
    ramp = {"dose": js.Steps({0: 3, 5: 0}), "k": 1}
    assert net.replace(params=ramp, initial={"X": "dose"}).initial == {"X": 3}
    resting = js.Network("X -> 0 @ 1", {"X0": "2*dose", "dose": ramp["dose"]}, {"X": "X0"})
    assert resting.initial == {"X": 6}
