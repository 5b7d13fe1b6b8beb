"""Fits of published data from starts 10 times off, and how often intervals cover the truth.

    python benchmarks/fitting.py [rest] [induced] [influenza] [coverage]

The data are read from $JAXSIM_TEST_DATA/measurements. Each case runs in a new process, so its first
time includes compiling. The peer is what a user would write with SciPy: the same likelihood from
sparse matrices or LSODA, and L-BFGS-B on finite differences.
"""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from common import timed
from scipy import integrate, optimize, sparse
from scipy.sparse import linalg

import jaxsim as js

FOLDER = Path(os.environ.get("JAXSIM_TEST_DATA", "."), "measurements")


def dusp1(**where):
    return js.Snapshots(FOLDER / "dusp1_smfish.csv", "time_min", {"M": "rna_nuc"}, where=where)


def report(name, call):
    (found, first), (_, later) = timed(call), timed(call)
    print(
        f"{name}: log-likelihood {found.log_likelihood:.4f} after {found.evaluations} evaluations, "
        f"{first:.1f} s at first and {later:.2f} s later"
    )
    return found, later


def by_scipy(loss, start, ours):
    with warnings.catch_warnings(action="ignore"):
        found, seconds = timed(lambda: optimize.minimize(loss, np.log(start), method="L-BFGS-B"))
    print(
        f"  SciPy reaches {-found.fun:.4f}, with no errors, in {seconds / ours:.2f}x the later time"
    )


def telegraph_parts(size):
    """The generator is these matrices, times k_on, k_off, km and gm."""
    counts, same = np.arange(size, dtype=float), sparse.eye_array(size)
    birth = sparse.diags_array(np.ones(size - 1), offsets=-1)
    death = sparse.diags_array(counts[1:], offsets=1)
    pairs = [([[0, 0], [1, 0]], same), ([[0, 1], [0, 0]], same), ([[0, 0], [0, 1]], birth)]
    flows = [sparse.kron(own, np.array(gene)) for gene, own in [*pairs, (np.eye(2), death)]]
    return [(flow - sparse.diags_array(flow.sum(0))).tocsc() for flow in flows]


def scipy_stationary(parts, rates):
    matrix = sum(rate * part for rate, part in zip(rates, parts, strict=True))
    p = np.append(1, linalg.spsolve(matrix[1:, 1:], -matrix[1:, [0]].toarray()))
    return p / p.sum()


def rest():
    cells, start = dusp1(time_min=0), {"k_on": 12.5, "k_off": 1.55, "km": 2180.0}
    gene = js.models.telegraph()
    found, seconds = report(
        "DUSP1, time 0", lambda: js.fit(gene, cells, start, initial=js.Stationary())
    )
    parts, counts = telegraph_parts(found.bounds["M"][1] + 1), cells.values[:, 0].astype(int)

    def loss(logs):
        p = scipy_stationary(parts, [*np.exp(logs), 1]).reshape(-1, 2).sum(1)
        return -np.log(np.maximum(p[counts], 1e-300)).sum()

    by_scipy(loss, list(start.values()), seconds)


def induced():
    lines = "Off <-> On @ k_on*(1 + rise*t*exp(-fade*t)), k_off\nOn -> On + M @ km\nM -> 0 @ gm"
    start = {"k_on": 0.05, "k_off": 0.03, "km": 0.6, "gm": 0.06, "rise": 0.15, "fade": 0.005}
    gene, cells = js.Network(lines, start, {"Off": 1}), dusp1(replicate=1)
    report("DUSP1, 12 times", lambda: js.fit(gene, cells, start, initial=js.Stationary()))


def influenza():
    path = FOLDER / "influenza_boarding_school_1978.csv"
    flu = js.TimeCourse(path, "day", {"I": "in_bed"}, js.Normal("sd"))
    start = {"beta": 16.7, "gamma": 0.044, "sd": 100.0}
    sir = js.Network("S + I -> 2 I @ beta/763\nI -> R @ gamma", start, {"S": 762, "I": 1})
    seconds = report("influenza", lambda: js.fit(sir, flu, start, via="ode"))[1]

    def loss(logs):
        beta, gamma, sd = np.exp(logs)

        def rates(y, _):
            return -beta * y[0] * y[1] / 763, (beta * y[0] / 763 - gamma) * y[1]

        ill = integrate.odeint(rates, [762, 1], np.arange(15), rtol=1e-10)[1:, 1]
        return (((ill - flu.values[:, 0]) / sd) ** 2 / 2 + np.log(sd * (2 * np.pi) ** 0.5)).sum()

    by_scipy(loss, list(start.values()), seconds)


def coverage(count=200):
    truth, random = {"k_on": 0.8, "k_off": 1.5, "km": 25.0}, np.random.default_rng(0)
    hits = []
    for _ in range(count):
        cells = js.Snapshots({"M": random.poisson(25 * random.beta(0.8, 1.5, 1000))}, columns="M")
        ends = js.fit(js.models.telegraph(), cells, list(truth)).intervals()
        hits.append([ends[name][0] < value < ends[name][1] for name, value in truth.items()])
    shares = ", ".join(f"{name} {x:.1%}" for name, x in zip(truth, np.mean(hits, 0), strict=True))
    print(f"95% intervals of {count} synthetic sets of 1,000 cells cover {shares}")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (rest, induced, influenza, coverage)}
    wanted = sys.argv[1:] or list(cases)
    if len(wanted) > 1:
        for name in wanted:
            subprocess.run([sys.executable, __file__, name], check=True)
    elif wanted != ["coverage"] and not FOLDER.is_dir():
        print(f"{wanted[0]}: skipped, as there is no folder {FOLDER}")
    else:
        cases[wanted[0]]()
