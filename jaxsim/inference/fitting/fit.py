"""`fit`: the values that make the data most likely."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxsim.ensemble.study import whole_number
from jaxsim.errors import ModelError, suggest
from jaxsim.inference.fitting.coordinates import Coordinates
from jaxsim.inference.fitting.gradient_search import GradientSearch
from jaxsim.inference.fitting.loss import Loss, reporting
from jaxsim.inference.fitting.particle_search import particle_search
from jaxsim.inference.fitting.result import Fit
from jaxsim.inference.fitting.uncertainty import Optimum
from jaxsim.inference.likelihood.bounds import hull
from jaxsim.inference.likelihood.failures import check_free, check_slopes
from jaxsim.inference.likelihood.free import packed, unpacked
from jaxsim.inference.likelihood.likelihood import Likelihood, as_key
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.network.overrides import named
from jaxsim.results.result import Origin, Sweep

_MOST_RESCALINGS = 4


def fit(
    net: Network,
    data: Any,
    free: str | Iterable[str] | Mapping[str, Any],
    via: str | None = None,
    optimizer: Any = None,
    starts: int | Sequence[Mapping[str, Any]] = 1,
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
            noise levels or, for "ode" and "moments", initial amounts. Of an input, the values are
            fitted, and of a pytree every number.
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
    likelihood = Likelihood(net, data, names, via, params, options)
    check_free(likelihood)
    check_slopes(likelihood)
    _check_optimizer(optimizer, likelihood)
    coordinates = Coordinates.of(likelihood, limits)
    points = _starting_points(likelihood, coordinates, starts, key)
    steps = whole_number(max_steps, "max_steps", 1)
    likelihood.find_bounds(coordinates.decode(points[0]))

    def search(points: np.ndarray) -> Optimum:
        if likelihood.is_random:
            return particle_search(loss, points, key, steps)
        return GradientSearch(loss, optimizer, steps).run(points, key)

    with reporting(progress) as report:
        loss = Loss(likelihood, coordinates, report)
        optimum = search(points)
        for _ in range(_MOST_RESCALINGS):
            if (rescaled := loss.coordinates.rescaled(optimum.point, optimum.widths)) is None:
                break
            start, loss.coordinates = loss.coordinates.decode(optimum.point), rescaled
            again = search(rescaled.encode(start)[None])
            optimum = again._replace(ends=optimum.ends if len(points) > 1 else again.ends)
    _check_noise(loss, optimum)
    result = _as_result(loss, optimum, key)
    for note in result.faults:
        warnings.warn(note, RuntimeWarning, stacklevel=2)
    return result


def _names(free: Any) -> tuple[str, ...]:
    names = tuple(free) if isinstance(free, Iterable) and not isinstance(free, str) else (free,)
    if not names or not all(isinstance(name, str) for name in names):
        raise ModelError("free= takes the names of the values to fit, as in free=['km', 'gm'].")
    return tuple(dict.fromkeys(names))


def _check_optimizer(optimizer: Any, likelihood: Likelihood) -> None:
    if optimizer is None:
        return
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ModelError(
            f"optimizer= takes one of optax's, such as optax.adam(0.05): {optimizer!r}"
        )
    if likelihood.is_random:
        raise ModelError("Particles give no gradient for optimizer= to follow. Leave it out.")


def _check_noise(loss: Loss, optimum: Optimum) -> None:
    """About a count that the model can hit exactly, a normal density has no maximum."""
    noises = (noise for table in loss.likelihood.tables for noise in table.noises)
    levels = {noise.level for noise in noises if not noise.is_count and type(noise.level) is str}
    values = loss.coordinates.decode(optimum.point)
    for name, value, low in zip(
        loss.likelihood.labels, values, loss.coordinates.limits[0], strict=True
    ):
        if name in levels and low <= 0 and value < 1e-80:
            raise ModelError(
                f"The likelihood grows without limit as {name!r} falls to 0, since the model can "
                "match these whole numbers exactly. Leave out noise=, use js.Poisson() or "
                f"js.NegativeBinomial, or give {name!r} a lower limit."
            )


def _starting_points(
    likelihood: Likelihood, coordinates: Coordinates, starts: Any, key: Value
) -> np.ndarray:
    names, first = [slot.name for slot in likelihood.slots], coordinates.encode(likelihood.start)
    if not isinstance(starts, Sequence) or not starts:
        more = whole_number(starts, "starts", 1) - 1
        return np.vstack([first, coordinates.scattered(first, more, key, 10)])
    for name in {name for start in starts for name in named(start, "starts")} - set(names):
        raise ModelError(f"starts= names {name!r}, which is not free. {suggest(name, names)}")
    points = [packed(likelihood.network.with_values(start), likelihood.slots) for start in starts]
    if any(len(point) != len(first) for point in points):
        raise ModelError("In starts=, an input or a pytree must have the same size each time.")
    return coordinates.encode(np.array(points))


def _as_result(loss: Loss, optimum: Optimum, key: Value) -> Fit:
    likelihood, coordinates = loss.likelihood, loss.coordinates
    labels, slopes = likelihood.labels, coordinates.slopes(optimum.point)
    values = np.clip(coordinates.decode(optimum.point), *coordinates.limits)
    for ends, limits in zip(coordinates.box, coordinates.limits, strict=True):
        values = np.where((optimum.point == ends) & np.isfinite(limits), limits, values)
    network = likelihood.network.with_values(unpacked(likelihood.network, likelihood.slots, values))
    bounds = hull(*(dict(experiment.bounds) for experiment in likelihood.experiments))
    engine = "lockstep" if likelihood.is_random else "xla"
    words = np.asarray(jax.random.key_data(key))
    return Fit(
        values=values,
        covariance=optimum.errors.covariance * np.outer(slopes, slopes),
        log_likelihood=np.float64(-optimum.loss),
        starts=-np.array(optimum.ends),
        initial=likelihood.initial,
        origin=Origin(network, Sweep((), ()), likelihood.t0, words, likelihood.via, engine),
        free=labels,
        logarithmic=tuple(coordinates.is_log.tolist()),
        confounded=tuple(tuple(labels[i] for i in group) for group in optimum.errors.groups),
        converged=optimum.converged,
        evaluations=loss.evaluations,
        data=likelihood.tables,
        used_bounds=tuple((name, (int(low), int(high))) for name, (low, high) in bounds.items()),
    )
