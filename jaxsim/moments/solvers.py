"""The public solvers."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from jaxsim.moments import formulas
from jaxsim.moments.events import curved_event
from jaxsim.moments.laws import Laws
from jaxsim.moments.maxent import solvers as maxent
from jaxsim.moments.study import Options, Study
from jaxsim.network import Network
from jaxsim.network.arguments import check_inputs, saved_times
from jaxsim.network.functions import Value
from jaxsim.results import Distribution
from jaxsim.results.moments import Moments


def _fields(study: Study, span: tuple[Value, Value] | None) -> dict[str, Any]:
    if study.closure != "maxent":
        return formulas.run(study, study.closure, span)
    laws = Laws(study.structure, study.frame.weights, 1, deterministic=False)
    if not laws.is_linear or curved_event(study.structure):
        return maxent.run(study, span)
    # The equations close themselves, so the moments are exact and the density can wait.
    rebuild = maxent.Reconstruction(study.bounds, study.options.get("max_states"), study.on_failure)
    return formulas.run(study, "normal", span) | {"start": study.start, "rebuild": rebuild}


def solve(
    net: Network,
    times: Any,
    order: int = 2,
    closure: str | Callable[[Value], Value] = "normal",
    *,
    t0: float = 0.0,
    **options: Unpack[Options],
) -> Moments:
    """The moments up to `order` at `times`, with the higher ones given by `closure`.

    Args:
        times: an end time, for 101 even points from `t0`, or a non-decreasing array.
        closure: "maxent", "normal", "lognormal", "gamma", "poisson", "derivative_matching", or a
            JAX function from the moments of `equations(net, order)` to its higher ones.
        params: values to use in place of the network's.
        initial: counts to use in place of the network's, a `Distribution` or `Stationary()`.
        sweep: values of parameters or initial counts; each name adds a leading axis.
        bounds: for "maxent", the lowest and highest count of some species. Found by default.
        integrator: tolerances and the solver, as `js.ODE(rtol=1e-6)`.
        max_equations: 5,000 by default.
        max_states: for "maxent", the most states in its support.
        on_failure: "raise", or "flag" to give NaN from where a closure fails.

    >>> decay = js.Network("A -> 0 @ 1", initial={"A": 100})
    >>> js.moments.solve(decay, [1.0]).var("A").round(4)
    array([23.2544])
    """
    span = saved_times(times, t0)
    study = Study(net, order, closure, options)
    check_inputs(study.network, span[1])
    if isinstance(study.start, Distribution):
        study.start.refuse_repeats(study.network, span[1])
    return Moments(times=span[0], origin=study.origin(span[1]), **_fields(study, span))


def stationary(
    net: Network,
    order: int | None = None,
    closure: str | Callable[[Value], Value] = "maxent",
    **options: Unpack[Options],
) -> Moments:
    """The moments at rest, with their `eigenvalues`. Takes the arguments of `solve`.

    The `order` is by default 12 for "maxent", and 2 for the other closures.

    >>> round(float(js.moments.stationary(js.models.schlogl()).mean("X")), 1)
    40.3
    """
    order = (12 if closure == "maxent" else 2) if order is None else order
    study = Study(net, order, closure, options)
    formulas.check_steady(study.network, study.structure)
    return Moments(times=None, origin=study.origin(np.float64(0)), **_fields(study, None))


def linear_noise(
    net: Network, times: Any = None, *, t0: float = 0.0, **options: Unpack[Options]
) -> Moments:
    """The rate equations, and normal noise about them. Without `times`, their steady state.

    >>> round(float(js.moments.linear_noise(js.models.gene_expression()).fano("P")), 6)
    9.0
    """
    if times is None:
        return stationary(net, 2, "linear_noise", **options)
    return solve(net, times, 2, "linear_noise", t0=t0, **options)
