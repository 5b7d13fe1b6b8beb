"""Timing, and the peers' ways of running a mass-action network."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from jaxsim.network.expression import show

_BYTECODE = tempfile.TemporaryDirectory()


def use_threads(count):
    os.environ["JAXSIM_THREADS"] = str(count)


def timed(call):
    """The result, and the seconds it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def best(call, repeats=3):
    """The result, and the shortest time of several calls."""
    return min((timed(call) for _ in range(repeats)), key=lambda pair: pair[1])


def settled(call, budget=1.0):
    """The last result, and the shortest time of as many calls as fit the budget, from 2 to 20."""
    times = []
    while len(times) < 2 or (len(times) < 20 and sum(times) < budget):
        result, seconds = timed(call)
        times.append(seconds)
    return result, min(times)


def process_seconds(*arguments, repeats=3):
    """Of a whole Python process, which like an installed package has its bytecode cached."""
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": _BYTECODE.name}

    def run():
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=variables)

    return best(run, 1 + repeats)[1]


def firing_rate(call, repeats=3):
    result, seconds = best(call, repeats)
    return float(np.sum(result.firings)) / seconds


def seconds_a_call(call, budget=0.25):
    """The mean time of `call(seed)` over enough calls to fill the budget."""
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() < start + budget:
        call(calls)
        calls += 1
    return (time.perf_counter() - start) / calls


def mass_action(net):
    """(constant or law, reactants, products) for each, with repeated names for stoichiometry."""
    scope = net.scope(net.amounts)
    for step in net.reactions:
        sides = (
            [name for name, count in side for _ in range(int(count))]
            for side in (step.reactants, step.products)
        )
        yield float(scope.number(step.constant)) if step.constant else show(step.law), *sides


def rebop_seconds(net, end, budget=0.25, saves=100):
    """A path in rebop's Rust core, in the better of its layouts. 0 `saves` keeps every firing."""
    import rebop

    model = rebop.Gillespie()
    for reaction in mass_action(net):
        model.add_reaction(*reaction)
    model.gillespie.set_init({name: int(count) for name, count in net.initial.items()})
    return min(
        seconds_a_call(
            lambda seed, sparse=sparse: model.gillespie.run(
                end, saves, params=dict(net.params), seed=seed, sparse=sparse, var_names=None
            ),
            budget,
        )
        for sparse in (False, True)
    )


def bngsim_paths(path):
    """A function from an end time and a seed to one of bngsim's SSA results."""
    import bngsim

    read = bngsim.Model.from_net if Path(path).suffix == ".net" else bngsim.Model.from_sbml
    model = read(str(path))
    simulator = bngsim.Simulator(model, method="ssa")

    def run(end, seed):
        model.reset()
        return simulator.run((0, end), 101, seed=seed)

    return run


def bngsim_seconds(net, end, budget=0.25):
    """A path with 101 saved times."""
    with tempfile.TemporaryDirectory() as folder:
        net.to_sbml(Path(folder) / "model.xml")
        run = bngsim_paths(Path(folder) / "model.xml")
    run(end / 100, 0)
    return seconds_a_call(lambda seed: run(end, seed), budget)


def gillespy2_tau_seconds(net, end):
    """A path by GillesPy2's compiled tau-leaping, its compiling left out."""
    import gillespy2

    model = gillespy2.Model(name="model")
    model.add_species([gillespy2.Species(name, int(count)) for name, count in net.initial.items()])
    for j, (constant, reactants, products) in enumerate(mass_action(net)):
        factors = [f"({name} - {reactants[:i].count(name)})" for i, name in enumerate(reactants)]
        left, right = ({name: side.count(name) for name in side} for side in (reactants, products))
        law = "*".join([repr(constant), *factors])
        model.add_reaction(gillespy2.Reaction(f"r{j}", left, right, propensity_function=law))
    model.timespan(np.linspace(0, end, 101))
    with tempfile.TemporaryDirectory() as folder:
        solver = gillespy2.TauLeapingCSolver(model, output_directory=str(Path(folder) / "build"))
        return timed(lambda: len(model.run(solver=solver, number_of_trajectories=20)))[1] / 20
