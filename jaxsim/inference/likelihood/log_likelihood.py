"""`log_likelihood`, which keeps its set-up for the next call on the same model and data."""

import copy
import dataclasses
import functools
import numbers
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsim.inference.likelihood.likelihood import SEARCH_DEFAULTS, Likelihood, most_leak
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.network import Network
from jaxsim.network.arguments import check_network
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.network.overrides import named

_DEFAULTS = SEARCH_DEFAULTS | {"tol": 1e-8, "shift": 1e-6, "max_work": 1e11}


def log_likelihood(
    net: Network,
    data: Any,
    params: Mapping[str, Any] | None = None,
    via: str | None = None,
    bounds: Mapping[str, tuple[int, int]] | None = None,
    *,
    seed: Any = None,
    **options: Any,
) -> Value:
    """The log-probability of `data`, as a JAX function of `params`. A point that fails gives -inf.

    Args:
        data: `Snapshots`, a `TimeCourse`, or a list of them.
        params: values to use in place of the network's. A table's own settings overrule them.
        via: "master" (the default), "moments", "ode" or "particles".
        bounds: for the master equation. They are found, except under jit, vmap or grad.
        seed: a whole number or a JAX key, for particles.
        initial: counts, a `Distribution` or `Stationary()`, for tables with no start of their own.
        t0: when the model starts, by default 0.
        particles: how many, by default 1,000 for a time course and 200 for each cell.
        method: how particles advance, or a `js.ODE(...)` for "ode" and "moments".
        tol, max_states, max_work, max_firings: as in `master.solve` and `simulate`.

    >>> cells = js.Snapshots({"X": [8, 12, 10]}, columns="X")
    >>> round(float(js.log_likelihood(js.models.birth_death(), cells, {"k": 10.0})), 4)
    -6.6187
    """
    net, params = check_network(net), named(params, "params")
    options["bounds"] = named(bounds, "bounds")
    if any(not isinstance(x, jax.core.Tracer) and x != x for x in params.values() if _is_number(x)):
        return np.float64(-np.inf)
    if is_tracing():
        likelihood, point = _for_tracing(net, data, params, via, options)
        found = likelihood.evaluate(point, seed)
    else:
        likelihood, point = _for_plain_call(net, data, params, via, options)
        found = likelihood.evaluate_widening(point, seed)[0]
    if not is_traced(found.total):
        if fault := likelihood.explain_leak(found):
            warnings.warn(f"The log-likelihood is -inf. {fault}", RuntimeWarning, stacklevel=2)
        return np.float64(found.total if found.total < np.inf and not fault else -np.inf)
    is_sound = found.total < np.inf
    for part, terms in zip(likelihood.parts, found.terms, strict=True):
        is_sound &= terms.leaks.sum() <= most_leak(part)
    return jax.numpy.where(is_sound, found.total, -np.inf)


def _is_number(value: Any) -> bool:
    return isinstance(value, float | numbers.Real) or getattr(value, "shape", None) == ()


def _for_tracing(
    net: Network, data: Any, params: Mapping[str, Any], via: str | None, options: Mapping[str, Any]
) -> tuple[Likelihood, Value]:
    traced = {name: x for name, x in params.items() if _is_number(x) and is_traced(x)}
    # Stand-ins keep the network concrete, and with it the counts that bound the states.
    own = net.params | net.initial
    stand_ins = {name: own[name] if _is_number(own.get(name)) else 1.0 for name in traced}
    likelihood = Likelihood(net, data, [*traced], via, {**params, **stand_ins}, options, _DEFAULTS)
    likelihood.find_bounds(None)
    return likelihood, as_floats([*traced.values()], "params")


def _for_plain_call(
    net: Network, data: Any, params: Mapping[str, Any], via: str | None, options: Mapping[str, Any]
) -> tuple[Likelihood, Value]:
    """Every plain parameter is made free, so that one set-up serves all of their values."""
    derived, plain = dict(net.assigned), zip(net.structure.params, net.values.tolist(), strict=True)
    values = {**{name: x for name, x in plain if name not in derived}, **net.extras, **params}

    def make(free: list[str]) -> Likelihood:
        own = jax.tree.map(copy.copy, options)  # the caller may change a dictionary later
        return Likelihood(net, data, free, via, params, own, _DEFAULTS)

    def prepared(held: set[str]) -> tuple[Likelihood, set[str]]:
        free = [name for name, x in values.items() if _is_number(x) and name not in held]
        fixed = {name: values[name] for name in values.keys() - free}
        key = net.structure, net.assigned, *free, _as_key(net.amounts, data, via, fixed, options)
        return _kept(_SetUp(key, functools.partial(make, free)))

    # Initial counts shape the compiled code, so what they depend on cannot be free.
    likelihood, behind_counts = prepared(species := set(net.species))
    if behind_counts != species:
        likelihood, _ = prepared(behind_counts)
    point = np.array([values[slot.name] for slot in likelihood.slots], float)
    likelihood = copy.copy(likelihood)  # bounds widen for this call alone
    # A solve in time is slow to compile, so bounds that would need widening are worth avoiding.
    likelihood.find_bounds(point, not all(own.is_instant for own in likelihood.experiments))
    return likelihood, point


@dataclasses.dataclass(frozen=True)
class _SetUp:
    key: Hashable
    make: Callable[[], Likelihood] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=8)
def _kept(set_up: _SetUp) -> tuple[Likelihood, set[str]]:
    likelihood = set_up.make()
    return likelihood, likelihood.behind_counts()


def _as_key(*arguments: Any) -> Hashable:
    """Equal for equal arguments. What cannot be hashed equals nothing."""
    leaves, tree = jax.tree.flatten(arguments)
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray | jax.Array):
            leaves[i] = leaf.shape, leaf.dtype, leaf.tobytes()
        elif type(leaf).__hash__ is None:
            leaves[i] = object()
    return tree, *leaves
