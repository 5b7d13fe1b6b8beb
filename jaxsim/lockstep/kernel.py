"""The fused kernel: a lane's code, traced once, with its memory accesses lowered to LLVM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from llvmlite import ir

from jaxsim.lockstep.arrays import unrolled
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
from jaxsim.lockstep.builder import Unsupported
from jaxsim.lockstep.elementwise import convert
from jaxsim.lockstep.lane import Lanes, Scalar, State
from jaxsim.lockstep.lowering import Lowering
from jaxsim.lockstep.program import Task
from jaxsim.lockstep.unstable import Equation, Jaxpr, Primitive, opened

_LONGEST_ARRAY = 1024
_TOKEN = np.dtype(np.int8)


def _primitive(name: str) -> Callable[..., list[Scalar]]:
    primitive = Primitive(f"lane_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda *_, results, **__: [jax.core.ShapedArray((), dtype) for dtype in results]
    )
    return primitive.bind


_OWN_PRIMITIVES = "size", "read", "write", "take", "count", "rare"
_size, _read, _write, _take, _count, _rare = map(_primitive, _OWN_PRIMITIVES)


class _RecordingLanes(Lanes):
    """Leaves each access in the jaxpr as a primitive, and masks to the compiler."""

    def __init__(self, task: Task) -> None:
        self.task, self.memory = task, _TOKEN.type(0)

    @property
    def burst(self) -> Scalar:  # type: ignore[override]
        return _size(name="burst", results=(np.dtype(np.int32),))[0]

    def size(self, name: str) -> Scalar:
        return _size(name=name, results=(np.dtype(np.int64),))[0]

    def read(self, name: str, index: Scalar, count: int) -> list[Scalar]:
        kind, dtype = self.task.buffers[name]
        return _read(self.memory, index, name=name, own=kind == "scratch", results=(dtype,) * count)

    def read_array(self, name: str, index: Scalar, count: int) -> jax.Array:
        if count > _LONGEST_ARRAY:
            raise Unsupported(f"an array of {count:,} numbers (its limit is {_LONGEST_ARRAY:,})")
        return jnp.stack(self.read(name, index, count))

    def write(
        self, name: str, index: Scalar, stride: Scalar, values: Sequence[Scalar], add: bool
    ) -> None:
        (self.memory,) = _write(
            self.memory, index, stride, *values, name=name, add=add, results=(_TOKEN,)
        )

    def take(self, amount: Scalar) -> Scalar:
        self.memory, ticket = _take(self.memory, amount, results=(_TOKEN, np.dtype(np.int64)))
        return ticket

    def count(self, condition: Scalar) -> Scalar:
        return _count(self.memory, condition, results=(np.dtype(np.int32),))[0]

    def when(
        self, condition: Scalar, body: Callable[[State], State], state: State, rare: bool
    ) -> State:
        def marked(carry: Any) -> Any:
            if rare:
                _rare(results=(_TOKEN,))
            return self.threaded(body)(carry)

        state, self.memory = lax.cond(condition, marked, lambda same: same, (state, self.memory))
        return state


@functools.lru_cache(maxsize=16)
def trace(task: Task) -> Jaxpr:
    """A jaxpr from a lane's registers to their new values and a token."""
    lanes = _RecordingLanes(task)

    def run(registers: Any) -> Any:
        return task.run_lane(registers), jnp.asarray(lanes.memory)

    with lanes.in_force():
        return jax.make_jaxpr(run)(task.blank_registers(lanes))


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
        self.b = b = Builder(function, lanes)
        self.pointers = dict(zip(names, function.args, strict=False))
        for pointer in self.pointers.values():
            pointer.add_attribute("noalias")
        self.worker = self._gpu_thread(function) if gpu else function.args[-1]
        self.sizes = {
            name: b.load_at(self.pointers["sizes"], I64(place), I64)
            for place, name in enumerate(task.size_names)
        }
        # A GPU thread that stalls waits for the rest of its warp, so its bursts are short.
        self.sizes["burst"] = I32(16 if gpu else 256)
        rules = {f"lane_{name}": getattr(self, f"_{name}") for name in _OWN_PRIMITIVES[:-1]}
        self.lowering = Lowering(b, rules)

        jaxpr = trace(task)
        registers = [var.aval for var in opened(jaxpr)[0].invars]
        self.slots = sum(aval.size for aval in registers)
        cells = iter(range(self.slots))
        loaded = [
            unrolled([self._restore(next(cells), a.dtype) for _ in range(a.size)], a.shape)
            for a in registers
        ]
        cells = iter(range(self.slots))
        for aval, result in zip(registers, self.lowering.emit(jaxpr, loaded), strict=False):
            for value in result.flat:
                self._keep(next(cells), aval.dtype, value)
        b.ret_void()

    def _gpu_thread(self, function: ir.Function) -> Value:
        self.module.triple = "nvptx64-nvidia-cuda"
        function.calling_convention = "ptx_kernel"
        block, size, thread = (
            self.b.zext(self.b.call_named(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32, []), I64)
            for name in ("ctaid", "ntid", "tid")
        )
        return self.b.add(self.b.mul(block, size), thread)

    def _cell(self, slot: int, dtype: np.dtype) -> tuple[Value, np.dtype]:
        """Where a register is kept between launches, and as what 8-byte type."""
        row = self.b.add(self.b.mul(self.worker, I64(self.slots)), I64(slot))
        address = self.b.address(
            self.pointers["registers"], self.b.mul(row, I64(self.b.lanes)), I64
        )
        return address, np.dtype(np.float64 if dtype.kind == "f" else np.int64)

    def _restore(self, slot: int, dtype: np.dtype) -> Value:
        address, stored = self._cell(slot, dtype)
        value = self.b.load(address, typ=self.b.wide(scalar_type(stored)), align=8)
        return convert(self.b, stored, value, dtype)

    def _keep(self, slot: int, dtype: np.dtype, value: Value) -> None:
        address, stored = self._cell(slot, dtype)
        self.b.store(convert(self.b, dtype, self.b.spread(value), stored), address, align=8)

    def _entry(self, name: str, index: Value) -> Value:
        """The address of an entry, for the lane that scalar code runs for or else the first."""
        b, (kind, dtype) = self.b, self.task.buffers[name]
        if kind == "scratch":
            row = b.add(b.mul(self.worker, I64(self.task.program.scratch[name][0])), index)
            index = b.add(b.mul(row, I64(self.lanes)), b.lane)
        elif kind == "sum" and not self.gpu:
            length = b.mul(self.sizes["jobs"], self.sizes[f"{name}.width"])
            index = b.add(b.mul(self.worker, length), index)
        return b.address(self.pointers[name], index, scalar_type(dtype))

    def _size(self, equation: Equation) -> list[Value]:
        return [self.sizes[equation.params["name"]]]

    def _read(self, equation: Equation, token: Value, index: Value) -> list[Value]:
        b, name, dtypes = self.b, equation.params["name"], equation.params["results"]

        def access(index: Value) -> list[Value]:
            kind = scalar_type(dtypes[0])
            kind = b.wide(kind) if equation.params["own"] else kind
            addresses = [self._entry(name, b.add(index, I64(n))) for n in range(len(dtypes))]
            return [b.load(address, typ=kind, align=dtypes[0].itemsize) for address in addresses]

        if not is_vector(index):
            return access(index)
        return b.each_lane(self.lowering.mask, [index], [constant(0, d) for d in dtypes], access)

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
                old = b.load(address, typ=value.type, align=target.itemsize)
                value = b.apply(addition, old, value) if equation.params["add"] else value
                if is_vector(value):
                    value = b.choose(self.lowering.mask, value, old)
                b.store(value, address, align=target.itemsize)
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
