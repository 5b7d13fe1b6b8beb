import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsim as js

TELEGRAPH = js.models.telegraph(km=8.0)
BOUNDS = {"M": (0, 40)}


def floats(tree):
    return jax.tree.map(float, tree)


def assert_gradient(function, params):
    """Against central differences of fourth order."""
    both = jax.jit(jax.value_and_grad(function))
    gradient = floats(both(params)[1])
    for name, x in params.items():
        h = 2e-4 * x
        f = [float(both(params | {name: x + k * h})[0]) for k in (-2, -1, 1, 2)]
        assert gradient[name] == pytest.approx(
            (f[0] - 8 * f[1] + 8 * f[2] - f[3]) / (12 * h), rel=1e-6
        ), name


@pytest.mark.parametrize("method", ["uniformization", "dense", "implicit"])
def test_each_exponential(method):
    def score(params):
        found = js.master.solve(TELEGRAPH, [0.5, 2.0], 1e-10, BOUNDS, params=params, method=method)
        return jnp.log(found.pmf("M", size=41)[:, 3]).sum() + found.var("M")[-1]

    assert_gradient(score, TELEGRAPH.params)


@pytest.mark.slow
def test_a_stiff_chain_with_the_method_chosen_at_run_time():
    net = js.models.schlogl()
    assert_gradient(
        lambda p: js.master.solve(net, [10.0], 1e-10, {"X": (0, 200)}, params=p).mean("X")[0],
        net.params,
    )


def test_memory_does_not_grow_with_the_steps():
    """The time is traced, so one program with fixed buffers takes 100 steps or 2 million."""
    net = js.Network("A <-> B @ k, 1", {"k": 2.0}, {"A": 1})

    def mean(k, t):
        return js.master.solve(net, t[None], params={"k": k}, method="uniformization").mean("B")[0]

    program = jax.jit(jax.grad(mean)).lower(2.0, 1.0).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e6
    for t in (30.0, 1e4, 1e6):
        assert program(2.0, t) == pytest.approx(1 / 9, rel=1e-6)


def test_stationary_derivatives_across_twelve_deep_basins():
    """Escapes take 1e20 jumps and more, the middle of the box has a probability below 1e-300, and
    one rate is 0."""
    law = "where(X < 240, X*exp(depth*sin(X*0.314159 + 0.1) + tilt), 0.1) + leak + (X < 1)"
    params = {"depth": 8.0, "tilt": 0.05, "leak": 0.0}
    net = js.Network(f"0 -> X ; {law}\nX -> 0 @ 1", params)
    counts = np.arange(1001.0)

    def exact(values):
        depth, tilt, leak = values
        wave = counts * jnp.exp(depth * jnp.sin(counts * 0.314159 + 0.1) + tilt)
        births = jnp.where(counts < 240, wave, 0.1) + leak + (counts < 1)
        return jax.nn.softmax(jnp.append(0, jnp.log(births / (counts + 1)).cumsum()[:-1])) @ counts

    def mean(values):
        given = dict(zip(params, values, strict=True))
        return js.master.stationary(net, bounds={"X": (0, 1000)}, params=given).mean("X")

    def derivatives(f):
        return jax.jit(lambda x: (f(x), jax.grad(f)(x), jax.jacfwd(f)(x)))(values)

    values = np.array([*params.values()])
    for found, right in zip(derivatives(mean), derivatives(exact), strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-7)


def test_a_stationary_hessian_and_a_rate_that_shuts_states_off():
    def mean(rates):
        given = {"k": rates[0], "gamma": rates[1]}
        return js.master.stationary(net, bounds={"X": (0, 60)}, params=given).mean("X")

    net = js.models.birth_death()
    hessian = jax.jit(jax.hessian(mean))
    np.testing.assert_allclose(hessian(np.array([8.0, 2.0])), [[0, -0.25], [-0.25, 2]], atol=1e-9)
    assert np.isnan(hessian(np.array([0.0, 2.0]))[0, 1])


def test_absorption_and_passage():
    net = js.Network("A -> B @ b\nA -> C @ c", {"b": 1.0, "c": 3.0}, {"A": 1})
    slope = jax.jit(jax.grad(lambda b: js.master.stationary(net, params={"b": b}).mean("B")))(1.0)
    assert slope == pytest.approx(3 / 16)

    def both(params):
        passage = js.master.first_passage(
            TELEGRAPH, "M >= 6", [2.0], 1e-10, BOUNDS, params=params, method="uniformization"
        )
        return passage.mean + passage.probability

    assert_gradient(both, TELEGRAPH.params)


