import libsbml
import numpy as np
import pytest
from numpy.testing import assert_allclose
from ode_support import roadrunner_course, solve

import jaxsim as js
from jaxsim.network.functions import FUNCTIONS

RICH = js.Network(
    """
    bind: 2 A <-> B @ k/3, bind.k
    0 -> A @ u + ramp
    B -> γ ; hill(B, 2, n)*(A > 1)
    γ -> 0 @ decay
    """,
    params={
        "k": 0.1,
        "bind.k": 0.5,
        "n": 2.5,
        "decay": "k/2",
        "u": js.Steps({0: 0, 2: 500, 2.01: 0.2}),
        "ramp": js.Interpolated([1, 4, 6], [0, 2, 0]),
    },
    initial={"A": 10, "γ": "2*k"},
    observables={"compartment": "A + 2*B + 2*γ"},
    events=[
        js.Event(every=1.7, set={"B": "B/2"}),
        js.Event(at=3.3, set={"k": 0.3}),
        js.Event(at=3.3, set={"k": "2*k"}),
        js.Event(when="A < 4", delay=0.25, set={"A": "A + 3"}),
    ],
    derivatives={"n": "-0.1", "A": "0.1"},
)
TIMES = np.linspace(0, 8, 17)
NAMES = ["A", "B", "k", "n", "compartment"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.xml"


@pytest.fixture(scope="module")
def course():
    return list(solve(RICH, TIMES, NAMES).values())


def test_the_file_is_valid(path):
    RICH.to_sbml(path)
    document = libsbml.readSBML(str(path))
    document.checkConsistency()
    assert document.getNumErrors(libsbml.LIBSBML_SEV_ERROR) == 0


def test_it_reads_back_the_same(path, course):
    RICH.to_sbml(path)
    again = js.load(path)
    assert again.initial == RICH.initial
    assert again.replace(params={"k": 4}).params["decay"] == 2
    assert again.params["bind.k"] == 0.5
    counts = {"A": 7, "B": 3, "γ": 2}
    assert_allclose(again.propensities(counts, 3)[:5], RICH.propensities(counts, 3))
    assert_allclose(list(solve(again, TIMES, NAMES).values()), course, rtol=1e-6)


def test_roadrunner_agrees(path, course):
    RICH.to_sbml(path)
    assert_allclose(list(roadrunner_course(path, TIMES, NAMES).values()), course, rtol=1e-6)


def test_every_function_keeps_its_meaning(path):
    formulas = {}
    for name, function in FUNCTIONS.items():
        for case, numbers in enumerate([("0.5", "3", "2"), ("-2.5", "2", "2"), ("3", "-2", "2")]):
            formulas[f"{name}{case}"] = f"{name}({', '.join(numbers[: function.arity or 3])})"
    network = js.Network("0 -> X @ 1", observables=formulas)
    network.to_sbml(path)
    scopes = [each.scope(each.amounts) for each in (network, js.load(path))]
    assert_allclose(*([scope[name] for name in formulas] for scope in scopes), rtol=1e-14)


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (js.Network("0 -> X @ 1 after 2"), "a delay"),
        (js.Network("0 -> geometric(3) X @ 1"), "a burst"),
        (js.Network([js.Reaction("0 -> X", lambda x, p, t: 1.0)]), "Python propensity"),
        (js.Network("0 -> X @ 1", events=js.Event(at=1, set={"X": "poisson(3)"})), "poisson"),
    ],
)
def test_what_sbml_cannot_hold_is_refused(path, network, words):
    with pytest.raises(js.ModelError, match=words):
        network.to_sbml(path)
    assert not path.exists()


def test_a_missing_folder(tmp_path):
    with pytest.raises(js.ModelError, match="cannot write"):
        RICH.to_sbml(tmp_path / "nowhere" / "model.xml")


def test_a_scaled_export_keeps_its_mass_action(path):
    js.Network("0 -> A @ 1\n2 A -> B @ k/3\nB -> 0 @ 2", {"k": 3}).to_sbml(path)
    scaled = js.load(path, molecules_per_unit=4)
    assert_allclose(scaled.propensities({"A": 5, "B": 3}), [4, 5 * 4 / 4, 6])
