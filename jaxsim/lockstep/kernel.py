"""The fused kernel: a lane's code, traced once, with its memory accesses lowered to LLVM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from llvmlite import ir

from jaxsim.lockstep.builder import (
    I32,
    I64,
    POINTER,
    Builder,
    Unsupported,
    Value,
    constant,
    is_vector,
    scalar_type,
)
from jaxsim.lockstep.elementwise import convert
from jaxsim.lockstep.lane import Lanes, Scalar, State
from jaxsim.lockstep.lowering import Lowering
from jaxsim.lockstep.program import Task
from jaxsim.lockstep.unstable import Equation, Jaxpr, Primitive

_LONGEST_ARRAY = 1024
_TOKEN = np.dtype(np.int8)


def _primitive(name: str) -> Callable[..., list[Scalar]]:
    primitive = Primitive(f"lane_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda *_, results, **__: [jax.core.ShapedArray((), dtype) for dtype in results]
    )
    return primitive.bind


_OWN_PRIMITIVES = "size", "read", "write", "recall", "keep", "take", "count", "rare"
_size, _read, _write, _recall, _keep, _take, _count, _rare = map(_primitive, _OWN_PRIMITIVES)


class _RecordingLanes(Lanes):
    """Leaves each access in the jaxpr as a primitive, and masks to the compiler."""

    def __init__(self, task: Task) -> None:
        self.task, self.memory = task, _TOKEN.type(0)
        with self.in_force():
            self.blanks, self.tree = jax.tree.flatten(task.blank_registers(self))
        self.first_slots = np.cumsum([0, *(blank.size for blank in self.blanks)]).tolist()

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

    def recall(self) -> Any:
        dtypes = tuple(blank.dtype for blank in self.blanks for _ in range(blank.size))
        cells = _recall(self.memory, results=dtypes)
        return jax.tree.unflatten(
            self.tree,
            (
                jnp.array(cells[first : first + blank.size], blank.dtype).reshape(blank.shape)
                if blank.ndim
                else cells[first]
                for blank, first in zip(self.blanks, self.first_slots, strict=False)
            ),
        )

    def keep(self, registers: Any, recalled: Any) -> None:
        cells: dict[int, Scalar] = {}
        leaves = jax.tree.leaves(registers), jax.tree.leaves(recalled)
        for new, old, blank, first in zip(*leaves, self.blanks, self.first_slots, strict=False):
            if new is not old:
                new = lax.convert_element_type(new, blank.dtype)
                cells |= enumerate(new.ravel() if blank.ndim else [new], start=first)
        (self.memory,) = _keep(self.memory, *cells.values(), slots=tuple(cells), results=(_TOKEN,))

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
def trace(task: Task) -> tuple[Jaxpr, int]:
    """A lane's jaxpr, which returns only a token, and the number of its registers."""
    lanes = _RecordingLanes(task)

    def run() -> Any:
        task.run_lane()
        return lanes.memory

    with lanes.in_force():
        return jax.make_jaxpr(run)(), lanes.first_slots[-1]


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
        self.sizes = {
            name: b.load_at(self.pointers["sizes"], I64(place), I64)
            for place, name in enumerate(task.size_names)
        }
        # A GPU thread that stalls waits for the rest of its warp, so its bursts are short.
        self.sizes["burst"] = I32(16 if gpu else 256)
        rules = {f"lane_{name}": getattr(self, f"_{name}") for name in _OWN_PRIMITIVES[:-1]}
        self.lowering = Lowering(b, rules)

        jaxpr, self.slots = trace(task)
        first_cell = b.mul(self.worker, I64(self.slots * lanes))
        self.registers = b.address(self.pointers["registers"], first_cell, I64)
        self.lowering.emit(jaxpr, [])
        b.ret_void()

    def _gpu_thread(self, function: ir.Function) -> Value:
        self.module.triple = "nvptx64-nvidia-cuda"
        function.calling_convention = "ptx_kernel"
        block, size, thread = (
            self.b.zext(self.b.call_named(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32, []), I64)
            for name in ("ctaid", "ntid", "tid")
        )
        return self.b.add(self.b.mul(block, size), thread)

    def _cell(self, slot: int, dtype: np.dtype) -> tuple[Value, Any, np.dtype]:
        """Where a register is, with 8 bytes of room a lane; and its LLVM and NumPy types there."""
        stored = np.dtype(np.int32) if dtype.kind == "b" else dtype
        row = self.b.address(self.registers, I64(slot * self.lanes), I64)
        return (
            self.b.address(row, self.b.lane, scalar_type(stored)),
            self.b.wide(scalar_type(stored)),
            stored,
        )

    def _store(self, address: Value, value: Value, dtype: np.dtype) -> None:
        """Stores a scalar, or the running lanes of a vector."""
        if is_vector(value):
            old = self.b.load(address, typ=value.type, align=dtype.itemsize)
            value = self.b.choose(self.lowering.mask, value, old)
        self.b.store(value, address, align=dtype.itemsize)

    def _recall(self, equation: Equation, token: Value) -> list[Value]:
        def load(slot: int, dtype: np.dtype) -> Value:
            address, kind, stored = self._cell(slot, dtype)
            return convert(self.b, stored, self.b.load(address, typ=kind, align=4), dtype)

        wanted = self.lowering.live
        return [
            load(slot, var.aval.dtype) if var in wanted else None
            for slot, var in enumerate(equation.outvars)
        ]

    def _keep(self, equation: Equation, token: Value, *values: Value) -> list[Value]:
        for slot, var, value in zip(
            equation.params["slots"], equation.invars[1:], values, strict=True
        ):
            address, _, stored = self._cell(slot, var.aval.dtype)
            self._store(
                address, self.b.spread(convert(self.b, var.aval.dtype, value, stored)), stored
            )
        return [token]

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