def test_through_a_stationary_start():
    net = js.models.birth_death()

    def mean(params):
        start = js.Stationary(params={"k": 4.0})
        return js.master.solve(
            net, [1.0], bounds={"X": (0, 50)}, params=params, initial=start, method="dense"
        ).mean("X")[0]

    gradient = jax.jit(jax.grad(mean))(
        net.params
    )  # mean = (4 e + k (1 - e)) / gamma, e = exp(-gamma)
    assert gradient["k"] == pytest.approx(1 - np.exp(-1), rel=1e-7)
    assert gradient["gamma"] == pytest.approx(-10 + 12 / np.e, rel=1e-7)


@pytest.mark.slow
def test_switch_times_and_events():
    events = [js.Event(at="when", set={"k": "k*factor", "X": "binomial(X, q)"})]
    params = {"k": 5.0, "tau": 1.0, "when": 0.4, "factor": 2.0, "q": 0.3}
    net = js.Network("0 -> X ; where(t < tau, k, 0)", params, events=events)

    def exact(p):
        return p["k"] * (p["when"] * p["q"] + p["factor"] * (p["tau"] - p["when"]))

    def mean(p):
        return js.master.solve(
            net, [2.0], bounds={"X": (0, 50)}, params=p, method="uniformization"
        ).mean("X")[0]

    assert floats(jax.jit(jax.grad(mean))(params)) == pytest.approx(
        floats(jax.grad(exact)(params)), rel=1e-7
    )


@pytest.mark.slow
def test_smooth_rates():
    params = {"k": 5.0, "w": 2.0}
    net = js.Network("0 -> X @ k*(1 + sin(w*t))", params)

    def exact(p):
        return p["k"] * (2 + (1 - jnp.cos(2 * p["w"])) / p["w"])

    def mean(p):
        return js.master.solve(
            net, [2.0], bounds={"X": (0, 60)}, params=p, method="uniformization"
        ).mean("X")[0]

    assert floats(jax.jit(jax.grad(mean))(params)) == pytest.approx(
        floats(jax.grad(exact)(params)), rel=1e-6
    )


def test_a_rate_of_zero_and_initial_counts():
    net = js.Network("0 -> X @ k", {"k": 0.0})
    options = {"bounds": {"X": (0, 9)}, "method": "uniformization"}
    gradient = jax.jit(jax.grad(lambda net: js.master.solve(net, [2.0], **options).mean("X")[0]))(
        net
    )
    assert gradient.values[0] == pytest.approx(2.0)
    assert np.isnan(gradient.amounts[0])
    with pytest.raises(js.ModelError, match="initial count"):
        jax.grad(lambda x: js.master.solve(net, [2.0], initial={"X": x}, **options).mean("X")[0])(
            1.0
        )


def test_jit_vmap_and_sweeps():
    net, rates = js.models.birth_death(), np.array([1.0, 6.0])
    expected = rates * (1 - np.exp(-1))

    def solve(**options):
        return js.master.solve(net, [1.0], bounds={"X": (0, 30)}, **options)

    batch = jax.jit(jax.vmap(lambda k: solve(params={"k": k})))(rates)
    np.testing.assert_allclose(batch.mean("X")[:, 0], expected, rtol=1e-8)
    swept = jax.jit(lambda k: solve(sweep={"k": k}, method="uniformization").mean("X"))
    np.testing.assert_allclose(swept(rates)[:, 0], expected, rtol=1e-8)
    with pytest.raises((RuntimeError, ValueError), match="widen bounds"):
        jax.block_until_ready(swept(10 * rates))
    with pytest.raises(js.ModelError, match="needs bounds= for X"):
        jax.jit(lambda k: js.master.stationary(net, params={"k": k}))(1.0)


@pytest.mark.parametrize("law", ["repress(X, K, n)", "1/(1 + (X/K)^n)"])
def test_a_root_of_no_molecules_has_a_slope_in_its_scale(law):
    net = js.Network(f"0 -> X ; 8*{law}\nX -> 0 @ 1", {"K": 3.0, "n": 0.8})

    def mean(half):
        return js.master.stationary(net, bounds={"X": (0, 40)}, params={"K": half}).mean("X")

    assert jax.grad(mean)(3.0) == pytest.approx((mean(3.001) - mean(2.999)) / 0.002, rel=1e-6)


@pytest.mark.slow
def test_the_slope_of_a_draw_that_keeps_nothing():
    net = js.Network("0 -> X @ 5", {"q": 0.5}, events=js.Event(at=1, set={"X": "binomial(X, q)"}))

    def mean(q):
        return js.master.solve(net, [2.0], params={"q": q}, bounds={"X": (0, 50)}).mean("X")[0]

    assert jax.grad(mean)(0.0) == pytest.approx(5, 1e-3)
