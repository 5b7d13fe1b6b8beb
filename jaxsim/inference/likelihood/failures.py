"""Why a fit or a posterior cannot be found."""

import numpy as np

from jaxsim import master
from jaxsim.ensemble.simulate import simulate
from jaxsim.errors import ModelError, SimulationError, abridge
from jaxsim.inference.likelihood.experiment import Experiment
from jaxsim.inference.likelihood.likelihood import ROUTES, Evaluation, Likelihood
from jaxsim.master.timing import without_gradient
from jaxsim.network.expression import ZERO, Call, Expression, names_in, rewrite
from jaxsim.network.switches import COMPARISONS, STAIRS
from jaxsim.ode import ODE


def check_free(likelihood: Likelihood) -> None:
    """Refuses what a search by this route could not move."""
    via, start = likelihood.via, likelihood.start
    stuck = likelihood.behind_counts() if ROUTES[via].counts_molecules else set()
    if via == "master":
        stuck |= without_gradient(likelihood.network.structure)
    for slot in likelihood.slots:
        if not np.isfinite(start[slot.first : slot.end]).all():
            raise ModelError(f"{slot.name!r} is free, so it needs a finite value to start from.")
        if not any(slot in experiment.free for experiment in likelihood.experiments):
            raise ModelError(f"{slot.name!r} cannot be free, as the data give its value.")
        if slot.name in stuck:
            raise ModelError(
                f"{slot.name!r} acts through a whole count or a jump in time, so via={via!r} "
                "cannot fit it. Use via='moments' or via='ode', or compare fits at several of "
                "its values."
            )


def check_slopes(likelihood: Likelihood) -> None:
    """Refuses a threshold on a count, along which the master equation's likelihood is a stair."""
    if likelihood.via != "master":
        return
    structure = likelihood.network.structure
    laws = [formula for step in structure.reactions for formula in step.expressions()]
    others = [formula for _, formula in (*likelihood.network.assigned, *structure.observables)]
    others += [formula for event in structure.events for formula in event.expressions()]

    def without_stairs(node: Expression) -> Expression:
        is_stair = isinstance(node, Call) and node.function in COMPARISONS | STAIRS
        return ZERO if is_stair and structure.reads_counts(node) else node

    smooth = {name for own in (*laws, *others) for name in names_in(rewrite(own, without_stairs))}
    thresholds = structure.names_read(*laws) - smooth
    for slot in likelihood.slots:
        if slot.name in thresholds:
            raise ModelError(
                f"{slot.name!r} is a threshold on a count, so the likelihood has no slope for a "
                "fit to follow. Use js.posterior, or compare fits at several of its values."
            )


def describe(likelihood: Likelihood, point: np.ndarray) -> str:
    return abridge(f"{name} = {x:.4g}" for name, x in zip(likelihood.labels, point, strict=True))


def _model_fault(via: str, experiment: Experiment, point: np.ndarray) -> str:
    """What a solver that raises has to say."""
    try:
        for series in experiment.series(point):
            options = {"t0": series.t0, "initial": series.start}
            if via == "master":
                master.solve(series.network, series.rows.times, 1.0, dict(series.bounds), **options)
            elif series.starts_at_rest:
                return "It may not come to rest, as a stationary start needs."
            else:
                simulate(series.network, series.rows.times, method=ODE(), **options)
    except SimulationError as failure:
        return str(failure)
    return "Check that its rates and noise levels are positive and finite."


def explain_failure(likelihood: Likelihood, point: np.ndarray, found: Evaluation) -> Exception:
    """For the best point of a search that found none with a finite log-likelihood."""
    place = describe(likelihood, point)
    for part, terms in zip(likelihood.parts, found.terms, strict=True):
        experiment, table, logs = part.experiment, part.table, terms.logs[part.series, part.rows]
        if np.isnan(logs).any():
            fault = _model_fault(likelihood.via, experiment, point)
            return SimulationError(f"The model fails at {place}, and at all points tried. {fault}")
        for position in sorted(part.positions[logs == -np.inf], key=table.times.__getitem__)[:1]:
            hint = "Check the model and its initial counts, or allow for errors with noise=."
            if table.times[position] == experiment.t0 and experiment.start is None:
                hint = "If the system was at rest until then, pass initial=js.Stationary()."
            seen = zip(table.names, table.values[position], strict=True)
            return ModelError(
                f"{table.source}, row {table.rows[position]}: the model gives no probability to "
                f"{abridge(f'{name} = {x:g}' for name, x in seen)} at t = "
                f"{table.times[position]:g}, even at the best point found ({place}). {hint}"
            )
    return SimulationError(
        f"The log-likelihood has no finite gradient at {place}. Look for a root, power or "
        "logarithm of something that reaches 0, or a division by it: at a dose of 0, write "
        "1/(1 + (K/dose)^n) as hill(dose, K, n)."
    )
