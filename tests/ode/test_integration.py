import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from numpy.testing import assert_allclose
from ode_support import solve

import jaxsim as js
from jaxsim.ode import ODE, integrate
from jaxsim.ode.equations import Equations, numbers_of
from jaxsim.ode.large import Sparse, algebra_for
from jaxsim.ode.leg import Leg
from jaxsim.ode.linear import Algebra
from jaxsim.ode.rosenbrock import Rodas5P

ROBERTSON = "A -> B @ 0.04\n2 B -> B + C @ 3e7\nB + C -> A + C @ 1e4"


def test_the_stepper_has_order_five():
    network = js.Network("X -> 0 ; 2*t*X^2")
    leg = Leg(Algebra(Equations.of(network.structure)), numbers_of(network), 0.0, 1.0)
    step = jax.jit(lambda t, h, y: Rodas5P().step(leg, t, t + h, y, None, lambda *_: 1.0).y)

    def error(count):
        y = jnp.ones(1)
        for t in np.arange(count) / count:
            y = step(t, 1 / count, y)
        return abs(y[0] - 0.5)

    assert 4.7 < np.log2(error(16) / error(32)) < 5.5


def test_a_stiff_model_over_eleven_decades():
    def rates(_, y):
        slow, fast, back = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return [back - slow, slow - fast - back, fast]

    times = np.logspace(-3, 8, 12)
    expected = scipy.integrate.solve_ivp(
        rates, (0, 1e8), [1, 0, 0], "LSODA", times, rtol=1e-11, atol=1e-20
    ).y
    network = js.Network(ROBERTSON, initial={"A": 1})
    assert_allclose(list(solve(network, times).values()), expected, rtol=1e-6)


@pytest.mark.parametrize(("a", "other"), [(1e-15, 0.0), (1e-15, 1.0), (1e20, 1.0)])
def test_accuracy_does_not_depend_on_units(a, other):
    network = js.Network("A -> B @ 3\nB -> 0 @ 1\nZ -> 0 @ 1e-3", initial={"A": a, "Z": other})
    t = np.array([0.5, 2.0, 7.0])
    assert_allclose(solve(network, t)["B"], 1.5 * a * (np.exp(-t) - np.exp(-3 * t)), rtol=1e-6)


@pytest.mark.parametrize(
    ("rate", "area"),
    [
        ("2*t", 1e4),
        ("where(t >= 10 and t < 20, 10, 0)", 100),
        ("1000*exp(-((t - 50)/0.01)^2)", 10 * np.sqrt(np.pi)),
        ("t + 1000*exp(-((t - 31.7)/0.001)^2)", 5000 + np.sqrt(np.pi)),
        ("where(abs(t - 41.3) < 0.001, 500, 0)", 1),
        ("where(t % 24 > 7 and t % 24 < 7.01, 100, 0)", 4),
        ("tanh((t - 60)*1e3) - tanh((t - 60.1)*1e3)", 0.2),
        ("(abs(sin(t*pi/10)) - sin(t*pi/10))^2", 100),
    ],
)
def test_no_pulse_is_stepped_over(rate, area):
    assert_allclose(solve(js.Network(f"0 -> X @ {rate}"), [100])["X"], area, rtol=1e-7)


def test_a_pulse_in_a_python_function():
    pulse = js.Reaction("0 -> X", lambda x, p, t: 1e3 * jnp.exp(-(((t - 50) / 0.01) ** 2)))
    assert_allclose(solve(js.Network([pulse]), [100])["X"], 10 * np.sqrt(np.pi), rtol=1e-7)


def test_a_pulse_along_a_ramp():
    ramp = {"u": js.Interpolated([0, 100], [0, 100])}
    network = js.Network("0 -> X @ 1000*exp(-((u - 37)/0.01)^2)", ramp)
    assert_allclose(solve(network, [100])["X"], 10 * np.sqrt(np.pi), rtol=1e-7)


def test_inputs():
    inputs = {
        "u": js.Steps({0: 0, 10: 5, 10.01: 0}),
        "v": js.Interpolated([3, 3.1, 3.2], [0, 1, 0]),
    }
    run = solve(js.Network("0 -> X @ u\n0 -> Y @ v", inputs), [10, 99], ["X", "Y", "u"])
    assert_allclose(list(run.values()), [[0, 0.05], [0.1, 0.1], [5, 0]], atol=1e-12)


