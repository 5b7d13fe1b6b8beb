"""Whatever the text, a parser gives a result or a ModelError, in little time and memory."""

import contextlib
import re
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsim as js
from jaxsim.network.expression import show
from jaxsim.network.jumps import for_jumps
from jaxsim.network.parser import parse

LINES = """bind: 2 A + B <-> C @ k, k/2
0 -> geometric(k) A @ k*(1 + sin(t)) after 2
A -> B ; where(0 < A <= 3 and not B, hill(A, k, 2), -min(A, 1e-3)^2) # note"""
NET = """begin parameters
 1 k 2.0
 2 n k*3
end parameters
begin species
 1 A(b) n
 2 $B(a) 1
 3 C() 0
end species
begin functions
 1 f() if(G>1,k,time())
end functions
begin reactions
 1 1,2 3 2*k #_R1
 2 0 1,1 f
end reactions
begin groups
 1 G 1,2*3
end groups
"""
ODD = ["", " ", "\n", "\0", "\ud800", "²", "٣", "0", "00", "9" * 400, "1e999", "0.5", "nan", "$"]
ODD += ["poisson(", "geometric(", "factorial(", "mod(", "Sat ", "_pi", "f()", "end ", "begin "]


def damaged(text):
    """The text with a few of its words changed for others of its own, or for odd ones."""
    words = re.findall(r"\w+|<?->|.|\n", text)
    change = st.tuples(st.integers(0, len(words) - 1), st.sampled_from(sorted({*words, *ODD})))

    def changed(changes):
        return "".join(map(dict(changes).get, range(len(words)), words))

    return st.lists(change, min_size=1, max_size=3).map(changed)


def use(network):
    assert str(network)
    rates = network.propensities(np.ones(len(network.species)))
    assert rates.shape == network.stoichiometry.shape[1:]
    assert len(for_jumps(network).reactions) >= len(rates)


def read_lines(text):
    with contextlib.suppress(js.ModelError):
        use(js.Network(text, {"k": 1.0}))


def read_net(text, folder, **scaling):
    (folder / "a.net").write_text(text, "utf-8", "surrogatepass")
    with contextlib.suppress(js.ModelError):
        use(js.load(folder / "a.net", **scaling))


def test_the_undamaged_texts_are_read(tmp_path):
    (tmp_path / "a.net").write_text(NET)
    use(js.load(tmp_path / "a.net"))
    use(js.Network(LINES, {"k": 1.0}))


@settings(max_examples=300)
@given(damaged(LINES))
def test_damaged_lines(text):
    read_lines(text)


@settings(max_examples=300)
@given(text=damaged(NET), scale=st.sampled_from([None, 1e-300, 6e23]))
def test_damaged_networks(tmp_path, text, scale):
    read_net(text, tmp_path, molecules_per_unit=scale)


N = 20_000
FORMULAS = {
    "chains": "0<(" * 60 + "k" + ")<1" * 60,
    "brackets": "(" * N + "k" + ")" * N,
    "calls": "exp(" * 199 + "k" + ")" * 199,
    "signs": "-" * N + "k",
    "quotients": "k" + "/k" * N,
    "comparisons": "k" + "<k" * N,
    "digits": "1" * N + "x",
    "name": "k." * N,
}
EQUATIONS = {
    "dashes": "A " + "-" * 5 * N,
    "coefficient": "A -> " + "1" * 5 * N + " B @ 1",
    "no name": "1" * 5 * N + "! -> B @ 1",
    "spaces": "geometric(k)" + " " * 5 * N + "! -> B @ 1",
    "order": "A + " * N + "A -> B @ 1",
}


@pytest.mark.parametrize("name", [*FORMULAS, *EQUATIONS])
def test_hostile_text_costs_little(tmp_path, name):
    """Each would take minutes or gigabytes if its cost grew faster than its length."""
    began = time.process_time()
    tracemalloc.start() if name == "chains" else None
    if name in FORMULAS:
        with contextlib.suppress(js.ModelError):
            assert show(parse(FORMULAS[name]))
        read_net(NET.replace("k*3", FORMULAS[name]), tmp_path)
    else:
        read_lines(EQUATIONS[name])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8
    assert time.process_time() - began < 20
