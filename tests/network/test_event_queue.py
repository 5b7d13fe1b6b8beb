import jax
import jax.numpy as jnp
import pytest

import jaxsim as js
from jaxsim import Event
from jaxsim.network import event_queue
from jaxsim.network.event_queue import EventQueue
from jaxsim.network.expression import show
from jaxsim.network.rates import Scope
from jaxsim.network.switches import just_after, switch_times


def counting_draw(rng, name, *arguments):
    return rng + 1, 10.0 * (rng + 1)


def play(events, end, t0=0.0, slots=8, **values):
    """The parameters after running only the events, and the last result of `settle`."""
    network = js.Network("", {"x": 0, "y": 0, "T": 1} | values, events=events)
    queue = EventQueue(network.structure, slots)

    def scope(amounts, values, t):
        return Scope(network.structure, amounts, values, {}, t)

    @jax.jit
    def visit(state, values, rng, t):
        settled = queue.settle(state, (), values, t, scope, rng, counting_draw)
        return settled, queue.next_time(settled.state, scope((), settled.values, t))

    t, values, rng = jnp.float64(t0), tuple(network.values), jnp.int32(0)
    state = queue.start(scope((), values, t))
    while t <= just_after(end):
        settled, t = visit(state, values, rng, t)
        state, _, values, rng, status, _ = settled[:6]
        if status:
            break
    return dict(zip(network.params, map(float, values), strict=True)), settled


COUNT = {"x": "x + 1"}


@pytest.mark.parametrize(
    ("timing", "t0", "end", "count"),
    [
        ({"at": 1}, 1, 5, 1),
        ({"at": 1}, 1.5, 5, 0),
        ({"at": "3*0.1"}, 0, 0.3, 1),
        ({"every": 0.1}, 0, 0.3, 3),
        ({"every": 0.1}, 0, 100, 1000),
        ({"every": 30}, 45, 90, 2),
        ({"every": 1, "delay": 2.5}, 0, 5, 2),
        ({"when": "t >= T"}, 0, 1, 1),
        ({"when": "t > T"}, 0, 1, 0),
        ({"when": "t > T"}, 0, 1.001, 1),
        ({"when": "t == T"}, 0, 2, 1),
        ({"when": "t > 0", "initially": True}, 0, 1, 1),
        ({"when": "y == 0"}, 0, 1, 1),
        ({"when": "y == 0", "initially": True}, 0, 1, 0),
        ({"when": "t < 1", "delay": 2}, 0, 5, 1),
        ({"when": "t < 1", "delay": 2, "persistent": False}, 0, 5, 0),
    ],
)
def test_how_often_an_event_runs(timing, t0, end, count):
    assert play([Event(set=COUNT, **timing)], end, t0)[0]["x"] == count


def test_assignments_are_simultaneous():
    assert play([Event(at=0, set={"x": "y", "y": "x"})], 1, x=1, y=2)[0] == {"x": 2, "y": 1, "T": 1}


def test_an_event_may_move_its_own_time():
    assert play([Event(at="T", set=COUNT | {"T": "2*T"})], 10)[0]["x"] == 4
    assert play([Event(every="T", set={"x": "t", "T": "2*T"})], 10)[0]["x"] == 7


def test_priorities_then_listed_order_with_cascades_in_their_place():
    def writes(digit, **options):
        return Event(set={"x": f"10*x + {digit}"}, **options)

    events = [
        writes(5, at=1),
        writes(6, at=1),
        writes(3, at=1, priority=1),
        writes(4, at=1, priority=1),
        writes(1, at=1, priority=3),
        writes(2, when="x == 1", priority="x + 1"),
        writes(9, when="x == 1", priority=0, persistent=False),
    ]
    assert play(events, 1)[0]["x"] == 123456


def test_each_pending_instance_keeps_its_own_values():
    event = Event(every=1, delay="abs(7 - 2*t)", set={"x": "t"}, values_at_trigger=True)
    assert [play([event], end)[0]["x"] for end in (4.5, 6.5)] == [3, 1]


def test_only_events_that_run_draw():
    events = [Event(at=9, set={"y": "poisson(1)"}), Event(every=1, set={"x": "x + poisson(1)"})]
    values, settled = play(events, 2)
    assert (values["x"], settled.rng) == (30, 2)


@pytest.mark.parametrize(
    ("events", "status", "culprit"),
    [
        (
            [Event(when="x == 0", set={"x": 1}), Event(when="x == 1", set={"x": 0})],
            event_queue.CASCADE,
            0,
        ),
        ([Event(at=0, set={}), Event(every=1, delay=50, set=COUNT)], event_queue.OVERFLOW, 1),
        ([Event(at=2, delay="T - t", set=COUNT)], event_queue.BAD_DELAY, 0),
        ([Event(every="T", set={"T": 0})], event_queue.BAD_PERIOD, 0),
    ],
)
def test_failures(events, status, culprit):
    settled = play(events, 20, slots=3)[1]
    assert (settled.status, settled.event) == (status, culprit)


def test_switch_times():
    network = js.Network(
        "0 -> X ; where(t < a and 2*a <= clock and t < X and 2*t < 5, 1, 0)",
        {"a": 1},
        observables={"clock": "t"},
        events=Event(when="t > 7", set={}),
    )
    assert sorted(map(show, switch_times(network.structure))) == ["2*a", "7", "a"]
