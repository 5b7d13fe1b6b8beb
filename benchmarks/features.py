"""What inputs, events, sums and uneven sweeps cost, as a share of the plain firings a second.

python benchmarks/features.py
"""

import resource
import sys

import numpy as np
from common import firing_rate, use_threads
from workloads import EXACT

import jaxsim as js

CHAINS = 2048


def rate(net, end, solve=js.simulate, **options):
    return firing_rate(lambda: solve(net, end, **{"n": CHAINS, "seed": 0} | options))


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
    plain = rate(gene, end)
    for label, net in variants.items():
        print(f"{label:34}{rate(net, end) / plain:6.0%}", flush=True)
    print(f"{'1,001 saved times':34}{rate(gene, np.linspace(0, end, 1001)) / plain:6.0%}")
    uneven, even = np.geomspace(0.1, 10, 16), np.full(16, 2.2)
    shares = [rate(gene, end, n=CHAINS // 8, sweep={"km": km}) for km in (uneven, even)]
    print(f"{'a sweep 100-fold uneven in work':34}{shares[0] / shares[1]:6.0%}")
    for name, (net, end) in EXACT.items():
        share = rate(net, end, js.statistics) / rate(net, end)
        print(f"{'statistics of ' + name:34}{share:6.0%}", flush=True)


if __name__ == "__main__":
    main()
