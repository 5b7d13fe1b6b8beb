"""`fit`: the values that make the data most likely."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxsim.ensemble.study import whole_number
from jaxsim.errors import ModelError, suggest
from jaxsim.inference.fitting.coordinates import Coordinates
from jaxsim.inference.fitting.diagnosis import check_free
from jaxsim.inference.fitting.likelihood import Likelihood, as_key
from jaxsim.inference.fitting.objective import Objective, reporting
from jaxsim.inference.fitting.result import Fit, assembled
from jaxsim.inference.fitting.search import Search, by_estimates
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats
from jaxsim.network.network import named


def fit(
    net: Network,
    data: Any,
    free: str | Iterable[str] | Mapping[str, float],
    via: str | None = None,
    optimizer: Any = None,
    starts: int | Sequence[Mapping[str, float]] = 1,
    limits: Mapping[str, tuple[float | None, float | None]] | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    seed: Any = 0,
    max_steps: int = 2000,
    progress: bool | None = None,
    **options: Any,
) -> Fit:
    """Maximum-likelihood values with standard errors. Takes the arguments of `log_likelihood` too.

    Args:
        free: the names to fit, or a dictionary of their starting values. They are parameters,
            noise levels or, for "ode" and "moments", initial amounts.
        optimizer: any optax optimiser, in place of L-BFGS.
        starts: how many searches to make, the first from the network's values and the others from
            up to 10 times either side of them; or a list of dictionaries of starting values.
        limits: (lowest, highest) for some of `free`. A positive value stays positive unless its
            lowest is negative.
        params: values to use in place of the network's.
        seed: for further starts, and for particles.
        max_steps: the most steps of one search.
        progress: whether to show a bar; by default, in terminals and notebooks.

    >>> cells = js.Snapshots({"X": [8, 12, 10, 6]}, columns="X")
    >>> found = js.fit(js.models.birth_death(), cells, free=["k"])
    >>> round(found.params["k"], 3), round(found.standard_errors["k"], 3)
    (9.0, 1.5)
    """
    if is_tracing():
        raise ModelError("fit cannot run under jit, vmap or grad, but js.log_likelihood can.")
    names, key = _names(free), as_key(seed)
    params = {**named(params, "params"), **(free if isinstance(free, Mapping) else {})}
    if isinstance(starts, Sequence) and starts:
        params |= named(starts[0], "starts")
    likelihood = Likelihood(net, data, names, via, params, **options)
    check_free(likelihood, optimizer)
    coordinates = Coordinates.of(names, likelihood.start, limits)
    points = _starting_points(likelihood, coordinates, starts, key)
    steps = whole_number(max_steps, "max_steps", 1)
    with reporting(progress) as report:
        objective = Objective(likelihood, coordinates, report)
        if likelihood.is_random:
            summit, losses = by_estimates(objective, points, key, steps)
        else:
            summit, losses = Search(objective, optimizer, steps).best(points, key)
    result = assembled(objective, summit, losses, key)
    for note in result.faults:
        warnings.warn(note, RuntimeWarning, stacklevel=2)
    return result


def _names(free: Any) -> tuple[str, ...]:
    names = tuple(free) if isinstance(free, Iterable) and not isinstance(free, str) else (free,)
    if not names or not all(isinstance(name, str) for name in names):
        raise ModelError("free= takes the names of the values to fit, as in free=['km', 'gm'].")
    return tuple(dict.fromkeys(names))


def _starting_points(
    likelihood: Likelihood, coordinates: Coordinates, starts: Any, key: Value
) -> np.ndarray:
    names, first = likelihood.free, coordinates.encode(likelihood.start)
    if not isinstance(starts, Sequence) or not starts:
        more = whole_number(starts, "starts", 1) - 1
        return np.vstack([first, coordinates.scattered(first, more, key, 10)])
    for name in {name for start in starts for name in named(start, "starts")} - set(names):
        raise ModelError(f"starts= names {name!r}, which is not free. {suggest(name, names)}")
    defaults = dict(zip(names, likelihood.start, strict=True))
    rows = as_floats([list((defaults | dict(start)).values()) for start in starts], "starts")
    return coordinates.encode(rows)
