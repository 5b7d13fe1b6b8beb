"""How `expect` and `sensitivity` compose, and what they refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsim as js

NET = js.models.birth_death(k=30.0)
TIMES = np.array([0.75, 1.5])
RUN = {"n": 500, "seed": 0}


def last(path):
    return path["X"][-1]


def mean(params, net=NET, f=last, **options):
    return js.expect(net, f, TIMES, params=params, **(RUN | options))


@pytest.mark.parametrize("method", [None, js.Langevin(0.01)])
def test_the_value_is_that_of_simulate_with_or_without_a_gradient(method):
    expected = js.simulate(NET, TIMES, method=method, **RUN).mean("X")[-1]
    value, _ = jax.value_and_grad(mean)({"k": 30.0}, method=method)
    np.testing.assert_allclose([value, mean({}, method=method)], expected, rtol=1e-12)


def test_transformations_and_sensitivity_give_one_gradient():
    def of_k(k):
        return mean({"k": k})

    def of_net(k):
        return mean({}, NET.replace(params={"k": k}))

    slope = jax.grad(of_k)(30.0)
    others = [
        jax.jit(jax.grad(of_k))(30.0),
        jax.grad(jax.jit(lambda k, i: mean({"k": k}, f=lambda path: path["X"][i])))(30.0, 1),
        jax.jacfwd(of_k)(30.0),
        jax.vmap(jax.grad(of_k))(jnp.array([5.0, 30.0]))[1],
        jax.grad(of_net)(30.0),
        js.sensitivity(NET, "X", TIMES, **RUN)["k"][-1],
    ]
    np.testing.assert_allclose(others, slope, rtol=1e-9)
    whole = jax.grad(lambda net: mean({}, net))(NET)
    assert np.isclose(whole.values[0], slope) and np.isnan(whole.amounts).all()


@pytest.mark.slow
def test_the_vmap_engine_gives_the_same_gradient():
    slopes = [jax.grad(mean)({"k": 30.0}, engine=engine)["k"] for engine in ("fused", "vmap")]
    np.testing.assert_allclose(*slopes, rtol=1e-6)


@pytest.mark.slow
def test_sweeps_chains_and_pytrees_keep_their_shapes():
    def moments(rates):
        f = lambda path: {"path": path["X"], "top": path["max(X)"][-1] * path.times[-1]}  # noqa: E731
        return mean({}, f=f, sweep={"k": rates})

    slopes = jax.jacrev(moments)(jnp.array([10.0, 30.0]))
    assert slopes["path"].shape == (2, 2, 2) and slopes["top"].shape == (2, 2)
    assert slopes["top"][0, 1] == 0 and (np.diag(slopes["top"]) > 0).all()
    own = jax.grad(lambda k: mean({}, per_chain={"k": k}))(jnp.full(500, 30.0))
    np.testing.assert_allclose(own.sum(), jax.grad(mean)({"k": 30.0})["k"])


def test_optax_finds_the_rate_for_a_target():
    optimiser = optax.adam(0.05)

    def step(carry, seed):
        loss = lambda log_k: (mean({"k": jnp.exp(log_k)}, seed=seed) - 12.0) ** 2  # noqa: E731
        updates, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1])
        return (carry[0] + updates, state), carry[0]

    start = jnp.log(30.0)
    _, course = jax.lax.scan(step, (start, optimiser.init(start)), jnp.arange(200))
    assert np.exp(course[-50:].mean()) == pytest.approx(12 / (1 - np.exp(-1.5)), rel=0.02)


def event(**options):
    return js.Network("0 -> X @ 3", {"c": 1.0}, events=js.Event(**options))


def switched(x, p, t):
    return jnp.where(t < p["c"], 5.0 / p["c"], 0.0)


@pytest.mark.parametrize(
    ("net", "role"),
    [
        (js.Network("0 -> X ; where(X < c, 5, 1)", {"c": 1.0}), "threshold"),
        (js.Network("0 -> X @ 1 + floor(c*t)", {"c": 1.0}), "sets a time"),
        (js.Network("0 -> X @ mod(t, c)", {"c": 1.0}), "sets a time"),
        (js.Network([js.Reaction("0 -> X", propensity=switched)], {"c": 1.0}), "sets a time"),
        (js.Network("0 -> X @ u > c", {"c": 1.0, "u": js.Interpolated([0, 1], [0, 2])}), "a time"),
        (js.Network("0 -> X @ 3 after d", {"c": 1.0, "d": "2*c"}), "delay"),
        (js.Network("X -> 0 @ 1", {"c": 1.0}, {"X": "10*c"}), "initial X"),
        (js.Network("0 -> X ; c - 1 + X", {"c": 1.0}), "zero rate"),
        (event(at="c", set={"X": 0}), "event time"),
        (event(when="X > c", set={"X": 0}), "threshold"),
        (event(when="t > c", set={"X": 0}), "sets a time"),
        (event(at=1, set={"X": "c"}), "sets a count"),
        (event(at=1, set={"X": "binomial(X, c/2)"}), "random"),
    ],
)
def test_a_parameter_that_the_score_cannot_see_is_refused_by_name(net, role):
    with pytest.raises(js.ModelError, match=f"cannot see 'c'.*{role}"):
        jax.grad(mean)({"c": 1.0}, net)


@pytest.mark.slow
def test_only_what_is_differentiated_is_refused():
    net = js.Network(
        ["0 -> X ; where(t < tau, k, 0)", "0 -> X @ leak"], {"k": 9, "tau": 1, "leak": 0}
    )
    traced = jax.jit(jax.grad(lambda k, others: mean({"k": k, **others}, net, n=20_000)))
    assert traced(9.0, {"tau": 1.0, "leak": 0.0}) == pytest.approx(1.0, abs=0.05)
    with pytest.raises(js.ModelError, match=r"'tau'.*wrt="):
        js.sensitivity(net, "X", TIMES, **RUN)


def test_a_zero_rate_is_refused_under_jit_too():
    with pytest.raises(Exception, match="cannot see 'k'"):
        jax.block_until_ready(jax.jit(jax.grad(mean))({"k": 0.0}))


def test_a_rate_too_small_to_fire_has_no_finite_error():
    assert js.sensitivity(NET, "X", TIMES, params={"k": 1e-12}, **RUN).standard_error("k")[-1] > 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: mean({}, initial={"X": x}), "initial count of 'X'"),
        (lambda x: mean({}, NET.replace(initial={"X": x}), estimator="coupled"), "initial count"),
        (lambda x: js.expect(NET, last, x, **RUN), "no gradient in times"),
        (lambda x: mean({"k": x}, method=js.TauLeap()), "need an exact method"),
        (lambda x: mean({"k": x}, estimator="pathwise"), "needs method=js.Langevin"),
        (lambda x: mean({"k": x}, estimator="scor"), "Did you mean 'score'"),
        (jax.grad(lambda x: mean({"k": x})), "first derivatives only"),
        (lambda x: mean({"k": x}, n=1), "needs an ensemble"),
        (lambda x: mean({"k": x}, step=0.1), "estimator='coupled'"),
        (lambda x: mean({"k": x}, step=-1, estimator="coupled"), "relative step"),
        (lambda x: mean({"k": x}, f=lambda path: path["x"]), "Did you mean 'X'"),
        (lambda x: mean({"k": x}, f=lambda path: 1 if last(path) else 0), "not a JAX function"),
        (lambda x: mean({"k": x}, f=lambda p: last(p) > 9, method=js.Langevin(0.1)), "compares"),
        (lambda x: mean({"c": x}, event(at=1, set={"X": 0}), method=js.Langevin(0.1)), "follow"),
        (lambda x: mean({}, js.Network([js.Reaction("0 -> X", lambda *_: x)])), "closes over"),
    ],
)
def test_what_has_no_gradient_is_refused(function, message):
    with pytest.raises(js.ModelError, match=message):
        jax.grad(function)(1.0)


def test_a_failed_chain_raises_or_gives_nan():
    with pytest.raises(js.SimulationError, match="max_firings"):
        mean({}, max_firings=20)
    flagged = {"max_firings": 20, "on_failure": "flag"}
    value, slope = jax.value_and_grad(mean)({"k": 30.0}, **flagged)
    assert np.isnan(value) and np.isnan(slope["k"])
    assert np.isnan(js.sensitivity(NET, "X", TIMES, **RUN, **flagged)["k"][-1])


def test_a_sensitivity_is_a_result_like_any_other(tmp_path):
    found = js.sensitivity(NET, "X", TIMES, sweep={"k": [10.0, 20.0, 30.0]}, **RUN)
    assert list(found) == ["k", "gamma"] and found["gamma"].shape == (3, 2)
    assert found.to_pandas().shape == (12, 3) and "500 chains" in repr(found)
    assert found.plot().get_xlabel() == "k"
    found.save(tmp_path / "slopes.nc")
    np.testing.assert_array_equal(js.open(tmp_path / "slopes.nc").errors, found.errors)
    under_jit = jax.jit(lambda k: js.sensitivity(NET, "X", TIMES, params={"k": k}, **RUN))(10.0)
    np.testing.assert_allclose(under_jit["k"], found["k"][0])
    assert "gamma" in under_jit._repr_html_()
    with pytest.raises(js.ModelError, match="initial count of 'X'"):
        js.sensitivity(NET, "X", TIMES, wrt=["X"], **RUN)


def test_a_dose_that_is_compared_with_a_random_tolerance_is_refused():
    drawn = js.Event(at=0, set={"mic": "exp(normal(0, 0.5))"})
    net = js.Network("X -> 0 @ C*(C > mic)", {"C": 1, "mic": 0}, {"X": 100}, events=drawn)
    with pytest.raises(js.ModelError, match="'C': it is compared with the random 'mic'"):
        js.sensitivity(net, "X", [2.0], n=10, seed=0, wrt="C")


def test_pathwise_refuses_an_observable_that_jumps():
    net = js.Network("0 -> X @ k", {"k": 100}, observables={"high": "X > 100"})
    with pytest.raises(js.ModelError, match="'high', which jumps with X"):
        js.sensitivity(net, "high", [1.0], n=10, seed=0, method=js.Langevin(0.1))


@pytest.mark.slow
def test_a_second_derivative_through_a_start_is_refused():
    def mean(k):
        start = js.Stationary(params={"k": k}, bounds={"X": (0, 60)})
        first = lambda path: path["X"][0]  # noqa: E731
        return js.expect(js.models.birth_death(), first, [0.0], n=10, seed=0, initial=start)

    with pytest.raises(js.ModelError, match="first derivatives only"):
        jax.hessian(mean)(5.0)
