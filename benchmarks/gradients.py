"""What a gradient and a particle filter cost, in plain ensembles of the same chains.

python benchmarks/gradients.py [score] [others] [particles] [stochastix]
"""

import functools
import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
from common import best, firing_rate, mass_action, timed
from workloads import EXACT, gene_ring

import jaxsim as js
from jaxsim.inference.particles import particle_filter

CHAINS = 2048 if jax.default_backend() == "cpu" else 1 << 18
PLAIN_SECONDS = 0.15 if jax.default_backend() == "cpu" else 0.03


def neuron(x, p, t):
    hidden = jnp.tanh(p["nn"]["w"] * x["P"] / 400 + p["nn"]["b"])
    return 2 * jax.nn.softplus(hidden @ p["nn"]["v"])


def workloads():
    gene, end = EXACT["gene"]
    others, weights = gene.reactions[1:], np.random.default_rng(0).normal(size=(3, 8)) / 2
    hill = js.Network(["0 -> M @ km*repress(P, K, h)", *others], gene.params | {"K": 400, "h": 2.5})
    wave = js.Network(["0 -> M @ km*(1 + sin(t/5))", *others], gene.params)
    neural = js.Network(
        [js.Reaction("0 -> M", propensity=neuron), *others],
        gene.params | {"nn": dict(zip("wbv", weights, strict=True))},
    )
    named = {name: own for name, own in EXACT.items() if own[0].params}
    return named | {
        "hill": (hill, end),
        "repressilator": (js.models.repressilator(), 20.0),
        "gene ring": (gene_ring(5), 20.0),
        "sin(t)": (wave, end),
        "neural": (neural, end),
    }


def gradient_of_the_last_mean(net, times, **options):
    def mean(params):
        return js.expect(net, lambda path: path[name][-1], times, params=params, **options)

    name = net.species[-1]
    return jax.grad(mean)