def test_a_rate_that_jumps_with_the_state():
    network = js.Network("0 -> X @ 1\n0 -> Y ; where(X > 2.5, 3, 0)")
    assert_allclose(solve(network, [10])["Y"], 22.5, rtol=1e-7)


def test_fractional_powers_of_amounts_that_reach_zero():
    network = js.Network("A -> B ; sqrt(A)\n0 -> C ; hill(D, 1, 0.5)\nD -> 0 @ 1", initial={"A": 1})
    run = solve(network, [1, 5])
    assert_allclose([run["A"], run["B"], run["C"]], [[0.25, 0], [0.75, 1], [0, 0]], atol=1e-6)


def test_rounding_noise_does_not_stall_it():
    network = js.Network("A -> 0 @ 1\n0 -> N ; (A + 0.1) - 0.1 - A", initial={"A": 1})
    assert_allclose(solve(network, [5])["A"], np.exp(-5), rtol=1e-7)


def test_bursts_and_random_assignments_are_their_means():
    halve = js.Event(at=1, set={"P": "binomial(P, 0.5)"})
    network = js.Network("0 -> geometric(b) P @ 2", {"b": 5}, events=halve)
    assert_allclose(solve(network, [2])["P"], 15)


def test_events_at_saved_times_come_first():
    events = [js.Event(every=0.1, set={"X": "X + 1"}), js.Event(when="t > 0.3", set={"Y": 1})]
    run = solve(js.Network("X -> Y @ 0", events=events), [0, 0.3, 0.3, 0.31, 100])
    assert_allclose([run["X"], run["Y"]], [[0, 3, 3, 3, 1000], [0, 0, 0, 1, 1]])


def test_a_trigger_fires_each_time_it_turns_true():
    reset = js.Event(when="X >= 2", set={"X": 1, "N": "N + 1"})
    network = js.Network("X -> 2 X @ 1", {"N": 0}, {"X": 1}, events=reset)
    run = solve(network, [10], ["X", "N"])
    assert_allclose([run["N"], run["X"]], [[14], [np.exp(10) / 2**14]], rtol=1e-6)


@pytest.mark.parametrize("condition", ["X > 3 and X < 3.001", "X*(10 - X) > 24.99"])
def test_a_brief_trigger_is_seen(condition):
    event = js.Event(when=condition, set={"N": "N + 1"})
    assert solve(js.Network("0 -> X @ 1", {"N": 0}, events=event), [100], ["N"])["N"] == 1


def test_a_slow_crossing_late_in_a_large_amount():
    event = js.Event(when="X - 1e6 > 0.5", set={"T": "t"})
    network = js.Network("0 -> X @ 1e-3", {"T": 0}, {"X": 1e6}, events=event)
    assert_allclose(solve(network, [1000], ["T"])["T"], 500, rtol=1e-6)


def test_going_on_keeps_pending_events():
    event = js.Event(when="X > 1", delay=2, set={"k": "X"}, values_at_trigger=True)
    network = js.Network("0 -> X @ k", {"k": 2}, events=event)
    rows = network.values[None], network.amounts[None]
    first = integrate(ODE(), network, *rows, np.array([1.0]), 0.0, ("X",))
    arguments = first.values, first.amounts, np.array([4.0]), 1.0, ("X",), first.memory
    assert_allclose(integrate(ODE(), network, *arguments).saved, 5 + 1.5)
    with pytest.raises(js.ModelError, match="other events"):
        integrate(ODE(), network.replace(events=js.Event(at=1, set={"k": 0})), *arguments)


