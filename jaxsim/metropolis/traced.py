"""A user's function, traced once, as something that a cached kernel can hold."""

import dataclasses
import hashlib
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.errors import ModelError
from jaxsim.lockstep.elementary import FUNCTIONS
from jaxsim.lockstep.unstable import Jaxpr, Literal, called_jaxpr, custom_vmap, opened
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced

_ELEMENTARY_SIZE = 20  # a logarithm or the like, in additions


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _plain(value: Value) -> Value:
    """An array of a type that a buffer can hold."""
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    if _is_key(value):
        return jax.random.key_data(value)
    return value.astype(np.int8) if value.dtype == bool else value


def _identity(function: Any) -> Any:
    try:
        return hash(function), function
    except TypeError:
        return id(function)


def _one_by_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes vmap a loop."""
    looped = custom_vmap(function)

    @looped.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> Any:
        def spread(x: Value, has_axis: bool) -> Value:
            return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

        rows = jax.tree.map(spread, list(arguments), list(batched))
        results = jax.lax.map(lambda row: looped(*row), rows)
        return results, jax.tree.map(lambda _: True, results)

    return looped


class _Summary(NamedTuple):
    digest: bytes  # the same for all jaxprs that compute the same
    size: int  # operations, if written out in scalars
    widest: int  # the entries of its largest array
    primitives: frozenset[str]


# A jitted function's jaxpr comes back in each trace, and may be huge.
_summaries: weakref.WeakKeyDictionary[Jaxpr, _Summary] = weakref.WeakKeyDictionary()


def _summary(closed: Jaxpr) -> _Summary:
    if closed in _summaries:
        return _summaries[closed]
    jaxpr, constants = opened(closed)
    numbers: dict[Any, int] = {}
    inner: list[_Summary] = []

    def content(value: Value) -> Any:
        with jax.core.eval_context():
            return (
                None
                if is_traced(value)
                else hashlib.sha256(np.asarray(_plain(value)).tobytes()).digest()
            )

    def variable(var: Any) -> Any:
        own = (
            content(var.val) if isinstance(var, Literal) else numbers.setdefault(var, len(numbers))
        )
        return own, var.aval

    def setting(value: Any) -> Any:
        if hasattr(value, "eqns"):
            inner.append(_summary(value))
            return inner[-1].digest
        return [*map(setting, value)] if isinstance(value, tuple | list) else value

    parts = [*map(content, constants), *map(variable, [*jaxpr.constvars, *jaxpr.invars])]
    size, widest, primitives = 0, 0, set[str]()
    for equation in jaxpr.eqns:
        name, variables = equation.primitive.name, [*equation.invars, *equation.outvars]
        # A call's other settings, such as its rule for derivatives, are new in each trace.
        body = None if "_hi_" in name else called_jaxpr(equation)
        parts += [name, setting(body or [*equation.params.items()]), *map(variable, variables)]
        entries = max((getattr(var.aval, "size", 1) for var in variables), default=0)
        size += entries * (_ELEMENTARY_SIZE if name in FUNCTIONS else 1)
        size += equation.params.get("length", 1) * sum(each.size for each in inner)
        widest = max([widest, entries, *(each.widest for each in inner)])
        primitives.update([name], *(each.primitives for each in inner))
        inner.clear()
    digest = hashlib.sha256(str([*parts, *map(variable, jaxpr.outvars)]).encode()).digest()
    return _summaries.setdefault(closed, _Summary(digest, size, widest, frozenset(primitives)))


@dataclasses.dataclass(frozen=True)
class Traced:
    """Equal to any that computes the same. Its `given` arrays come from a launch's inputs."""

    name: str
    identity: Any
    source: Any = dataclasses.field(compare=False)  # kept, so that its id is not used again
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    constants: tuple[Any, ...] = dataclasses.field(compare=False)  # None where given
    given: tuple[Any, ...] = dataclasses.field(compare=False)  # shapes and types
    size: int = dataclasses.field(compare=False)
    widest: int = dataclasses.field(compare=False)
    solves: bool = dataclasses.field(compare=False)  # whether it iterates, or calls out

    def bound(self, chain: lockstep.Chain, one_by_one: bool = False) -> Callable[..., list[Value]]:
        given = [self._read(chain, place) for place in range(len(self.given))]

        def evaluate(values: Any, given: list[Value]) -> list[Value]:
            rest = iter(given)
            constants = [next(rest) if value is None else value for value in self.constants]
            return jax.core.eval_jaxpr(self.jaxpr, constants, *values, *rest)

        return lambda *values: (_one_by_one(evaluate) if one_by_one else evaluate)(values, given)

    def _read(self, chain: lockstep.Chain, place: int) -> Value:
        like = self.given[place]
        shape = jax.eval_shape(_plain, like).shape
        array = chain.buffer(f"{self.name}.{place}").read_array(0, math.prod(shape)).reshape(shape)
        return jax.random.wrap_key_data(array) if _is_key(like) else array.astype(like.dtype)


def trace(
    name: str, function: Callable[..., Any], examples: tuple[Any, ...], args: Any, source: Any
) -> tuple[Traced, dict[str, Value]]:
    """`function(*examples, *args)`, and the inputs for it: `args`, and tracers it closes over."""
    leaves, tree = jax.tree.flatten(tuple(args))
    leaves = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]
    if any(isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biuf" for leaf in leaves):
        raise ModelError("args must hold numbers and arrays. Close over anything else.")

    def flat(*values: Value) -> Any:
        return function(
            *values[: len(examples)], *jax.tree.unflatten(tree, values[len(examples) :])
        )

    try:
        closed = jax.make_jaxpr(flat)(*examples, *leaves)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ModelError(
            f"The {name} cannot be traced by JAX. Write it with jax.numpy in place of numpy or "
            f"math, and jnp.where in place of if. JAX says: {str(error).splitlines()[0]}"
        ) from error
    jaxpr, constants = opened(closed)
    given = [value for value in constants if is_traced(value)] + leaves
    digest, size, widest, primitives = _summary(closed)
    # What a callback does is not in the jaxpr, so only the same function may share its kernel.
    opaque = any("callback" in primitive or "_hi_" in primitive for primitive in primitives)
    traced = Traced(
        name,
        (digest, _identity(source) if opaque else None),
        source,
        jaxpr,
        tuple(None if is_traced(value) else value for value in constants),
        tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in given),
        size,
        widest,
        opaque or "while" in primitives,
    )
    return traced, {f"{name}.{i}": _plain(x).reshape(1, 1, -1) for i, x in enumerate(given)}
