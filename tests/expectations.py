"""Checks of samples against exact answers, with bounds from the standard error."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import jaxsim as js

SIGMAS = 4.5  # a right answer fails one check in 150,000
EXACT = [js.Direct(), js.FirstReaction(), js.NextReaction(), js.Rejection()]


def assert_mean(sample, expected):
    sample = np.asarray(sample, float)
    error = sample.std() / np.sqrt(sample.size)
    assert abs(sample.mean() - expected) <= SIGMAS * error, (sample.mean(), expected, error)


def assert_moments(sample, mean, variance):
    assert_mean(sample, mean)
    assert_mean((np.asarray(sample) - mean) ** 2, variance)


def assert_poisson(sample, mean):
    assert_moments(sample, mean, mean)


def assert_frequency(happened, probability):
    happened = np.asarray(happened)
    assert stats.binomtest(int(happened.sum()), happened.size, probability).pvalue > 1e-5


def random_network(seed, species=4, reactions=7):
    """Mass action of every order and a few other laws, in which nothing can blow up."""
    rng = np.random.default_rng(seed)
    names = [f"X{i}" for i in range(species)]
    lines = [f"0 -> {name} @ {rng.uniform(1, 5):.3f}" for name in names]
    for _ in range(reactions):
        reactants = rng.choice(names, rng.integers(1, 4))
        products = rng.choice(names, rng.integers(0, len(reactants) + 1))
        a, b = rng.choice(names, 2)
        law = rng.choice(
            [
                f"@ k*{0.2 ** len(reactants):.4f}",
                f"@ {rng.uniform(0, 0.3):.3f}",
                f"; k*hill({a}, 5, h) + exp(-{b})",
                f"; log(1 + {a})*{b}/(3 + {b})",
            ]
        )
        lines.append(f"{' + '.join(reactants)} -> {' + '.join(products) or 0} {law}")
    initial = dict(zip(names, rng.integers(0, 20, species), strict=True))
    return js.Network(lines, {"k": 2.0, "h": 2.5}, initial)


def dsmts_case(data, case, level="l3v2"):
    folder = Path(data) / "dsmts" / case
    expected = pd.read_csv(folder / f"{case}-results.csv")
    names = [column[:-5] for column in expected if column.endswith("-mean")]
    return js.load(folder / f"{case}-sbml-{level}.xml"), expected, names
