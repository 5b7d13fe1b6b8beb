"""Compiles loops over NumPy's arrays to machine code, for work whose sizes XLA cannot leave open.

A function marked `@native` runs once, on the stand-ins of `native_code`, which record what is done
with them. So its `for i in code.range(a, b)` is a compiled loop, and a plain `for` is unrolled.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax

from jaxsim.lockstep.batch import address

LANES = 4
Tree = TypeVar("Tree")


def _words(leaves: list[Any]) -> tuple[list[str], list[int]]:
    """The type of each leaf, and what a compiled function is given for it."""
    types: list[str] = []
    words: list[int] = []
    for leaf in leaves:
        if type(leaf) is Pinned:
            types += leaf.types
            words += leaf.words
        else:
            types.append("" if type(leaf) is int else leaf.dtype.char)
            words.append(leaf if type(leaf) is int else address(leaf))
    return types, words


class Pinned(Generic[Tree]):
    """An argument of many calls, which is taken apart only once."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.types, self.words = _words(jax.tree.leaves(tree))


def native(write: Callable[..., None]) -> Callable[..., None]:
    """`write(code, *arguments)` takes pytrees of ints and of int64 or float64 arrays."""
    compiled: dict[Any, Callable[..., None]] = {}

    @functools.wraps(write)
    def call(*arguments: Any) -> None:
        types, words = _words(jax.tree.leaves(arguments))
        if (key := tuple(types)) not in compiled:
            from jaxsim.master.native_code import compile_for

            plain = jax.tree.map(lambda x: x.tree if type(x) is Pinned else x, arguments)
            compiled.setdefault(key, compile_for(write, plain))
        compiled[key](*words)

    return call