def score():
    print(f"{'':14}{'numbers':>8}{'grad':>8}{'jit':>8}{'sensitivity':>13}{'first call':>12}")
    for label, (net, end) in workloads().items():
        pilot = best(functools.partial(js.simulate, net, end, n=CHAINS // 4, seed=0), 2)[1]
        options = {"n": int(CHAINS / 4 * PLAIN_SECONDS / pilot), "seed": 0}
        plain = best(functools.partial(js.simulate, net, end, **options))[1]
        eager = gradient_of_the_last_mean(net, end, **options)
        first = timed(functools.partial(eager, net.params))[1]
        calls = [
            functools.partial(eager, net.params),
            functools.partial(jax.jit(eager), net.params),
            functools.partial(js.sensitivity, net, net.species[-1], end, **options),
        ]
        costs = [best(call)[1] / plain for call in calls]
        size = sum(map(np.size, jax.tree.leaves(net.params)))
        print(f"{label:14}{size:8}{costs[0]:8.2f}{costs[1]:8.2f}{costs[2]:13.2f}{first:10.1f} s")


def others():
    """Each estimator's time to a standard error of 1% in d mean P / d km, on a busy gene."""
    net, times = js.models.gene_expression(km=20.0, M=100, P=4000), [20.0]
    for estimator in ("score", "coupled", "pathwise"):
        method = js.Langevin(0.1) if estimator == "pathwise" else None
        options = {"n": CHAINS, "seed": 0, "method": method}
        plain = best(functools.partial(js.simulate, net, times, **options))[1]
        call = functools.partial(js.sensitivity, net, "P", times, estimator=estimator, **options)
        found, seconds = best(call)
        needed = seconds * float(found.standard_error("km")[-1] / found["km"][-1] / 0.01) ** 2
        print(f"{estimator:10}{seconds / plain:6.1f} plain ensembles; 1% in {needed:.2g} s")


def near(seen, i, values):
    return -0.5 * (values["observed"] - seen[i]) ** 2 / (1 + 10 * seen[i])


def particles():
    influenza = js.models.sir(beta=0.0022, nu=0.45, S=760, I=3), 14.0
    cases = {"gene": (*EXACT["gene"], "P"), "influenza": (*influenza, "I")}
    for label, (net, end, name) in cases.items():
        net = js.Network(net.reactions, net.params, net.initial, {"observed": name})
        times = np.linspace(0, end, 15)[1:]
        weight = jax.tree_util.Partial(near, js.simulate(net, times, n=99, seed=0).mean(name))
        for n in (CHAINS // 2, 8 * CHAINS):
            options = {"n": n, "seed": 0}
            rates = [
                firing_rate(functools.partial(*call, **options), repeats=20 if n < CHAINS else 3)
                for call in [(particle_filter, net, times, weight), (js.simulate, net, times)]
            ]
            print(f"{label:10}{n:9,} particles{rates[0] / rates[1]:6.0%} of the firings a second")


def stochastix_estimators(net, end, steps):
    """Functions from rate constants and keys to each chain's estimate of the gradient."""
    import stochastix as stx

    sides = [(" + ".join(a) or "0", " + ".join(b) or "0") for _, a, b in mass_action(net)]
    start = {name: float(count) for name, count in net.initial.items()}

    def network(constants):
        laws = zip(sides, map(stx.kinetics.MassAction, constants), strict=True)
        return stx.ReactionNetwork([stx.Reaction(" -> ".join(own), law) for own, law in laws])

    def path(constants, key, solver):
        model = network(constants)
        x0 = jnp.array([start[name] for name in model.species])
        run = stx.stochsimsolve(key, model, x0, T=end, max_steps=steps, solver=solver)
        return run, run.x[-1, model.species.index(net.species[-1])]

    def straight_through(constants, key):
        return path(constants, key, stx.DifferentiableDirect())[1]

    def log_probability(constants, key):
        run, last = path(jax.lax.stop_gradient(constants), key, stx.DirectMethod())
        return network(constants).log_prob(run).sum(), last

    def reinforce(constants, keys):
        scores, last = jax.vmap(jax.grad(log_probability, has_aux=True), (None, 0))(constants, keys)
        return scores * (last - last.mean())[:, None]

    return {
        "straight-through": jax.vmap(jax.grad(straight_through), (None, 0)),
        "score": reinforce,
    }


def stochastix():
    """How much sooner a standard error is reached, for the best and the worst parameter."""
    if not importlib.util.find_spec("stochastix"):
        return print("stochastix is not installed")
    net, end, n = js.models.gene_expression(), 20.0, 512
    call = functools.partial(js.sensitivity, net, "P", [end], n=16 * CHAINS, seed=0)
    ours, seconds = best(call)
    cost = seconds * ours.errors[-1] ** 2
    linear = lambda params: js.simulate(net, [end], method=js.ODE(), params=params).mean("P")[0]  # noqa: E731
    exact = jax.grad(linear)(net.params)
    print(f"{'exact':18}{np.round([exact[name] for name in ours], 1)}")
    print(f"{'jaxsim':18}{ours.slopes[-1].round(1)} ± {ours.errors[-1].round(1)}")
    steps = int(js.simulate(net, [end], n=n, seed=0).firings.max())  # its scan has a fixed length
    arguments = (
        jnp.array([k for k, _, _ in mass_action(net)]),
        jax.random.split(jax.random.key(0), n),
    )
    for label, estimator in stochastix_estimators(net, end, steps).items():
        each, seconds = best(functools.partial(jax.jit(estimator), *arguments))
        errors = np.std(each, 0) / np.sqrt(n)
        later = np.asarray(seconds * errors**2 / cost)
        print(f"{label:18}{np.mean(each, 0).round(1)} ± {errors.round(1)}", end=": ")
        print(f"{later.min():.3g} to {later.max():.3g} times later")
    return None


if __name__ == "__main__":
    parts = {part.__name__: part for part in (score, others, particles, stochastix)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
