"""The rate equations: sweeps and single runs against libRoadRunner, large networks against bngsim.

    taskset -c 0 python benchmarks/rate_equations.py FOLDER [NETWORK ...]

FOLDER holds `biomodels` and `bngl-net`. Against libRoadRunner, each side gets the loosest of a
ladder of tolerances at which its worst error, relative to each species' peak, is within the target
on a sample of the sweep. Named networks are run instead, with the same tolerances on both sides.
"""

import argparse
from pathlib import Path

import numpy as np
import roadrunner
from common import best, timed

import jaxsim as js

# File, end time, parameter and its range.
MODELS = {
    "repressilator": ("BIOMD0000000012.xml", 1000.0, "KM", (20.0, 60.0)),
    "lac operon": ("BIOMD0000000065.xml", 500.0, "alpha_L", (1000.0, 4000.0)),
}
NETWORKS = {"multisite2": 2.0, "egfr_net": 10.0, "BCR": 1e4}  # and their end times
POINTS, SAMPLE = 1000, 32
TOLERANCES = 10.0 ** -np.arange(4, 12.5, 0.5)


def peer(path, times, name, species):
    runner = roadrunner.RoadRunner(str(path))
    runner.timeCourseSelections = list(species)
    runner.integrator.maximum_num_steps = 10**6

    def sweep(values, rtol):
        runner.integrator.relative_tolerance = rtol
        runner.integrator.absolute_tolerance = 1e-4 * rtol
        courses = []
        for value in values:
            runner.reset()
            runner[name] = value
            courses.append(np.array(runner.simulate(times[0], times[-1], len(times))))
        return np.array(courses)

    return sweep


def ours(network, times, name, species):
    def sweep(values, rtol):
        run = js.simulate(network, times, method=js.ODE(rtol=rtol), sweep={name: values})
        return np.stack([np.asarray(run[each])[:, 0] for each in species], axis=-1)

    return sweep


def at_accuracy(sweep, values, reference, target):
    """The tolerance that reaches the target, its error, and the seconds for all rows and one."""
    for rtol in TOLERANCES:
        gaps = np.abs(sweep(values[::SAMPLE], rtol) - reference)
        error = np.max(gaps / np.abs(reference).max(axis=1, keepdims=True))
        if error <= target:
            break
    every, one = best(lambda: sweep(values, rtol), 2), best(lambda: sweep(values[:1], rtol), 9)
    return rtol, error, every[1], one[1]


def small_model(title, path, end, name, limits, target):
    network, times, values = js.load(path), np.linspace(0, end, 101), np.linspace(*limits, POINTS)
    sweeps = {
        "libRoadRunner": peer(path, times, name, network.species),
        "jaxsim": ours(network, times, name, network.species),
    }
    reference = sweeps["libRoadRunner"](values[::SAMPLE], 1e-13)
    print(f"{title}: first call {timed(lambda: sweeps['jaxsim'](values[:1], 1e-8))[1]:.2f} s")
    for side, sweep in sweeps.items():
        rtol, error, every, one = at_accuracy(sweep, values, reference, target)
        print(f"  {side:14} rtol {rtol:.0e}, error {error:.1e}: {every:.3f} s, {1e3 * one:.2f} ms")


def large_network(path, end):
    import bngsim

    network, model = js.load(path), bngsim.Model.from_net(str(path))
    simulator = bngsim.Simulator(model, method="ode")

    def by_bngsim():
        model.reset()
        return np.asarray(simulator.run((0, end), 101, rtol=1e-8, atol=1e-8).species)

    def by_jaxsim():
        run = js.simulate(network, end, method=js.ODE(1e-8, 1e-8), save=network.species)
        return np.stack([run[name][0] for name in network.species], axis=-1)

    first = timed(by_jaxsim)[1]
    (found, seconds), (expected, slower) = timed(by_jaxsim), timed(by_bngsim)
    gap = np.max(np.abs(found - expected) / (np.abs(expected).max(0) + 1))
    print(f"{path.stem}: {first:.2f} s, then {seconds:.3f}; bngsim {slower:.3f}; apart {gap:.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("networks", nargs="*", help=", ".join(NETWORKS))
    parser.add_argument("--error", type=float, default=1e-6)
    options = parser.parse_args()
    for name in options.networks:
        large_network(options.folder / "bngl-net" / f"{name}.net", NETWORKS[name])
    for title, (file, *run) in {} if options.networks else MODELS.items():
        small_model(title, options.folder / "biomodels" / file, *run, options.error)


if __name__ == "__main__":
    main()
