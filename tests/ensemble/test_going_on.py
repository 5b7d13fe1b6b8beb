"""Which numbers a run takes from the final state that it starts in, and which from its own call."""

from pathlib import Path

import jax
import numpy as np
import pytest
from expectations import assert_mean, assert_poisson
from numpy.testing import assert_allclose

import jaxsim as js

SOURCE = js.Network("0 -> X @ k", {"k": 1.0})
BOTH = pytest.mark.parametrize("method", [js.Direct(), js.ODE()], ids=str)


def assert_made(run, means):
    for made, mean in zip(run["X"][..., -1].reshape(len(means), -1), means, strict=True):
        assert_allclose(made, mean) if isinstance(run.method, js.ODE) else assert_poisson(
            made, mean
        )


@BOTH
def test_params_overrule_the_sweep_that_carries_over(method):
    dosed = js.simulate(SOURCE, [1.0], n=500, seed=0, method=method, sweep={"k": [10, 100]})
    washed = js.simulate(SOURCE, [2.0], method=method, initial=dosed.final, params={"k": 0})
    assert_made(washed, [10, 100])
    assert list(washed.sweep["k"]) == [10, 100] and not washed["k"].any()


@BOTH
def test_only_what_events_have_changed_carries_over(method):
    net = SOURCE.replace(events=[js.Event(at=5, set={"k": 7}), js.Event(at=6, set={"k": 2})])

    def run(end, **options):
        return js.simulate(net, [end], n=500, seed=0, method=method, **options)

    assert_made(run(2.0, initial=run(1.0, params={"k": 50}).final), [51])
    set_back = run(7.0, params={"k": 2})  # to the value that it started from
    assert_made(run(18.0, initial=run(8.0, initial=set_back.final).final), [2 * 17 + 7])
    unmoved = run(5.5, params={"k": 7})
    assert_made(run(5.9, initial=unmoved.final), [7 * 5.9])


def test_counts_cannot_be_swept_anew():
    first = js.simulate(SOURCE, [1.0], seed=0, sweep={"X": [0, 100]})
    again = js.simulate(SOURCE, [2.0], initial=first.final, sweep={"X": [0, 100]})
    assert (again["X"] >= first["X"]).all()
    with pytest.raises(js.ModelError, match="cannot set 'X'"):
        js.simulate(SOURCE, [2.0], initial=first.final, sweep={"X": [5, 6]})


def test_a_sweep_cannot_change_its_order():
    sweep = {"k": [1, 2], "X": [0, 9]}
    first = js.simulate(SOURCE, [1.0], seed=0, sweep=sweep)
    for start in (first.final, js.master.solve(SOURCE, [1.0], sweep=sweep)):
        with pytest.raises(js.ModelError, match="Keep that order"):
            js.simulate(SOURCE, [2.0], seed=0, initial=start, sweep=dict(reversed(sweep.items())))


def test_a_formula_reads_the_counts_that_a_distribution_came_from():
    net = js.Network("S + I -> 2 I @ 2/N\nI -> S @ 1", {"N": "S + I"}, {"S": 9, "I": 1})
    law = js.master.solve(net, [1.0, 2.0], initial={"S": 90, "I": 10})
    whole = js.master.solve(net, [3.0], initial={"S": 90, "I": 10}).mean("I")
    assert_allclose(js.master.solve(net, [1.0], initial=law).mean("I"), whole)
    assert_mean(js.simulate(net, [1.0], n=2000, seed=0, initial=law)["I"], whole.item())


def test_a_formula_keeps_the_first_counts_but_follows_new_parameters():
    net = js.Network("0 -> X @ k\nA -> 0 @ 1", {"k": "c*A", "c": 1.0}, {"A": 1})
    first = js.simulate(net, [1.0], method=js.ODE(), per_chain={"A": [10, 20]})
    second = js.simulate(net, [2.0], method=js.ODE(), initial=first.final, params={"c": 3})
    assert_allclose(second["k"][:, 0], [30, 60])

    def go_on(final, end):
        return js.simulate(net, end[None], method=js.ODE(), initial=final).final, None

    final = jax.lax.scan(go_on, second.final, np.array([3.0, 4.0]))[0]
    assert_allclose(final["X"], [60, 120])


def test_a_state_with_no_record_of_what_events_set_goes_on():
    old = js.open(Path(__file__).parents[1] / "results" / "format1" / "pending_events.nc")
    later = js.simulate(old.network, [7.0], initial=old.final)
    assert (later["X"] == old["X"]).all() and (later["Y"] == 4).all()


@BOTH
def test_a_parameter_stays_set_once_its_event_is_dropped(method):
    event = js.Event(at="start", set={"k": 50})
    net = js.Network("0 -> X @ k", {"k": 1.0, "start": 0.5}, events=[event])
    first = js.simulate(net, [1.0], n=400, seed=0, method=method, sweep={"start": [0.5, 9.0]})
    plain = net.replace(events=[])
    second = js.simulate(plain, [2.0], method=method, initial=first.final)
    assert_allclose(second["k"][:, 0, 0], [50, 1])
    third = js.simulate(plain.replace({"k": 3}), [3.0], method=method, initial=second.final)
    assert_allclose(third["k"][:, 0, 0], [50, 3])
    assert_made(third, [0.5 + 2.5 * 50, 2 + 3])


def test_a_new_formula_cannot_read_counts_that_were_not_kept():
    first = js.simulate(SOURCE, [1.0], seed=0, initial={"X": 50})
    with pytest.raises(js.ModelError, match="very first counts"):
        js.simulate(SOURCE, [2.0], initial=first.final, params={"k": "X"})


def test_a_piece_keeps_its_chains_numbers():
    whole = js.simulate(SOURCE, [5.0, 9.0], n=40, seed=0)
    early, late = (js.simulate(SOURCE, [5.0], n=20, seed=0, first_chain=k).final for k in (0, 20))
    assert js.simulate(SOURCE, [9.0], initial=late).to_xarray().chain[0] == 20
    both = sum(js.statistics(SOURCE, [9.0], initial=final) for final in (early, late))
    assert_allclose(both.mean("X"), whole.mean("X")[1:])
    renumbered = js.simulate(SOURCE, [9.0], initial=early, first_chain=20)
    assert (renumbered["X"][:, 0] != whole["X"][:20, 1]).any()


@BOTH
def test_an_edited_event_takes_over_what_was_pending(method):
    def dosed(dose, **options):
        return js.Network("X -> 0 @ 0", events=[js.Event(at=1, set={"X": dose}, **options)])

    final = js.simulate(dosed(7, delay=5), [2.0], seed=0, method=method).final
    run = js.simulate(dosed(9, delay=1), [5.9, 6.1], initial=final, method=method)
    assert np.ravel(run["X"]).tolist() == [0, 9]
    for edited in dosed(9), dosed(9, delay=5, values_at_trigger=True):
        with pytest.raises(js.ModelError, match="left pending"):
            js.simulate(edited, [9.0], initial=final, method=method)
