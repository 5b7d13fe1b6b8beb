"""Sparse LU factors on the host: making them, keeping them, and calling out to them from JAX."""

import collections
import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsim.lockstep.unstable import buffer_callback
from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced


def digest(*arrays: np.ndarray) -> bytes:
    hashed = hashlib.sha1(usedforsecurity=False)
    for array in arrays:
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.digest()


def factorize(matrix: Any) -> Any:
    """Columns are diagonally dominant, so no pivoting is needed, and without it no sign changes."""
    from scipy.sparse.linalg import splu

    options = {"SymmetricMode": True, "Equil": False}
    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options=options)


class Recent:
    """The last few things that were asked for. Each tells its size as `nnz`."""

    def __init__(self, fewest: int, most: int, most_entries: float) -> None:
        self.fewest, self.most, self.most_entries = fewest, most, most_entries
        self._kept: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any, make: Callable[[], Any]) -> Any:
        with self._lock:
            kept = self._kept
            found = kept[key] = kept.pop(key, None) or make()
            while len(kept) > self.most or (
                len(kept) > self.fewest and sum(x.nnz for x in kept.values()) > self.most_entries
            ):
                kept.popitem(last=False)
            return found

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()


_recent = Recent(6, 12, 6e7)
factors, forget = _recent.get, _recent.clear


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
