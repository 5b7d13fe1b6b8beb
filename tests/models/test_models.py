import numpy as np
import pytest
from expectations import assert_mean

import jaxsim as js

every_model = pytest.mark.parametrize("name", js.models.__all__)


@every_model
def test_values_are_set_by_name(name):
    build = getattr(js.models, name)
    usual = build()
    parameter, species = next(iter(usual.params)), usual.species[-1]
    changed = build(**{parameter: 0.123, species: 7})
    assert changed.params == usual.params | {parameter: 0.123}
    assert changed.initial == usual.initial | {species: 7}
    with pytest.raises(js.ModelError, match="no_such_name"):
        build(no_such_name=1)


@pytest.mark.slow
@every_model
def test_runs_exactly_as_it_comes(name):
    run = js.simulate(getattr(js.models, name)(), 30.0, n=20, seed=0)
    assert run.firings.sum() > 0


def test_the_toggle_has_the_classroom_propensities():
    toggle = js.models.toggle_switch(k_on=1e-5 / 2, k_off=0.2)
    expected = [40, 0, 30, 20, 5e-6 * 200 * 199, 0, 0, 0.2]
    np.testing.assert_allclose(toggle.propensities(toggle.initial), expected)


def test_an_enzyme_turns_all_its_substrate_over_unless_it_is_recycled():
    enzyme = js.models.michaelis_menten()
    run = js.simulate(enzyme, [200.0], n=4000, seed=0, sweep={"k4": [0.0, 1.0]})
    assert (run["S"] + run["C"] + run["P"] == 10).all()
    assert (run["E"] + run["C"] == 10).all()
    assert (run["P"][0] == 10).all()
    assert_mean(run["C"][1] - run["P"][1], 0)  # k3 C = k4 P on average


def test_predators_and_prey_keep_their_orbit_and_period():
    times = np.linspace(0, 64, 3201)
    run = js.simulate(js.models.lotka_volterra(), times, method=js.ODE())
    prey, predator = run.mean("Prey") / 1000, run.mean("Predator") / 1000
    np.testing.assert_allclose(prey + predator - np.log(prey * predator), 1.5 + np.log(2), 1e-5)
    crossings = times[1:][np.diff(np.sign(prey - 1)) < 0]
    assert np.diff(crossings).mean() == pytest.approx(6.5, abs=0.05)


def test_the_repressilator_is_the_published_one(data):
    ours, theirs = js.models.repressilator(), js.load(data / "biomodels" / "BIOMD0000000012.xml")
    names = {"M1": "X", "M2": "Y", "M3": "Z", "P1": "PX", "P2": "PY", "P3": "PZ"}
    order = [theirs.species.index(names[name]) for name in ours.species]
    assert {names[name]: count for name, count in ours.initial.items()} == theirs.initial
    for row in np.random.default_rng(0).integers(1, 100, (5, 6)):
        counts = dict(zip(names, row, strict=True))
        expected = theirs.propensities({names[name]: count for name, count in counts.items()})
        np.testing.assert_allclose(
            ours.stoichiometry @ ours.propensities(counts),
            (theirs.stoichiometry @ expected)[order,],
        )
