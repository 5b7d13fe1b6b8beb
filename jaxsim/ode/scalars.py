"""Rewrites array code as the fewest operations on scalars, for a fused kernel.

A kernel spells out every entry of every array. Here what is known beforehand is folded away first:
indices, and the zeros that fill stoichiometries and Jacobians.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep import elementary, elementwise
from jaxsim.lockstep.arrays import REARRANGING
from jaxsim.lockstep.builder import Unsupported
from jaxsim.lockstep.unstable import Equation, Jaxpr, Literal, applied, called_jaxpr, opened

Entries = Any  # a NumPy array of objects, each a `Node` or a Python number
# Past these, compiling would take longer than it saves.
_MOST_NEEDED, _MOST_NODES, _MOST_ENTRIES = 10_000, 50_000, 200_000


def _is(entry: Any, number: int) -> bool:
    return type(entry) is not Node and entry == number


class Node:
    """A scalar that is not known until the code runs."""

    __slots__ = "apply", "dtype", "graph", "operands"

    def __init__(self, graph: "Graph", apply: Any, operands: Sequence[Any], dtype: Any) -> None:
        self.graph, self.apply, self.operands, self.dtype = graph, apply, operands, dtype

    def _made(self, apply: Callable, *operands: Any) -> "Node":
        typed = [x if type(x) is Node else self.dtype.type(x) for x in operands]
        return self.graph.node(apply, apply, typed, self.dtype)

    def __add__(self, other: Any) -> Any:
        return self if _is(other, 0) else self._made(lax.add, self, other)

    def __mul__(self, other: Any) -> Any:
        if type(other) is not Node and other in (0, 1):
            return self if other else other
        return self._made(lax.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self.operands[0] if self.apply is lax.neg else self._made(lax.neg, self)

    def __sub__(self, other: Any) -> Any:
        return self if _is(other, 0) else self._made(lax.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self if other == 0 else self._made(lax.sub, other, self)

    def __truediv__(self, other: Any) -> Any:
        return self if _is(other, 1) else self._made(lax.div, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return other if other == 0 else self._made(lax.div, other, self)


class Graph:
    """The scalar operations of one function, each made once."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}

    def node(self, key: Any, apply: Any, operands: Sequence[Any], dtype: Any) -> Node:
        if (key := (key, dtype, *operands)) not in self.nodes:
            if len(self.nodes) >= _MOST_NODES:
                raise Unsupported("so many equations")
            self.nodes[key] = Node(self, apply, operands, dtype)
        return self.nodes[key]

    def _results(self, apply: Any, operands: Sequence[Any], shapes: Sequence[Any]) -> list[Entries]:
        """The entries of the arrays that `apply` lists."""

        def scalars(*values: Any) -> list[Any]:
            return [x for a in apply(*values) for x in (jnp.unstack(a.ravel()) if a.ndim else [a])]

        whole, arrays, start = self.node(scalars, scalars, operands, None), [], 0
        for shape in shapes:
            places = range(start, start := start + math.prod(shape.shape))
            nodes = [self.node(i, operator.itemgetter(i), [whole], shape.dtype) for i in places]
            arrays.append(np.array(nodes, object).reshape(shape.shape))
        return arrays

    def unknowns(self, leaves: Sequence[Any]) -> list[Entries]:
        return [self._results(lambda x=x: [x], (), [x])[0] for x in leaves]

    def computed(self, arrays: Sequence[Entries], shapes: Sequence[Any]) -> list[Any]:
        """Runs, in JAX, only the operations that these arrays need."""
        needed = {entry for array in arrays for entry in array.flat}
        for node in reversed(self.nodes.values()):
            if node in needed:
                needed.update(node.operands)
        if len(needed) > _MOST_NEEDED:
            raise Unsupported("so many equations")
        values: dict[Node, Any] = {}

        def read(entries: Any) -> list[Any]:
            return [values[x] if type(x) is Node else x for x in entries]

        for node in filter(needed.__contains__, self.nodes.values()):
            values[node] = node.apply(*read(node.operands))
        return [_stacked(read(x.flat), shape) for x, shape in zip(arrays, shapes, strict=True)]

    def evaluate(self, closed: Jaxpr, operands: Sequence[Entries]) -> list[Entries]:
        jaxpr, known = opened(closed)
        if any(isinstance(x, jax.core.Tracer) for x in known):
            raise Unsupported("a traced value that a function closes over (put it in params)")
        arrays = [*operands, *(np.asarray(x).astype(object) for x in known)]
        values = dict(zip([*jaxpr.invars, *jaxpr.constvars], arrays, strict=True))

        def read(var: Any) -> Entries:
            dtype = var.aval.dtype
            return (
                np.asarray(var.val, dtype).astype(object) if type(var) is Literal else values[var]
            )

        for equation in jaxpr.eqns:
            if any(var.aval.size > _MOST_ENTRIES for var in equation.outvars):
                raise Unsupported("so many equations")
            results = self._equation(equation, [read(var) for var in equation.invars])
            results = results if isinstance(results, list) else [results]
            for var, result in zip(equation.outvars, results, strict=True):
                values[var] = np.asarray(result, object)
        return [read(var) for var in jaxpr.outvars]

    def _equation(self, equation: Equation, operands: list[Entries]) -> Any:
        name, params = equation.primitive.name, equation.params
        # A function with derivatives of its own is kept whole, so that they are not lost.
        if not name.startswith("custom") and (body := called_jaxpr(equation)) is not None:
            return self.evaluate(body, operands)
        if name == "iota":
            return np.indices(params["shape"], params["dtype"])[params["dimension"]].astype(object)
        if name in REARRANGING:
            return REARRANGING[name](*operands, **params)
        kind = equation.outvars[0].aval.dtype.kind if equation.outvars else ""
        if name in _ARITHMETIC and kind == "f":
            return _ARITHMETIC[name](*operands)
        if name in _SPARSE and (found := _SPARSE[name](equation, *operands)) is not None:
            return found
        if name in elementwise.RULES or name in elementary.FUNCTIONS:
            entry = functools.partial(self._entry, equation, (name, str(params)))
            return np.frompyfunc(entry, len(operands), 1)(*operands)
        return self._whole(equation, operands)

    def _entry(self, equation: Equation, key: Any, *operands: Any) -> Any:
        name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
        if name == "select_n" and type(operands[0]) is not Node:
            return operands[1 + operands[0]]
        if name == "select_n" and len(set(operands[1:])) == 1:
            return operands[1]
        if name in ("convert_element_type", "copy") and equation.invars[0].aval.dtype == dtype:
            return operands[0]
        typed = _typed(operands, [var.aval for var in equation.invars])
        if name in _FOLDED and not any(type(x) is Node for x in operands):
            return dtype.type(_FOLDED[name](*typed)).item()
        return self.node(key, lambda *values: applied(equation, values), typed, dtype)

    def _whole(self, equation: Equation, operands: list[Entries]) -> list[Entries]:
        """Any other operation runs as it is, on whole arrays."""
        shapes = [var.aval for var in equation.invars]

        def apply(*scalars: Any) -> list[Any]:
            ends = np.cumsum([0, *(shape.size for shape in shapes)])
            arrays = [_stacked(scalars[ends[i] : ends[i + 1]], x) for i, x in enumerate(shapes)]
            results = applied(equation, arrays)
            return results if equation.primitive.multiple_results else [results]

        flat = [entry for array in operands for entry in array.flat]
        return self._results(apply, flat, [var.aval for var in equation.outvars])


