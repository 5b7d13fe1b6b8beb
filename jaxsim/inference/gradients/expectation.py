"""`expect`: a mean over chains that `jax.grad` can differentiate."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxsim.ensemble.study import Options, Study
from jaxsim.errors import ModelError, abridge
from jaxsim.inference.gradients import obstacles
from jaxsim.inference.gradients.differences import differences
from jaxsim.inference.gradients.experiment import Experiment, Sample, study_for
from jaxsim.inference.gradients.knobs import Arrays, Knob
from jaxsim.inference.gradients.path_function import PathFunction, traced
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.master.starts import unseen
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input, is_traced
from jaxsim.results.distribution import drawn

_OTHERWISE = "If you do not need its gradient, pass only those that you do, in params=."


class _Numbers(NamedTuple):
    """All that a mean may be differentiated in."""

    inputs: Arrays
    captured: list[Value]  # by f
    log_chance: Value  # of each chain's start, (points, chains) or ()
    network: Network
    # As the caller gave them. Merged into `inputs`, they no longer show which are differentiated.
    given: dict[str, Any]
    whole: tuple[Value, Value]  # the values and amounts of the network before any override
    counts: Value  # from an earlier run


def expect(
    net: Network,
    f: Callable[[Any], Any],
    times: Any,
    *,
    estimator: str | None = None,
    step: float | Mapping[str, float] | None = None,
    **options: Unpack[Options],
) -> Any:
    """The mean over chains of `f(path)`, whose `jax.grad` estimates the true mean's gradient.

    `path["P"]` has one value for each time. `f` is a JAX function, and may return an array or a
    pytree; a sweep adds leading axes. It takes the arguments of `simulate`, and:

    Args:
        estimator: "score", which is unbiased; "coupled", finite differences on coupled paths; or
            "pathwise", for `js.Langevin`. By default the first or the last, to suit the method.
        step: for "coupled", a relative step, or an absolute one for each named parameter.

    >>> import jax
    >>> def last(k):
    ...     f = lambda path: path["X"][-1]
    ...     return js.expect(js.models.birth_death(), f, 5.0, n=100_000, seed=0, params={"k": k})
    >>> round(float(jax.grad(last)(10.0)), 1)
    1.0
    """
    study = study_for(net, times, options, "js.expect")
    function, captured = traced(f, study)
    experiment = Experiment.of(study, function.columns, estimator, step, _OTHERWISE)
    if is_tracing():
        obstacles.law_flows(experiment.system)  # refuses a traced value that would be missed
    initial = options.get("initial")
    given = [options.get("params"), initial, options.get("sweep"), options.get("per_chain")]
    numbers = _Numbers(
        study.inputs(experiment.system),
        captured,
        _log_chance(study),
        study.network,
        {
            name: value if is_traced(value) else None
            for own in given
            for name, value in (own.items() if isinstance(own, Mapping) else ())
        },
        (net.values, net.amounts),
        study.final and study.final.amounts,
    )
    means = (_mean if is_traced(numbers) else _mean.fun)(experiment, function, numbers)
    return jax.tree.map(lambda x: x.reshape((*study.grid.shape, *x.shape[1:])), means)


def _log_chance(study: Study) -> Value:
    if study.drawn_from is None or not is_traced(weights := study.drawn_from.weights):
        return np.float64(0)
    chains = study.first_chain + jnp.arange(study.n)
    return jnp.log(drawn(weights[..., None], weights, study.key, chains)[..., 0])


def _along(array: Value, like: Value) -> Value:
    """With axes added at the end, to broadcast against `like`."""
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))


@jax.jit
def _averaged(values: Any, sound: Value) -> Any:
    """Over the chains; NaN where one has failed."""
    lost = jnp.where(sound.all(1), 1.0, np.nan)
    return jax.tree.map(lambda x: x.mean(1) * _along(lost, x[:, 0]), values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _mean(experiment: Experiment, function: PathFunction, numbers: _Numbers) -> Any:
    paths, sound, *_ = experiment.plain(numbers.inputs)
    return _averaged(function.each(paths, numbers.captured, sound.shape), sound)


def _moves(tangent: Any) -> bool:
    leaves = jax.tree.leaves(tangent)
    return any(type(x) is not SymbolicZero and x.dtype != jax.dtypes.float0 for x in leaves)


def _differentiated(experiment: Experiment, network: Network, tangents: _Numbers) -> list[str]:
    """The parameters that have tangents. Anything else that has one is refused."""
    structure, extras = network.structure, tangents.network.extras
    if _moves([tangents.inputs["times"], tangents.inputs["span"]]):
        raise ModelError("js.expect has no gradient in times or t0: only in parameters.")
    named = {name for name, tangent in tangents.given.items() if _moves(tangent)}
    values, amounts = map(_moves, tangents.whole)
    counts = [name for name in structure.species if name in named]
    if counts or _moves(tangents.counts) or (amounts and not values):
        raise ModelError(
            f"A jump process has no gradient in the initial count of "
            f"{abridge(map(repr, counts or structure.species))}, which is a whole number. Start "
            "from a Distribution and differentiate its probabilities, or use js.ODE()."
        )
    for name, tangent in extras.items():
        if isinstance(tangent, Input) and _moves(tangent.times):
            remedy = "Differentiate its values alone, or write where(t < tau, ...) for 'coupled'."
            obstacles.refuse(name, "has times among its numbers", experiment.estimator, remedy)
    if values:
        named |= set(structure.params) - tangents.given.keys() - dict(network.assigned).keys()
    return [
        name
        for name in structure.params
        if (_moves(extras[name]) if name in extras else name in named)
    ]


@jax.custom_jvp
def _last_derivative(array: Value) -> Value:
    return array


@_last_derivative.defjvp
def _(primals: tuple, tangents: tuple) -> NoReturn:
    raise ModelError("js.expect has first derivatives only. Use an optimiser that needs no more.")


def _only_once(array: Value) -> Value:
    return _last_derivative(array) if is_traced(array) and array.dtype.kind == "f" else array


@functools.partial(_mean.defjvp, symbolic_zeros=True)
def _mean_and_slope(
    experiment: Experiment, function: PathFunction, primals: tuple, tangents: tuple
) -> tuple[Any, Any]:
    (numbers,), (moved,) = primals, tangents
    numbers = numbers._replace(inputs=jax.tree.map(_only_once, numbers.inputs))
    knobs = experiment.knobs(numbers.network, _differentiated(experiment, numbers.network, moved))
    log_slope = moved.log_chance if _moves(moved.log_chance) else None
    path_slopes: Arrays = {}
    if knobs and experiment.estimator != "coupled":
        if experiment.estimator == "pathwise":
            function.check_smooth(numbers.captured)
        sample, slopes, score = experiment.tracked(numbers.network, numbers.inputs, knobs)
        along = _side_by_side([knob.of(moved.inputs) for knob in knobs])
        path_slopes = {name: (x * along[:, :, None]).sum(-1) for name, x in slopes.items()}
        log_slope = (score * along).sum(-1) + (0.0 if log_slope is None else log_slope)
    else:
        sample = experiment.plain(numbers.inputs)
    values, mean_slope = _through_f(function, sample, path_slopes, numbers.captured, moved.captured)
    means = _averaged(values, sample.sound)
    terms = [mean_slope]
    if log_slope is not None:
        terms.append(jax.tree.map(functools.partial(_covariance, log_slope), values, means))
    for knob in knobs if experiment.estimator == "coupled" else ():
        terms.append(_by_differences(experiment, function, numbers, knob, knob.of(moved.inputs)))
    if _moves(moved.whole[1]):  # a gradient in the whole network is NaN in its counts
        never = jax.jvp(unseen, (numbers.whole[1],), (moved.whole[1],))[1]
        terms.append(jax.tree.map(lambda x: jnp.broadcast_to(never, x.shape), means))
    return means, jax.tree.map(lambda *parts: sum(parts[1:], parts[0]), *terms)


@jax.jit
def _side_by_side(parts: list[Value]) -> Value:
    lead = np.broadcast_shapes(*(part.shape[:2] for part in parts))
    return jnp.concatenate([jnp.broadcast_to(x, (*lead, x.shape[2])) for x in parts], -1)


def _through_f(
    function: PathFunction, sample: Sample, slopes: Arrays, captured: list[Value], moved: list[Any]
) -> tuple[Any, Any]:
    """Each chain's f, and the part of the mean's tangent that `f` itself can show."""
    places = [place for place, tangent in enumerate(moved) if _moves(tangent)]

    def evaluated(paths: Arrays, own: list[Value]) -> tuple[Any, Any]:
        replaced = dict(zip(places, own, strict=True))
        closure = [replaced.get(*pair) for pair in enumerate(captured)]
        values = function.each(sample.paths | paths, closure, sample.sound.shape)
        return _averaged(values, sample.sound), values

    primals = {name: sample.paths[name] for name in slopes}, [captured[k] for k in places]
    _, slope, values = jax.jvp(evaluated, primals, (slopes, [moved[k] for k in places]), True)
    return values, slope


@jax.jit
def _covariance(log_slope: Value, values: Value, mean: Value) -> Value:
    """Each chain's baseline is the mean of all the others, which keeps the estimate unbiased."""
    return jnp.einsum("pn,pn...->p...", log_slope, values - mean[:, None]) / (values.shape[1] - 1)


def _by_differences(
    experiment: Experiment, function: PathFunction, numbers: _Numbers, knob: Knob, along: Value
) -> Any:
    def quotients(_: Value, low: Arrays, high: Arrays, gap: Value) -> Any:
        def quotient(a: Value, b: Value) -> Value:
            own = (b - a) / _along(gap, a)
            return own if along.shape[1] > 1 else own.mean(1, keepdims=True)

        pair = (function.each(paths, numbers.captured, gap.shape) for paths in (low, high))
        return jax.tree.map(quotient, *pair)

    slopes = differences(experiment, numbers.network, numbers.inputs, knob, quotients)
    along = jnp.moveaxis(along, -1, 0)
    return jax.tree.map(lambda x: (x * _along(along, x)).sum(0).mean(1), slopes)
