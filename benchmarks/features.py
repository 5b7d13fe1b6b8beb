"""What events, saving, sums and uneven sweeps cost, as a share of the plain firings a second.

python benchmarks/features.py
"""

import resource
import sys

import numpy as np
from common import firing_rate, use_threads
from workloads import EXACT

import jaxsim as js

CHAINS = 2048


def run(net, end, solve=js.simulate, **options):
    return lambda: solve(net, end, **{"n": CHAINS, "seed": 0} | options)


def share(call, plain):
    """They take turns, so that a busy spell of the machine slows both."""
    ours, theirs = np.max([[firing_rate(own, 1) for own in (call, plain)] for _ in range(8)], 0)
    return ours / theirs


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def main():
    for n in (10**5, 10**8):
        js.statistics(js.models.birth_death(), [0.1], n=n, seed=0, histogram=["X"])
        print(f"peak memory after statistics of {n:.0e} chains: {peak_megabytes():.0f} MB")
    use_threads(1)
    gene, end = EXACT["gene"]
    wave = js.Network(["0 -> M @ km*(1 + sin(t/5))", *gene.reactions[1:]], gene.params)
    steps = js.Steps({10.0 * k: 1.0 + 2 * (k % 2) for k in range(20)})
    variants = {
        "20 steps of an input": gene.replace(params={"km": steps}),
        "20 timed events": gene.replace(events=js.Event(every=10, set={"M": "M + 1"})),
        "a condition on a count": gene.replace(events=js.Event(when="M > 18", set={"M": 10})),
        "a rate with sin(t)": wave,
    }
    for label, net in variants.items():
        print(f"{label:34}{share(run(net, end), run(gene, end)):6.0%}", flush=True)
    uneven, even = np.geomspace(0.1, 10, 16), np.full(16, 2.2)
    sweeps = [run(gene, end, n=CHAINS // 8, sweep={"km": km}) for km in (uneven, even)]
    print(f"{'a sweep 100-fold uneven in work':34}{share(*sweeps):6.0%}")
    for name, (net, end) in EXACT.items():
        dense = share(run(net, np.linspace(0, end, 1001)), run(net, end))
        summed = share(run(net, end, js.statistics), run(net, end))
        print(f"{name:9}1,001 saved times {dense:4.0%}, statistics {summed:4.0%}", flush=True)


if __name__ == "__main__":
    main()
