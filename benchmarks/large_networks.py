"""The default method on BioNetGen networks, against bngsim's SSA.

    python benchmarks/large_networks.py FOLDER [NAME ...]

The last column is the largest difference between the two in a group's mean at the end time, in
standard errors.
"""

import sys
from pathlib import Path

import numpy as np
from common import bngsim_paths, timed, use_threads

import jaxsim as js

# The end time, our number of chains, and bngsim's.
RUNS = {
    "multistate": (20.0, 2048, 200),
    "multisite2": (2.0, 128, 16),
    "egfr_net": (1.0, 64, 8),
    "BCR": (0.1, 32, 4),
    "fceri_gamma2": (30.0, 32, 4),
}


def compare(path, end, ours, theirs):
    def start():
        net = js.load(path)
        return js.simulate(net, end / 1e4, n=ours, seed=0, save=list(net.observables)).network

    net, first = timed(start)
    groups = list(net.observables)
    run, seconds = timed(lambda: js.simulate(net, end, n=ours, seed=0, save=groups))
    peer = bngsim_paths(path)
    peer(end / 1e4, 0)
    results, peer_seconds = timed(lambda: [peer(end, seed) for seed in range(theirs)])
    rate = run.firings.sum() / seconds
    peer_rate = sum(result.solver_stats["n_steps"] for result in results) / peer_seconds
    peer_means = np.mean([np.asarray(result.observables)[-1] for result in results], 0)
    gaps = np.abs([run.mean(group)[-1] for group in groups] - peer_means)
    errors = np.sqrt(
        [run.var(group)[-1] * (1 / ours + 1 / theirs) + 1 / theirs**2 for group in groups]
    )
    return (
        len(net.reactions),
        repr(run.method),
        rate,
        rate / peer_rate,
        first,
        (gaps / errors).max(),
    )


if __name__ == "__main__":
    use_threads(1)
    print("model         reactions  method       firings/s  x bngsim  load and compile, s  gap")
    for name in sys.argv[2:] or RUNS:
        row = compare(Path(sys.argv[1]) / f"{name}.net", *RUNS[name])
        print("{:14}{:9,}  {:12}{:10.2g}{:10.1f}{:21.1f}{:5.1f}".format(name, *row), flush=True)
