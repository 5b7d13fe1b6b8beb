"""Marks Python propensities with what they compute now, since compiled code is cached by them.

A function is equal to itself after a global, or an attribute that it reads, has changed.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxsim.lockstep.unstable import Jaxpr, Literal, inner_jaxprs, opened
from jaxsim.network.inputs import is_traced
from jaxsim.network.network import Network
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure

_MOST_REMEMBERED = 16


@dataclasses.dataclass(frozen=True)
class _Stamped:
    """It can be hashed, even if the function cannot."""

    function: Callable[..., Any] = dataclasses.field(compare=False)
    stamp: bytes
    identity: int

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", "function")


def _digest(closed: Jaxpr) -> bytes:
    (jaxpr, constants), places = opened(closed), dict[Any, int]()

    def content(value: Any) -> Any:
        is_plain = not is_traced(value) and jax.typeof(value).dtype.kind in "biufc"  # type: ignore[union-attr]
        return np.asarray(value).tobytes() if is_plain else None

    def named(var: Any) -> Any:
        return content(var.val) if isinstance(var, Literal) else places.setdefault(var, len(places))

    digest = hashlib.sha256()
    for constant in constants:
        digest.update(content(constant) or b"")
    words: list[Any] = [*map(named, jaxpr.invars)]
    for equation in jaxpr.eqns:
        words += [equation.primitive.name, *map(named, (*equation.invars, *equation.outvars))]
        words += [x for x in jax.tree.leaves(equation.params) if isinstance(x, int | float)]
        words += map(_digest, inner_jaxprs(equation))
    digest.update(repr((words, *map(named, jaxpr.outvars))).encode())
    return digest.digest()


def _identity(function: Any) -> int:
    return hash(function) if isinstance(function, Hashable) else id(function)


def _with_stamp(structure: Structure, stamp: bytes | None) -> Structure:
    """With None it has the user's functions again, if they can be hashed."""

    def marked(function: Any) -> Any:
        plain = function.function if isinstance(function, _Stamped) else function
        if plain is None or stamp is None:
            return plain if isinstance(plain, Hashable) else function
        return _Stamped(plain, stamp, _identity(plain))

    known = structure.memo.setdefault(_with_stamp, {})
    if stamp not in known:
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        steps = tuple(step._replace(function=marked(step.function)) for step in structure.reactions)
        known[stamp] = dataclasses.replace(
            structure, reactions=steps, function=marked(structure.function)
        )
    return known[stamp]


def unstamped(network: Network) -> Network:
    """As the user knows it."""
    structure = network.structure
    return network.restructured(_with_stamp(structure, None)) if structure.has_python else network


def stamp_of(structure: Structure) -> bytes | None:
    functions = structure.function, *(step.function for step in structure.reactions)
    return next((own.stamp for own in functions if isinstance(own, _Stamped)), None)


def stamped(network: Network, again: bool = True) -> Network:
    """Without `again`, only if it has no stamp yet."""
    if not (structure := network.structure).has_python or (not again and stamp_of(structure)):
        return network

    def python_laws(numbers: Any, t: Any) -> list[Any]:
        amounts, values, extras = numbers
        scope = Scope(structure, list(amounts), values, extras, t)
        steps = enumerate(structure.reactions)
        return [scope.flux(step, j) for j, step in steps if not (step.law or step.constant)]

    numbers = network.amounts, network.values, dict(network.extras)
    try:
        stamp = _digest(jax.make_jaxpr(python_laws)(numbers, np.float64(0)))
    except Exception:  # the call's own params= may mend it, and else the solver will say why not
        return network
    is_same = stamp == stamp_of(structure)
    return network if is_same else network.restructured(_with_stamp(structure, stamp))
