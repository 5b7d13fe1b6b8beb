import contextlib
import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsim as js
from jaxsim.network.expression import OPERATORS, Call, Number, Symbol, linear_terms, show
from jaxsim.network.functions import FUNCTIONS, as_number, evaluate
from jaxsim.network.parser import parse

VALUES = {"a": 1.5, "b": -2.0, "γ": 3.0, "r.k": 0.0}


def value(tree, number=np.float64):
    return float(as_number(evaluate(tree, lambda name: number(VALUES[name]), 0.0)))


def calls(parts):
    def with_arguments(name):
        arity = FUNCTIONS[name].arity
        arguments = st.lists(parts, min_size=arity or 2, max_size=arity or 3)
        return arguments.map(lambda chosen: Call(name, tuple(chosen)))

    return st.sampled_from([*OPERATORS, "where", "min", "abs"]).flatmap(with_arguments)


LEAVES = st.sampled_from([*map(Symbol, VALUES), *map(Number, (0.0, 2.0, -1.0, 0.25))])
TREES = st.recursive(LEAVES, calls, max_leaves=10)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-2^2", -4),
        ("2^3^2", 512),
        ("2**-1", 0.5),
        ("8/4/2 - 1 - 1", -1),
        ("8/4*2", 4),
        ("-7 % 3", 2),
        ("1 < 2 < 2", 0),
        ("not 1 > 2 and 0 or 1", 1),
        ("(1 < 2) + (2 < 3)", 2),
        ("1e-3 + .5 + 2.", 2.501),
        ("hill(2, 1, 2) + 10*repress(2, 1, 2)", 2.8),
        ("hill(1e200, 1, 4)", 1),
        ("where(r.k, 1, γ)", 3),
        ("ln(exp(a)) + arctan(1)", 1.5 + math.pi / 4),
    ],
)
def test_values(text, expected):
    assert value(parse(text)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2 a", "operator"),
        ("(a", r"'\)'"),
        ("a = 1", "=="),
        ("", "the end"),
        ("k(a + 1)", r"k\*"),
        ("epx(1)", "Did you mean 'exp'"),
        ("hill(a, 2)", "3 argument"),
        ("__import__('os')", "not a function"),
        ("(" * 5000 + "1" + ")" * 5000, "nested"),
        ("1" + "/2" * 5000, "nested"),
    ],
    ids=lambda text: text[:20],
)
def test_errors(text, words):
    with pytest.raises(js.ModelError, match=words):
        parse(text)


@given(TREES)
def test_printing_keeps_the_meaning(tree):
    assert_allclose(value(parse(show(tree))), value(tree), rtol=1e-12)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_and_jax_agree(name):
    tree = Call(name, tuple(map(Symbol, "aγb"))[: FUNCTIONS[name].arity])
    assert_allclose(value(tree, jnp.float64), value(tree), rtol=1e-13)


@given(st.lists(st.sampled_from([*"ab12.e()+-*/^,<=! %é", "not ", "exp", "where"]), max_size=12))
def test_any_text_is_read_or_refused(pieces):
    with contextlib.suppress(js.ModelError):
        assert show(parse("".join(pieces)))


def test_linear_terms():
    assert linear_terms(parse("a + 2*(b - a)")) == {"a": -1, "b": 2}
    assert linear_terms(parse("a*b")) is None
