"""A 1,000-point parameter sweep of the rate equations, against libRoadRunner at equal accuracy.

    taskset -c 0 python benchmarks/rate_equations.py FOLDER

FOLDER holds the BioModels files. Each side gets the loosest of a ladder of tolerances at which its
worst error, relative to each species' peak, is within the target on a sample of the sweep.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import roadrunner

import jaxsim as js

# File, end time, parameter and its range.
MODELS = {
    "repressilator": ("BIOMD0000000012.xml", 1000.0, "KM", (20.0, 60.0)),
    "lac operon": ("BIOMD0000000065.xml", 500.0, "alpha_L", (1000.0, 4000.0)),
}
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
    """The tolerance that reaches the target, the error there, and the seconds for all values."""
    for rtol in TOLERANCES:
        gaps = np.abs(sweep(values[::SAMPLE], rtol) - reference)
        error = np.max(gaps / np.abs(reference).max(axis=1, keepdims=True))
        if error <= target:
            break
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        sweep(values, rtol)
        seconds.append(time.perf_counter() - start)
    return rtol, error, min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--error", type=float, default=1e-6)
    options = parser.parse_args()
    for title, (file, end, name, limits) in MODELS.items():
        path, times = options.folder / file, np.linspace(0, end, 101)
        network, values = js.load(path), np.linspace(*limits, POINTS)
        sweeps = {
            "libRoadRunner": peer(path, times, name, network.species),
            "jaxsim": ours(network, times, name, network.species),
        }
        reference = sweeps["libRoadRunner"](values[::SAMPLE], 1e-13)
        start = time.perf_counter()
        sweeps["jaxsim"](values, 1e-8)
        print(f"{title}: first call with default settings {time.perf_counter() - start:.2f} s")
        seconds = {}
        for side, sweep in sweeps.items():
            rtol, error, seconds[side] = at_accuracy(sweep, values, reference, options.error)
            print(f"  {side:14} rtol {rtol:.0e}  error {error:.1e}  {seconds[side]:.3f} s")
        print(f"  ratio {seconds['libRoadRunner'] / seconds['jaxsim']:.1f}x")


if __name__ == "__main__":
    main()
