"""Turns a jaxpr into LLVM instructions that run several lanes at once."""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jaxsim.lockstep import arrays, elementary, elementwise, uniformity
from jaxsim.lockstep.arrays import Unrolled, constants, mapped, unrolled
from jaxsim.lockstep.builder import (
    BIT,
    I32,
    I64,
    Builder,
    Unsupported,
    Value,
    constant,
    is_vector,
    scalar_type,
)
from jaxsim.lockstep.unstable import (
    Equation,
    Jaxpr,
    Literal,
    called_jaxpr,
    opened,
    scan_layout,
)

MAX_UNROLLED = 60_000  # array entries in one kernel, beyond which LLVM takes minutes


@functools.cache
def _elementary_jaxpr(name: str, arity: int) -> Jaxpr:
    return jax.make_jaxpr(elementary.FUNCTIONS[name])(*[np.float64(0)] * arity)


def _flat(values: Sequence[Unrolled]) -> list[Value]:
    return [value for array in values for value in array.flat]


def _shaped(values: Sequence[Value], like: Sequence[Any]) -> list[Unrolled]:
    ends = np.cumsum([0, *(array.size for array in like)])
    return [unrolled(values[ends[i] : ends[i + 1]], array.shape) for i, array in enumerate(like)]


def _is_varying(array: Unrolled) -> bool:
    return any(map(is_vector, array.flat))


