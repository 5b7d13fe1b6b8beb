"""Stand-ins for numbers and arrays, which write LLVM for what is done with them: see `native`."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from jaxsim.lockstep.builder import I64, POINTER, Builder, constant, element, scalar_type
from jaxsim.lockstep.llvm_code import host_machine, loaded, parsed
from jaxsim.master.native import LANES


def _operator(on_ints: str, on_floats: str) -> Callable[["Number", Any], "Number"]:
    def apply(self: "Number", other: Any) -> "Number":
        instruction = on_ints if self.value.type == I64 else on_floats
        return Number(self.code, self.code.apply(instruction, self.value, _value(other)))

    return apply


class Number:
    """An int64, a float64, a vector of float64 or the result of a comparison."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.value = code, value

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv", "")

    def __neg__(self) -> "Number":
        return Number(self.code, self.code.fneg(self.value))

    def __rtruediv__(self, other: float) -> "Number":
        return Number(self.code, self.code.fdiv(_value(other), self.value))

    def __lt__(self, other: Any) -> "Number":
        kind = "i" if element(self.value) == I64 else "f"
        return Number(self.code, self.code.compare("<", self.value, _value(other), kind))

    def __gt__(self, other: Any) -> "Number":
        return Number(self.code, _value(other)) < self

    def plus_product(self, a: "Number", b: "Number") -> "Number":
        return Number(self.code, self.code.intrinsic("fmuladd", a.value, b.value, self.value))

    def at_most(self, other: "Number") -> "Number":
        return (self < other).choose(self, other)

    def choose(self, chosen: Any, otherwise: Any) -> "Number":
        return Number(self.code, self.code.choose(self.value, _value(chosen), _value(otherwise)))


def _value(number: Number | float) -> Any:
    if isinstance(number, Number):
        return number.value
    return constant(number, np.int64 if isinstance(number, int) else np.float64)


class Array:
    """A flat array. No index is checked."""

    def __init__(self, code: "Code", pointer: Any, kind: Any, lanes: int = 1) -> None:
        self.code, self.pointer, self.kind = code, pointer, kind
        self.item = kind if lanes == 1 else ir.VectorType(kind, lanes)

    def after(self, offset: Any) -> "Array":
        """As `array[offset:]`."""
        return Array(
            self.code, self.code.address(self.pointer, _value(offset), self.kind), self.kind
        )

    @property
    def vectors(self) -> "Array":
        """A view whose item `i` is `array[i : i + LANES]`."""
        return Array(self.code, self.pointer, self.kind, LANES)

    def __getitem__(self, index: Any) -> Number:
        return Number(self.code, self.code.load(self.after(index).pointer, align=8, typ=self.item))

    def __setitem__(self, index: Any, number: Any) -> None:
        value = _value(number) if self.item is self.kind else self.code.spread(_value(number))
        self.code.store(value, self.after(index).pointer, align=8)


class Code(Builder):
    """The function that is being written."""

    def range(self, start: Any, stop: Any, step: int = 1) -> Iterator[Number]:
        entry = self.block
        head, inside, after = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        index = Number(self, self.phi(I64))
        self.cbranch((index < stop if step > 0 else index > stop).value, inside, after)
        self.position_at_end(inside)
        yield index
        index.value.add_incoming(_value(start), entry)
        index.value.add_incoming((index + step).value, self.block)
        self.branch(head)
        self.position_at_end(after)

    def only_if(self, condition: Number) -> Any:
        return self.if_then(condition.value)

    def variable(self, first: Any) -> Array:
        """A float that a loop can change, as `variable[0]`."""
        cell = Array(self, self.stack_slot(ir.DoubleType()), ir.DoubleType())
        cell[0] = first
        return cell


def compile_for(write: Callable[..., None], arguments: tuple) -> Callable[..., None]:
    """A function of the ints in such arguments, and of the addresses of the arrays."""
    leaves, tree = jax.tree.flatten(arguments)
    types = [getattr(leaf, "dtype", int) for leaf in leaves]
    machine = host_machine(1)
    signature = ir.FunctionType(ir.VoidType(), [I64 if own is int else POINTER for own in types])
    function = ir.Function(ir.Module(), signature, "kernel")
    code = Code(function, LANES, gpu=False)
    stand_ins = [
        Number(code, given) if own is int else Array(code, given, scalar_type(own))
        for given, own in zip(function.args, types, strict=True)
    ]
    write(code, *jax.tree.unflatten(tree, stand_ins))
    code.ret_void()
    module = parsed(function.module, machine)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # puts variables in registers. More passes would only take longer
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return loaded(
        module, machine, [ctypes.c_int64 if own is int else ctypes.c_void_p for own in types]
    )
