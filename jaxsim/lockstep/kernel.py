"""The fused kernel: a lane's jaxpr as an LLVM function, and how it reaches memory."""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from jaxsim.lockstep.builder import (
    I32,
    I64,
    POINTER,
    Builder,
    Value,
    constant,
    is_vector,
    scalar_type,
)
from jaxsim.lockstep.elementwise import convert
from jaxsim.lockstep.lowering import Lowering
from jaxsim.lockstep.program import Task
from jaxsim.lockstep.recording import PRIMITIVES, trace
from jaxsim.lockstep.unstable import Equation


def _stored(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int32) if dtype.kind == "b" else dtype


def argument_names(task: Task) -> list[str]:
    return ["sizes", "registers", *task.buffers]


class Kernel:
    """An LLVM module with `kernel(*buffers)` for a GPU thread, or `kernel(*buffers, worker)`.

    A worker's registers and scratch are contiguous, with lanes along the last axis. On a CPU each
    worker has its own copy of a sum; on a GPU all add to one, atomically.
    """

    def __init__(self, task: Task, lanes: int, gpu: bool) -> None:
        self.task, self.lanes, self.gpu, self.module = task, lanes, gpu, ir.Module()
        names = argument_names(task)
        signature = ir.FunctionType(ir.VoidType(), [POINTER] * len(names) + [I64] * (not gpu))
        function = ir.Function(self.module, signature, "kernel")
        self.b = b = Builder(function, lanes, gpu)
        self.pointers = dict(zip(names, function.args, strict=False))
        for pointer in self.pointers.values():
            pointer.add_attribute("noalias")
        function.attributes.add("nounwind")
        if not gpu:
            function.attributes.alignstack = 64  # or spilled vectors straddle cache lines
        self.worker = self._gpu_thread(function) if gpu else function.args[-1]
        self.history: list[Value] = []  # on the stack, for each number that `run_ahead` notes
        rules = {f"lane_{name}": getattr(self, f"_{name}") for name in PRIMITIVES}
        self.lowering = Lowering(b, rules)

        jaxpr, dtypes = trace(task, lanes)
        self.slots = len(dtypes)
        first_cell = b.mul(self.worker, I64(self.slots * lanes))
        homes = [
            b.address(self.pointers["registers"], b.add(first_cell, I64(slot * lanes)), I64)
            for slot in range(self.slots)
        ]
        # Lanes share their registers with scalar code through memory. A lone lane has no such
        # need, and works on copies that LLVM keeps in real registers.
        kinds = [scalar_type(_stored(dtype)) for dtype in dtypes]
        self.rows = [b.stack_slot(kind) for kind in kinds] if lanes == 1 else homes
        copies = list(zip(kinds, homes, self.rows, strict=True)) if lanes == 1 else []
        for kind, home, row in copies:
            b.store(b.load(home, typ=kind), row)
        self.lowering.emit(jaxpr, [])
        for kind, home, row in copies:
            b.store(b.load(row, typ=kind), home)
        b.ret_void()

    def _gpu_thread(self, function: ir.Function) -> Value:
        self.module.triple = "nvptx64-nvidia-cuda"
        function.calling_convention = "ptx_kernel"
        block, size, thread = (
            self.b.zext(self.b.call_named(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32, []), I64)
            for name in ("ctaid", "ntid", "tid")
        )
        return self.b.add(self.b.mul(block, size), thread)

    def _cell(self, row: Value, dtype: np.dtype) -> Value:
        """Where a row of lanes has the entry of the lane that scalar code runs for, or starts."""
        return self.b.address(row, self.b.lane, scalar_type(_stored(dtype)))

    def _loaded(self, equation: Equation, row: Callable[[int, np.dtype], Value]) -> list[Value]:
        """An equation's results, each from `row(place, dtype)`."""

        def load(place: int, dtype: np.dtype) -> Value:
            kind = self.b.wide(scalar_type(_stored(dtype)))
            value = self.b.load(self._cell(row(place, dtype), dtype), typ=kind, align=4)
            return convert(self.b, _stored(dtype), value, dtype)

        return [
            load(place, var.aval.dtype) if var in self.lowering.live else None
            for place, var in enumerate(equation.outvars)
        ]

    def _storable(self, value: Value, dtype: np.dtype) -> Value:
        return self.b.spread(convert(self.b, dtype, value, _stored(dtype)))

    def _store(self, address: Value, value: Value, dtype: np.dtype) -> None:
        """Stores a scalar, or the running lanes of a vector."""
        if is_vector(value):
            old = self.b.load(address, typ=value.type, align=dtype.itemsize)
            value = self.b.choose(self.lowering.mask, value, old)
        self.b.store(value, address, align=dtype.itemsize)

    def _recall(self, equation: Equation, token: Value) -> list[Value]:
        return self._loaded(equation, lambda slot, _: self.rows[slot])

    def _keep(self, equation: Equation, token: Value, *values: Value) -> list[Value]:
        dtypes = [var.aval.dtype for var in equation.invars[1:]]
        for slot, dtype, value in zip(equation.params["slots"], dtypes, values, strict=True):
            address = self._cell(self.rows[slot], dtype)
            self._store(address, self._storable(value, dtype), _stored(dtype))
        return [token]

    def _past(self, step: Value, place: int, dtype: np.dtype) -> Value:
        first = self.b.mul(step, I64(self.lanes))
        return self.b.address(self.history[place], first, scalar_type(_stored(dtype)))

    def _note(self, equation: Equation, token: Value, step: Value, *values: Value) -> list[Value]:
        dtypes = [var.aval.dtype for var in equation.invars[2:]]
        for dtype in dtypes[len(self.history) :]:
            kind = ir.ArrayType(scalar_type(_stored(dtype)), equation.params["rows"] * self.lanes)
            self.history.append(self.b.stack_slot(kind, align=64))
        for place, (dtype, value) in enumerate(zip(dtypes, values, strict=True)):
            self.b.store(self._storable(value, dtype), self._past(step, place, dtype), align=4)
        return [token]

    def _noted(self, equation: Equation, token: Value, step: Value) -> list[Value]:
        return self._loaded(equation, functools.partial(self._past, step))

    def _entry(self, name: str, index: Value) -> Value:
        """The address of an entry, for the lane that scalar code runs for or else the first."""
        b, (kind, dtype) = self.b, self.task.buffers[name]
        if kind == "scratch":
            # The lane's first entry has an address of its own, which loops need not work out again.
            first = b.mul(self.worker, I64(self.task.program.scratch[name][0] * self.lanes))
            own = b.address(self.pointers[name], b.add(first, b.lane), scalar_type(dtype))
            return b.address(own, b.mul(index, I64(self.lanes)), scalar_type(dtype))
        if kind == "sum" and not self.gpu:
            length = b.mul(self._size_of("jobs"), self._size_of(f"{name}.width"))
            index = b.add(b.mul(self.worker, length), index)
        return b.address(self.pointers[name], index, scalar_type(dtype))

    def _size_of(self, name: str) -> Value:
        """Loaded at each use: if held, the sizes would take a third of a GPU thread's registers."""
        if name == "burst":
            # A GPU thread that stalls waits for the rest of its warp, so its bursts are short.
            return I32(16 if self.gpu else 256)
        return self.b.load_at(self.pointers["sizes"], I64(self.task.size_names.index(name)), I64)

    def _size(self, equation: Equation) -> list[Value]:
        return [self._size_of(equation.params["name"])]

    def _read(self, equation: Equation, token: Value, index: Value) -> list[Value]:
        b, name, dtypes = self.b, equation.params["name"], equation.params["results"]

        def access(index: Value) -> list[Value]:
            kind = scalar_type(dtypes[0])
            kind = b.wide(kind) if equation.params["own"] else kind
            addresses = [self._entry(name, b.add(index, I64(n))) for n in range(len(dtypes))]
            return [b.load(address, typ=kind, align=dtypes[0].itemsize) for address in addresses]

        if not is_vector(index):
            return access(index)
        if len(dtypes) == 1 and 0 < self._length(name) * b.lanes < 2**31:
            return [self._gathered(name, index, dtypes[0])]
        return b.each_lane(self.lowering.mask, [index], [constant(0, d) for d in dtypes], access)

    def _length(self, name: str) -> int:
        """Of a table or of one lane's scratch. Other lengths are not known, and given as 0."""
        program = self.task.program
        if name in program.scratch:
            return program.scratch[name][0]
        return program.tables[name].size if name in program.tables else 0

    def _gathered(self, name: str, index: Value, dtype: np.dtype) -> Value:
        """One entry for each lane, without a loop. Idle lanes read the first."""
        b, first, is_own = self.b, self._entry(name, I64(0)), name in self.task.program.scratch
        rows = b.choose(self.lowering.mask, b.trunc(index, b.wide(I32)), I32(0))
        offsets = b.spill(b.apply("mul", rows, I32(b.lanes if is_own else 1)), 0)
        result = b.spread(constant(0, dtype))
        for lane in range(b.lanes):
            place = b.add(b.zext(b.load_at(offsets, I64(lane), I32), I64), I64(lane * is_own))
            entry = b.load_at(first, place, scalar_type(dtype))
            result = b.insert_element(result, entry, I32(lane))
        return result

    def _write(self, equation: Equation, token: Value, *operands: Value) -> list[Value]:
        b, name = self.b, equation.params["name"]
        kind, target = self.task.buffers[name]
        addition = "fadd" if target.kind == "f" else "add"

        def access(index: Value, stride: Value, *values: Value) -> list[Value]:
            for var, value in zip(equation.invars[3:], values, strict=True):
                address = self._entry(name, index)
                value = b.spread(convert(b, var.aval.dtype, value, target))
                index = b.add(index, stride)
                if equation.params["add"] and self.gpu and kind == "sum":
                    b.atomic_rmw(addition, address, value, "monotonic")
                    continue
                if equation.params["add"]:
                    old = b.load(address, typ=value.type, align=target.itemsize)
                    value = b.apply(addition, old, value)
                self._store(address, value, target)
            return []

        if kind == "scratch" and not any(map(is_vector, operands[:2])):
            access(*operands)  # the lanes' entries lie side by side
        else:
            b.each_lane(self.lowering.mask, operands, [], access)
        return [token]

    def _take(self, equation: Equation, token: Value, amount: Value) -> list[Value]:
        def access(amount: Value) -> list[Value]:
            return [self.b.atomic_rmw("add", self.pointers["counter"], amount, "monotonic")]

        return [token, *self.b.each_lane(self.lowering.mask, [amount], [I64(0)], access)]

    def _count(self, equation: Equation, token: Value, condition: Value) -> list[Value]:
        b = self.b
        bits = b.bits(b.apply("and_", self.lowering.mask, condition))
        return [b.intrinsic("ctpop", bits if b.lanes == 32 else b.zext(bits, I32))]
