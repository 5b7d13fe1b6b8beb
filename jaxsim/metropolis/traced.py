"""A user's function, traced once, as something that a cached kernel can hold."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.errors import ModelError
from jaxsim.lockstep.elementary import FUNCTIONS
from jaxsim.lockstep.unstable import Jaxpr, Literal, custom_vmap, opened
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


def _nested(closed: Jaxpr, repeats: int = 1) -> Iterator[tuple[Jaxpr, list[Any], int]]:
    """A jaxpr and those within it, with their constants and how often a scan repeats them."""
    jaxpr, constants = opened(closed)
    yield jaxpr, constants, repeats
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple | list) else [value]:
                if hasattr(inner, "eqns"):
                    yield from _nested(inner, repeats * equation.params.get("length", 1))


@dataclasses.dataclass(frozen=True)
class Traced:
    """Equal to any that computes the same. Its `given` arrays come from a launch's inputs."""

    name: str
    identity: Any
    source: Any = dataclasses.field(compare=False)  # kept, so that its id is not used again
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    constants: tuple[Any, ...] = dataclasses.field(compare=False)  # None where given
    given: tuple[Any, ...] = dataclasses.field(compare=False)  # shapes and types
    size: int = dataclasses.field(compare=False)  # operations, if written out in scalars
    widest: int = dataclasses.field(compare=False)  # the entries of its largest array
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
    digest, size, widest, primitives = hashlib.sha256(str(jaxpr).encode()), 0, 0, set()
    for inner, values, repeats in _nested(closed):
        operands = [*inner.outvars, *(var for equation in inner.eqns for var in equation.invars)]
        for value in values + [var.val for var in operands if isinstance(var, Literal)]:
            with jax.core.eval_context():
                digest.update(b"given" if is_traced(value) else np.asarray(_plain(value)).tobytes())
        for equation in inner.eqns:
            primitives.add(equation.primitive.name)
            weight = _ELEMENTARY_SIZE if equation.primitive.name in FUNCTIONS else 1
            arrays = [var.aval for var in (*equation.invars, *equation.outvars)]
            entries = max((getattr(array, "size", 1) for array in arrays), default=0)
            size, widest = size + repeats * weight * entries, max(widest, entries)
    # What a callback does is not in the jaxpr, so only the same function may share its kernel.
    opaque = any("callback" in primitive or "_hi_" in primitive for primitive in primitives)
    traced = Traced(
        name,
        (digest.digest(), _identity(source) if opaque else None),
        source,
        jaxpr,
        tuple(None if is_traced(value) else value for value in constants),
        tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in given),
        size,
        widest,
        opaque or "while" in primitives,
    )
    return traced, {f"{name}.{i}": _plain(x).reshape(1, 1, -1) for i, x in enumerate(given)}
