"""One job for each public function, at a scale of 1 or 10, with the fastest peer that does it."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import by_hand
import common
import fitting
import gradients
import jax
import master_equation
import metropolis
import moments
import numpy as np
import rate_equations
from common import best, rebop_seconds, settled
from scipy import integrate, optimize
from scipy.sparse.linalg import expm_multiply
from workloads import ring

import jaxsim as js
from jaxsim.metropolis.diagnostics import effective_size

FOLDER = tempfile.TemporaryDirectory()
PREY, ENZYME, GENE = js.models.lotka_volterra(), js.models.michaelis_menten(), js.models.telegraph()
CLOCK, HERDS = (
    js.models.repressilator(),
    PREY.replace({"predation": 1e-5}, {"Prey": 1e5, "Predator": 5e4}),
)


class Job(NamedTuple):
    ours: Callable  # takes a zero, which under jit is traced
    peer: str
    peer_seconds: Callable  # takes our result
    jit: bool = True
    command: str = ""


def seconds(call):
    return lambda _: settled(call)[1]


def as_many_firings_by_rebop(net, end):
    """rebop cannot stop on a condition, so it is charged for the firings alone."""

    def peer_seconds(result):
        each = js.simulate(net, end, n=64, seed=0).firings.mean()
        return rebop_seconds(net, end, 0.1) * np.sum(result.firings) / each

    return "rebop", peer_seconds


def simulate(scale):
    n = 500 * scale
    return Job(
        lambda zero: js.simulate(PREY, 5.0, n=n, seed=zero),
        *as_many_firings_by_rebop(PREY, 5.0),
        command=f"run lotka_volterra --until 5 -n {n} --seed 0",
    )


def simulate_one_chain(scale):
    end = 2e4 * scale
    return Job(
        lambda zero: js.simulate(GENE, end, seed=zero),
        "rebop",
        lambda _: rebop_seconds(GENE, end, 0.1),
    )


def statistics(scale):
    return Job(
        lambda zero: js.statistics(ENZYME, 100.0, n=4000 * scale, seed=zero),
        *as_many_firings_by_rebop(ENZYME, 100.0),
    )


def first_passage(scale):
    return Job(
        lambda zero: js.first_passage(GENE, "M >= 42", 1e4, n=2000 * scale, seed=zero),
        *as_many_firings_by_rebop(GENE, 100.0),
    )


def trace(scale):
    end = 5e3 * scale
    return Job(
        lambda zero: js.trace(GENE, end, seed=zero),
        "rebop",
        lambda _: rebop_seconds(GENE, end, 0.1, saves=0),
        jit=False,
    )


def _leaping(method, scale):
    net, n = HERDS, 100 * scale
    return Job(
        lambda zero: js.simulate(net, 5.0, n=n, seed=zero, method=method),
        "GillesPy2",
        lambda _: n * common.gillespy2_tau_seconds(net, 5.0),
    )


def tau_leap(scale):
    return _leaping(js.TauLeap(), scale)


def hybrid(scale):
    return _leaping(js.Hybrid(), scale)


def langevin(scale):
    """Each side has the longest step at which its means are within 1% of the rate equations'."""
    import numba

    n, euler = 100 * scale, numba.njit(by_hand.predators_by_euler, fastmath=True)
    exact = js.simulate(HERDS, 5.0, method=js.ODE())["Prey"][0]

    def ours(dt, seed=0):
        return js.simulate(HERDS, 5.0, n=n, seed=seed, method=js.Langevin(dt))

    def theirs(dt):
        euler(np.random.default_rng(0), HERDS.values, HERDS.amounts, dt, x := np.zeros((n, 101, 2)))
        return {"Prey": x[..., 0]}

    def longest(run):
        steps = (0.05 / 2**k for k in range(12))
        return next(dt for dt in steps if np.allclose(run(dt)["Prey"].mean(0), exact, 0.01))

    dt = functools.cache(longest)
    return Job(lambda zero: ours(dt(ours), zero), "Numba", seconds(lambda: theirs(dt(theirs))))


def rate_equation_sweep(scale):
    times, values = np.linspace(0, 500, 101), np.linspace(20, 60, 30 * scale)
    CLOCK.to_sbml(path := Path(FOLDER.name) / "clock.xml")
    runner = rate_equations.peer(path, times, "K", CLOCK.species)
    return Job(
        lambda zero: js.simulate(
            CLOCK, times, method=js.ODE(rtol=1e-7), sweep={"K": values + zero}
        ),
        "libRoadRunner",
        seconds(lambda: runner(values, 1e-8)),
    )


def steady_states(scale):
    toggle = js.models.toggle_switch(g=40 * scale)
    return Job(
        lambda _: js.ode.steady_states(toggle),
        "SciPy",
        seconds(lambda: by_hand.toggle_roots(40 * scale)),
        jit=False,
    )


def bifurcation(scale):
    toggle, limits = js.models.toggle_switch(), (5, 60 * scale)
    return Job(
        lambda _: js.ode.bifurcation(toggle, "g", limits),
        "SciPy",
        lambda diagram: settled(lambda: by_hand.toggle_diagram(diagram, limits))[1],
        jit=False,
    )


