"""A Python propensity whose surroundings change must not be run from the cache."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsim as js
from jaxsim.network.arguments import check_network

SOLVERS = {
    "ode": lambda net: js.simulate(net, [1.0], method=js.ODE())["X"][0],
    "master": lambda net: js.master.solve(net, [1.0]).mean("X"),
    "moments": lambda net: js.moments.solve(net, [1.0]).mean("X"),
}


def source(settings):
    def law(x, p, t):
        return (settings.weights * jnp.ones(2)).sum() * settings.base**settings.power

    return js.Network([js.Reaction("0 -> X", propensity=law)])


def fresh():
    return types.SimpleNamespace(weights=np.array([1.0, 2.0]), base=jnp.float64(2), power=1)


@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers_see_a_change(solver):
    net = source(settings := fresh())
    assert SOLVERS[solver](net) == pytest.approx(6, 1e-6)
    settings.weights[0] = 3.0
    assert SOLVERS[solver](net) == pytest.approx(10, 1e-6)


def test_paths_see_a_change_and_pieces_from_before_it_do_not_merge():
    net = source(settings := fresh())
    before = js.statistics(net, [1.0], n=10, seed=0)
    assert sum([before, js.statistics(net, [1.0], n=10, seed=1)]).n == 20
    settings.weights = np.zeros(2)
    after = js.statistics(net, [1.0], n=10, seed=2)
    assert after.mean("X") == 0 < before.mean("X")
    with pytest.raises(js.ModelError, match="Python propensities differ"):
        before + after


@pytest.mark.parametrize("change", [{"power": 2}, {"base": 3.0}, {"weights": np.ones(2)}])
def test_only_a_change_gives_another_structure(change):
    net = source(settings := fresh())
    first = check_network(net).structure
    assert check_network(net).structure is first
    vars(settings).update(change)
    assert check_network(net).structure != first


def test_an_unhashable_law_whose_pytree_comes_with_the_call():
    @dataclasses.dataclass
    class Law:
        gain: float

        def __call__(self, x, p, t):
            return self.gain * p["w"]["a"]

    net = js.Network([js.Reaction("0 -> X", propensity=(law := Law(1.0)))], {"w": 0})
    for law.gain in (1.0, 2.0):
        run = js.simulate(net, [1.0], method=js.ODE(), params={"w": {"a": 5.0}})
        assert run.mean("X") == pytest.approx(5 * law.gain)


def test_a_result_has_the_users_own_network():
    net = source(fresh())
    assert js.simulate(net, 1.0, seed=0).network.structure == net.structure


def test_a_law_may_read_a_parameter_inside_a_branch():
    def law(x, p, t):
        return jax.lax.cond(t < 1, lambda: 2 * p["k"], lambda: p["k"])

    net = js.Network([js.Reaction("0 -> X", propensity=law)], {"k": 3})
    assert js.simulate(net, [2.0], method=js.ODE()).mean("X") == pytest.approx(9)
