import numpy as np
import pytest

from jaxsim.master import tridiagonal


@pytest.mark.parametrize("way", "NT")
def test_against_a_dense_solve(way):
    random = np.random.default_rng(0)
    up, down = np.exp(3 * random.normal(size=(2, 40)))
    shifts, b = np.array([1 + 2j, 0.01 + 0.3j]), random.normal(size=(2, 40)) + 0j
    found = tridiagonal.solved(tridiagonal.eliminated(up, down, shifts), way, b)
    for shift, row, x in zip(shifts, b, found, strict=True):
        matrix = np.diag(shift + up + down) - np.diag(up[:-1], -1) - np.diag(down[1:], 1)
        exact = np.linalg.solve(matrix if way == "N" else matrix.T, row)
        np.testing.assert_allclose(x, exact, rtol=1e-9)
