"""Calls from JAX to NumPy code on the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsim.lockstep.unstable import buffer_callback
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced


def on_host(function: Callable[..., Any], like: Any, *arguments: Value) -> Any:
    """Calls a NumPy function, under a JAX transformation too. It is not differentiated."""
    if not is_traced(arguments):
        return function(*map(np.asarray, arguments))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)

    def call(*given: Any) -> Any:
        return function(*map(np.asarray, given))

    def fill(_: Any, buffers: Any, *given: Any) -> None:
        for buffer, result in zip(*map(jax.tree.leaves, (buffers, call(*given))), strict=True):
            np.asarray(buffer)[...] = result

    # Working in XLA's own buffers saves 0.3 ms a call.
    return jax.lax.platform_dependent(
        *jax.lax.stop_gradient(arguments),
        cpu=buffer_callback(fill, shapes, vmap_method="sequential"),
        default=functools.partial(jax.pure_callback, call, shapes, vmap_method="sequential"),
    )
