"""The primitives that are a few LLVM instructions, with XLA's meaning in every corner."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from llvmlite import ir

from jaxsim.lockstep.builder import (
    I32,
    I64,
    Builder,
    Unsupported,
    Value,
    constant,
    is_vector,
    scalar_type,
)

Rule = Callable[..., Value]  # (builder, operand dtype, *operands, **params)


def _arithmetic(real: str, whole: str, logical: str = "") -> Rule:
    def rule(b: Builder, dtype: np.dtype, x: Value, y: Value, **_: Any) -> Value:
        return b.apply({"f": real, "b": logical}.get(dtype.kind, whole), x, y)

    return rule


def _comparison(relation: str) -> Rule:
    return lambda b, dtype, x, y: b.compare(relation, x, y, dtype.kind)


def _total_order(relation: str) -> Rule:
    """The order of sorting, in which -0 comes before 0 and NaN after infinity."""

    def rule(b: Builder, dtype: np.dtype, x: Value, y: Value) -> Value:
        if dtype.kind != "f":
            return b.compare(relation, x, y, dtype.kind)
        whole = np.dtype(f"i{dtype.itemsize}")

        def rank(value: Value) -> Value:
            bits = _bitcast(b, dtype, value, whole)
            flipped = b.apply("xor", bits, constant(np.iinfo(whole).max, whole))
            return b.choose(b.compare("<", bits, constant(0, whole)), flipped, bits)

        return b.compare(relation, rank(x), rank(y))

    return rule


def _intrinsic(name: str) -> Rule:
    return lambda b, dtype, *operands, **_: b.intrinsic(name, *operands)


def _extreme(relation: str) -> Rule:
    def rule(b: Builder, dtype: np.dtype, x: Value, y: Value) -> Value:
        best = b.choose(b.compare(relation, x, y, dtype.kind), x, y)
        return b.choose(b.compare("uno", x, x, "f"), x, best) if dtype.kind == "f" else best

    return rule


def _divide(b: Builder, dtype: np.dtype, x: Value, y: Value, remainder: bool = False) -> Value:
    if dtype.kind == "f":
        return b.apply("fdiv", x, y)
    by_zero = trapping = b.compare("==", y, constant(0, dtype))
    if dtype.kind == "i":
        lowest = b.compare("==", x, constant(np.iinfo(dtype).min, dtype))
        overflows = b.apply("and_", lowest, b.compare("==", y, constant(-1, dtype)))
        trapping = b.apply("or_", by_zero, overflows)
    instruction = ("s" if dtype.kind == "i" else "u") + ("rem" if remainder else "div")
    result = b.apply(instruction, x, b.choose(trapping, constant(1, dtype), y))
    return b.choose(by_zero, x if remainder else constant(-1, dtype), result)


def _shift(instruction: str) -> Rule:
    def rule(b: Builder, dtype: np.dtype, x: Value, by: Value) -> Value:
        last = constant(8 * dtype.itemsize - 1, dtype)
        within = b.compare("<=", by, last, "u")
        shifted = b.apply(instruction, x, b.choose(within, by, last))
        return shifted if instruction == "ashr" else b.choose(within, shifted, constant(0, dtype))

    return rule


def _negate(b: Builder, dtype: np.dtype, x: Value) -> Value:
    return b.fneg(x) if dtype.kind == "f" else b.apply("sub", constant(0, dtype), x)


def _absolute(b: Builder, dtype: np.dtype, x: Value) -> Value:
    return b.intrinsic("fabs", x) if dtype.kind == "f" else b.intrinsic("abs", x, flag=False)


def _sign(b: Builder, dtype: np.dtype, x: Value) -> Value:
    zero = constant(0, dtype)
    rest = b.choose(b.compare("<", x, zero, dtype.kind), constant(-1, dtype), x)
    return b.choose(b.compare(">", x, zero, dtype.kind), constant(1, dtype), rest)


def _round(b: Builder, dtype: np.dtype, x: Value, rounding_method: Any) -> Value:
    to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return b.intrinsic("roundeven" if to_even else "round", x)


def _integer_power(b: Builder, dtype: np.dtype, x: Value, y: int) -> Value:
    multiply = functools.partial(RULES["mul"], b, dtype)
    result, square, rest = None, x, abs(y)
    while rest:
        if rest & 1:
            result = square if result is None else multiply(result, square)
        rest >>= 1
        square = multiply(square, square) if rest else square
    one = constant(1, dtype)
    return one if result is None else _divide(b, dtype, one, result) if y < 0 else result


def _select(b: Builder, dtype: np.dtype, which: Value, *cases: Value) -> Value:
    if dtype.kind == "b":
        return b.choose(which, cases[-1], cases[0])
    result = cases[0]
    for index, case in enumerate(cases[1:], start=1):
        result = b.choose(b.compare(">=", which, constant(index, dtype), dtype.kind), case, result)
    return result


def _saturate(b: Builder, source: np.dtype, target: np.dtype, x: Value) -> Value:
    limits = np.iinfo(target)
    cast = b.fptosi if target.kind == "i" else b.fptoui
    result = cast(x, b.like(x, scalar_type(target)))
    for relation, bound, value in (
        ("<=", float(limits.min), limits.min),
        (">=", float(limits.max + 1), limits.max),
    ):
        beyond = b.compare(relation, x, constant(bound, source), "f")
        result = b.choose(beyond, constant(target.type(value), target), result)
    return b.choose(b.compare("uno", x, x, "f"), constant(0, target), result)


def convert(b: Builder, source: np.dtype, x: Value, new_dtype: Any, **_: Any) -> Value:
    target = np.dtype(new_dtype)
    kind = b.like(x, scalar_type(target))
    if kind == x.type:
        return x
    if target.kind == "b":
        return b.compare("!=", x, constant(0, source), source.kind)
    widens = source.kind == "b" or target.itemsize > source.itemsize
    if source.kind == "f" and target.kind == "f":
        return (b.fpext if widens else b.fptrunc)(x, kind)
    if source.kind == "f":
        return _saturate(b, source, target, x)
    if target.kind == "f" and source.kind == "b":
        return b.choose(x, constant(1, target), constant(0, target))
    if target.kind == "f":
        return (b.sitofp if source.kind == "i" else b.uitofp)(x, kind)
    return ((b.sext if source.kind == "i" else b.zext) if widens else b.trunc)(x, kind)


def _bitcast(b: Builder, source: np.dtype, x: Value, new_dtype: Any) -> Value:
    if np.dtype(new_dtype).itemsize != source.itemsize:
        raise Unsupported("the primitive 'bitcast_convert_type' between sizes")
    return b.bitcast(x, b.like(x, scalar_type(np.dtype(new_dtype))))


def _float_of_words(b: Builder, dtype: np.dtype, high: Value, low: Value) -> Value:
    high, low = b.matched(high, low)
    if not is_vector(high):
        return b.bitcast(
            b.or_(b.shl(b.zext(high, I64), I64(32)), b.zext(low, I64)), ir.DoubleType()
        )
    order = [I32(lane + half * b.lanes) for lane in range(b.lanes) for half in (0, 1)]
    woven = b.shuffle_vector(low, high, ir.Constant(ir.VectorType(I32, len(order)), order))
    return b.bitcast(woven, b.wide(ir.DoubleType()))


def _same(b: Builder, dtype: np.dtype, x: Value, **_: Any) -> Value:
    return x


# Functions of `elementary` that have a shorter form in LLVM than in JAX.
BY_NAME: dict[str, Callable[..., Value]] = {
    "multiply_add": _intrinsic("fmuladd"),
    "float_of_words": _float_of_words,
    "whole_number": lambda b, dtype, x: b.fptosi(x, b.like(x, I64)),
}
RULES: dict[str, Rule] = {
    "add": _arithmetic("fadd", "add", "or_"),
    "add_any": _arithmetic("fadd", "add", "or_"),
    "sub": _arithmetic("fsub", "sub"),
    "mul": _arithmetic("fmul", "mul", "and_"),
    "and": _arithmetic("", "and_", "and_"),
    "or": _arithmetic("", "or_", "or_"),
    "xor": _arithmetic("", "xor", "xor"),
    "not": lambda b, dtype, x: b.apply("xor", x, constant(-1, dtype)),
    "div": _divide,
    "rem": functools.partial(_divide, remainder=True),  # of integers; see `elementary` for floats
    "neg": _negate,
    "abs": _absolute,
    "sign": _sign,
    "square": functools.partial(_integer_power, y=2),
    "integer_pow": _integer_power,
    "max": _extreme(">"),
    "min": _extreme("<"),
    "clamp": lambda b, dtype, low, x, high: RULES["min"](
        b, dtype, RULES["max"](b, dtype, x, low), high
    ),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "lt_to": _total_order("<"),
    "le_to": _total_order("<="),
    "is_finite": lambda b, dtype, x: b.compare(
        "<", b.intrinsic("fabs", x), constant(np.inf, dtype), "f"
    ),
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
    "population_count": _intrinsic("ctpop"),
    "clz": lambda b, dtype, x: b.intrinsic("ctlz", x, flag=False),
    "sqrt": _intrinsic("sqrt"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round": _round,
    **BY_NAME,
    "select_n": _select,
    "convert_element_type": convert,
    "bitcast_convert_type": _bitcast,
    "stop_gradient": _same,
    "copy": _same,
}
