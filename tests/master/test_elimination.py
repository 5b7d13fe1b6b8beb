import numpy as np
import pytest

from jaxsim.master import dissection
from jaxsim.master.elimination import factorize
from jaxsim.master.native import Pinned

LATTICES = {
    "one state": ((1,), [[1]]),
    "a line with bursts": ((70,), [[-1], *([size] for size in range(1, 20))]),
    "a plane": ((17, 14), [[1, 0], [-1, 1], [0, -1], [2, -1]]),
    "a cube": ((6, 5, 7), [[1, 0, 0], [-1, 1, 0], [0, -1, 1], [0, 0, -1]]),
    "lines that never meet": ((9, 9), [[1, 0], [-1, 0]]),
}


@pytest.mark.parametrize(("shape", "changes"), LATTICES.values(), ids=list(LATTICES))
def test_against_dense_algebra(shape, changes):
    """Moves that leave the lattice go to one more state, which is not eliminated."""
    random, size = np.random.default_rng(0), np.prod(shape)
    counts = np.pad(np.indices(shape).reshape(len(shape), -1), [(0, 0), (0, 1)])
    after = counts.T + np.array(changes)[:, None]
    inside = ((after >= 0) & (after < shape)).all(-1)
    targets = np.where(inside, np.ravel_multi_index(after.transpose(2, 0, 1), shape, "clip"), size)
    kept = np.arange(size + 1) < size
    rates, flows = random.uniform(0.1, 1, (2, *targets.shape)) * kept
    edges, b = np.flatnonzero(rates), random.normal(size=size + 1) * kept
    plan = Pinned(dissection.plan(counts, kept, edges, targets.ravel()[edges]))
    factors = factorize(plan, rates, np.zeros(size + 1))

    def generator(rates):
        matrix = -np.diag(rates.sum(0))
        np.add.at(matrix, (targets, np.arange(size + 1)), rates)
        return matrix

    inverse = np.pad(np.linalg.inv(-generator(rates)[:size, :size]), (0, 1))
    earned, gains = factors.earned_with_gains(b, len(changes))
    for found, exact in [
        (factors.solved(b, b)[0], inverse @ b),
        (factors.solved(b, b)[1], b @ inverse),
        (factors.time_with_flows(b, flows), inverse @ (b + generator(flows).sum(1))),
        (earned, b @ inverse),
        (gains, (earned[targets] - earned) * kept),
    ]:
        np.testing.assert_allclose(found, exact, rtol=1e-10, atol=1e-11)
