"""Shortcuts for the tests of rate equations and model files."""

import numpy as np
import pytest

from jaxsim.ode import ODE, integrate


def solve(network, times, names=None, method=None, t0=0.0, **options):
    """Each name's course, for the network's own numbers."""
    names = tuple(names or network.species)
    rows = network.values[None], network.amounts[None]
    times = np.asarray(times, float) if isinstance(times, list) else times
    solution = integrate(method or ODE(), network, *rows, times, t0, names, **options)
    return dict(zip(names, solution.saved[0], strict=True))


def roadrunner_course(path, times, selections):
    """What libRoadRunner makes of a file, by selection."""
    runner = pytest.importorskip("roadrunner").RoadRunner(str(path))
    runner.integrator.relative_tolerance = 1e-10
    runner.integrator.absolute_tolerance = 1e-14
    runner.integrator.maximum_num_steps = 10**6
    table = runner.simulate(times=list(times), selections=list(selections))
    return dict(zip(selections, np.asarray(table).T, strict=True))
