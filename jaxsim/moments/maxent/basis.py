"""Polynomials that are orthonormal under a density, as their values at every state."""

import functools
from typing import NamedTuple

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


def orthonormal(x: Value, weights: Value, family: Family) -> tuple[Value, Value]:
    """(polynomials, states) for the counts `x`, (species, states), and which of them are in use.

    Each degree is made from the one before, as in Arnoldi's method: monomials themselves would
    lose every digit. A polynomial that adds nothing, like the square of a gene's 0 or 1, is zeroed.
    """
    monomials = monomials_of(family)
    centred = x - (x @ weights)[:, None]
    centred /= jnp.sqrt(centred**2 @ weights + 1e-20)[:, None]
    basis, used = jnp.ones((1, x.shape[1])), [np.ones(1, bool)]
    for degree in range(1, monomials.degrees[-1] + 1):
        level = monomials.listed[len(basis) : monomials.count(degree)]
        parents = np.array([monomials.index[m[1:]] for m in level])
        block = basis[parents] * centred[np.array([m[0] for m in level])]
        for _ in range(2):  # once leaves rounding errors that the next degrees would blow up
            block, new = _whitened(block - ((weights * block) @ basis.T) @ basis, weights)
        used.append(new > 1e-2)
        basis = jnp.concatenate([basis, block * used[-1][:, None]])
    return basis, jnp.concatenate(used)
