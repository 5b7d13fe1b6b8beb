"""Sparse LU factors from SciPy, kept for as long as the same matrix keeps coming back."""

import collections
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsim.network.functions import Value
from jaxsim.network.inputs import is_traced

_MOST_KEPT, _MOST_ENTRIES = 12, 6e7
_kept: collections.OrderedDict[Any, Any] = collections.OrderedDict()
_lock = threading.Lock()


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


def factors(key: Any, make: Callable[[], Any]) -> Any:
    with _lock:
        found = _kept.pop(key, None) or make()
        _kept[key] = found
        while len(_kept) > _MOST_KEPT or (
            len(_kept) > 6 and sum(lu.nnz for lu in _kept.values()) > _MOST_ENTRIES
        ):
            _kept.popitem(last=False)
        return found


def forget() -> None:
    with _lock:
        _kept.clear()


def on_host(function: Callable[..., Any], like: Any, *arguments: Value) -> Any:
    """Calls a NumPy function, under a JAX transformation too. It is not differentiated."""
    if not is_traced(arguments):
        return function(*map(np.asarray, arguments))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    return jax.pure_callback(
        lambda *given: function(*map(np.asarray, given)),
        shapes,
        *jax.lax.stop_gradient(arguments),
        vmap_method="sequential",
    )
