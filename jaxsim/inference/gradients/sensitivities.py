"""`sensitivity`: how a mean moves with each parameter, at every time, with standard errors."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.readout import columns_for
from jaxsim.ensemble.starts import Starts
from jaxsim.ensemble.study import Options, Study
from jaxsim.errors import ModelError
from jaxsim.inference.gradients.coupled import differences
from jaxsim.inference.gradients.observers import Summed
from jaxsim.inference.gradients.parameters import Arrays, Parameter, shifted
from jaxsim.inference.gradients.result import Sensitivity
from jaxsim.inference.gradients.runner import Runner, study_for
from jaxsim.inference.gradients.tracker import is_blind
from jaxsim.master import Stationary
from jaxsim.network import Network
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import Input, is_traced
from jaxsim.network.rates import Scope
from jaxsim.results.distribution import drawn

_OTHERWISE = "To leave it out, name the others in wrt=."
# A score's mean is 0. One this many standard errors away has missed the firings that balance it.
_UNBALANCED = 8.0


def sensitivity(
    net: Network,
    name: str,
    times: Any,
    *,
    wrt: str | Iterable[str] | None = None,
    estimator: str | None = None,
    step: float | Mapping[str, float] | None = None,
    **options: Unpack[Options],
) -> Sensitivity:
    """The derivative of the mean of `name` in each parameter, at each time.

    It takes the arguments of `expect`. `wrt` names the parameters: by default all but the inputs.

    >>> slopes = js.sensitivity(js.models.birth_death(), "X", 5.0, n=100_000, seed=0)
    >>> round(float(slopes["k"][-1]), 1), round(float(slopes.standard_error("k")[-1]), 2)
    (1.0, 0.01)
    """
    study = study_for(net, times, options, "js.sensitivity")
    if not isinstance(name, str):
        raise ModelError(
            f"js.sensitivity takes the name of one species or observable, not {name!r}."
        )
    runner = Runner.of(study, columns_for(study.network, name), estimator, step, _OTHERWISE)
    parameters = runner.parameters(study.network, _chosen(study.network, wrt))
    first_score = None
    if isinstance(start := options.get("initial"), Stationary):
        study, first_score = _started(study, start, parameters)
    estimate = _coupled if runner.estimator == "coupled" else _tracked
    *found, engine = estimate(study, runner, parameters, first_score)
    mean, slopes, errors = (x.reshape((*study.grid.shape, *x.shape[1:])) for x in found)
    return Sensitivity(
        times=study.times,
        mean=mean,
        slopes=slopes,
        errors=errors,
        origin=study.origin(engine),
        name=name,
        parameters=tuple(parameter.name for parameter in parameters),
        sizes=tuple(parameter.size for parameter in parameters),
        estimator=runner.estimator,
        n=study.n,
    )


def _chosen(network: Network, wrt: Any) -> list[str]:
    if wrt is None:
        inputs = {name for name, value in network.extras.items() if isinstance(value, Input)}
        wrt = [name for name in network.structure.params if name not in inputs]
    if not isinstance(wrt, Iterable):
        raise ModelError("wrt= takes a list of parameters, such as ['km', 'gm'].")
    names = list(dict.fromkeys([wrt] if isinstance(wrt, str) else map(str, wrt)))
    for name in names:
        if name in network.species:
            raise ModelError(
                f"A jump process has no gradient in the initial count of {name!r}, which is a "
                "whole number. Compare runs from two counts, or use js.ODE()."
            )
        network.check_name(name, "params")
    if not names:
        raise ModelError("There is no parameter to differentiate in. Give the rates names.")
    return names


def _started(
    study: Study, start: Stationary, parameters: tuple[Parameter, ...]
) -> tuple[Study, Value]:
    """The study with new draws from the stationary law, and the score of each."""
    network, grid, law = study.network, study.grid, study.drawn_from
    assert law is not None
    if start.bounds is None:  # which derivatives need: those that the law has turned out to have
        ends = zip(network.species, law.states.min((0, 1)), law.states.max((0, 1)), strict=True)
        start = dataclasses.replace(start, bounds={x: (int(a), int(b)) for x, a, b in ends})

    def weights(nudges: list[Value]) -> tuple[Value, Starts]:
        params, axes = {}, dict(grid.axes)
        for parameter, nudge in zip(parameters, nudges, strict=True):
            value = network.params[parameter.name]
            if parameter.name in axes:
                axes[parameter.name] = axes[parameter.name] + nudge[0]
            elif isinstance(value, Input):
                params[parameter.name] = value.tree_unflatten(
                    None, (value.times, value.values + nudge)
                )
            else:
                params[parameter.name] = shifted(value, nudge)
        nudged = network.replace(params), start, grid._replace(axes=axes)
        found = Starts.of(*nudged, study.per_chain, study.t0)
        return jnp.log(found.weights), found

    slopes, law = jax.jacfwd(weights, has_aux=True)(
        [np.zeros(parameter.size) for parameter in parameters]
    )
    chains = study.first_chain + np.arange(study.n)
    grid = grid._replace(amounts=law.amounts(study.key, study.first_chain, study.n))
    score = drawn(jnp.concatenate(slopes, -1), law.weights, study.key, chains)
    return dataclasses.replace(study, grid=grid), score


def _tracked(
    study: Study, runner: Runner, parameters: tuple[Parameter, ...], first_score: Value
) -> tuple[Value, Value, Value, str]:
    network, n = study.network, study.n
    method, kept, inputs = runner.tracking(network, study.inputs(runner.system), parameters)
    assert kept.tracker
    # Sums about the starting value do not cancel, however large the counts are.
    first = (study.grid.amounts[:, 0].T, study.grid.values[:, 0].T, network.extras, study.t0)
    centre = Scope(network.structure, *first)[runner.columns[0].source] * np.ones(study.points)
    centre = array_module(centre).nan_to_num(centre, posinf=0.0, neginf=0.0)[:, None]
    inputs["centre"] = centre[..., None]
    if first_score is not None:
        inputs["first_score"] = first_score
    observer = Summed(kept.readout, kept.dtypes, kept.tracker, first_score is not None)
    arrays, engine = runner.run(method, observer, inputs)
    sums = arrays["sums"] if is_traced(arrays) else np.asarray(arrays["sums"])
    sums, xp = sums.reshape(study.points, study.times.shape[-1], -1), array_module(sums)
    blind = is_blind(sums[..., 2:].reshape(*sums.shape[:2], 5, -1)[:, :, 1]).any((0, 1))
    means = runner.unless_blind(parameters, blind, sums) / xp.where(sums[..., :1] == n, n, np.nan)
    x, (z, s, zz, zs, ss) = means[..., 1:2], xp.split(means[..., 2:], 5, -1)
    slopes = z - x * s
    variance = xp.maximum(zz - 2 * x * zs + x * x * ss - slopes**2, 0.0)
    errors = xp.sqrt(variance / (n - 1))
    errors = xp.where((n - 1) * s**2 > _UNBALANCED**2 * (ss - s**2), np.inf, errors)
    if not kept.sloping:  # as in `expect`, each chain is left out of its own baseline
        slopes, errors = slopes * n / (n - 1), errors * n / (n - 1)
    return centre + x[..., 0], slopes, errors, engine


def _coupled(
    study: Study, runner: Runner, parameters: tuple[Parameter, ...], first_score: Value
) -> tuple[Value, Value, Value, str]:
    inputs, name = study.inputs(runner.system), runner.columns[0].name
    plain = runner.plain(inputs)
    xp = array_module(plain.sound)
    mean = xp.where(plain.sound.all(1)[:, None], plain.paths[name].mean(1), np.nan)
    slopes: list[Value] = []
    errors: list[Value] = []

    def moments(first: int, entry: Value, low: Arrays, high: Arrays, gap: Value) -> Any:
        each = (high[name] - low[name]) / gap[..., None]
        if first_score is not None:
            each += (low[name] - mean[:, None]) * first_score[..., first + entry, None]
        return each.mean(1), each.std(1, ddof=1) / study.n**0.5

    for parameter in parameters:
        reduce = functools.partial(moments, sum(len(own) for own in slopes))
        found = differences(runner, study.network, inputs, parameter, reduce)
        slopes.append(found[0])
        errors.append(found[1])
    stacked = (xp.moveaxis(xp.concatenate(own), 0, -1) for own in (slopes, errors))
    return mean, *stacked, plain.engine  # type: ignore[return-value]
