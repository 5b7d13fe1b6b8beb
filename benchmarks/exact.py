"""The default exact method through `simulate`, against rebop.

    python benchmarks/exact.py [ensembles] [chain] [latency]

On a GPU, `ensembles` gives firings a second at 4,096 and 2^20 chains instead.
"""

import sys
from statistics import geometric_mean

import jax
from common import (
    best,
    firing_rate,
    process_seconds,
    rebop_seconds,
    seconds_a_call,
    timed,
    use_threads,
)
from workloads import EXACT

import jaxsim as js

CHAINS = 2048


def on_a_gpu():
    print(f"{'model':9}{'4,096':>10}{'2^20':>10}   on {jax.devices()[0].device_kind}")
    for name, (net, end) in EXACT.items():
        save = net.species[:9]  # all of ring40's would not fit
        rates = [
            firing_rate(lambda: js.simulate(net, end, n=n, seed=0, save=save))  # noqa: B023
            for n in (4096, 2**20)
        ]
        print(f"{name:9}{rates[0]:10.2g}{rates[1]:10.2g}", flush=True)


def ensemble_row(net, end):
    def run(n=CHAINS, seed=0):
        return js.simulate(net, end, n=n, seed=seed)

    use_threads(1)
    first = timed(lambda: run(64))[1]
    result, seconds = best(run)
    peer = rebop_seconds(net, end) * CHAINS / seconds
    jitted = jax.jit(lambda seed: run(seed=seed))
    under_jit = seconds / best(lambda: jitted(0))[1]
    tenfold = 10 * seconds / best(lambda: run(10 * CHAINS))[1]
    use_threads(2)
    return result.firings.sum() / seconds, peer, under_jit, tenfold, seconds / best(run)[1], first


def ensembles():
    if jax.default_backend() != "cpu":
        return on_a_gpu()
    print("model     firings/s  x rebop   jit  10x n  2 threads  first call, s")
    ratios = []
    for name, (net, end) in EXACT.items():
        row = ensemble_row(net, end)
        ratios.append(row[1])
        print("{:9}{:10.2g}{:9.1f}{:6.2f}{:7.2f}{:11.2f}{:15.2f}".format(name, *row), flush=True)
    return print(f"geometric mean: {geometric_mean(ratios):.1f} x rebop")


def chain():
    """One chain of about 1e7 firings."""
    use_threads(1)
    print("model     firings/s  x rebop")
    for name, end in {"gene": 2.3e5, "schlogl": 1.5e4, "toggle": 1.2e5, "vilar": 6e3}.items():
        net = EXACT[name][0]
        result, seconds = best(lambda: js.simulate(net, end, seed=0))  # noqa: B023
        ratio = rebop_seconds(net, end, budget=1) / seconds
        print(f"{name:9}{result.firings.sum() / seconds:10.2g}{ratio:9.2f}", flush=True)


def latency():
    net = EXACT["gene"][0]
    js.simulate(net, 0.1, n=8, seed=0)
    tiny = seconds_a_call(lambda seed: js.simulate(net, 0.1, n=8, seed=seed, params={"km": 3.0}))
    print(f"a later tiny call: {1e3 * tiny:.2f} ms")
    importing = process_seconds("-c", "import jaxsim") - process_seconds("-c", "import jax")
    print(f"import, beyond JAX's: {importing:.2f} s")
    command = "run gene_expression --until 200 -n 10000 --seed 0"
    print(f"jaxsim {command}: {process_seconds('-m', 'jaxsim', *command.split()):.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ensembles, chain, latency)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
