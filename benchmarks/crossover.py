"""Firings a second of the exact methods as a network grows: where the default changes.

python benchmarks/crossover.py
"""

from common import firing_rate, rebop_seconds, timed, use_threads
from workloads import ring

import jaxsim as js

METHODS = js.Direct(), js.Rejection(), js.NextReaction()


def row(size):
    net, end = ring(size), 600 / size
    cells = []
    for method in METHODS:

        def run(n=128, method=method):
            return js.simulate(net, end, n=n, seed=0, method=method, save=["X0"])

        first = timed(lambda: run(16))[1]
        cells.append(f"{firing_rate(run, 2):9.2g} ({first:4.1f} s)")
    return *cells, f"{run().firings.mean() / rebop_seconds(net, end, 0.1):9.2g}"


if __name__ == "__main__":
    use_threads(1)
    print("reactions", *(f"{method!r:>18}" for method in METHODS), "    rebop   (first call)")
    for size in (12, 20, 30, 40, 60, 100, 333):
        print(f"{3 * size:9}", *row(size), flush=True)
