import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from jaxsim.ode.scalars import simplified


@jax.custom_jvp
def steep(x):
    return x


steep.defjvps(lambda tangent, *_: 5 * tangent)


def tangled(x, k):
    """Uses each way of folding, and each case in which that must be given up."""
    square = jnp.outer(x, x[::-1]).at[np.array([0, 0, 2]), 1:].add(x[:2])
    picked = square[np.array([[2, 0], [-1, 1]]), np.array([1, 2])].sum(0)
    beyond = x.at[np.array([1, 7])].get(mode="fill", fill_value=2.0) + x.at[7].set(9.0)[:2]
    branch = jax.lax.cond(k > 0, jnp.sin, jnp.cos, x).at[1].set(1 / (2 - x[k]))
    batched = jnp.einsum("bi,bi->b", square, np.eye(3) - square)
    return picked * beyond, steep(branch) + jnp.cumsum(batched), jnp.where(np.eye(3), k, 3) // 2


def test_values_and_derivatives_are_kept():
    def both(function):
        return function(x, 2), jax.jacfwd(lambda x: function(x, 2)[:2])(x)

    x = np.array([0.3, -1.2, 0.7])
    expected = jax.jit(lambda: both(lambda x, k: tangled(jnp.asarray(x), k)))()
    jax.tree.map(assert_allclose, jax.jit(lambda: both(simplified(tangled)))(), expected)


def test_the_zeros_of_a_jacobian_cost_nothing():
    def jacobian(x):
        return jax.jacfwd(lambda x: (np.eye(20) @ x) * x[np.arange(20) - 1])(x)

    x = np.arange(1.0, 21)
    assert_allclose(simplified(jacobian)(x), np.diag(np.roll(x, 1)) + np.roll(np.diag(x), -1, 1))
    assert " mul " not in str(jax.make_jaxpr(simplified(jacobian))(x))