def _box(scale):
    """Two species in a row, on `scale` times 2,500 states."""
    side = round(50 * scale**0.5)
    net = js.Network("0 -> A @ k\nA -> B @ 1\nB -> 0 @ 1", {"k": 0.3 * side})
    return net, dict.fromkeys("AB", (0, side - 1))


def master_solve(scale):
    (net, bounds), times = _box(scale), np.linspace(0, 10, 11)
    matrix, start = master_equation.generator(net, bounds)
    net.to_sbml(path := Path(FOLDER.name) / "box.xml")
    return Job(
        lambda zero: js.master.solve(net, times + zero, bounds=bounds),
        "SciPy",
        seconds(lambda: expm_multiply(matrix, start, 0, 10, 11)),
        command=f"master {path} --until 10 --points 11",
    )


def master_stationary(scale):
    net, bounds = _box(scale)
    matrix = master_equation.generator(net, bounds)[0].tocsc()
    return Job(
        lambda zero: js.master.stationary(net, bounds=bounds, params={"k": net.params["k"] + zero}),
        "SciPy",
        seconds(lambda: fitting.scipy_stationary([matrix], [1])),
    )


def master_first_passage(scale):
    net, bounds = _box(scale)
    goal = round(net.params["k"])
    matrix, start = master_equation.generator(net, bounds | {"B": (0, goal - 1)})
    return Job(
        lambda zero: js.master.first_passage(net, f"B >= {goal}", 10.0 + zero, bounds=bounds),
        "SciPy",
        seconds(lambda: expm_multiply(matrix, start, 0, 10, 101)),
    )


def fokker_planck_solve(scale):
    net, spacing = js.models.birth_death(k=100, gamma=1, X=50), 1 / (3 * scale)

    def peer_seconds(density):
        problem = *by_hand.central_differences(net, spacing, {"X": 200}), density.times
        exact = master_equation.by_banded_lsoda(*problem, 1e-12)
        return settled(master_equation.loosest_lsoda(*problem, exact))[1]

    return Job(
        lambda zero: js.fokker_planck.solve(
            net, 5.0 + zero, bounds={"X": (0, 200)}, spacing=spacing
        ),
        "SciPy",
        peer_seconds,
    )


def fokker_planck_stationary(scale):
    net, bounds = _box(scale)
    matrix = by_hand.central_differences(net, 0.5, {x: top for x, (_, top) in bounds.items()})[0]
    return Job(
        lambda zero: js.fokker_planck.stationary(
            net, bounds=bounds, spacing=0.5, params={"k": net.params["k"] + zero}
        ),
        "SciPy",
        seconds(lambda: fitting.scipy_stationary([matrix.tocsc()], [1])),
    )


def moments_solve(scale):
    km, times = np.linspace(10, 50, 20 * scale), np.linspace(0, 10, 101)

    def rates(y, _, km):  # of On, M and their covariances
        on, m, cross, mm = y
        return (
            0.5 - on,
            km * on - m,
            km * on * (1 - on) - 2 * cross,
            km * (on + 2 * cross) + m - 2 * mm,
        )

    return Job(
        lambda zero: js.moments.solve(GENE, times, sweep={"km": km + zero}),
        "SciPy",
        seconds(lambda: [integrate.odeint(rates, [0] * 4, times, (k,), rtol=1e-8) for k in km]),
        command=f"moments telegraph --until 10 --sweep km=10:50:{len(km)}",
    )


def moments_stationary(scale):
    k4 = np.linspace(2, 5, 100 * scale)
    return Job(
        lambda zero: js.moments.stationary(js.models.schlogl(), sweep={"k4": k4 + zero}),
        "NumPy",
        seconds(lambda: moments.numpy_continuation(k4)),
        jit=False,
    )


def linear_noise(scale):
    times, changes = np.linspace(0, 10 * scale, 101), PREY.stoichiometry
    birth, predation, death = PREY.params.values()

    def rates(z, _):  # of the means and the covariances
        (x, y), cov = z[:2], z[2:].reshape(2, 2)
        flows = np.array([birth * x, predation * x * y, death * y])
        spread = changes @ np.array([[birth, 0], [predation * y, predation * x], [0, death]]) @ cov
        return np.append(changes @ flows, spread + spread.T + (changes * flows) @ changes.T)

    return Job(
        lambda zero: js.moments.linear_noise(PREY, times + zero),
        "SciPy",
        seconds(lambda: integrate.odeint(rates, [*PREY.amounts, 0, 0, 0, 0], times, rtol=1e-8)),
    )


def metropolis_sample(scale):
    n, density = 400 * scale, metropolis.two_gaussians
    return Job(
        lambda zero: js.metropolis.sample(density, [-2.0, 0.3], 1000, n=n, seed=zero, warmup=500),
        "BlackJAX",
        lambda _: n * 1500 / metropolis.blackjax_rate(n, 500),
    )


