import jax.numpy as jnp
import numpy as np
import pytest
from expectations import EXACT, assert_mean, assert_moments, assert_poisson

import jaxsim as js

LEAPING = [js.TauLeap(), js.TauLeap(dt=5.0), js.Hybrid(), js.Langevin(5.0)]
TIMED = js.Network(
    [
        "0 -> Ramp @ where(t < 3, 2*t, 0)",
        "0 -> Stepped @ pulse",
        "0 -> Switched @ where(t >= 10 and t < 20, 10, 0)",
        "0 -> Spike @ 1000*exp(-((t - 50)/0.01)^2)",
        "0 -> Tent @ tent",
        "Decaying -> 0 @ 0.01*(1 + sin(t))",
        js.Reaction("0 -> Late", propensity=lambda x, p, t: jnp.where(t > 99, p["tent"] + 3, 0.0)),
    ],
    params={
        "pulse": js.Steps({0: 0.0, 10: 10.0, 20: 0.0}),
        "tent": js.Interpolated([30, 30.1, 30.3], [0.0, 70.0, 0.0]),
    },
    initial={"Decaying": 10},
)


@pytest.mark.parametrize("method", [*EXACT, *LEAPING], ids=repr)
def test_no_change_in_time_is_stepped_over(method):
    run = js.simulate(TIMED, [100.0], n=4000, seed=0, method=method)
    means = {"Ramp": 9, "Stepped": 100, "Switched": 100, "Spike": 17.7245, "Tent": 10.5, "Late": 3}
    for name, mean in means.items():
        assert_poisson(run[name], mean)
    assert_mean(run["Decaying"], 10 * np.exp(-0.01 * (101 - np.cos(100))))


def test_timed_paths_do_not_depend_on_the_saved_times():
    fine = js.simulate(TIMED, np.arange(241) / 4, n=100, seed=0, save=["Spike", "Decaying", "tent"])
    coarse = js.simulate(TIMED, [30.25, 55.0], n=100, seed=0, save=["Spike", "Decaying", "tent"])
    for name in coarse.names:
        np.testing.assert_array_equal(coarse[name], fine[name][:, [121, 220]])
    np.testing.assert_allclose(coarse["tent"][0], [17.5, 0])


EVENTFUL = js.Network(
    "0 -> Made @ k\n0 -> Level @ 20",
    params={"k": 1.0, "resets": 0.0, "waves": 0.0},
    initial={"Ticks": 0, "Cells": 0, "Late": 0},
    events=[
        js.Event(every=0.1, set={"Ticks": "Ticks + 1"}),
        js.Event(at=1, set={"k": 50, "Cells": "binomial(100, 0.3)"}),
        js.Event(when="Level >= 5", set={"Level": "Level - 5", "resets": "resets + 1"}),
        js.Event(when="sin(10*t) > 0.99", set={"waves": "waves + 1"}),
        js.Event(when="t >= 0.5", delay=1.5, set={"Late": 7}),
    ],
)


@pytest.mark.parametrize("method", [*EXACT, js.TauLeap(), js.Hybrid()], ids=repr)
def test_events(method):
    run = js.simulate(EVENTFUL, [0.3, 0.999, 1, 2], n=10_000, seed=0, method=method)
    for name, values in {
        "Ticks": [3, 9, 10, 20],
        "k": [1, 1, 50, 50],
        "Late": [0, 0, 0, 7],
    }.items():
        assert (run[name] == np.array(values)).all(), name
    assert (run["waves"] == np.array([1, 2, 2, 3])).all()
    assert_poisson(run["Made"][:, -1], 51)
    assert_moments(run["Cells"][:, 2], 30, 21)
    assert run["Level"].max() == 4
    assert_poisson(5 * run["resets"][:, -1] + run["Level"][:, -1], 40)


@pytest.mark.parametrize("method", [js.FixedStep(1e-3), js.Langevin(0.03)], ids=repr)
def test_events_under_fixed_steps(method):
    run = js.simulate(EVENTFUL, [0.3, 2], n=2000, seed=0, method=method)
    assert (run["Ticks"] == np.array([3, 20])).all()
    assert_mean(run["Made"][:, -1], 51)


DELAYED = js.Network(
    """
    G -> G + M          @ 10 after tau
    M -> 0              @ 1
    A -> B              @ 1 after 3
    0 -> geometric(4) P @ 2
    0 -> geometric(4) Q @ 2 after 1
    """,
    params={"tau": 2.0},
    initial={"G": 1, "A": 10},
)


@pytest.mark.parametrize("method", [*EXACT, js.TauLeap(), js.Langevin(0.1), js.Hybrid()], ids=repr)
def test_delays_and_bursts(method):
    run = js.simulate(DELAYED, [1.99, 4.0], n=10_000, seed=0, method=method)
    assert (run["G"] == 1).all()
    assert (run["M"][:, 0] == 0).all()
    assert_mean(run["M"][:, 1], 10 * (1 - np.exp(-2)))
    assert_mean(run["A"][:, 1], 10 * np.exp(-4))
    assert_mean(run["B"][:, 1], 10 * (1 - np.exp(-1)))
    assert_moments(run["P"][:, 1], 8 * 4, 8 * 36)
    assert_moments(run["Q"][:, 1], 6 * 4, 6 * 36)


def test_delays_and_bursts_under_the_naive_scheme():
    run = js.simulate(DELAYED, [4.0], n=2000, seed=0, method=js.FixedStep(0.001))
    assert_mean(run["B"], 10 * (1 - np.exp(-1)))
    assert_mean(run["Q"], 6 * 4)


