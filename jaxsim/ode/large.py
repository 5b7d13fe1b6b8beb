"""The algebra of a network of hundreds of species, whose sparse Jacobian SciPy factorises."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.functions import Value
from jaxsim.ode import factors
from jaxsim.ode.equations import Equations, Numbers
from jaxsim.ode.host import on_host
from jaxsim.ode.linear import Algebra, finite

_FEWEST_VARIABLES = 150  # below this, dense factors cost less than calls to SciPy
_MOST_FILL = 0.4


class Sparse(Algebra):
    """Entries are held column by column, with the variables in an order that fills in little."""

    def __init__(self, equations: Equations) -> None:
        from scipy import sparse

        super().__init__(equations)
        size, self.written = equations.size, equations.written_entries()
        bulk = [equations.bulk.entries] if equations.bulk else []
        rows, columns = np.hstack([np.diag_indices(size), self.written, *bulk])
        links = sparse.csc_array((np.ones(len(rows)), (rows, columns)), (size, size))
        trial = factors.factorize(sparse.diags_array(links.sum(0) + 1) - links)
        self.fill = trial.nnz / size**2
        self.solves_per_factoring = max(self.solves_per_factoring, trial.nnz / size / 10)
        self.place = trial.perm_c.astype(int)
        self.order = np.argsort(self.place)
        keys, self.slots = np.unique(
            self.place[columns] * size + self.place[rows], return_inverse=True
        )
        self.columns, self.rows = np.divmod(keys, size)
        self.starts = np.searchsorted(self.columns, np.arange(size + 1))
        # For a checksum of the entries: a proper hash would cost as much as each solve.
        self.salt = np.random.default_rng(0).integers(2**64, size=len(keys), dtype=np.uint64) | 1

    def factors(self, t: Value, y: Value, numbers: Numbers, shift: Value) -> Value:
        """Only the matrix's entries: its factors stay on the host, where `solve` finds them."""
        equations, parts = self.equations, [jnp.full(len(y), shift)]
        if len(self.written[0]):
            parts.append(-finite(equations.written_jacobian(t, y, numbers)[self.written]))
        if equations.bulk:
            scope, placed = equations.scope(t, y, numbers), equations.placed(y, numbers)
            parts.append(-finite(equations.bulk.slopes(scope, *placed)))
        return jnp.zeros(len(self.rows)).at[self.slots].add(jnp.concatenate(parts))

    def _solved(self, entries: np.ndarray, b: np.ndarray) -> np.ndarray:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        def make() -> Any:
            matrix = sparse.csc_array((entries.copy(), self.rows, self.starts))
            return splu(matrix, "NATURAL", diag_pivot_thresh=1e-3, options={"SymmetricMode": True})

        try:
            return factors.factors((self, int(entries.view(np.uint64) @ self.salt)), make).solve(b)
        except RuntimeError:  # it is singular, so the step will be tried again shorter
            return np.full_like(b, np.nan)

    def solve(self, entries: Value, b: Value) -> Value:
        def product(x: Value) -> Value:
            return jnp.zeros_like(x).at[self.rows].add(entries * x[self.columns])

        def inverse(_: Any, b: Value) -> Value:
            return on_host(self._solved, b, entries, b)

        return jax.lax.custom_linear_solve(product, b[self.order], inverse)[self.place]


@functools.lru_cache(maxsize=8)
def algebra_for(equations: Equations) -> Algebra:
    """Sparse, unless dense is faster, as it is on a GPU."""
    is_large = equations.has_pattern and equations.size >= _FEWEST_VARIABLES
    found = Sparse(equations) if is_large and jax.default_backend() == "cpu" else None
    return found if found and found.fill < _MOST_FILL else Algebra(equations)
