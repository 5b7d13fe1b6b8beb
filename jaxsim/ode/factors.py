"""Sparse LU factors on the host: making them, and keeping the recent ones."""

import collections
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np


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
            if key in kept:
                kept.move_to_end(key)
                return kept[key]
            found = kept[key] = make()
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
