"""The exact methods as a network grows, against the better of rebop and bngsim.

python benchmarks/crossover.py
"""

from common import bngsim_seconds, rebop_seconds, timed, use_threads
from workloads import gene_ring, ring

import jaxsim as js


def row(net, method=None, n=128):
    end = 1800 / len(net.reactions)

    def run(end):
        return js.simulate(net, end, n=n, seed=0, method=method, save=["X0"])

    first = timed(lambda: run(end / 1000))[1]
    result, seconds = timed(lambda: run(end))
    peers = [peer(net, end, 0.1) * n / seconds for peer in (rebop_seconds, bngsim_seconds)]
    return len(net.reactions), repr(result.method), result.firings.sum() / seconds, *peers, first


if __name__ == "__main__":
    use_threads(1)
    for make, each in (ring, 3), (gene_ring, 2):
        print(
            f"{make.__name__}\nreactions  method       firings/s  x rebop  x bngsim  first call, s"
        )
        for reactions in (10, 30, 100, 300, 1000):
            cells = row(make(round(reactions / each)))
            print("{:9}  {:12}{:10.2g}{:9.1f}{:10.1f}{:15.1f}".format(*cells), flush=True)
