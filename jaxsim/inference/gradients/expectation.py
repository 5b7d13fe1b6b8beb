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
from jaxsim.inference.gradients import refusals
from jaxsim.inference.gradients.coupled import differences
from jaxsim.inference.gradients.flows import law_flows
from jaxsim.inference.gradients.parameters import Arrays, Parameter
from jaxsim.inference.gradients.path_function import PathFunction, traced
from jaxsim.inference.gradients.runner import Runner, Sample, study_for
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
    runner = Runner.of(study, function.columns, estimator, step, _OTHERWISE)
    if is_tracing():
        law_flows(runner.system)  # refuses a traced value that would be missed
    initial = options.get("initial")
    given = [options.get("params"), initial, options.get("sweep"), options.get("per_chain")]
    numbers = _Numbers(
        study.inputs(runner.system),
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
    return (_mean if is_traced(numbers) else _mean.fun)(runner, function, numbers)


def _log_chance(study: Study) -> Value:
    if study.drawn_from is None or not is_traced(weights := study.drawn_from.weights):
        return np.float64(0)
    chains = study.first_chain + jnp.arange(study.n)
    return jnp.log(drawn(weights[..., None], weights, study.key, chains)[..., 0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _mean(runner: Runner, function: PathFunction, numbers: _Numbers) -> Any:
    paths, sound, *_ = runner.plain(numbers.inputs)
    return _averaged(runner.shape, function.each(paths, numbers.captured, sound.shape), sound)


@functools.partial(jax.jit, static_argnums=0)
def _averaged(shape: tuple[int, ...], values: Any, sound: Value) -> Any:
    """Over the chains at each point of a sweep; NaN where one has failed."""
    lost = jnp.where(sound.all(1), 1.0, np.nan)

    def mean(each: Value) -> Value:
        return _scaled(lost, each.reshape(*sound.shape, -1).mean(1)).reshape(shape + each.shape[1:])

    return jax.tree.map(mean, values)


def _scaled(factors: Value, array: Value) -> Value:
    """Their product, with the factors along the array's first axes."""
    return factors.reshape(factors.shape + (1,) * (array.ndim - factors.ndim)) * array


def _moves(tangent: Any) -> bool:
    leaves = jax.tree.leaves(tangent)
    return any(type(x) is not SymbolicZero and x.dtype != jax.dtypes.float0 for x in leaves)


def _differentiated(runner: Runner, network: Network, tangents: _Numbers) -> list[str]:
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
            refusals.refuse(name, "has times among its numbers", runner.estimator, remedy)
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
    runner: Runner, function: PathFunction, primals: tuple, tangents: tuple
) -> tuple[Any, Any]:
    (numbers,), (moved,) = primals, tangents
    inputs, log_chance = jax.tree.map(_only_once, (numbers.inputs, numbers.log_chance))
    numbers = numbers._replace(inputs=inputs, log_chance=log_chance)
    parameters = runner.parameters(numbers.network, _differentiated(runner, numbers.network, moved))
    tracked = () if runner.estimator == "coupled" else parameters
    along = {own.buffer: moved.inputs[own.buffer] for own in tracked}
    if tracked and runner.estimator == "pathwise":
        function.check_smooth(numbers.captured)
    if tracked:
        sample, slopes, score = runner.tracked(numbers.network, numbers.inputs, tracked)
    else:
        sample, slopes, score = runner.plain(numbers.inputs), {}, None
    slopes = {name: _in_direction(tracked, along, x) for name, x in slopes.items()}
    values, direct = _through_f(function, sample, slopes, numbers.captured, moved.captured)
    start = moved.log_chance if _moves(moved.log_chance) else None
    means, slope = _combined(
        runner.shape, tracked, along, score, start, values, direct, sample.sound
    )
    for own in () if tracked else parameters:
        more = _by_differences(runner, function, numbers, own, own.of(moved.inputs))
        slope = jax.tree.map(lambda a, b: a + b.reshape(a.shape), slope, more)
    if _moves(moved.whole[1]):  # a gradient in the whole network is NaN in its counts
        never = jax.jvp(unseen, (numbers.whole[1],), (moved.whole[1],))[1]
        slope = jax.tree.map(lambda x: x + never, slope)
    return means, slope


@functools.partial(jax.jit, static_argnums=0)
def _in_direction(parameters: tuple[Parameter, ...], tangents: Arrays, slopes: Value) -> Value:
    """From slopes in each number, (points, chains, ..., numbers), that along the tangents."""
    parts = [parameter.of(tangents) for parameter in parameters]
    lead = np.broadcast_shapes(*(part.shape[:2] for part in parts))
    along = jnp.concatenate([jnp.broadcast_to(x, (*lead, x.shape[2])) for x in parts], -1)
    return _scaled(along, jnp.moveaxis(slopes, -1, 2)).sum(2)


def _through_f(
    function: PathFunction, sample: Sample, slopes: Arrays, captured: list[Value], moved: list[Any]
) -> tuple[Any, Any]:
    """Each chain's f, and its tangent if its path has slopes or it closes over what moves."""
    places = [place for place, tangent in enumerate(moved) if _moves(tangent)]
    function.check_thresholds(captured, places)

    def evaluated(paths: Arrays, own: list[Value]) -> Any:
        replaced = dict(zip(places, own, strict=True))
        closure = [replaced.get(*pair) for pair in enumerate(captured)]
        return function.each(sample.paths | paths, closure, sample.sound.shape)

    primals = {name: sample.paths[name] for name in slopes}, [captured[k] for k in places]
    if not (slopes or places):
        return evaluated(*primals), None
    return jax.jvp(evaluated, primals, (slopes, [moved[k] for k in places]))


# One function, since an eager jax.grad takes 1 ms over each operation that it meets outside jit.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _combined(
    shape: tuple[int, ...],
    parameters: tuple[Parameter, ...],
    tangents: Arrays,
    score: Value,
    start: Value,
    values: Any,
    direct: Any,
    sound: Value,
) -> tuple[Any, Any]:
    """The means, and their tangents: those of f itself, and its covariance with the score."""
    scores = [_in_direction(parameters, tangents, score)] if parameters else []
    scores += [] if start is None else [start]

    def covarying(score: Value, each: Value) -> Value:
        """Each chain's baseline is the mean of all the others, which leaves no bias."""
        rows, n = each.reshape(*sound.shape, -1), sound.shape[1]
        excess = (rows - rows.mean(1, keepdims=True)) * (n / (n - 1))
        return _scaled(score, excess).reshape(each.shape)

    terms = [jax.tree.map(functools.partial(covarying, own), values) for own in scores]
    terms += [] if direct is None else [direct]
    slopes = jax.tree.map(lambda x, *parts: sum(parts, jnp.zeros_like(x)), values, *terms)
    return _averaged(shape, (values, slopes), sound)


def _by_differences(
    runner: Runner, function: PathFunction, numbers: _Numbers, parameter: Parameter, along: Value
) -> Any:
    def quotients(_: Value, low: Arrays, high: Arrays, gap: Value) -> Any:
        def quotient(a: Value, b: Value) -> Value:
            own = _scaled(1 / gap, (b - a).reshape(*gap.shape, -1))
            return own if along.shape[1] > 1 else own.mean(1, keepdims=True)

        pair = (function.each(paths, numbers.captured, gap.shape) for paths in (low, high))
        return jax.tree.map(quotient, *pair)

    slopes = differences(runner, numbers.network, numbers.inputs, parameter, quotients)
    return jax.tree.map(lambda x: _scaled(jnp.moveaxis(along, -1, 0), x).sum(0).mean(1), slopes)
