import re

import numpy as np
import pytest
from expectations import SIGMAS, assert_poisson

import jaxsim as js

END_TIMES = {
    "multistate": 1.0,
    "multisite2": 0.3,
    "egfr_net": 0.3,
    "BCR": 0.002,
    "fceri_gamma2": 2.0,
}


def molecule_totals(run):
    """How many of each kind of molecule there are, from the species' patterns."""
    totals = {}
    for pattern in run.network.species:
        for molecule in re.findall(r"(\w+)\(", pattern):
            totals[molecule] = totals.get(molecule, 0) + run[pattern]
    return totals


@pytest.mark.parametrize("name", END_TIMES)
def test_totals_are_kept_and_two_methods_agree(data, name):
    net = js.load(data / "bngl-net" / f"{name}.net")
    times = np.linspace(0, END_TIMES[name], 4)
    run = js.simulate(net, times, n=64, seed=0, method=js.Rejection())
    assert run.firings.min() > 100
    assert min(run[species].min() for species in net.species) >= 0
    totals = molecule_totals(run)
    assert totals
    for total in totals.values():
        assert (total == total[0, 0]).all()
    other = js.simulate(net, times, n=24, seed=1, method=js.Direct(), save=list(net.observables))
    for group in net.observables:
        # A variance from so few chains is rough, so both share the better one.
        error = np.sqrt(np.maximum(run.var(group), other.var(group)) * (1 / 64 + 1 / 24))
        assert (np.abs(run.mean(group) - other.mean(group)) <= SIGMAS * error).all(), group


def test_a_search_in_groups_gives_each_reaction_its_share():
    """Every third reaction cannot fire, and the last group is short."""
    rates = [0.0 if j % 3 == 2 else 1.0 + j % 7 for j in range(47)]
    net = js.Network([f"G -> G + X{j} @ {k}" for j, k in enumerate(rates)], initial={"G": 1})
    run = js.simulate(net, [2.0], n=4000, seed=0)
    assert run.method == js.Direct()
    for j, k in enumerate(rates):
        if k:
            assert_poisson(run[f"X{j}"], 2 * k)
        else:
            assert not run[f"X{j}"].any()
    assert not js.simulate(net, [2.0], n=4000, seed=0, initial={"G": 0}).firings.any()


def test_costly_laws_are_left_to_the_rejection_method():
    net = js.Network([f"0 -> X{j} ; 5*repress(X{(j + 1) % 40}, 3, 2.5)" for j in range(40)])
    assert js.simulate(net, 0.1, seed=0).method == js.Rejection()
