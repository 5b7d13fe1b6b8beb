"""Every method on the Discrete Stochastic Models Test Suite, judged as its authors say."""

import numpy as np
import pytest
from expectations import EXACT, SIGMAS, dsmts_case

import jaxsim as js

CASES = [f"{case:05}" for case in sorted([*range(1, 40, 2), 28, 32])]
QUICK = ["00001", "00019", "00028", "00033", "00039"]
SKEWED = "00003"  # its Y is not normal at late times, whatever the simulator
LONG = ("00005", "00023", "00039")  # 5,000 to 100,000 firings a chain


def marked(pairs):
    return [
        pytest.param(
            method, case, marks=() if case in QUICK else pytest.mark.slow, id=f"{method}-{case}"
        )
        for method, case in pairs
    ]


def outliers(net, expected, names, method, n, seed, check_variance):
    """The (variable, time) points at which Z is outside (-3, 3) or Y outside (-5, 5)."""
    stats = js.statistics(net, expected["time"], n=n, seed=seed, method=method, save=names)
    found = set()
    for name in names:
        mu, sigma = expected[f"{name}-mean"].values, expected[f"{name}-sd"].values
        certain = sigma == 0
        np.testing.assert_allclose(stats.mean(name)[certain], mu[certain], rtol=1e-12)
        sigma = np.where(certain, np.nan, sigma)
        z = np.sqrt(n) * (stats.mean(name) - mu) / sigma
        y = np.sqrt(n / 2) * (stats.var(name) / sigma**2 - 1) * check_variance
        found |= {(name, k) for k in np.flatnonzero((np.abs(z) >= 3) | (np.abs(y) >= 5))}
    return found


@pytest.mark.parametrize(("method", "case"), marked((m, case) for m in EXACT for case in CASES))
def test_exact_methods(data, method, case):
    """Chance puts a few points outside. A real error does so again with another seed."""
    is_main = method == js.Direct()
    n = (100_000 if is_main else 10_000) // (10 if case in LONG and not is_main else 1)
    arguments = *dsmts_case(data, case, "l3v2" if is_main else "l2v4"), method, n
    first = outliers(*arguments, seed=0, check_variance=case != SKEWED)
    if first:
        assert not first & outliers(*arguments, seed=1, check_variance=case != SKEWED)


APPROXIMATE = [(js.TauLeap(), case) for case in CASES]
# Fixed steps must be short beside the fastest rate, and the flow of Hybrid has no noise.
APPROXIMATE += [(js.Langevin(0.1), case) for case in ("00001", "00005", "00023", "00028", "00031")]
APPROXIMATE += [(js.TauLeap(dt=0.1), case) for case in ("00001", "00005", "00023", "00032")]
APPROXIMATE += [(js.FixedStep(0.002), case) for case in ("00028", "00033")]
APPROXIMATE += [(js.Hybrid(), case) for case in ("00001", "00029", "00033")]


@pytest.mark.parametrize(("method", "case"), marked(APPROXIMATE))
def test_approximate_methods(data, method, case):
    net, expected, names = dsmts_case(data, case)
    n = 4000 if isinstance(method, js.FixedStep) else 20_000
    stats = js.statistics(net, expected["time"], n=n, seed=0, method=method, save=names)
    for name in names:
        for of, got, column in (("mean", stats.mean, "mean"), ("std", stats.std, "sd")):
            exact = expected[f"{name}-{column}"].values
            allowed = np.maximum(0.02 * exact, SIGMAS * stats.standard_error(name, of))
            assert (np.abs(got(name) - exact) <= allowed + 1e-9).all(), (name, of)
