"""The states that a density lives on, and how far they must reach."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.master import growth
from jaxsim.master.classes import closed_classes
from jaxsim.master.links import flow_matrix, reachable
from jaxsim.master.problem import Problem
from jaxsim.master.process import Numbers, Process
from jaxsim.master.space import Space, refuse_size
from jaxsim.moments.maxent.basis import Family, monomials_of
from jaxsim.moments.maxent.newton import Graph
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.results.indexing import summed

MOST_LEAK = 1e-4  # the share of all firings that the edge of the support may block
_MOST_ENTRIES = 3e7  # of the basis: states times polynomials
_WORTH_SCOUTING = 3e7  # operations in a Newton step
_SCOUT_ORDER, _FAINT = 4, 1e-16


class Support(NamedTuple):
    """Padded to a round size, so that other parameters seldom need compiling again."""

    counts: Value  # (species, states)
    x: Value  # the rows of the free species
    live: Value
    places: Value  # of each state in the master equation's space
    targets: Value  # (moves, states): the process's moves, then those that only the walk makes
    faces: Value  # (the process's moves, states): the limit that each passes, else one past them
    walk: Value
    start: Value

    def graph(self, live: Value) -> Graph:
        own = np.arange(len(live))
        return Graph(
            self.x, live, jnp.where(live & live[self.targets], self.targets, own), self.walk
        )

    def rates(
        self, process: Process, live: Value, numbers: Numbers, t: Value
    ) -> tuple[Value, Value]:
        """Of every move, and the states at which a propensity is negative or not a number."""
        rates, wrong = process.rates(self.counts, live, numbers, t)
        xp = array_module(rates)
        return xp.pad(rates, [(0, len(self.targets) - len(rates)), (0, 0)]), wrong

    def leaks(self, graph: Graph, rates: Value, p: Value) -> Value:
        """The chance that the next firing is blocked: at each limit, and then elsewhere."""
        rates = rates[: len(self.faces)]
        blocked = graph.targets[: len(rates)] == np.arange(len(p))
        shares = blocked * rates * p / jnp.maximum(rates.sum(0), 1e-300)
        return summed(self.faces.ravel(), shares.ravel(), 2 * len(self.counts) + 1)


def _round_size(size: int) -> int:
    # A little over powers of 2, which limits often are: both ends are states.
    small = [step for step in (264, 520, 1032, 2056, 4104) if size <= step]
    return small[0] if small else math.ceil(2 ** (math.ceil(2 * math.log2(size)) / 2))


def support_in(
    problem: Problem, process: Process, space: Space, start: Value, kept: Any
) -> Support:
    """The live states of the space, or those that are `kept`."""
    both = np.vstack([process.directions, -process.directions])
    steps = {tuple(step) for step in both.tolist() if any(step)}
    own = list(map(tuple, process.changes.tolist()))
    moves = [*own, *sorted(steps - set(own))]
    walk = np.array([move in steps and move not in moves[:k] for k, move in enumerate(moves)])

    xp, size = array_module(space.counts, space.face), space.links.size
    chosen = np.arange(size) if xp is jnp else np.flatnonzero(space.live & kept)
    places = np.resize(chosen, _round_size(len(chosen)))
    real = np.arange(len(places)) < len(chosen)
    counts = space.counts[:, places]
    after = (counts[:, None] + np.array(moves).T[:, :, None]).reshape(len(counts), -1)
    reached = space.locate(after)
    index = np.full(size, -1)
    index[chosen] = np.arange(len(chosen))
    targets = xp.asarray(index)[reached].reshape(len(moves), -1)
    exists = (space.counts[:, reached] == after).all(0).reshape(targets.shape) & (targets >= 0)
    faces = space.face[reached].reshape(targets.shape)[: len(own)]
    return Support(
        counts,
        counts[problem.frame.free],
        real & space.live[places],
        places,
        xp.where(exists & real, targets, np.arange(len(places))).astype(np.int32),
        xp.where(faces >= 0, faces, 2 * len(counts)),
        walk * 1.0,
        array_module(start).asarray(start)[places] * real,
    )


def _classes(targets: Any, able: Any, sources: Any) -> np.ndarray:
    targets, able, sources = map(np.asarray, (targets, able, sources))
    if not sources.any():
        return np.full(len(sources), -2, np.int32)
    reached = reachable(flow_matrix(targets, 1.0 * able), sources)
    return np.where(reached, closed_classes(targets, 1.0 * able), -2).astype(np.int32)


def classes(support: Support, rates: Value, sources: Value) -> Value:
    """A label for each state of a closed class, -1 if it is transient, and -2 if out of reach."""
    inputs = support.targets, rates > 0, sources
    if not is_traced(inputs):
        return _classes(*inputs)
    shape = jax.ShapeDtypeStruct(sources.shape, np.int32)
    return jax.pure_callback(_classes, shape, *inputs, vmap_method="sequential")


def summary(counts: Value, p: Value, order: int) -> dict[str, Value]:
    """The fields of a result."""
    means = counts @ p
    deviations = counts - means[:, None]
    higher = [deviations**k @ p for k in range(3, order + 1)]
    return {
        "means": means,
        "covariance": jnp.where(order > 1, (deviations * p) @ deviations.T, np.nan),
        "higher": jnp.array(higher).reshape(len(higher), len(counts)).T,
        "probabilities": p,
    }


class Outcome(NamedTuple):
    """Has a row for each point."""

    status: Value
    event: Value
    t: Value
    leaks: Value


@dataclasses.dataclass
class Attempt:
    order: int
    space: Space
    support: Support
    fields: dict[str, Value]
    outcome: Outcome
    leaks: Value = None  # what `growth.grown` should act on

    @property
    def probabilities(self) -> np.ndarray:
        """Of some of the points and times, on the master equation's space."""
        rows = np.asarray(self.fields["probabilities"]).reshape(-1, len(self.support.live))
        rows = rows[np.isfinite(rows[:, 0])]
        rows = rows[:: -max(1, len(rows) // 50)]
        found = np.zeros((max(len(rows), 1), self.space.links.size))
        live = np.asarray(self.support.live)
        found[: len(rows), self.support.places[live]] = rows[:, live]
        return found

    def worst_leaks(self) -> np.ndarray:
        leaks = np.asarray(self.outcome.leaks)
        return np.nan_to_num(leaks).reshape(-1, leaks.shape[-1]).max(0)


Solve = Callable[[Process, Space, Support, Family], tuple[dict[str, Value], Outcome]]


def fitted(
    problem: Problem, order: int, solve: Solve, first: Any, most: float | None, scout: Any = None
) -> Attempt:
    """Solves on ever wider limits, until their edges block next to nothing."""
    free, ceilings = len(problem.frame.free), problem.frame.ceiling[problem.frame.free]
    # Only a gene's few copies are worth compiling for: the basis finds other limits itself.
    highest = tuple(int(top) if top <= 2 and free > 1 else order for top in ceilings)
    polynomials = len(monomials_of(Family(order, highest)))
    most = most or _MOST_ENTRIES / max(polynomials, 30)

    before = [np.inf]  # the leak of each attempt

    def run(limits: np.ndarray, order: int, kept: Any = True) -> Attempt:
        process, space, start = problem.space(limits)
        support = support_in(problem, process, space, start, kept)
        size = len(support.live) if is_traced(support.live) else support.live.sum()
        if order > _SCOUT_ORDER and size > most:
            why = f"and at order {order} the limit is {most:,.0f} (max_states=)."
            refuse_size(process, problem.frame, limits, size, why)
        family = Family(order, highest)
        return Attempt(order, space, support, *solve(process, space, support, family))

    def attempt(limits: np.ndarray) -> Attempt:
        work = np.prod((limits[1] - limits[0] + 1)[problem.frame.free]) * polynomials**2
        if free < 2 or order <= _SCOUT_ORDER + 1 or work < _WORTH_SCOUTING:
            return run(limits, order)
        # A low order finds the corners of the box that are empty, for much less.
        rough = run(limits, _SCOUT_ORDER)
        leaks = rough.worst_leaks()[:-1].reshape(-1, 2)[~problem.is_given]
        if leaks.sum() > MOST_LEAK or problem.settings.tol / 2 < leaks.sum() < before[-1] / 30:
            return rough  # the limits are about to grow
        if not np.any(rough.outcome.status):
            kept = rough.probabilities.max(0) > _FAINT
            found = run(limits, order, kept | (problem.space(limits)[2] > 0) * (scout is not None))
            if not np.any(found.outcome.status) and found.worst_leaks()[-1] < 1e-6:
                return found
        return run(limits, order)

    if problem.settings.traced:
        return run(problem.fixed_limits(), order)

    def judged(limits: np.ndarray) -> Attempt:
        # Some orders put a faint spike at any edge, however far. Moving that does not help.
        found = attempt(limits)
        leaks = found.worst_leaks()[:-1]
        is_spike = before[-1] / 30 < leaks.sum() < MOST_LEAK
        before.append(leaks.sum())
        # Nor does it help at rest if the mass stays piled up there.
        is_endless = scout is None and len(before) > 3 and min(before[-3:]) > 0.05
        found.leaks = leaks * (not (is_spike or is_endless))
        return found

    found = growth.grown(problem, judged, first, scout, eagerly=True)
    return found if found.order == order else run(found.space.limits, order)
