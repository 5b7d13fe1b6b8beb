"""Why a fit cannot be made."""

from typing import Any

import numpy as np

from jaxsim import master
from jaxsim.ensemble.simulate import simulate
from jaxsim.errors import ModelError, SimulationError, abridge
from jaxsim.inference.fitting.experiment import behind_counts
from jaxsim.inference.fitting.likelihood import Evaluation, Likelihood
from jaxsim.inference.fitting.routing import Part
from jaxsim.master.timing import without_gradient
from jaxsim.ode import ODE


def check_free(likelihood: Likelihood, optimizer: Any) -> None:
    """Refuses what the route's search could not move."""
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ModelError(
            f"optimizer= takes one of optax's, such as optax.adam(0.05): {optimizer!r}"
        )
    if optimizer is not None and likelihood.is_random:
        raise ModelError("Particles give no gradient for optimizer= to follow. Leave it out.")
    network, parts = likelihood.network, likelihood.parts
    counting = set().union(*behind_counts(network).values())
    hidden = without_gradient(network.structure) if likelihood.via == "master" else set()
    for name, value in zip(likelihood.free, likelihood.start, strict=True):
        if not np.isfinite(value):
            raise ModelError(f"{name!r} is free, so it needs a finite value to start from.")
        if not any(name in part.placed.experiment.free for part in parts):
            raise ModelError(f"{name!r} cannot be free, as the data give its value.")
        if (parts[0].route.counts_molecules and name in counting) or name in hidden:
            raise ModelError(
                f"{name!r} acts through a whole count or a jump in time, so via="
                f"{likelihood.via!r} cannot fit it. Use via='moments' or via='ode', or compare "
                "fits at several of its values."
            )


def _model_fault(likelihood: Likelihood, part: Part, values: np.ndarray) -> str:
    """What a solver that raises has to say."""
    try:
        for series in part.placed.experiment.series(values):
            options = {"t0": series.t0, "initial": series.start}
            if likelihood.via == "master" and part.master:
                bounds = dict(part.master.bounds)
                master.solve(series.network, series.rows.times, 1.0, bounds, **options)
            elif isinstance(series.start, master.Stationary):
                return "It may not come to rest, as a stationary start needs."
            else:
                simulate(series.network, series.rows.times, method=ODE(), **options)
    except SimulationError as failure:
        return str(failure)
    return "Check that its rates and noise levels are positive and finite."


def explain_failure(likelihood: Likelihood, values: np.ndarray, found: Evaluation) -> Exception:
    point = abridge(f"{n} = {x:.4g}" for n, x in zip(likelihood.free, values, strict=True))
    for part, terms in zip(likelihood.parts, found.terms, strict=True):
        experiment, table, positions, series, slots = part.placed
        logs = terms.logs[series, slots]
        if np.isnan(logs).any():
            fault = _model_fault(likelihood, part, values)
            return SimulationError(f"The model fails at {point}, and at all points tried. {fault}")
        for position in sorted(positions[logs == -np.inf], key=table.times.__getitem__)[:1]:
            hint = "Check the model and its initial counts, or allow for errors with noise=."
            if table.times[position] == experiment.t0 and experiment.start is None:
                hint = "If the system was at rest until then, pass initial=js.Stationary()."
            seen = zip(table.names, table.values[position], strict=True)
            return ModelError(
                f"{table.source}, row {table.rows[position]}: the model gives no probability to "
                f"{abridge(f'{name} = {x:g}' for name, x in seen)} at t = "
                f"{table.times[position]:g}, even at the best point found ({point}). {hint}"
            )
    return SimulationError(
        f"The log-likelihood has no finite gradient at {point}. Look for a root, power or "
        "logarithm of something that reaches 0."
    )
