"""Polynomials that are orthonormal under a density, as their values at every state."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxsim.moments.monomials import Monomials, up_to
from jaxsim.network.functions import Value

_JITTER = 1e-13  # keeps the factors regular where the states cannot tell two polynomials apart


class Family(NamedTuple):
    """The polynomials up to `order`, less the powers of a species beyond its highest count."""

    order: int
    highest: tuple[int, ...]


@functools.lru_cache(maxsize=64)
def monomials_of(family: Family) -> Monomials:
    every = up_to(range(len(family.highest)), family.order)
    kept = [m for m in every if all(m.count(i) <= family.highest[i] for i in m)]
    return Monomials(kept, len(family.highest))


def _whitened(block: Value, weights: Value) -> tuple[Value, Value]:
    """The rows made orthonormal in turn, and how much of each was new."""
    if len(block) == 1:
        length = jnp.sqrt(jnp.sum(weights * block**2) + _JITTER)
        return block / length, length[None]
    factor = jnp.linalg.cholesky((weights * block) @ block.T + _JITTER * np.eye(len(block)))
    return solve_triangular(factor, np.eye(len(block)), lower=True) @ block, jnp.diag(factor)


def _extended(
    basis: Value, used: Value, x: Value, weights: Value, monomials: Monomials, degrees: np.ndarray
) -> tuple[Value, Value]:
    """By some degrees in one loop, so each is padded to as many rows as the largest has."""
    firsts, ends = (np.searchsorted(monomials.degrees, degrees, side) for side in ("left", "right"))
    rows = firsts[:, None] + np.arange((ends - firsts).max())
    real = rows < ends[:, None]
    parents, rows = np.array([monomials.index[m[1:]] for m in monomials.listed]), rows * real

    def next_degree(found: tuple[Value, Value], level: tuple) -> tuple[tuple, None]:
        (basis, used), (first, parents, species, real) = found, level
        lower = basis[: firsts[-1]]

        def cleaned(_: Value, carry: tuple[Value, Value]) -> tuple[Value, Value]:
            return _whitened(carry[0] - ((weights * carry[0]) @ lower.T) @ lower, weights)

        block = basis[parents] * x[species] * real[:, None]
        # Once leaves rounding errors that the next degrees would blow up.
        block, new = jax.lax.fori_loop(0, 2, cleaned, (block, jnp.zeros(len(block))))
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return (put(basis, block * (new > 1e-2)[:, None]), put(used, new > 1e-2)), None

    room = 0, firsts[-1] + rows.shape[1] - len(basis)
    levels = firsts, parents[rows], monomials.factors[0][rows], real
    basis, used = jax.lax.scan(
        next_degree, (jnp.pad(basis, [room, (0, 0)]), jnp.pad(used, room)), levels
    )[0]
    return basis[: ends[-1]], used[: ends[-1]]


def orthonormal(x: Value, weights: Value, family: Family) -> tuple[Value, Value]:
    """(polynomials, states) for the counts `x`, (species, states), and which of them are in use.

    Each degree is made from the one before, as in Arnoldi's method: monomials themselves would
    lose every digit. A polynomial that adds nothing, like the square of a gene's 0 or 1, is zeroed.
    """
    monomials = monomials_of(family)
    centred = x - (x @ weights)[:, None]
    centred /= jnp.sqrt(centred**2 @ weights + 1e-20)[:, None]
    # A loop for each degree would be slow to compile, and one for all would be mostly padding.
    sizes = np.maximum.accumulate(np.bincount(monomials.degrees)[1:])
    groups = np.digitize(sizes / sizes.max(initial=1), [0.4, 0.67])
    found = jnp.ones((1, x.shape[1])), jnp.ones(1, bool)
    for group in np.unique(groups):
        found = _extended(*found, centred, weights, monomials, 1 + np.flatnonzero(groups == group))
    return found
