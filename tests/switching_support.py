"""A check that estimates scatter as their standard errors say."""

import numpy as np
from expectations import SIGMAS
from scipy import stats


def assert_honest(estimates, errors, exact):
    scores = (np.array(estimates) - exact) / np.array(errors)
    count = len(scores)
    assert (np.abs(scores.mean(0)) < SIGMAS / np.sqrt(count)).all()
    low, high = stats.chi2(count).ppf([1e-5, 1 - 1e-5])
    assert ((low < (scores**2).sum(0)) & ((scores**2).sum(0) < high)).all()
