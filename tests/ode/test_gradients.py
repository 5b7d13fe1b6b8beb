import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from ode_support import solve

import jaxsim as js


def final(network, name, end):
    return lambda params: solve(network.replace(params=params), [end])[name][0]


def test_forward_reverse_and_second_derivatives():
    network = js.Network("A -> 0 @ k", {"k": 1})

    def amount(x):
        return solve(network.replace({"k": x[0]}, {"A": x[1]}), [1])["A"][0]

    point, e = jnp.array([1.0, 2.0]), np.exp(-1)
    assert_allclose(jax.grad(amount)(point), [-2 * e, e], rtol=1e-6)
    both = jax.jit(jax.vmap(jax.jacfwd(amount)))(jnp.stack([point, 2 * point]))
    assert_allclose(both, [[-2 * e, e], [-4 * e * e, e * e]], rtol=1e-6)
    assert_allclose(jax.hessian(amount)(point), [[2 * e, -e], [-e, 0]], rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(("k", "start"), [(2.0, 2), (0.0, 0)])
def test_derivatives_are_accurate_at_rest(k, start):
    network = js.Network("0 -> X @ k\nX -> 0 @ 1", {"k": k}, {"X": start})
    assert_allclose(jax.grad(final(network, "X", 3))({"k": k})["k"], 1 - np.exp(-3), rtol=1e-6)


@pytest.mark.parametrize(
    ("lines", "events", "slope"),
    [
        ("0 -> X ; where(t < p, 5, 0)", [], 5),
        ("0 -> X ; where(2*t < p, 5, 0)", [], 2.5),
        ("0 -> Y @ 2\n0 -> X ; where(Y < p, 5, 0)", [], 2.5),
        ("0 -> X @ 3", [js.Event(at="p", set={"X": 0})], -3),
        ("0 -> X @ 3", [js.Event(every="p", set={"X": 0})], -6),
        ("0 -> X @ 3\n0 -> Y @ 2", [js.Event(when="Y > p", delay="p", set={"X": 0})], -4.5),
    ],
)
def test_the_moment_of_a_switch_moves(lines, events, slope):
    network = js.Network(lines, {"p": 1}, events=events)
    assert_allclose(jax.grad(final(network, "X", 2.5))({"p": 1.0})["p"], slope, rtol=1e-6)


def test_the_times_and_levels_of_an_input():
    network = js.Network("0 -> X @ u", {"u": js.Steps({0: 1, 2: 5})})
    slopes = jax.grad(final(network, "X", 3))(network.params)["u"]
    assert_allclose([slopes.values, slopes.times], [[2, 1], [0, -4]], atol=1e-9)


def test_a_hill_exponent_from_an_empty_start():
    network = js.Network("0 -> A @ 1\n0 -> X ; hill(A, 1, n)", {"n": 1.5})
    amount = final(network, "X", 3)
    difference = (amount({"n": 1.501}) - amount({"n": 1.499})) / 0.002
    assert_allclose(jax.grad(amount)({"n": 1.5})["n"], difference, rtol=1e-4)


def test_the_length_of_a_repeated_infusion():
    network = js.Network("0 -> X ; 50*(t % 12 < d)", {"d": 2})
    assert_allclose(jax.grad(final(network, "X", 55))({"d": 2.0})["d"], 5 * 50, rtol=1e-6)


@pytest.mark.parametrize(
    ("first", "second", "a", "b"),
    [
        ({"at": "a"}, {"at": "b"}, 20.0, 20.0),
        ({"every": "a"}, {"every": "b"}, 10.0, 20.0),
        ({"at": "a"}, {"at": "b"}, 1.0, 0.0),
    ],
)
def test_events_at_one_time_each_keep_their_slope(first, second, a, b):
    events = [js.Event(**first, set={"A": "A + 1"}), js.Event(**second, set={"B": "B + 1"})]
    network = js.Network("A -> 0 @ 0.1\nB -> 0 @ 0.1", {"a": a, "b": b}, events=events)
    slopes = jax.grad(final(network, "B", 25))({"a": a, "b": b})
    assert_allclose([slopes["a"], slopes["b"]], [0, 0.1 * np.exp(0.1 * (b - 25))], 1e-6, 1e-9)


@pytest.mark.parametrize(
    ("law", "slope"),
    [
        (lambda x, p, t: jnp.where(t < p["p"], 5.0, 0.0), 5),
        (lambda x, p, t: jnp.where(x["Y"] < p["p"], 5.0, 0.0), 2.5),
        (lambda x, p, t: 5.0 * (t % 1.5 < p["p"]), 10),
    ],
)
def test_a_python_law_that_switches(law, slope):
    network = js.Network(["0 -> Y @ 2", js.Reaction("0 -> X", propensity=law)], {"p": 1})
    assert_allclose(jax.grad(final(network, "X", 2.9))({"p": 1.0})["p"], slope, rtol=1e-6)


def test_a_gradient_in_what_a_law_closes_over_is_refused():
    def amount(k):
        return solve(js.Network([js.Reaction("0 -> X", propensity=lambda x, p, t: k)]), [1])["X"][0]

    with pytest.raises(js.ModelError, match="closes over"):
        jax.grad(amount)(1.0)


@pytest.mark.slow
def test_the_slope_in_an_early_dose_of_a_long_run_or_a_run_cut_there():
    network = js.Network("X -> 0 @ 1000", {"T": 1e-3}, events=js.Event(at="T", set={"X": "X + 1"}))

    def amount(time, is_cut):
        own = {"method": js.ODE(), "params": {"T": time}}
        start = js.simulate(network, [1e-3], **own).final if is_cut else None
        return js.simulate(network, [2e-3, 1e9], initial=start, **own).mean("X")[0]

    assert_allclose([jax.grad(amount)(1e-3, cut) for cut in (False, True)], 1000 / np.e, rtol=1e-6)
