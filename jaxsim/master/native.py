"""Compiles loops over NumPy's arrays to machine code, for work whose sizes XLA cannot leave open.

A function marked `@native` runs once, on the stand-ins of `native_code`, which record what is done
with them. So its `for i in code.range(a, b)` is a compiled loop, and a plain `for` is unrolled.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxsim.lockstep.batch import address

LANES = 4


def native(write: Callable[..., None]) -> Callable[..., None]:
    """`write(code, *arguments)` takes pytrees of ints and writable int64 or float64 arrays."""
    compiled: dict[Any, Callable[..., None]] = {}

    @functools.wraps(write)
    def call(*arguments: Any) -> None:
        leaves, tree = jax.tree.flatten(arguments)
        key = tree, *[x.dtype.char for x in leaves if type(x) is not int]
        if key not in compiled:
            from jaxsim.master.native_code import compile_for

            compiled.setdefault(key, compile_for(write, arguments))
        compiled[key](*[x if type(x) is int else address(x) for x in leaves])

    return call