def _typed(entries: Sequence[Any], shapes: Sequence[Any]) -> list[Any]:
    pairs = zip(entries, shapes, strict=True)
    return [x if type(x) is Node else shape.dtype.type(x) for x, shape in pairs]


def _stacked(scalars: Sequence[Any], shape: Any) -> Any:
    if not any(isinstance(x, jax.Array) for x in scalars):
        return np.array(scalars, shape.dtype).reshape(shape.shape)
    typed = [x if isinstance(x, jax.Array) else shape.dtype.type(x) for x in scalars]
    return jnp.stack(typed).reshape(shape.shape) if shape.shape else typed[0]


def _quotient(top: Any, bottom: Any) -> Any:
    if type(top) is Node or type(bottom) is Node:
        return top / bottom
    with np.errstate(all="ignore"):
        return float(np.divide(top, bottom))


def _dot(equation: Equation, left: Entries, right: Entries) -> Entries | None:
    summed, batched = equation.params["dimension_numbers"]
    same = {var.aval.dtype for var in (*equation.invars, *equation.outvars)} == {np.dtype(float)}
    return np.tensordot(left, right, summed) if same and not batched[0] else None


def _places(x: Entries, indices: Entries, shape: Any, windows: Any, dropped: Any, axes: Any) -> Any:
    """Where in `x` a gather or scatter finds each entry, if that is known and within bounds."""
    if any(type(index) is Node for index in indices.flat) or not math.prod(shape):
        return None
    grid, places = np.indices(shape), np.zeros((x.ndim, *shape), int)
    starts = indices.astype(int)[tuple(grid[d] for d in range(len(shape)) if d not in windows)]
    places[[axis for axis in range(x.ndim) if axis not in dropped]] = grid[list(windows)]
    for k, axis in enumerate(axes):
        places[axis] += starts[..., k]
    fits = all(at.min() >= 0 and at.max() < size for at, size in zip(places, x.shape, strict=True))
    return tuple(places) if fits else None


