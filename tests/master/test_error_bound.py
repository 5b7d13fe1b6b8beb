"""The true error against `.error`, on random networks that share one compiled program."""

import itertools
import os

import numpy as np
import pytest
from numpy.polynomial import Polynomial
from scipy import integrate, linalg

import jaxsim as js
from jaxsim.master import pade

CASES = int(os.environ.get("JAXSIM_RANDOM_CASES", 8))
SIDES = "0", "A", "B", "A + B"
STEPS = [f"{left} -> {right}" for left, right in itertools.permutations(SIDES, 2)]
SIGNAL = "a*(1 + sin(w*t)) + b*exp(-((t - c)/d)^2) + e*abs(t - f) + g*sqrt(t)"
SIZE, TIMES = 6, [0.3, 2.0]
VARYING = 0, 4, 6, 11


def network(signal):
    lines = [f"{x} @ k{j}{signal * (j in VARYING)}" for j, x in enumerate(STEPS)]
    names = [f"k{j}" for j in range(len(STEPS))] + list("awbcdefg")
    return js.Network(lines, dict.fromkeys(names, 1.0), {"A": 3, "B": 1})


LEVEL, SMOOTH = network(""), network(f"*({SIGNAL})")


def generators(rates):
    """The level and the varying part, on a box with walls, built reaction by reaction."""
    parts = np.zeros((2, *[SIZE] * 4))
    for state in np.ndindex(SIZE, SIZE):
        each = zip(LEVEL.stoichiometry.T, LEVEL.propensities(state) * rates, strict=True)
        for j, (change, rate) in enumerate(each):
            if rate and max(state + change) < SIZE:
                parts[int(j in VARYING), *state, *state] -= rate
                parts[int(j in VARYING), *(state + change), *state] += rate
    return parts.reshape(2, SIZE**2, -1)


def level_reference(parts, p, _):
    return [linalg.expm(parts.sum(0) * t) @ p for t in TIMES]


def smooth_reference(parts, p, shape):
    a, w, b, c, d, e, f, g = shape

    def matrix(root, _=None):  # in the square root of time, which makes the signal smooth at 0
        t = root**2
        signal = a * (1 + np.sin(w * t)) + b * np.exp(-(((t - c) / d) ** 2)) + e * abs(t - f)
        return 2 * root * (parts[0] + (signal + g * root) * parts[1])

    found, stops = {}, np.unique(np.clip([0, *TIMES, f, c - 6 * d, c, c + 6 * d], 0, 2))
    for span in itertools.pairwise(stops):
        options = {"Dfun": matrix, "tfirst": True, "rtol": 1e-13, "atol": 1e-15, "mxstep": 10**6}
        p = integrate.odeint(lambda x, p: matrix(x) @ p, p, np.sqrt(span), **options)[-1]
        found[span[1]] = p
    return [found[t] for t in TIMES]


def worst_ratio(net, reference, method, decades, tolerances):
    ratios = []
    for seed in range(CASES):
        rng = np.random.default_rng(seed)
        rates = 10 ** rng.uniform(-1, rng.uniform(0, decades), len(STEPS))
        if decades > 3:  # Magnus steps are for fast rates beside slow ones that vary
            rates[list(VARYING)] = 10 ** rng.uniform(-1, 0, len(VARYING))
        rates *= rng.random(len(STEPS)) < 0.6
        a, b, e, g = rng.uniform(0, 2, 4) * (rng.random(4) < 0.6)
        w, d = 10 ** rng.uniform((0, -3), (1.3, 0))
        shape = a, w, b / d, rng.uniform(0, 2), d, e, rng.uniform(0, 2), g
        tol = 10 ** rng.uniform(*tolerances)
        options = {"boundary": "reflecting", "method": method}
        options["params"] = dict(zip(net.params, [*rates, *shape], strict=True))
        found = js.master.solve(net, TIMES, tol, dict.fromkeys("AB", (0, SIZE - 1)), **options)
        exact = reference(generators(rates), np.eye(SIZE**2)[3 * SIZE + 1], shape)
        true = np.abs(found.pmf("A", "B", size=SIZE).reshape(2, -1) - exact).sum(1)
        ratios.append((true / (found.error + 3e-12)).max())  # the reference has an error too
    print(f"{method}: true error / .error is at most {max(ratios):.2g} in {CASES} cases")
    return max(ratios)


def test_implicit_steps():
    assert worst_ratio(LEVEL, level_reference, "implicit", 3, (-9, -4)) <= 1


def test_series_for_rates_that_vary():
    assert worst_ratio(SMOOTH, smooth_reference, "uniformization", 2, (-9, -4)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("method", "decades"), [("dense", 1.5), (None, 8)])
def test_magnus_steps_for_rates_that_vary(method, decades):
    assert worst_ratio(SMOOTH, smooth_reference, method, decades, (-5, -3)) <= 1


def test_the_constants_of_the_implicit_bound():
    top, bottom = (Polynomial(x[::-1].astype(float)) for x in pade.polynomials())
    weights = pade.fractions()
    for z in (-0.5, -4.0, -300.0):
        parts, r = z / (weights.poles - z), top(z) / bottom(z)
        assert 1 + (weights.step @ parts).real == pytest.approx(r, abs=1e-13)
        miss = ((weights.first + r * weights.second) @ parts).real + weights.moved * (r - 1)
        assert miss == pytest.approx(z**12 / bottom(z) ** 2, abs=1e-12)
    rho = Polynomial((bottom**2).coef[-2::-1] / np.cumprod([1.0, *range(1, 12)]))
    gain = 1 + integrate.quad(lambda u: abs(rho(u)), 0, 2, limit=400, epsabs=1e-4)[0]
    assert gain <= pade.GAIN <= gain + 0.01
