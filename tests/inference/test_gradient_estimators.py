"""Each estimator against the master equation's gradient, or a formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expectations import SIGMAS, random_network

import jaxsim as js
from jaxsim.inference.gradients.derivatives import gradient

slow = pytest.mark.slow
METHODS = {"score": None, "coupled": None, "pathwise": js.Langevin(0.01)}
DECAY = "X -> 0 @ g"
MODELS = {
    "linear": js.models.birth_death(k=30.0),
    "bistable": js.models.schlogl(),
    # A steepness below 1 has an infinite slope at X = 0, where the chain starts.
    "hill": js.Network(
        ["0 -> X ; k0 + k*hill(X, K, h)", DECAY], {"k0": 4, "k": 40, "K": 15, "h": 0.7, "g": 1}
    ),
    "bursts": js.Network(["0 -> geometric(b) X @ k", DECAY], {"k": 3, "b": 8, "g": 1}),
    "waves": js.Network(
        ["0 -> X @ k*(1 + a*sin(w*t))", DECAY], {"k": 30, "a": 0.8, "w": 3, "g": 1}
    ),
    "events": js.Network(
        ["0 -> X @ k", DECAY],
        {"k": 30, "c": 0.5, "g": 1, "g2": 2},
        events=[js.Event(at=0.5, set={"k": "k*c", "g": "g2"}), js.Event(at=1, set={"k": "k + 5"})],
    ),
}
TIMES = np.array([0.75, 1.5])


def by_differences(net, mean, names):
    found = {}
    for name in names:
        step = 1e-4 * net.params[name]
        high, low = (mean({name: net.params[name] + by}) for by in (step, -step))
        found[name] = (high - low) / (2 * step)
    return found


# Where X is made and lost at these rates, its mean needs no master equation.
LINEAR = {
    "linear": lambda t, k, gamma: (k, gamma),
    "bursts": lambda t, k, b, g: (k * b, g),
    "waves": lambda t, k, a, w, g: (k * (1 + a * np.sin(w * t)), g),
    "events": lambda t, k, c, g, g2: (k, g) if t < 0.5 else (k * c + 5 * (t >= 1), g2),
}


@functools.cache
def exact(model):
    net = MODELS[model]

    def mean(params):
        if model not in LINEAR:
            return np.asarray(js.master.solve(net, TIMES, params=params, tol=1e-10).mean("X"))
        means, step = [0.0], 1e-3
        for t in np.arange(step / 2, TIMES[-1], step):
            made, lost = LINEAR[model](t, **(net.params | params))
            means.append(made / lost + (means[-1] - made / lost) * np.exp(-lost * step))
        return np.array(means)[np.round(TIMES / step).astype(int)]

    return by_differences(net, mean, net.params)


def assert_agrees(found, expected, precision=0.15):
    """Within the standard error, which must itself be small enough to mean something."""
    for name, truth in expected.items():
        error = found.standard_error(name)
        assert (np.abs(found[name] - truth) <= SIGMAS * error + 1e-9).all(), (name, found[name])
        assert error.max() <= precision * np.abs(truth).max() + 1e-9, (name, error)


QUICK = {("linear", own) for own in METHODS} | {("bursts", "score")}


@pytest.mark.parametrize(
    ("model", "estimator"),
    [
        pytest.param(model, estimator, marks=() if (model, estimator) in QUICK else slow)
        for model in MODELS
        for estimator in METHODS
    ],
)
def test_sensitivities_agree_with_the_exact_ones(model, estimator):
    n = 20_000 if estimator == "pathwise" else 100_000
    options = {"n": n, "seed": 1, "estimator": estimator, "method": METHODS[estimator]}
    assert_agrees(js.sensitivity(MODELS[model], "X", TIMES, **options), exact(model))


def last(path):
    return path["X"][-1]


def assert_gradient(mean, params, expected, runs=24):
    """`mean(params, seed)`, by the spread of its gradient over seeds."""
    found = [jax.grad(mean)(params, seed) for seed in range(runs)]
    for *values, truth in zip(*map(jax.tree.leaves, (*found, expected)), strict=True):
        error = np.std(values, 0, ddof=1) / np.sqrt(runs)
        assert (np.abs(np.mean(values, 0) - truth) <= 1.2 * SIGMAS * error + 1e-9).all()
        assert error.max() <= 0.1 * np.abs(truth).max()


@pytest.mark.parametrize("estimator", ["score", "coupled", pytest.param("pathwise", marks=slow)])
def test_a_nonlinear_function_that_reads_the_parameter_too(estimator):
    # X is Poisson with mean m, so the mean of (X - k)^2 is m + (m - k)^2.
    def mean(k, seed):
        options = {"n": 1000, "seed": seed, "estimator": estimator, "method": METHODS[estimator]}
        f = lambda path: (last(path) - k) ** 2  # noqa: E731
        return js.expect(MODELS["linear"], f, TIMES, params={"k": k}, **options)

    share = 1 - np.exp(-1.5)
    assert_gradient(mean, 60.0, share + 120 * (share - 1) ** 2)


def test_the_baseline_leaves_no_bias_with_two_chains():
    def slope(seed):
        def mean(k):
            return js.expect(MODELS["linear"], last, TIMES, n=2, seed=seed, params={"k": k})

        return jax.grad(mean)(30.0)

    slopes = jax.jit(jax.vmap(slope))(jnp.arange(20_000))
    assert abs(slopes.mean() - (1 - np.exp(-1.5))) < SIGMAS * slopes.std() / np.sqrt(20_000)


def test_standard_errors_match_the_spread_and_survive_huge_counts():
    net = js.Network("0 -> X @ k", {"k": 3.0}, {"X": 3e9})
    found = js.sensitivity(net, "X", [2.0], n=500, seed=0, sweep={"k": np.full(400, 3.0)})
    scores = (found["k"] - 2.0) / found.standard_error("k")
    assert abs(found["k"].mean() - 2.0) < SIGMAS * found["k"].std() / 20
    assert abs(scores.std() - 1) < SIGMAS / np.sqrt(2 * 400)


def test_the_cheap_slopes_of_a_law_are_those_of_jax():
    def law(x, p):
        half, steepness, cap = p
        return jnp.minimum((x / half) ** steepness, cap) / (half + x) + jnp.sqrt(x * cap)

    def both(x):
        p = tuple(np.array([20.0, 1.5, 1.0]))
        return gradient(functools.partial(law, x), p)[1], jax.grad(law, 1)(x, p)

    # At 20 the power ties with the cap. At 0 the law is level, though JAX gives NaN.
    counts = np.array([0.0, 1e-9, 3.0, 14.1, 20 - 1e-7, 20.0, 1e9])
    found, expected = np.array(jax.jit(jax.vmap(both))(counts))
    np.testing.assert_allclose(found[:, 1:], expected[:, 1:], rtol=1e-6)
    assert not found[:, 0].any()


def neuron(x, p, t):
    hidden = jnp.tanh(p["nn"]["w"] * x["X"] / 10 + p["nn"]["b"])
    return 10 * jax.nn.softplus(jax.nn.leaky_relu(hidden) @ p["nn"]["v"])


@pytest.mark.parametrize("estimator", ["score", pytest.param("coupled", marks=slow)])
def test_a_neural_network_as_a_propensity(estimator):
    weights = {"w": np.array([1.0, -0.7]), "b": np.array([0.2, 1.0]), "v": np.array([1.0, 0.8])}
    net = js.Network([js.Reaction("0 -> X", propensity=neuron), "X -> 0 @ 1"], {"nn": weights})

    @jax.grad
    def truth(nn):
        rates = jax.vmap(lambda x: neuron({"X": x}, {"nn": nn}, 0.0))(jnp.arange(49.0))
        jumps = jnp.diag(rates, -1) + jnp.diag(jnp.arange(1.0, 50), 1)
        step = lambda _, p: p + 1e-4 * (jumps @ p - jumps.sum(0) * p)  # noqa: E731
        return jax.lax.fori_loop(0, 15_000, step, jnp.eye(50)[0]) @ jnp.arange(50.0)

    def mean(nn, seed):
        options = {"n": 4000, "seed": seed, "estimator": estimator}
        return js.expect(net, last, TIMES, params={"nn": nn}, **options)

    assert_gradient(jax.jit(mean), weights, jax.jit(truth)(weights))


@pytest.mark.parametrize("estimator", [pytest.param(own, marks=slow) for own in METHODS])
def test_the_values_of_inputs(estimator):
    params = {"u": js.Steps({0: 20.0, 1: 40.0}), "v": js.Interpolated([0, 1, 2], [9.0, 9.0, 30.0])}
    net = js.Network(["0 -> X @ u", "0 -> X @ v"], params)
    options = {"n": 20_000, "seed": 0, "estimator": estimator, "method": METHODS[estimator]}
    found = js.sensitivity(net, "X", [0.5, 2.5], wrt=["u", "v"], **options)
    areas = {"u": [[0.5, 0], [1, 1.5]], "v": [[0.375, 0.125, 0], [0.5, 1, 1]]}
    assert_agrees(found, {name: np.array(area) for name, area in areas.items()})


@pytest.mark.parametrize("estimator", ["score", pytest.param("coupled", marks=slow)])
def test_formulas_for_parameters_and_observables_are_followed(estimator):
    net = js.Network(["0 -> X @ k"], {"a": 5.0, "k": "a^2"}, observables={"Y": "a*X"})
    found = js.sensitivity(net, "Y", TIMES, n=50_000, seed=0, estimator=estimator)
    assert_agrees(found, {"a": 75 * TIMES, "k": 5 * TIMES})


@slow
def test_a_stationary_start_is_differentiated():
    net, start = MODELS["linear"], js.Stationary(bounds={"X": (0, 90)})
    found = js.sensitivity(net, "X", TIMES, n=50_000, seed=0, initial=start)
    assert_agrees(found, {"k": np.ones(2), "gamma": np.full(2, -30.0)})

    def mean(k, seed):
        f = lambda path: path["X"][0]  # noqa: E731
        return js.expect(net, f, TIMES / 10, n=2000, seed=seed, params={"k": k}, initial=start)

    assert_gradient(jax.jit(mean), 30.0, 1.0)


@pytest.mark.parametrize("estimator", ["score", pytest.param("coupled", marks=slow)])
def test_going_on_from_a_run_counts_only_the_time_since(estimator):
    net = js.models.birth_death(k=0.5)
    final = js.simulate(net, [2.0], n=400_000, seed=0).final
    found = js.sensitivity(net, "X", TIMES + 2, initial=final, wrt="k", estimator=estimator)
    assert_agrees(found, {"k": 1 - np.exp(-TIMES)})


@slow
def test_other_exact_methods_with_delays_and_random_events():
    net = js.Network(
        "0 -> X @ k after 0.5", {"k": 8.0}, events=js.Event(at=1, set={"X": "binomial(X, 0.5)"})
    )
    found = js.sensitivity(net, "X", TIMES, n=50_000, seed=0, method=js.NextReaction())
    assert_agrees(found, {"k": np.array([0.25, 0.75])})


@slow
def test_a_network_too_large_for_registers():
    lines = [f"0 -> X{i % 3} @ k" for i in range(402)] + ["X1 -> 0 ; v*X1/(1 + X1)"]
    net, options = js.Network(lines, {"k": 0.05, "v": 1.0}), {"n": 10_000, "seed": 0}
    with pytest.raises(js.ModelError, match=r"at most 400.*coupled"):
        js.sensitivity(net, "X0", TIMES, **options)
    for estimator in ("score", "coupled"):
        found = js.sensitivity(net, "X0", TIMES, wrt="k", estimator=estimator, **options)
        assert_agrees(found, {"k": 134 * TIMES})


@slow
def test_the_score_by_groups_of_reactions_is_the_score_by_each():
    lines = ["0 -> A @ k", "2 A -> B @ 0.5*d", "A + B -> 0 @ d*g", "B -> 0 @ g", "A -> 0 @ g"]
    event = js.Event(at=1, set={"k": "2*k", "B": "B + 3"})
    options = {"n": 50, "seed": 0, "method": js.Rejection()}
    found = [
        js.sensitivity(
            js.Network([*lines, last], {"k": 10, "d": 0.1, "g": 1}, events=event),
            "B",
            TIMES,
            **options,
        )
        for last in ("3 C -> 0 @ 1", "3 C -> 0 @ g")  # neither fires, but the second is not grouped
    ]
    np.testing.assert_allclose(found[0].slopes, found[1].slopes, rtol=1e-9)
    assert found[0].slopes.all()


def test_score_and_differences_agree_on_a_random_network():
    net = random_network(0, species=3, reactions=4)
    score, coupled = (
        js.sensitivity(net, "X0", TIMES, n=50_000, seed=0, estimator=own)
        for own in ("score", "coupled")
    )
    assert (
        abs(score.slopes - coupled.slopes) <= SIGMAS * np.hypot(score.errors, coupled.errors)
    ).all()
    assert (abs(score["k"]) > 2 * SIGMAS * score.standard_error("k")).any()


@pytest.mark.parametrize(
    ("line", "name", "value", "slope", "role"),
    [
        ("0 -> X @ k", "k", 0.0, 2.0, "zero rate"),
        ("0 -> X ; where(t < tau, 5, 0)", "tau", 1.0, 5.0, "sets a time"),
        pytest.param("0 -> X @ 5 after tau", "tau", 1.0, -5.0, "delay", marks=slow),
    ],
)
def test_what_the_score_refuses_finite_differences_find(line, name, value, slope, role):
    net = js.Network(line, {name: value})
    with pytest.raises(js.ModelError, match=f"cannot see '{name}'.*{role}.*coupled"):
        jax.grad(lambda x: js.expect(net, last, [2.0], n=100, seed=0, params={name: x}))(value)
    found = js.sensitivity(net, "X", [2.0], n=100_000, seed=0, estimator="coupled")
    assert_agrees(found, {name: np.array([slope])})


@slow
def test_pathwise_slopes_end_with_an_outbreak():
    sir = js.Network("S + I -> 2 I @ b/1000\nI -> R @ 1", {"b": 1.5}, {"S": 980, "I": 20})
    pathwise, score = (
        js.sensitivity(sir, "R", [100.0], n=10_000, seed=0, method=method)
        for method in (js.Langevin(0.05), None)
    )
    assert pathwise.standard_error("b") < score.standard_error("b")
    error = np.hypot(pathwise.standard_error("b"), score.standard_error("b"))
    assert abs(pathwise["b"] - score["b"]) < SIGMAS * error


def test_the_pathwise_slope_of_the_chance_of_extinction():
    net = js.Network(DECAY, {"g": 1.0}, {"X": 50}, {"none": "exp(-20*X)"})
    found = js.sensitivity(net, "none", [4.0], n=20_000, seed=0, method=js.Langevin(0.01))
    exact = jax.grad(lambda g: (1 - jnp.exp(-4 * g)) ** 50)(1.0)
    assert abs(found["g"] - exact) < SIGMAS * found.standard_error("g") < 0.2 * exact


@pytest.mark.parametrize(
    ("line", "value", "end", "slope"),
    [
        ("0 -> X @ 1000*(1 - p)\nX -> 0 @ 1", 0.999, 2, -1000 * (1 - np.exp(-2))),
        ("0 -> X @ 10*exp(-40000*(1/p - 1/310))", 310, 1, 10 * 40000 / 310**2),
        ("0 -> X @ 10*(t > p)\nX -> 0 @ 1", 1000, 1002, -10 * np.exp(-2)),
        ("0 -> X @ 100*(t > p and t < 3610)", 3600, 7200, -100),
        ("0 -> X @ 100/(1 + exp(p - t))", 2000, 2002, -100 / (1 + np.exp(-2))),
        ("0 -> X @ 0.01\nX -> 0 @ p", 0, 3600, -0.01 * 3600**2 / 2),
    ],
)
def test_coupled_steps_shrink_where_a_parameter_acts_steeply(line, value, end, slope):
    net = js.Network(line, {"p": value})
    found = js.sensitivity(net, "X", [end], n=40_000, seed=0, estimator="coupled")
    assert abs(found["p"] - slope) < SIGMAS * found.standard_error("p") < 0.2 * abs(slope)


def test_a_threshold_on_a_random_time_is_for_finite_differences():
    first = js.Event(when="X >= 1", set={"T": "t"})
    net = js.Network("0 -> X @ 2", {"p": 1, "T": 0}, None, {"early": "T < p"}, first)
    slopes = functools.partial(js.sensitivity, net, "early", [20.0], n=40_000, seed=0, wrt="p")
    with pytest.raises(js.ModelError, match="'p': it is compared with the random 'T'"):
        slopes()
    found = slopes(estimator="coupled")
    assert abs(found["p"] - 2 * np.exp(-2)) < SIGMAS * found.standard_error("p")
    with pytest.raises(js.ModelError, match=r"f compares path\['T'\]"):
        jax.grad(lambda p: js.expect(net, lambda path: path["T"][0] < p, [20.0], n=9, seed=0))(1.0)


@pytest.mark.parametrize("dt", [0.01, 1.0])
def test_what_is_made_of_a_spent_substrate_has_no_slope(dt):
    net = js.Network("S -> P ; V", {"V": 100}, {"S": 10_000})
    found = js.sensitivity(net, "P", [150.0], n=200, seed=0, method=js.Langevin(dt))
    assert abs(found["V"]) < 1e-6


def test_coupled_slopes_in_an_input_beside_other_parameters():
    net = js.Network("0 -> X @ a*b*u", {"a": 1, "b": 2, "u": js.Steps({0: 1.0, 2: 5.0})})
    found = js.sensitivity(net, "X", [3.0], n=20_000, seed=0, wrt="u", estimator="coupled")
    assert (abs(np.ravel(found["u"]) - [4, 2]) < SIGMAS * np.ravel(found.standard_error("u"))).all()


@pytest.mark.parametrize(
    ("line", "value", "end", "slope"),
    [("0 <-> X @ p, 1", 0, 1000, 1), ("0 -> X @ 10*exp((p - 1)*X/10)\nX -> 0 @ 1", 1.0001, 10, 10)],
)
def test_coupled_steps_do_not_shrink_for_nothing(line, value, end, slope):
    net = js.Network(line, {"p": value})
    found = js.sensitivity(net, "X", [end], n=10_000, seed=0, estimator="coupled")
    assert abs(found["p"] - slope) < SIGMAS * found.standard_error("p") < slope