def ising(scale):
    sweeps = 500 * scale
    return Job(
        lambda zero: js.metropolis.ising(20, 2.269, sweeps, n=32, seed=zero, warmup=0),
        "Numba",
        lambda _: 32 * 400 * sweeps / metropolis.numba_rates()[1],
    )


def _stochastix_score(end, scale):
    """Of 400 `scale` chains of the telegraph gene."""

    def peer_seconds(_):
        score = jax.jit(gradients.stochastix_estimators(GENE, end, 400)["score"])
        constants, keys = np.array([*GENE.params.values()]), jax.random.key(0)
        return scale * best(functools.partial(score, constants, jax.random.split(keys, 400)))[1]

    return "stochastix", peer_seconds


def expect(scale):
    def gradient(zero):
        return gradients.gradient_of_the_last_mean(GENE, [5.0], n=400 * scale, seed=zero)(
            GENE.params
        )

    return Job(gradient, *_stochastix_score(5.0, scale))


def sensitivity(scale):
    return Job(
        lambda zero: js.sensitivity(GENE, "M", 5.0, n=400 * scale, seed=zero),
        *_stochastix_score(5.0, scale),
        jit=False,
    )


def _cells(scale):
    """Counts from a bursting gene, `scale` times as busy, and SciPy's loss in the log rates."""
    random = np.random.default_rng(0)
    counts = random.poisson(25 * scale * random.beta(0.8, 1.5, 1000))
    top = 2 * int(counts.max())
    parts = fitting.telegraph_parts(top + 1)

    def loss(logs):
        p = fitting.scipy_stationary(parts, [*np.exp(logs), 1]).reshape(-1, 2).sum(1)
        return -np.log(np.maximum(p[counts], 1e-300)).sum()

    start = {"k_on": 1.0, "k_off": 1.0, "km": 20.0 * scale}
    return js.Snapshots({"M": counts}, columns="M"), start, {"M": (0, top)}, loss


def log_likelihood(scale):
    cells, start, bounds, loss = _cells(scale)
    return Job(
        lambda zero: js.log_likelihood(GENE, cells, start | {"k_on": 1.0 + zero}, bounds=bounds),
        "SciPy",
        seconds(lambda: loss(np.log([*start.values()]))),
    )


def fit(scale):
    cells, start, _, loss = _cells(scale)
    return Job(
        lambda _: js.fit(GENE, cells, start),
        "SciPy",
        seconds(lambda: optimize.minimize(loss, np.log([*start.values()]), method="L-BFGS-B")),
        jit=False,
    )


def posterior(scale):
    (cells, _, _, loss), priors = _cells(1), {"km": js.LogUniform(5, 100)}

    def peer_seconds(found):
        """For as many effective draws, with the start and the best step given."""
        logs, others = np.log(found["km"]), np.log([GENE.params["k_on"], GENE.params["k_off"]])
        walk = lambda x: loss([*others, x]), logs.mean(), 2.4 * logs.std(), 3000
        draws, seconds = common.timed(lambda: by_hand.random_walk(*walk))
        return seconds * found.ess.item() / effective_size(draws[None]).item()

    return Job(
        lambda zero: js.posterior(GENE, cells, priors, seed=zero, steps=100 * scale),
        "SciPy",
        peer_seconds,
        jit=False,
    )


def abc(scale):
    cells = js.Snapshots({"t": 3.0, "M": np.arange(50) % 20}, "t", "M")
    priors = {"km": js.LogUniform(5, 100)}
    return Job(
        lambda zero: js.abc(GENE, cells, priors, seed=zero, n=100 * scale),
        "rebop",
        lambda found: found.simulations * len(cells) * rebop_seconds(found.network, 3.0, saves=1),
        jit=False,
    )


def switching_rates(scale):
    net, rtol = js.models.schlogl(), 0.05 / scale**0.5
    return Job(
        lambda zero: js.switching.rates(net, "X < 20", "X > 60", seed=zero, rtol=rtol),
        *as_many_firings_by_rebop(net, 100.0),
        jit=False,
    )


def switching_rare(scale):
    rtol = 0.15 / scale**0.5
    return Job(
        lambda zero: js.switching.rare(GENE, "M >= 70", 5.0, seed=zero, rtol=rtol),
        *as_many_firings_by_rebop(GENE, 100.0),
        jit=False,
    )


def load_sbml(scale):
    import bngsim

    ring(20 * scale).to_sbml(path := Path(FOLDER.name) / "ring.xml")
    return Job(
        lambda _: js.load(path),
        "bngsim",
        seconds(lambda: bngsim.Model.from_sbml(str(path))),
        jit=False,
        command=f"info {path}",
    )


CASES = {
    case.__name__: case
    for case in (
        *(simulate, simulate_one_chain, statistics, first_passage, trace, tau_leap, hybrid),
        *(langevin, rate_equation_sweep, steady_states, bifurcation),
        *(master_solve, master_stationary, master_first_passage),
        *(fokker_planck_solve, fokker_planck_stationary),
        *(moments_solve, moments_stationary, linear_noise, metropolis_sample, ising),
        *(expect, sensitivity, log_likelihood, fit, posterior, abc),
        *(switching_rates, switching_rare, load_sbml),
    )
}
