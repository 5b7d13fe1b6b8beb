"""Every JAX name that is experimental, private, or differs between the releases we support."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized
from jax.custom_batching import custom_vmap
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Literal, Primitive, find_top_trace, jaxprs_in_params

__all__ = [
    "Literal",
    "Primitive",
    "backends_are_initialized",
    "buffer_callback",
    "custom_vmap",
]

Jaxpr = Any
Equation = Any


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr's equations and its constants, which newer releases keep in one object."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def applied(equation: Equation, operands: Sequence[Any]) -> Any:
    """An equation's operation on other operands."""
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))


def _horner(x: Any, *rising: Any, **_: Any) -> Any:
    highest = rising[-1] + jax.numpy.zeros_like(x)
    return functools.reduce(lambda total, term: total * x + term, rising[-2::-1], highest)


def called_jaxpr(equation: Equation) -> Jaxpr | None:
    """The body of an equation that merely calls one: jit, checkpoint, custom derivatives."""
    name = equation.primitive.name
    if name in ("call_hi_primitive", "polynomial"):  # JAX expands these only when compiling
        expand = _horner if name == "polynomial" else equation.primitive.to_lojax
        expand = functools.partial(expand, **equation.params)
        avals = [var.aval for var in equation.invars]
        return jax.make_jaxpr(expand)(*[jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals])
    if name in ("jit", "closed_call", "core_call", "eval_jaxpr") or name.startswith(
        ("custom_jvp", "custom_vjp", "remat", "checkpoint")
    ):
        return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
    return None


def inner_jaxprs(equation: Equation) -> list[Jaxpr]:
    """Of calls, loops and branches alike."""
    return list(jaxprs_in_params(equation.params))


def scan_layout(equation: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    body, _ = opened(equation.params["jaxpr"])

    def unsliced(outer: list[Any], inner: list[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unsliced(equation.outvars, body.outvars)
    return unsliced(equation.invars, body.invars) - carried, carried


def is_tracing() -> bool:
    """Whether the caller is inside jit, vmap or another transformation."""
    return type(find_top_trace(())).__name__ != "EvalTrace"


def platform_of(device: Any) -> str:
    """Like `device.platform`, but tells "cuda" from "rocm", which both call themselves "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def default_devices() -> list[Any]:
    """All devices of the default kind, or the one chosen with `jax.default_device`."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.devices(chosen)
    return [chosen]


def gather_from_processes(array: Any) -> Any:
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(array, tiled=True)
