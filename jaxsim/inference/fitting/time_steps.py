"""How many even steps the master equation takes during a search, where rates vary in time.

The adaptive solver holds the error of every state, hidden and fast ones too, and its gradient has
to retrace each step that it tried. A likelihood needs far fewer steps. So a fit searches with even
ones, and checks the result against the adaptive solver.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxsim.inference.fitting.optimizers import CONVERGED
from jaxsim.inference.likelihood.likelihood import Evaluation, Likelihood, evaluated
from jaxsim.inference.likelihood.parts import Part
from jaxsim.master.timing import timing

_FIRST_STEPS, _MOST_STEPS = 24, 800  # in a whole solve


def _with_steps(part: Part, steps: int | None) -> Part:
    route: Any = part.experiment.route
    return part.with_fields(route=dataclasses.replace(route, steps=steps))


def begin(likelihood: Likelihood) -> None:
    """Gives even steps to the experiments that gain by them. Events need the adaptive solver."""
    for i, part in enumerate(likelihood.parts):
        if part.finder and not (part.experiment.is_instant or likelihood.network.events):
            kind = timing(part.finder.problem.process, part.finder.problem.numbers)
            steps = -(-_FIRST_STEPS // part.experiment.rows.times.shape[-1]) if kind.smooth else 1
            likelihood.parts[i] = _with_steps(part, steps if kind.varies else None)


def most_work(likelihood: Likelihood) -> float | None:
    """Even steps cost in proportion to the fastest rate, which a fit may send to infinity."""
    even = [own.finder for own in likelihood.parts if own.finder and own.experiment.route.steps]
    return sum(finder.limits["max_work"] for finder in even) if even else None


def adaptive(likelihood: Likelihood, point: np.ndarray, found: Evaluation) -> Evaluation:
    """What was `found` at `point`, had no steps been even."""
    if not any(experiment.route.steps for experiment in likelihood.experiments):
        return found
    return evaluated([_with_steps(part, None).experiment for part in likelihood.parts], point)


def refine(likelihood: Likelihood, point: np.ndarray, found: Evaluation) -> bool:
    """Adds steps where their error would move the maximum. False if none are needed."""
    exact, changed = adaptive(likelihood, point, found), False
    for i, part in enumerate(likelihood.parts):
        rows, steps = part.experiment.rows, part.experiment.route.steps
        if steps is None:
            continue
        # Errors in the rows' logs move the maximum by at most half the sum of their squares.
        with np.errstate(invalid="ignore"):
            squares = (rows.weights * (found.terms[i].logs - exact.terms[i].logs) ** 2).sum()
        if not (excess := squares / 2 / CONVERGED) <= 1:
            wanted = steps * 2 ** np.ceil(np.log(excess) / np.log(16))  # a doubling gains 16-fold
            is_feasible = wanted * rows.times.shape[-1] <= _MOST_STEPS
            likelihood.parts[i] = _with_steps(part, int(wanted) if is_feasible else None)
            changed = True
    return changed