def _gather(equation: Equation, x: Entries, indices: Entries) -> Entries | None:
    numbers, shape = equation.params["dimension_numbers"], equation.outvars[0].aval.shape
    places = None if numbers.operand_batching_dims else _places(x, indices, shape, *numbers[:3])
    return places and x[places]


def _scatter(equation: Equation, x: Entries, indices: Entries, updates: Entries) -> Entries | None:
    numbers, adds = equation.params["dimension_numbers"], equation.primitive.name != "scatter"
    if numbers.operand_batching_dims or not (adds or equation.params["update_jaxpr"] is None):
        return None
    if (places := _places(x, indices, updates.shape, *numbers[:3])) is None:
        return None
    result = x.copy()
    if adds:
        np.add.at(result, places, updates)
    else:
        result[places] = updates[()]
    return result


def _window(equation: Equation, x: Entries, *starts: Entries) -> Entries | None:
    indices, every = np.array([start.item() for start in starts], object), range(x.ndim)
    places = _places(x, indices, equation.params["slice_sizes"], every, (), every)
    return places and x[places]


_ARITHMETIC: dict[str, Callable] = {
    **dict.fromkeys(("add", "add_any"), np.add),
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "div": np.frompyfunc(_quotient, 2, 1),
}
# These give None where they cannot help.
_SPARSE: dict[str, Callable] = {
    "dot_general": _dot,
    "reduce_sum": lambda equation, x: x.sum(equation.params["axes"]),
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "dynamic_slice": _window,
}
_FOLDED: dict[str, Callable] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne", "abs"]
    },
    **dict.fromkeys(("convert_element_type", "stop_gradient"), lambda x: x),
    "and": operator.and_,
    "or": operator.or_,
    "max": np.maximum,
    "min": np.minimum,
    "is_finite": np.isfinite,
}


def entries_of(function: Callable, *arguments: Any) -> tuple[Graph, list[Entries], Any]:
    """A graph of a JAX function, the entries of its results, and their shapes as a pytree."""
    graph, (jaxpr, shapes) = Graph(), jax.make_jaxpr(function, return_shape=True)(*arguments)
    return graph, graph.evaluate(jaxpr, graph.unknowns(jax.tree.leaves(arguments))), shapes


def simplified(function: Callable) -> Callable:
    """The same function of pytrees of arrays. A product with a constant 0 is 0, even with NaN."""

    @jax.jit
    def run(*arguments: Any) -> Any:
        graph, results, shapes = entries_of(function, *arguments)
        leaves, tree = jax.tree.flatten(shapes)
        return jax.tree.unflatten(tree, graph.computed(results, leaves))

    return run
