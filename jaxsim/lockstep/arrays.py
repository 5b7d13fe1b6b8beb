"""Primitives on small arrays, which the fused engine unrolls into arrays of LLVM values."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from llvmlite import ir

from jaxsim.lockstep.builder import BIT, I64, Builder, Unsupported, Value, constant
from jaxsim.lockstep.elementwise import RULES as ELEMENTWISE
from jaxsim.lockstep.elementwise import convert
from jaxsim.lockstep.unstable import Equation

Unrolled = Any  # a NumPy array of LLVM values


def unrolled(values: Sequence[Value], shape: tuple[int, ...]) -> Unrolled:
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return array.reshape(shape)


def mapped(function: Callable[..., Value], *arrays: Unrolled) -> Unrolled:
    if not any(array.ndim for array in arrays):
        return unrolled([function(*[array.item() for array in arrays])], ())
    entries = np.broadcast(*arrays)
    rows = entries if len(arrays) > 1 else ((value,) for value in arrays[0].flat)
    return unrolled([function(*row) for row in rows], entries.shape)


def constants(values: Any, dtype: Any) -> Unrolled:
    values = np.asarray(values)
    return unrolled([constant(value, dtype) for value in values.flat], values.shape)


def _boxed(value: Value | Unrolled) -> Unrolled:
    return value if isinstance(value, np.ndarray) else unrolled([value], ())


def _broadcast(x: Unrolled, shape: Any, broadcast_dimensions: Any, **_: Any) -> Unrolled:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Unrolled, start_indices: Any, limit_indices: Any, strides: Any) -> Unrolled:
    return x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]


def _pad(x: Unrolled, filler: Unrolled, padding_config: Any) -> Unrolled:
    for axis, (low, high, between) in enumerate(padding_config):
        size = x.shape[axis]
        source = np.arange(-low, size + max(size - 1, 0) * between + high) / (between + 1)
        source = np.where((source % 1 == 0) & (source >= 0) & (source < size), source, size)
        border = np.broadcast_to(filler, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, border], axis).take(source.astype(int), axis)
    return x


# These only move values about: (*operands, **params) -> an array, or a list of them.
REARRANGING: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions) if dimensions else x,
    "slice": _slice,
    "pad": _pad,
    "tile": lambda x, reps: np.tile(x, reps),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, axis: [_boxed(part) for part in np.moveaxis(x, axis, 0)],
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "iota": lambda dtype, shape, dimension, **_: constants(np.indices(shape)[dimension], dtype),
    "optimization_barrier": lambda *operands: list(operands),
}


def _along(function: Callable[[Any], Value], x: Unrolled, axes: Sequence[int]) -> Unrolled:
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    kept = x.shape[: x.ndim - len(axes)]
    return unrolled([function(x[(*index, ...)].ravel()) for index in np.ndindex(kept)], kept)


def _binary(b: Builder, name: str, dtype: np.dtype) -> Callable[[Value, Value], Value]:
    return functools.partial(ELEMENTWISE[name], b, dtype)


def _reduction(name: str, empty: int) -> Callable[..., Unrolled]:
    def rule(b: Builder, equation: Equation, x: Unrolled) -> Unrolled:
        dtype = equation.invars[0].aval.dtype
        combine = _binary(b, name, dtype)
        return _along(
            lambda row: functools.reduce(combine, row) if len(row) else constant(empty, dtype),
            x,
            equation.params["axes"],
        )

    return rule


def _accumulation(name: str) -> Callable[..., Unrolled]:
    def rule(b: Builder, equation: Equation, x: Unrolled) -> Unrolled:
        combine = _binary(b, name, equation.invars[0].aval.dtype)
        axis, order = equation.params["axis"], -1 if equation.params["reverse"] else 1
        result = np.moveaxis(x, axis, 0)[::order].copy()
        for row in range(1, len(result)):
            result[row, ...] = mapped(combine, result[row - 1, ...], result[row, ...])
        return np.moveaxis(result[::order], 0, axis)

    return rule


def _position(relation: str) -> Callable[..., Unrolled]:
    def rule(b: Builder, equation: Equation, x: Unrolled) -> Unrolled:
        kind, index_type = equation.invars[0].aval.dtype.kind, equation.params["index_dtype"]

        def first_best(row: Unrolled) -> Value:
            best, place = row[-1], constant(len(row) - 1, index_type)
            for index in reversed(range(len(row) - 1)):
                wins = b.compare(relation, row[index], best, kind)
                wins = b.apply("or_", wins, b.compare("!=", row[index], row[index], kind))
                best = b.choose(wins, row[index], best)
                place = b.choose(wins, constant(index, index_type), place)
            return place

        return _along(first_best, x, equation.params["axes"])

    return rule


def _dot(b: Builder, equation: Equation, left: Unrolled, right: Unrolled) -> Unrolled:
    contracted, batched = equation.params["dimension_numbers"]
    dtype = equation.outvars[0].aval.dtype
    sides = []
    for side, x in enumerate((left, right)):
        source = equation.invars[side].aval.dtype
        free = [axis for axis in range(x.ndim) if axis not in (*batched[side], *contracted[side])]
        groups = batched[side], free, contracted[side]
        x = mapped(functools.partial(convert, b, source, new_dtype=dtype), x)
        shape = [int(np.prod([x.shape[axis] for axis in group])) for group in groups]
        sides.append(x.transpose([axis for group in groups for axis in group]).reshape(shape))
    terms = mapped(_binary(b, "mul", dtype), sides[0][:, :, None], sides[1][:, None])
    add = _binary(b, "add", dtype)
    total = _along(lambda row: functools.reduce(add, row, constant(0, dtype)), terms, [3])
    return total.reshape(equation.outvars[0].aval.shape)


def _places(
    b: Builder, shape: Any, starts: Sequence[Value], sizes: Any
) -> tuple[list[tuple[Value, tuple[slice, ...]]], Value]:
    """Where a window may lie once clamped, each with its condition; and whether it fitted."""
    options, fits = [], BIT(1)
    for length, start, size in zip(shape, starts, sizes, strict=True):
        last = length - size
        if isinstance(start, ir.Constant):
            first = min(max(start.constant, 0), last)
            fits = fits if first == start.constant else BIT(0)
            options.append([(BIT(1), slice(first, first + size))])
            continue
        fits = b.apply("and_", fits, b.compare("<=", start, I64(last), "u"))
        clamped = ELEMENTWISE["clamp"](b, np.dtype(np.int64), I64(0), start, I64(last))
        options.append(
            [(b.compare("==", clamped, I64(at)), slice(at, at + size)) for at in range(last + 1)]
        )
    both = functools.partial(b.apply, "and_")
    return [
        (functools.reduce(both, [c for c, _ in choice], BIT(1)), tuple(s for _, s in choice))
        for choice in itertools.product(*options)
    ], fits


def _read_window(b: Builder, x: Unrolled, starts: Any, sizes: Any) -> tuple[Unrolled, Value]:
    places, fits = _places(b, x.shape, starts, sizes)
    window = x[(*places[0][1], ...)]
    for here, place in places[1:]:
        window = mapped(functools.partial(b.choose, here), x[(*place, ...)], window)
    return window, fits


def _write_window(
    b: Builder, x: Unrolled, starts: Any, update: Unrolled, combine: Any = None, drop: bool = False
) -> Unrolled:
    places, fits = _places(b, x.shape, starts, update.shape)
    result = x.copy()
    for here, place in places:
        old = result[(*place, ...)]
        new = update if combine is None else mapped(combine, old, update)
        here = b.apply("and_", here, fits) if drop else here
        old[...] = mapped(functools.partial(b.choose, here), new, old)
    return result


def _as_indices(b: Builder, variable: Any, x: Unrolled) -> Unrolled:
    def widen(value: Value) -> Value:
        if isinstance(value, ir.Constant) and isinstance(value.constant, int):
            return I64(value.constant)
        return convert(b, variable.aval.dtype, value, np.int64)

    return mapped(widen, x)


def _starts(b: Builder, equation: Equation, starts: Sequence[Unrolled]) -> list[Value]:
    return [_as_indices(b, equation.invars[-1], start).item() for start in starts]


def _dynamic_slice(b: Builder, equation: Equation, x: Unrolled, *starts: Unrolled) -> Unrolled:
    return _read_window(b, x, _starts(b, equation, starts), equation.params["slice_sizes"])[0]


def _dynamic_update(b: Builder, equation: Equation, x: Any, update: Any, *starts: Any) -> Unrolled:
    return _write_window(b, x, _starts(b, equation, starts), update)


def _window_starts(
    rank: int, indices: Unrolled, at: tuple[int, ...], targets: Any, batching: Any
) -> list[Value]:
    starts = dict(zip(targets, indices[at], strict=True))
    starts |= {axis: I64(at[source]) for axis, source in zip(*batching, strict=True)}
    return [starts.get(axis, I64(0)) for axis in range(rank)]


def _gather(b: Builder, equation: Equation, x: Unrolled, indices: Unrolled) -> Unrolled:
    params, result = equation.params, equation.outvars[0].aval
    numbers = params["dimension_numbers"]
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    indices = _as_indices(b, equation.invars[1], indices)
    gathered = np.empty(result.shape, object)
    view = np.moveaxis(gathered, numbers.offset_dims, range(-len(numbers.offset_dims), 0))
    for at in np.ndindex(indices.shape[:-1]):
        starts = _window_starts(x.ndim, indices, at, numbers.start_index_map, batching)
        window, fits = _read_window(b, x, starts, params["slice_sizes"])
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            filler = constants(params["fill_value"], result.dtype)
            window = mapped(functools.partial(b.choose, fits), window, filler)
        view[(*at, ...)] = window.reshape(view.shape[len(at) :])
    return gathered


def _scatter(name: str | None) -> Callable[..., Unrolled]:
    def rule(b: Builder, equation: Equation, x: Any, indices: Any, updates: Any) -> Unrolled:
        if name is None and equation.params["update_jaxpr"] is not None:
            raise Unsupported("the primitive 'scatter' with a function")
        numbers = equation.params["dimension_numbers"]
        batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
        indices = _as_indices(b, equation.invars[1], indices)
        window_axes = numbers.update_window_dims
        updates = np.moveaxis(updates, window_axes, range(-len(window_axes), 0))
        combine = name and _binary(b, name, equation.invars[0].aval.dtype)
        drop = equation.params["mode"] != lax.GatherScatterMode.CLIP
        for at in np.ndindex(indices.shape[:-1]):
            starts = _window_starts(
                x.ndim, indices, at, numbers.scatter_dims_to_operand_dims, batching
            )
            window = np.expand_dims(
                updates[(*at, ...)], (*numbers.inserted_window_dims, *batching[0])
            )
            x = _write_window(b, x, starts, window, combine, drop)
        return x

    return rule


# (builder, equation, *operands) -> an array
COMPUTING: dict[str, Callable[..., Unrolled]] = {
    "reduce_sum": _reduction("add", 0),
    "reduce_prod": _reduction("mul", 1),
    "reduce_max": _reduction("max", 0),
    "reduce_min": _reduction("min", 0),
    "reduce_and": _reduction("and", -1),
    "reduce_or": _reduction("or", 0),
    "cumsum": _accumulation("add"),
    "cumprod": _accumulation("mul"),
    "cummax": _accumulation("max"),
    "cummin": _accumulation("min"),
    "argmax": _position(">="),
    "argmin": _position("<="),
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter": _scatter(None),
    **{f"scatter-{name}": _scatter(name) for name in ("add", "sub", "mul", "min", "max")},
}