class Lowering:
    """`mask` says which lanes are running: only they may touch memory or prolong a loop."""

    def __init__(self, builder: Builder, own_rules: Mapping[str, Callable[..., Any]]) -> None:
        self.b, self.own_rules = builder, own_rules
        self.mask: Value = BIT(1)
        self.entries = 0
        self.live: set[Any] = set()  # the variables that something reads
        # Scalars worked out in blocks that dominate this one. LLVM cannot merge those that branch.
        self.known: ChainMap[Any, Any] = ChainMap()

    def emit(self, closed: Jaxpr, operands: Sequence[Unrolled]) -> list[Unrolled]:
        jaxpr, known = opened(closed)
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, known, strict=True):
            if isinstance(value, jax.core.Tracer):
                raise Unsupported("a traced value that a function closes over (put it in params)")
            self._account(var.aval)
            values[var] = constants(value, var.aval.dtype)

        def read(var: Any) -> Unrolled:
            dtype = var.aval.dtype
            return constants(var.val, dtype) if isinstance(var, Literal) else values[var]

        for equation in self._needed(jaxpr):
            results = self._once(equation, [read(var) for var in equation.invars])
            results = results if isinstance(results, list) else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _once(self, equation: Equation, operands: list[Unrolled]) -> Any:
        name = equation.primitive.name
        if name not in (*elementary.FUNCTIONS, *elementwise.RULES) or equation.outvars[0].aval.ndim:
            return self._equation(equation, operands)
        types = [var.aval.dtype for var in equation.invars]
        values = [x if isinstance(x, ir.Constant) else id(x) for x in _flat(operands)]
        key = name, str(equation.params), self.b.lanes, *types, *values
        if key not in self.known:
            self.known[key] = self._equation(equation, operands), operands
        return self.known[key][0]

    def _needed(self, jaxpr: Jaxpr) -> list[Equation]:
        """The equations that a result depends on. Writes count, since they return a token."""
        self.live.update(var for var in jaxpr.outvars if not isinstance(var, Literal))
        kept = []
        for equation in reversed(jaxpr.eqns):
            if equation.effects or not self.live.isdisjoint(equation.outvars):
                kept.append(equation)
                self.live.update(var for var in equation.invars if not isinstance(var, Literal))
        return kept[::-1]

    def _account(self, aval: Any, work: int = 0) -> None:
        self.entries += max(aval.size - 1, work)
        if self.entries > MAX_UNROLLED:
            raise Unsupported(f"arrays as large as {aval.str_short()}")

    def _equation(self, equation: Equation, operands: list[Unrolled]) -> Any:
        name, params = equation.primitive.name, equation.params
        if name == "jit" and params["name"] in elementwise.BY_NAME:
            name, params = params["name"], {}
        elif (body := called_jaxpr(equation)) is not None:
            return self.emit(body, operands)
        if name in self.own_rules:
            results = self.own_rules[name](equation, *[operand.item() for operand in operands])
            return [unrolled([result], ()) for result in results]
        if name in ("cond", "while", "scan"):
            return getattr(self, f"_{name}")(equation, operands)
        if name in arrays.REARRANGING:
            if name == "iota":
                self._account(equation.outvars[0].aval)
            return arrays.REARRANGING[name](*operands, **params)
        if name not in (*arrays.COMPUTING, *elementary.FUNCTIONS, *elementwise.RULES):
            raise Unsupported(f"the primitive {name!r}")
        result, dtypes = equation.outvars[0].aval, [var.aval.dtype for var in equation.invars]
        for dtype in (*dtypes, result.dtype):
            scalar_type(dtype)
        if name in arrays.COMPUTING:
            reach = max(operand.size for operand in operands)
            self._account(
                result, reach * (result.size if name in ("gather", "dot_general") else 1) // 8
            )
            return arrays.COMPUTING[name](self.b, equation, *operands)
        if name in elementary.FUNCTIONS and result.dtype.kind == "f":
            self._account(result, 40 * (result.size - 1))
            return mapped(functools.partial(self._elementary, name, dtypes), *operands)
        if name not in elementwise.RULES:
            raise Unsupported(f"the primitive {name!r} on {result.dtype}")
        self._account(result)
        return mapped(
            functools.partial(elementwise.RULES[name], self.b, dtypes[0], **params), *operands
        )

    def _elementary(self, name: str, dtypes: list[np.dtype], *operands: Value) -> Value:
        doubles = [
            unrolled([elementwise.convert(self.b, dtype, operand, np.float64)], ())
            for dtype, operand in zip(dtypes, operands, strict=True)
        ]
        entries = self.entries
        (result,) = self.emit(_elementary_jaxpr(name, len(operands)), doubles)
        self.entries = entries
        return elementwise.convert(self.b, np.dtype(np.float64), result.item(), dtypes[0])

    @contextlib.contextmanager
    def _masked(self, running: Value, replace: bool = False) -> Iterator[None]:
        outer, known = self.mask, self.known
        self.mask = running if replace or is_vector(running) else outer
        self.known = known.new_child()
        yield
        self.mask, self.known = outer, known

    def _among_running(self, condition: Value) -> Value:
        return self.b.apply("and_", self.mask, condition) if is_vector(condition) else condition

    def _cond(self, equation: Equation, operands: list[Unrolled]) -> list[Unrolled]:
        b, index = self.b, operands[0].item()
        first, *others = equation.params["branches"]
        shapes = [var.aval for var in equation.outvars]
        if b.lanes > 1 and is_vector(index) and uniformity.is_rare(equation):
            return _shaped(self._lane_by_lane(index, first, others[0], operands[1:]), shapes)
        if opened(first)[0].eqns:
            results = [constant(0, aval.dtype) for aval in shapes for _ in range(aval.size)]
            branches = enumerate([first, *others])
        else:  # a branch that only passes values on needs no test
            results, branches = _flat(self.emit(first, operands[1:])), enumerate(others, start=1)
        for number, branch in branches:
            chosen = b.compare("==", index, constant(number, equation.invars[0].aval.dtype))
            running = self._among_running(chosen)
            before, inside, after = b.block, b.append_basic_block(), b.append_basic_block()
            b.cbranch(b.anywhere(running), inside, after)
            b.position_at_end(inside)
            with self._masked(running):
                taken = _flat(self.emit(branch, operands[1:]))
            if is_vector(chosen):
                taken = [b.choose(chosen, *pair) for pair in zip(taken, results, strict=True)]
            taken = [b.matched(*pair)[0] for pair in zip(taken, results, strict=True)]
            arrived = b.block
            b.branch(after)
            b.position_before(before.terminator)
            skipped = [b.matched(*pair)[0] for pair in zip(results, taken, strict=True)]
            b.position_at_end(after)
            results = b.merge([(before, skipped), (arrived, taken)])
        return _shaped(results, shapes)

    def _lane_by_lane(
        self, index: Value, skipped: Jaxpr, taken: Jaxpr, operands: list[Unrolled]
    ) -> list[Value]:
        running = self._among_running(self.b.compare("!=", index, I32(0)))

        def one_lane(*scalars: Value) -> list[Value]:
            with self._masked(BIT(1), replace=True):
                return _flat(self.emit(taken, _shaped(scalars, operands)))

        defaults = _flat(self.emit(skipped, operands))
        return self.b.each_lane(running, _flat(operands), defaults, one_lane)

    def _while(self, equation: Equation, operands: list[Unrolled]) -> list[Unrolled]:
        b, params = self.b, equation.params
        split = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        for_test, for_body = operands[: split[0]], operands[split[0] : split[1]]
        initial = operands[split[1] :]
        varying = uniformity.loop_carry(equation, [_is_varying(array) for array in operands])
        start = [
            mapped(b.spread, x) if wide else x for x, wide in zip(initial, varying, strict=True)
        ]
        running: Value = None

        def going(carry: list[Value]) -> Value:
            nonlocal running
            (condition,) = self.emit(params["cond_jaxpr"], for_test + _shaped(carry, initial))
            if condition.ndim:
                raise Unsupported("a while loop under vmap")
            running = self._among_running(condition.item())
            return b.anywhere(running)

        def body(carry: list[Value]) -> list[Value]:
            with self._masked(running):
                new = _flat(self.emit(params["body_jaxpr"], for_body + _shaped(carry, initial)))
            if not is_vector(running):
                return new
            return [b.choose(running, *pair) for pair in zip(new, carry, strict=True)]

        return _shaped(b.repeat(_flat(start), going, body), initial)

    def _scan(self, equation: Equation, operands: list[Unrolled]) -> list[Unrolled]:
        b, params = self.b, equation.params
        fixed, carried = scan_layout(equation)
        shared, carry = operands[:fixed], operands[fixed : fixed + carried]
        sliced = operands[fixed + carried :]
        if not sliced and carried == len(equation.outvars):

            def body(values: list[Value]) -> list[Value]:
                with self._masked(self.mask):
                    results = self.emit(params["jaxpr"], shared + _shaped(values[1:], carry))
                return [b.add(values[0], I64(1)), *_flat(results)]

            start = [I64(0), *map(b.spread, _flat(carry))]
            end = b.repeat(start, lambda c: b.compare("<", c[0], I64(params["length"])), body)
            return _shaped(end[1:], carry)
        stacked = [np.empty(var.aval.shape, object) for var in equation.outvars[carried:]]
        for row in range(params["length"])[:: -1 if params["reverse"] else 1]:
            self._account(equation.invars[-1].aval, len(opened(params["jaxpr"])[0].eqns))
            results = self.emit(params["jaxpr"], shared + carry + [x[row, ...] for x in sliced])
            carry = results[:carried]
            for column, result in zip(stacked, results[carried:], strict=True):
                column[row, ...] = result
        return carry + stacked