@pytest.mark.parametrize("net", [EVENTFUL, DELAYED], ids=["events", "delays"])
def test_a_run_goes_on_with_all_that_was_under_way(net):
    whole = js.simulate(net, [1.25, 4.0], n=3000, seed=0)
    rest = js.simulate(net, [4.0], initial=js.simulate(net, [1.25], n=3000, seed=0).final)
    for name in whole.names:
        assert_mean(rest[name][:, 0] - whole[name][:, 1], 0.0)


def test_many_delayed_reactions_survive_in_the_final_state():
    first = js.simulate(DELAYED, [30.0], n=20_000, seed=0, params={"tau": 30.5}, save=["M"])
    rest = js.simulate(DELAYED, [40.0], initial=first.final, params={"tau": 30.5}, save=["M"])
    assert_poisson(rest["M"], 10 * (1 - np.exp(-9.5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_pending": 5}, "max_pending"), ({"params": {"tau": -1}}, "delay.*negative")],
)
def test_delays_that_cannot_be(options, message):
    with pytest.raises(js.SimulationError, match=message):
        js.simulate(DELAYED, 10.0, seed=0, **options)


def test_events_that_cannot_be():
    net = js.models.birth_death(X=7, k=0, gamma=0)
    with pytest.raises(js.SimulationError, match=r"At t = 1, X has an impossible count.*X = 3.5"):
        js.simulate(net.replace(events=js.Event(at=1, set={"X": "X/2"})), 2.0, seed=0)
    seesaw = [js.Event(when="X > 5", set={"X": 0}), js.Event(when="X < 5", set={"X": 9})]
    with pytest.raises(js.SimulationError, match="1,000 events"):
        js.simulate(net.replace(events=seesaw), 2.0, seed=0)


def test_a_rate_that_turns_negative_in_time():
    net = js.Network("0 -> X @ 0.01*(1 - t)")
    assert js.simulate(net, 1.0, n=100, seed=0).status.max() == 0
    with pytest.raises(js.SimulationError, match=r"At t = 1, the propensity of '0 -> X"):
        js.simulate(net, 1.5, seed=0)


def test_an_input_needs_a_value_at_the_start():
    with pytest.raises(js.ModelError, match="'k' has no value before t = 5"):
        js.simulate(js.models.birth_death(k=js.Steps({5: 1.0})), 10.0, seed=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (js.Direct(), js.Direct()),
        pytest.param(js.Direct(), js.ODE(), marks=pytest.mark.slow),
        pytest.param(js.ODE(), js.Direct(), marks=pytest.mark.slow),
    ],
)
def test_going_on_with_other_events_runs_none_twice(before, after):
    def adding(name, amount=1, **trigger):
        return js.Event(set={name: f"{name} + {amount}"}, **trigger)

    kept = [adding("A", at=2), adding("C", when="A > 0"), adding("D", at=1, delay=1.5)]
    net = js.Network("A + B + C + D + E -> 0 @ 0", events=[*kept, adding("B", every=2)])
    final = js.simulate(net, [2.0], n=3, seed=0, method=before).final
    changed = net.replace(events=[adding("E", at=2), adding("B", 10, every=2), *kept])
    run = js.simulate(changed, [2.0, 4.0], initial=final, seed=0, method=after)
    found = {name: run[name][2].tolist() for name in net.species}
    assert found == {"A": [1, 1], "B": [1, 11], "C": [1, 1], "D": [0, 1], "E": [1, 1]}


@pytest.mark.slow
def test_a_delayed_event_gets_the_room_that_it_needs():
    net = js.Network("X -> 0 @ 0", events=js.Event(every=1, delay=20, set={"X": "X + 1"}))
    run = js.simulate(net, [30.0], seed=0)
    assert run["X"].item() == 10 and js.simulate(net, [50.0], initial=run.final)["X"].item() == 30
    assert js.first_passage(net, "X >= 3", 30.0, seed=0).times.item() == 23
    assert (
        js.statistics(net, [30.0], seed=0).mean("X") == js.trace(net, 30.0, seed=0)["X"][-1] == 10
    )
    flagged = [js.simulate(net, [30.0], seed=0, on_failure="flag", max_pending=k) for k in (8, 32)]
    assert [own.status.item() for own in flagged] == [js.Status.BAD_EVENT, js.Status.OK]


def test_a_grid_from_below_meets_an_event_at_zero():
    net = js.Network("X -> 0 @ 0", events=[js.Event(at=0, set={"X": 100})])
    run = js.simulate(net, np.arange(-1, 1, 0.1), t0=-1, seed=0)
    assert run["X"][0, 9:11].tolist() == [0, 100]


@pytest.mark.parametrize("method", [js.Direct(), js.ODE()], ids=str)
def test_an_equality_in_time_is_met_or_refused(method):
    def doses(trigger):
        net = js.Network("X -> 0 @ 0", events=[js.Event(when=trigger, set={"X": "X + 1"})])
        return js.simulate(net, [100.0], seed=0, method=method)["X"].item()

    assert [doses("t == 8"), doses("floor(t) % 24 == 8")] == [1, 4]
    with pytest.raises(js.ModelError, match="holds for an instant"):
        doses("t % 24 == 8")


def test_a_guarded_root_of_the_time():
    net = js.Network("0 -> X @ where(t/4 > 1, 6*sqrt(t/4 - 1) + (t/4 - 1)^1.5, 0)")
    assert_poisson(js.simulate(net, [8.0], n=4000, seed=0)["X"][:, 0], 4 * (4 + 0.4))


def test_a_constant_may_be_infinite_once_its_reactants_are_gone():
    text = "S + I -> 2 I @ 3/N\nI -> 0 @ 1\nS -> 0 @ 1"
    net = js.Network(text, initial={"S": 3, "I": 2}, observables={"N": "S + I"})
    assert not js.simulate(net, [50.0], n=20, seed=0)["N"].any()
