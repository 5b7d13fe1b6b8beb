"""LLVM values that are either uniform (a scalar) or have one entry a lane (a vector)."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

Value = Any  # an llvmlite value
POINTER = ir.PointerType()
BIT, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)


class Unsupported(Exception):
    """The fused engine cannot compile something; the message names it."""


class _Spelled(ir.Constant):
    """A constant in LLVM's own words."""

    def __init__(self, kind: Any, text: str) -> None:
        self.type, self.constant = kind, text

    def _get_reference(self) -> str:
        return self.constant


def scalar_type(dtype: Any) -> Any:
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf" or dtype == np.float16:
        raise Unsupported(f"the type {dtype}")
    if dtype.kind == "f":
        return ir.DoubleType() if dtype.itemsize == 8 else ir.FloatType()
    return BIT if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


def is_vector(value: Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def element(value: Value) -> Any:
    return value.type.element if is_vector(value) else value.type


def constant(value: Any, dtype: Any) -> Value:
    kind = scalar_type(np.dtype(dtype))
    number = np.asarray(value).astype(dtype).item()
    if isinstance(number, float):  # llvmlite's own formatting loses the sign of zero
        return _Spelled(kind, f"0x{struct.pack('>d', number).hex()}")
    return ir.Constant(kind, int(number))


class Builder(ir.IRBuilder):
    def __init__(self, function: ir.Function, lanes: int, gpu: bool) -> None:
        super().__init__(function.append_basic_block())
        self._branchless = lanes == 1 and not gpu
        self.lanes = lanes
        self.lane = I64(0)  # which lane scalar code is running for
        self._stack: dict[tuple[str, int], Value] = {}

    def wide(self, kind: Any) -> Any:
        return ir.VectorType(kind, self.lanes) if self.lanes > 1 else kind

    def like(self, value: Value, kind: Any) -> Any:
        """`kind`, as wide as `value` is."""
        return self.wide(kind) if is_vector(value) else kind

    def spread(self, value: Value) -> Value:
        """The value in every lane."""
        if self.lanes == 1 or is_vector(value):
            return value
        if isinstance(value, ir.Constant):
            return _Spelled(self.wide(value.type), f"splat ({value})")
        nothing = _Spelled(self.wide(value.type), "poison")
        first = self.insert_element(nothing, value, I32(0))
        return self.shuffle_vector(first, nothing, ir.Constant(self.wide(I32), None))

    def matched(self, *values: Value) -> list[Value]:
        return [self.spread(v) for v in values] if any(map(is_vector, values)) else list(values)

    def apply(self, instruction: str, *operands: Value) -> Value:
        return getattr(self, instruction)(*self.matched(*operands))

    def choose(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        if chosen is otherwise:
            return chosen
        if isinstance(condition, ir.Constant) and not is_vector(condition):
            return chosen if condition.constant else otherwise
        if self._branchless and isinstance(chosen.type, ir.FloatType | ir.DoubleType):
            return self._blend(condition, chosen, otherwise)
        choice = self.apply("select", condition, chosen, otherwise)
        if self._branchless:
            choice.set_metadata("unpredictable", self.module.add_metadata([]))
        return choice

    def _blend(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        """A choice between two floats that stays one. x86 would branch, on a random condition."""
        if isinstance(condition, ir.FCMPInstr) and condition.operands[0] is chosen:
            return self.select(condition, chosen, otherwise)  # a minimum or maximum
        whole = I32 if isinstance(chosen.type, ir.FloatType) else I64
        hidden = ir.InlineAsm(ir.FunctionType(whole, [whole]), "", "=r,0")
        mask = self.call(hidden, [self.sext(condition, whole)], attrs=("readnone", "nounwind"))
        a, b = self.bitcast(chosen, whole), self.bitcast(otherwise, whole)
        return self.bitcast(self.xor(b, self.and_(mask, self.xor(a, b))), chosen.type)

    def compare(self, relation: str, a: Value, b: Value, kind: str = "i") -> Value:
        """Compares as NumPy does values of a `dtype.kind`."""
        if kind == "f":
            method = self.fcmp_unordered if relation in ("!=", "uno") else self.fcmp_ordered
        else:
            method = self.icmp_signed if kind == "i" else self.icmp_unsigned
        return method(relation, *self.matched(a, b))

    def intrinsic(self, name: str, *operands: Value, flag: bool | None = None) -> Value:
        """Calls `llvm.name`, whose operands and result share one type."""
        arguments = self.matched(*operands)
        kind = arguments[0].type
        suffix = f"v{kind.count}" if is_vector(arguments[0]) else ""
        suffix += element(arguments[0]).intrinsic_name
        arguments += [] if flag is None else [BIT(flag)]
        return self.call_named(f"llvm.{name}.{suffix}", kind, arguments)

    def call_named(self, name: str, result: Any, arguments: Sequence[Value]) -> Value:
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.call(self.module.globals[name], arguments)

    def bits(self, mask: Value) -> Value:
        """A mask as an integer with one bit a lane."""
        return self.bitcast(self.spread(mask), ir.IntType(self.lanes))

    def anywhere(self, mask: Value) -> Value:
        if not is_vector(mask):
            return mask
        return self.icmp_unsigned("!=", self.bits(mask), ir.IntType(self.lanes)(0))

    def merge(self, arrivals: Sequence[tuple[Any, Sequence[Value]]]) -> list[Value]:
        """One value for each column of values that arrive from several blocks."""
        merged = []
        for column in zip(*(values for _, values in arrivals), strict=True):
            if all(value is column[0] for value in column):
                merged.append(column[0])
                continue
            phi = self.phi(column[0].type)
            for value, (block, _) in zip(column, arrivals, strict=True):
                phi.add_incoming(value, block)
            merged.append(phi)
        return merged

    def repeat(
        self,
        initial: Sequence[Value],
        going: Callable[[list[Value]], Value],
        body: Callable[[list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """A while loop. `going` returns a uniform bit."""
        entry = self.block
        head, inside, after = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        carry = [self.phi(value.type) for value in initial]
        self.cbranch(going(carry), inside, after)
        self.position_at_end(inside)
        updated = [
            self.spread(new) if is_vector(old) else new
            for new, old in zip(body(carry), carry, strict=True)
        ]
        for phi, first, following in zip(carry, initial, updated, strict=True):
            phi.add_incoming(first, entry)
            phi.add_incoming(following, self.block)
        self.branch(head)
        self.position_at_end(after)
        return carry

    def address(self, base: Value, index: Value, kind: Any) -> Value:
        return self.gep(base, [index], source_etype=kind)

    def load_at(self, base: Value, index: Value, kind: Any) -> Value:
        return self.load(self.address(base, index, kind), typ=kind)

    def stack_slot(self, kind: Any, align: int | None = None) -> Value:
        here = self.block
        self.position_at_start(self.function.entry_basic_block)
        slot = self.alloca(kind)
        slot.type, slot.align = POINTER, align
        self.position_at_end(here)
        return slot

    def spill(self, value: Value, number: int) -> Value:
        """Puts a vector in a stack slot, of which all spills share a few."""
        if element(value) == BIT:  # packed, so it could not be read back a lane at a time
            value = self.zext(value, self.wide(I32))
        key = str(value.type), number
        if key not in self._stack:
            self._stack[key] = self.stack_slot(value.type)
        self.store(value, self._stack[key])
        return self._stack[key]

    def each_lane(
        self,
        running: Value,
        operands: Sequence[Value],
        defaults: Sequence[Value],
        body: Callable[..., Sequence[Value]],
    ) -> list[Value]:
        """Runs `body(*operands)` as scalar code for each running lane. Others get `defaults`."""
        if self.lanes == 1:
            return list(body(*operands))
        defaults = [self.spread(value) for value in defaults]
        mask = self.zext(self.bits(running), I64)
        before, inside, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.cbranch(self.compare("!=", mask, I64(0)), inside, after)
        self.position_at_end(inside)
        results = [self.spill(value, number) for number, value in enumerate(defaults)]
        slots = {id(value): slot for value, slot in zip(defaults, results, strict=True)}
        for number, value in enumerate(operands, start=len(defaults)):
            if is_vector(value) and id(value) not in slots:
                slots[id(value)] = self.spill(value, number)

        def own(value: Value) -> Value:
            if not is_vector(value):
                return value
            loaded = self.load_at(slots[id(value)], self.lane, _stored(value))
            return self.trunc(loaded, BIT) if element(value) == BIT else loaded

        def one_lane(carry: list[Value]) -> list[Value]:
            lanes, self.lanes = self.lanes, 1
            self.lane = self.intrinsic("cttz", carry[0], flag=True)
            for slot, value in zip(results, body(*map(own, operands)), strict=True):
                value = self.zext(value, I32) if value.type == BIT else value
                self.store(value, self.address(slot, self.lane, value.type))
            self.lanes, self.lane = lanes, I64(0)
            return [self.and_(carry[0], self.sub(carry[0], I64(1)))]

        self.repeat([mask], lambda carry: self.compare("!=", carry[0], I64(0)), one_lane)
        loaded = [
            self.load(slot, typ=self.wide(_stored(value)))
            for slot, value in zip(results, defaults, strict=True)
        ]
        loaded = [
            self.compare("!=", new, I32(0)) if element(old) == BIT else new
            for new, old in zip(loaded, defaults, strict=True)
        ]
        arrived = self.block
        self.branch(after)
        self.position_at_end(after)
        return self.merge([(before, defaults), (arrived, loaded)])


def _stored(value: Value) -> Any:
    return I32 if element(value) == BIT else element(value)
