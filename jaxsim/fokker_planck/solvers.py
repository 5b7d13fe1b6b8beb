"""The public solvers."""

import dataclasses
import functools
import numbers
from typing import Any, Unpack

import numpy as np

from jaxsim.errors import ModelError, abridge
from jaxsim.fokker_planck.diffusion import on_grid
from jaxsim.master import equilibrium, growth
from jaxsim.master.problem import Problem
from jaxsim.master.solvers import Bounds, in_time
from jaxsim.master.space import Space
from jaxsim.master.starts import at_counts
from jaxsim.master.study import Options, Point, Study, described
from jaxsim.master.timing import timing
from jaxsim.network import Network
from jaxsim.network.arguments import saved_times
from jaxsim.network.functions import Value, array_module
from jaxsim.results.density import Density

_GRIDS = {1: (32, 8_000), 2: (8, 60_000)}  # the most points a molecule, and the points aimed at
_MOST_POINTS = 1_000_000  # beyond which even two points a molecule are given up


def _spacing(study: Study, asked: Any, t0: Value, end: Value) -> float:
    """Also refuses more than two dimensions."""
    settings = dataclasses.replace(study.settings, process=on_grid(0.5))
    problem = Problem(study.network, settings, functools.partial(at_counts, study.network))
    free = problem.frame.free
    if len(free) > 2:
        raise ModelError(
            "The Fokker-Planck solver takes one or two dimensions, and "
            f"{abridge(problem.species[i] for i in sorted(free))} make {len(free)} after conserved "
            "totals. Use js.master, or js.simulate with js.Langevin(dt)."
        )
    if asked is not None:
        per_molecule = 1 / float(asked) if isinstance(asked, numbers.Real) and asked else 0.0
        if not (1 <= per_molecule <= 1e6 and abs(per_molecule - round(per_molecule)) < 1e-6):
            raise ModelError(f"spacing must be 1, 1/2, 1/3 or the like, not {asked!r}.")
        return 1 / round(per_molecule)
    if settings.traced or problem.is_given[free].all():
        limits = problem.fixed_limits()
    else:
        limits = growth.around(problem, growth.scouted(problem, float(t0), float(end)))
    states = np.prod(((limits[1] - limits[0]) / 2 + 1)[free])
    most, aim = _GRIDS[dimensions := max(len(free), 1)]
    if timing(problem.process, problem.numbers).smooth:  # many steps, each stiffer on a finer grid
        most = 4
    least = 2 if states * 2**dimensions <= _MOST_POINTS else 1
    return float(1 / np.clip(2 ** np.floor(np.log2(aim / states) / dimensions), least, most))


def solve(
    net: Network,
    times: Any,
    tol: float = 1e-8,
    bounds: Bounds = None,
    *,
    spacing: float | None = None,
    t0: float = 0.0,
    method: str | None = None,
    **options: Unpack[Options],
) -> Density:
    """The density at `times`. Takes the arguments of `js.master.solve`.

    `spacing` is that of the grid: 1, 1/2, 1/3, ..., and by default as fine as is cheap. The grid's
    own error falls as its square, and is no part of `tol` or `error`.

    >>> density = js.fokker_planck.solve(js.models.birth_death(k=100.0, X=100), [1.0])
    >>> round(float(density.mean("X")[0]), 4)
    100.0
    """
    times, start = saved_times(times, t0)
    study = Study(net, options, times, t0=start, tol=tol, bounds=bounds, method=method)
    spacing = _spacing(study, spacing, start, times[-1])
    found = study.each(lambda problem: in_time(problem, times, start), process=on_grid(spacing))
    origin = study.origin(start, "Fokker-Planck")
    return Density(times=times, origin=origin, spacing=spacing, potentials=None, **found)


def _potentials(problem: Problem, space: Space) -> Value:
    """-2 * the integral of drift / diffusion, at each state. States are in order along the line."""
    process, (species,) = problem.process, problem.frame.free
    up, down = process.raw_rates(space.counts, problem.numbers, np.float64(0))[0]
    xp = array_module(up)
    slope = (
        2 * (down - up) / xp.where(up + down > 0, up + down, np.inf) / process.changes[0, species]
    )
    slope = xp.where(xp.isfinite(slope), slope, 0.0)
    rises = (slope[1:] + slope[:-1]) / 2 * xp.diff(space.counts[species])
    levels = xp.concatenate([xp.zeros(1), rises.cumsum()])
    return xp.where(space.live, levels - xp.where(space.live, levels, np.inf).min(), np.nan)


def stationary(
    net: Network,
    tol: float = 1e-8,
    bounds: Bounds = None,
    *,
    spacing: float | None = None,
    **options: Unpack[Options],
) -> Density:
    """The density that the start settles to, and in one dimension its `potential`.

    >>> density = js.fokker_planck.stationary(js.models.birth_death(k=50.0))
    >>> float(density.grid("X")[density.potential.argmin()])
    50.0
    """
    study = Study(net, options, tol=tol, bounds=bounds)
    spacing = _spacing(study, spacing, 0.0, growth.LONG)

    def at_rest(problem: Problem) -> Point:
        found = equilibrium.settle(problem)
        point = described(problem, found, problem.numbers.values)
        is_line = len(problem.frame.free) == 1 and len(problem.process.changes) == 2
        return point | ({"potentials": _potentials(problem, found.space)} if is_line else {})

    found = {"potentials": None} | study.each(at_rest, process=on_grid(spacing))
    return Density(
        times=None, origin=study.origin(np.float64(0), "Fokker-Planck"), spacing=spacing, **found
    )
