"""Chooses and sets up the route of each experiment."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsim.ensemble.study import whole_number
from jaxsim.errors import ModelError, suggest
from jaxsim.inference.fitting.bounds import Surveyor
from jaxsim.inference.fitting.experiment import Placed
from jaxsim.inference.fitting.route import Route
from jaxsim.inference.fitting.via_master import Master
from jaxsim.inference.fitting.via_moments import LinearNoise
from jaxsim.inference.fitting.via_ode import RateEquations
from jaxsim.inference.fitting.via_particles import Particles
from jaxsim.master import Stationary
from jaxsim.master.space import OTHER_METHODS, TooLarge
from jaxsim.network.functions import Value
from jaxsim.network.network import named
from jaxsim.ode import ODE

_TAKES = {
    "master": ("bounds", "tol", "max_states", "max_work"),
    "moments": ("method",),
    "ode": ("method",),
    "particles": ("particles", "method", "max_firings", "bounds", "max_states", "max_work"),
}
_OTHER_ROUTES = (
    "via='moments' (linear noise), via='particles' (simulation) or via='ode' (rate equations)"
)
_CHAINS_A_CELL, _PARTICLES = 200, 1000


class Effort(NamedTuple):
    """The defaults that differ between one evaluation and a search."""

    tol: float  # of the master equation's steps
    shift: float  # of the log-likelihood, that automatic bounds may cause
    max_work: float
    trusts_start: bool  # whether automatic bounds should hold the model at the first point


ONCE = Effort(tol=1e-8, shift=1e-6, max_work=1e11, trusts_start=True)
SEARCH = Effort(tol=1e-5, shift=1e-4, max_work=1e9, trusts_start=False)


@contextlib.contextmanager
def naming_other_routes(via: str) -> Iterator[None]:
    try:
        yield
    except TooLarge as refusal:
        others = _OTHER_ROUTES if via == "master" else "a start other than js.Stationary()"
        raise TooLarge(str(refusal).replace(OTHER_METHODS, others)) from None


def checked_via(via: Any, options: Mapping[str, Any]) -> str:
    via = "master" if via is None else via
    if not isinstance(via, str) or via not in _TAKES:
        raise ModelError(f"via={via!r} is not a route to the likelihood. {suggest(via, _TAKES)}")
    # bounds= is let pass, so that one call can be tried by each route.
    for name in options.keys() - {*_TAKES[via], "bounds"}:
        raise ModelError(f"via={via!r} has no use for {name}=.")
    return via


@dataclasses.dataclass
class Part:
    """An experiment on its route."""

    placed: Placed
    route: Route
    surveyor: Surveyor | None = None

    @property
    def master(self) -> Master | None:
        found = getattr(self.route, "rest", self.route)
        return found if isinstance(found, Master) else None

    def set_master(self, master: Master) -> None:
        route = self.route
        self.route = dataclasses.replace(route, rest=master) if type(route) is Particles else master

    def set_steps(self, steps: int | None) -> None:
        if isinstance(self.route, Master):
            self.route = dataclasses.replace(self.route, steps=steps)

    @property
    def steps(self) -> int | None:
        return self.route.steps if isinstance(self.route, Master) else None

    @property
    def most_leak(self) -> float:
        """Beyond this a point has failed, since its log-likelihood could be 0.01 out."""
        return min(0.01 / len(self.placed.table), 1e-4)


def _particles(placed: Placed, options: Mapping[str, Any]) -> Particles:
    rows, followed = placed.experiment.rows, placed.experiment.followed
    cells = max(np.bincount(*own).max() for own in zip(rows.at, rows.weights, strict=True))
    n = options.get("particles", _PARTICLES if followed else _CHAINS_A_CELL)
    is_whole = not np.isnan(rows.values[rows.weights > 0]).any()
    firings = options.get("max_firings", 1e7)
    return Particles(
        whole_number(n, "particles", 1), int(cells), is_whole, options.get("method"), firings
    )


def _surveyor(placed: Placed, via: str, options: Mapping[str, Any], effort: Effort) -> Surveyor:
    experiment, bounds = placed.experiment, named(options.get("bounds"), "bounds")
    limits = {"tol": effort.tol, "max_states": 5e6, "max_work": effort.max_work}
    limits = {name: options.get(name, default) for name, default in limits.items()}
    for name, value in limits.items():
        if not (isinstance(value, numbers.Real) and float(value) > 0):
            raise ModelError(f"{name} must be a plain positive number, not {repr(value)[:60]}.")
    if isinstance(experiment.start, Stationary) and (via == "particles" or experiment.is_instant):
        bounds = bounds or named(experiment.start.bounds, "bounds")
    if via == "particles":  # only the start is solved, and no measurement bears on its range
        rows = experiment.rows._replace(times=0 * experiment.rows.times + experiment.t0)
        experiment = dataclasses.replace(experiment, rows=rows, is_instant=True)
        placed = placed._replace(experiment=experiment, positions=placed.positions[:0])
    allowed = max(effort.shift / len(placed.table), 1e-11)
    return Surveyor(placed, bounds, allowed=allowed, **limits)


def routed(
    placed: Placed, via: str, options: Mapping[str, Any], effort: Effort, point: Value | None
) -> Part:
    """`point` is where bounds are sought, or None if nothing can be tried out."""
    table = placed.table
    if table.replicate_hint and via != "ode":
        raise ModelError(
            f"{table.source} repeats its times, and the column {table.replicate_hint!r} tells the "
            f"repeats apart. If they are separate systems, pass replicates="
            f"{table.replicate_hint!r} to TimeCourse, or pick one with where=. If they are "
            "readings of one system, pass replicates=False."
        )
    if via in ("ode", "moments"):
        method = options.get("method", ODE(max_steps=100_000))
        if not isinstance(method, ODE):
            raise ModelError(f"With via={via!r}, method= takes js.ODE(...), not {method!r}.")
        route = RateEquations(method) if via == "ode" else LinearNoise(method)
        return Part(placed._replace(experiment=route.completed(placed.experiment)), route)
    if via == "particles" and not isinstance(placed.experiment.start, Stationary):
        return Part(placed, _particles(placed, options))
    surveyor = _surveyor(placed, via, options, effort)
    surveyor.check_rows()
    trusted = effort.trusts_start or via == "particles"
    master = surveyor.for_tracing() if point is None else surveyor.first(point, trusted)
    part = Part(placed, master if via == "master" else _particles(placed, options), surveyor)
    part.set_master(master)
    return part