def test_failures_name_the_time_and_the_cause():
    network = js.Network("2 X -> 3 X @ k", {"k": 1}, {"X": 10})
    rows = np.array([[1.0], [1e-4]]), np.full((2, 1), 10.0)

    def run(values, **options):
        return integrate(
            ODE(), network, values, rows[1], np.array([0.05, 1]), 0.0, ("X",), **options
        )

    with pytest.raises(js.SimulationError, match=r"At t = 0\.(1|0999).*'X' blows up"):
        run(rows[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="'X' blows up"):
        jax.jit(run)(rows[0]).saved.block_until_ready()
    flagged = run(rows[0], on_failure="flag")
    assert flagged.failed.tolist() == [True, False]
    assert_allclose(
        flagged.saved[:, 0], [[20, np.nan], 10 / (1 - np.array([5e-5, 1e-3]))], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("line", "events", "method", "words"),
    [
        ("0 -> X ; log(X - 1)", [], ODE(), "rate of change of 'X' is nan"),
        ("0 -> X @ 1 + sin(1000*t)", [], ODE(max_steps=50), "max_steps"),
        (
            "0 -> X @ 1",
            [js.Event(every=0.01, delay=5, set={"X": 0})],
            ODE(max_pending=3),
            "max_pending",
        ),
    ],
)
def test_other_failures(line, events, method, words):
    with pytest.raises(js.SimulationError, match=words):
        solve(js.Network(line, events=events), [1], method=method)


def test_delayed_reactions_are_refused():
    with pytest.raises(js.ModelError, match="delayed reaction"):
        solve(js.Network("0 -> X @ 1 after 2"), [1])


@pytest.mark.parametrize(
    "bad", [{"rtol": 0}, {"atol": -1}, {"rtol": "1"}, {"max_steps": 0.5}, {"solver": "bdf"}]
)
def test_bad_settings(bad):
    with pytest.raises(js.ModelError, match=next(iter(bad))):
        ODE(**bad)


def test_a_diffrax_solver():
    network = js.Network("A -> 0 @ 1", initial={"A": 1}, events=js.Event(at=1, set={"A": 1}))
    run = solve(network, [0.5, 3], method=ODE(solver=diffrax.Tsit5()))
    assert_allclose(run["A"], np.exp([-0.5, -2]), rtol=1e-6)


def test_bulk_mass_action_and_laws_that_spell_it_out():
    rng = np.random.default_rng(0)
    lines = ["0 -> X0 @ k", "E -> X1 ; E/(1 + E)", "0 -> P @ 1000*exp(-((u - 1.1)/0.001)^2)"]
    for i, (a, b, c) in enumerate(rng.integers(8, size=(45, 3))):
        k, law = rng.choice(["k", "2*k", "k/3", "0.7"]), f"X{a}*X{b}"
        rate = [f"@ {k}", f"; {k}*{law}", f"; ({law} - k*X{c})/2*{k}"][i % 3]
        lines.append(f"X{a} + X{b} -> X{c} + E {rate}")
    params = {"k": 0.1, "u": js.Interpolated([0, 3], [0, 3])}
    network = js.Network(lines, params, {f"X{i}": 1.0 + i for i in range(8)})
    equations, y = Equations.of(network.structure), rng.uniform(1, 2, 10)
    assert len(equations.steps) == 1

    def rates(y):
        scope = network.scope(y, 0.0)
        fluxes = [scope.flux(step, i) for i, step in enumerate(network.structure.reactions)]
        return network.stoichiometry @ np.array(fluxes)

    point = 0.0, y, numbers_of(network)
    slopes = np.array([(rates(y + step) - rates(y - step)) / 2e-5 for step in 1e-5 * np.eye(10)])
    assert_allclose(jax.jit(equations.rates)(*point), rates(y), rtol=1e-12)
    assert_allclose(jax.jit(equations.jacobian)(*point), slopes.T, atol=1e-8)
    assert_allclose(solve(network, [3])["P"], np.sqrt(np.pi), rtol=1e-7)


def test_many_rows_agree_with_single_ones():
    events = [js.Event(every=1.5, set={"A": "A + 1"}), js.Event(when="B > 1", set={"B": 0.2})]
    params = {"k": 1, "u": js.Steps({0: 0, 1: 2, 1.1: 0})}
    network = js.Network("A -> B ; k*A^1.5\n0 -> A @ u + exp(-t)", params, {"A": 1}, events=events)
    values = np.column_stack([np.linspace(0.5, 2, 40), np.zeros(40)])
    amounts = np.tile(network.amounts, (40, 1))

    def run(values, rows=slice(None)):
        first = integrate(ODE(), network, values, amounts[rows], np.array([2.0]), 0.0, ("A",))
        rest = first.values, first.amounts, np.array([3.0, 5.0]), 2.0, ("A", "B", "u")
        return integrate(ODE(), network, *rest, first.memory).saved

    together = run(values)
    for row in (0, 39):
        assert_allclose(together[row], run(values[[row]], [row])[0], rtol=1e-6)
    assert_allclose(jax.jit(run)(values), together, rtol=1e-12)


def test_many_rows_have_derivatives():
    network, rates = js.Network("A -> 0 @ k", {"k": 1}), np.linspace(1, 2, 40)[:, None]

    def total(rates):
        return integrate(
            ODE(), network, rates, np.ones((40, 1)), np.ones(1), 0.0, ("A",)
        ).saved.sum()

    assert_allclose(jax.grad(total)(rates), -np.exp(-rates), rtol=1e-6)


CHAIN = [f"X{i} <-> X{i + 1} @ k, 30" for i in range(50)]  # too long for a kernel


def test_backward_differences_meet_a_late_dose_a_pulse_a_jump_and_a_pole():
    others = [
        "0 -> P @ 1000*exp(-((t - 5)/0.001)^2)",
        "0 -> C @ 1\n0 -> J ; where(C > 2.5, 3, 0)",
        "2 W -> 3 W @ c",
    ]
    dose, times = js.Event(at=1e5, set={"X0": 1e6}), [10, 1e5 + 0.3]
    network = js.Network(CHAIN + others, {"k": 100, "c": 0}, {"W": 10}, events=dose)
    chain = js.Network(CHAIN, {"k": 100})
    matrix = chain.stoichiometry @ chain.propensities(np.eye(51)).T
    run = solve(network, times)
    assert_allclose([run["P"][0], run["J"][0]], [np.sqrt(np.pi), 22.5], rtol=1e-6)
    assert_allclose(run["X20"], [0, 1e6 * scipy.linalg.expm(0.3 * matrix)[20, 0]], rtol=1e-6)
    with pytest.raises(js.SimulationError, match=r"At t = 0\.(1|0999).*'W' blows up"):
        solve(network.replace({"c": 1}), times)


@pytest.mark.slow
def test_a_large_network_has_a_sparse_jacobian():
    """A stiff chain of 600, fed through a law that is not mass action, against its exponential."""
    size = 600
    lines = [f"X{i} <-> X{i + 1} @ k, 1e3" for i in range(size - 1)]
    net = js.Network([*lines, "X0 -> X5 ; 2*X0"], {"k": 2e3}, {"X0": 1})
    assert (
        type(algebra_for(Equations.of(net.structure))) is Sparse or jax.default_backend() != "cpu"
    )

    def exact(k):
        rates = net.replace(params={"k": k}).propensities(np.eye(size))
        return scipy.linalg.expm(0.05 * net.stoichiometry @ rates.T)[50, 0]

    def solved(k):
        return js.simulate(net, [0.05], method=js.ODE(1e-6, 1e-10), params={"k": k}, save="X50")[
            "X50"
        ]

    value, slope = jax.jvp(solved, (2e3,), (1.0,))
    assert value.item() == pytest.approx(exact(2e3), rel=1e-5)
    assert slope.item() == pytest.approx((exact(2001.0) - exact(1999.0)) / 2, rel=1e-3)


def test_a_depot_empties_at_a_constant_rate():
    network = js.Network("D -> C ; k*(D > 0)", {"k": 1}, {"D": 100})
    run = js.simulate(network, 24.0, method=js.ODE(), sweep={"k": np.linspace(5, 50, 40)})
    assert_allclose(run.mean("C")[:, -1], 100, rtol=1e-6)


def test_a_window_in_a_python_law_is_not_stepped_over():
    window = js.Reaction("0 -> Y", propensity=lambda x, p, t: 1.0 * (x["X"] > 30) * (x["X"] < 35))
    assert_allclose(solve(js.Network(["0 -> X @ 1", window]), [1000])["Y"], 5, rtol=1e-6)
