"""Sparse Jacobians, for networks of hundreds of species. SciPy factorises them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.functions import Value
from jaxsim.ode import factors
from jaxsim.ode.equations import Equations, Numbers
from jaxsim.ode.linear import Solve, finite

FEWEST_VARIABLES = 500  # below this, dense factors cost less than calls to SciPy
_MOST_FILL = 0.4


def _factorized(matrix: Any) -> Any:
    from scipy.sparse.linalg import splu

    return splu(matrix, "NATURAL", diag_pivot_thresh=1e-3, options={"SymmetricMode": True})


class SparseJacobian:
    """Entries are held column by column, with the variables in an order that fills in little."""

    def __init__(self, equations: Equations) -> None:
        from scipy import sparse

        self.equations, size = equations, len(equations.names)
        self.unrolled = tuple(np.array(sorted(equations.pattern), int).reshape(-1, 2).T)
        bulk = [equations.bulk.entries] if equations.bulk else []
        rows, columns = np.hstack([np.diag_indices(size), self.unrolled, *bulk])
        links = sparse.csc_array((np.ones(len(rows)), (rows, columns)), (size, size))
        trial = factors.factorize(sparse.diags_array(links.sum(0) + 1) - links)
        self.pays = trial.nnz < _MOST_FILL * size**2
        self.place = trial.perm_c.astype(int)
        self.order = np.argsort(self.place)
        keys, self.slots = np.unique(
            self.place[columns] * size + self.place[rows], return_inverse=True
        )
        self.columns, self.rows = np.divmod(keys, size)
        self.starts = np.searchsorted(self.columns, np.arange(size + 1))

    def _solved(self, entries: np.ndarray, b: np.ndarray) -> np.ndarray:
        from scipy import sparse

        def make() -> Any:
            return _factorized(sparse.csc_array((entries.copy(), self.rows, self.starts)))

        try:
            return factors.factors((self, factors.digest(entries)), make).solve(b)
        except RuntimeError:  # it is singular, so the step will be tried again shorter
            return np.full_like(b, np.nan)

    def solver(self, t: Value, y: Value, numbers: Numbers, shift: Value) -> Solve:
        """Solves (shift*I - J) x = b."""
        equations, parts = self.equations, [jnp.full(len(y), shift)]
        if len(self.unrolled[0]):
            parts.append(-finite(equations.unrolled_jacobian(t, y, numbers)[self.unrolled]))
        if equations.bulk:
            scope, placed = equations.scope(t, y, numbers), equations.placed(y, numbers)
            parts.append(-finite(equations.bulk.slopes(scope, *placed)))
        entries = jnp.zeros(len(self.rows)).at[self.slots].add(jnp.concatenate(parts))

        def product(x: Value) -> Value:
            return jnp.zeros_like(x).at[self.rows].add(entries * x[self.columns])

        def inverse(_: Any, b: Value) -> Value:
            return factors.on_host(self._solved, b, entries, b)

        return lambda b: jax.lax.custom_linear_solve(product, b[self.order], inverse)[self.place]


@functools.lru_cache(maxsize=8)
def sparse_jacobian(equations: Equations) -> SparseJacobian | None:
    """None where a dense one is faster, as it is on a GPU."""
    if len(equations.names) < FEWEST_VARIABLES or jax.default_backend() != "cpu":
        return None
    found = SparseJacobian(equations)
    return found if found.pays else None
