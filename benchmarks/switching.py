"""Switching rates and rare events with default settings, against the master equation.

python benchmarks/switching.py [REPEATS]

With REPEATS, each estimate is made with that many seeds, to see whether its errors are honest.
"""

import sys

import numpy as np
from common import firing_rate, timed

import jaxsim as js

SCHLOGL, SETS = js.models.schlogl(), ("X < 20", "X > 60")
BURSTS = js.Network("0 -> geometric(10) P @ 4 \n P -> 0 @ 1")
# The network, the species, the count to reach, the time, and bounds that hold that count.
RARE = {
    "birth and death": (js.models.birth_death(), "X", 43, 10.0, {}),
    "a race against time": (js.models.birth_death(), "X", 20, 0.26, {}),
    "Schlögl": (SCHLOGL, "X", 172, 10.0, {}),
    "telegraph": (js.models.telegraph(), "M", 80, 20.0, {}),
    "gene expression": (js.models.gene_expression(), "P", 950, 100.0, {"M": (0, 55)}),
    "huge bursts": (BURSTS, "P", 400, 5.0, {"P": (0, 600)}),
}


def report(name, estimate, exact, repeats):
    """`estimate(seed)` gives values, their standard errors, and the firings that they took."""
    first = timed(lambda: estimate(0))[1]
    runs, seconds = timed(lambda: [estimate(seed) for seed in range(1, repeats + 1)])
    values, errors, firings = map(np.array, zip(*runs, strict=True))
    scores = (values - exact) / errors
    print(
        f"{name:24} exact {np.ravel(exact)[0]:.3g}, relative error {np.mean(errors / values):.1%}, "
        f"first call {first:.2f} s, later {seconds / repeats:.2f} s; off by {scores.mean():+.2f} "
        f"errors on average, {np.sqrt(np.mean(scores**2)):.2f} rms",
        flush=True,
    )
    return firings.sum() / seconds


def switching_rates(repeats):
    def estimate(seed):
        found = js.switching.rates(SCHLOGL, *SETS, seed=seed)
        return found.rates, found.standard_errors, found.firings

    exact = [
        1 / js.master.first_passage(SCHLOGL, goal, [0.01], initial={"X": edge}).mean
        for edge, goal in ((19, SETS[1]), (61, SETS[0]))
    ]
    pace = report("rates, Schlögl", estimate, np.array(exact), repeats)
    plain = firing_rate(lambda: js.simulate(SCHLOGL, [100.0], n=2048, seed=0))
    print(f"  firings a second: {pace / plain:.2f} of simulate's")


def rare_event(name, net, species, count, t_max, bounds, repeats):
    condition = f"{species} >= {count}"

    def estimate(seed):
        found = js.switching.rare(net, condition, t_max, coordinate=species, seed=seed)
        return found.probability, found.standard_error, found.firings

    bounds = {species: (0, count)} | bounds
    exact = js.master.first_passage(net, condition, [t_max], bounds=bounds).probability
    report(f"rare, {name}", estimate, float(exact), repeats)


def main(repeats=1):
    switching_rates(repeats)
    for name, case in RARE.items():
        rare_event(name, *case, repeats)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
