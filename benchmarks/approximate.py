"""The approximate methods against our exact one and GillesPy2's tau-leaping.

    python benchmarks/approximate.py [FIGURE.png]

With a path, it draws accuracy against time on dimer decay instead.
"""

import sys

import numpy as np
from common import best, gillespy2_tau_seconds, timed, use_threads
from workloads import DIMER_DECAY, TELEGRAPH

import jaxsim as js


def seconds_a_path(net, end, method, n):
    return best(lambda: js.simulate(net, end, n=n, seed=0, method=method))[1] / n


def ratios():
    exact, leap = (seconds_a_path(DIMER_DECAY, 30.0, m, 256) for m in (js.Direct(), js.TauLeap()))
    peer = gillespy2_tau_seconds(DIMER_DECAY, 30.0)
    print(f"dimer decay, TauLeap(): {exact / leap:.1f} x Direct(), {peer / leap:.0f} x GillesPy2")
    exact = seconds_a_path(TELEGRAPH, 10.0, js.Direct(), 64)
    for method in (js.Hybrid(), js.Hybrid(["P"]), js.TauLeap()):
        ratio = exact / seconds_a_path(TELEGRAPH, 10.0, method, 512)
        print(f"telegraph gene, {method!r}: {ratio:.0f} x Direct()")


def figure(path, n=20_000):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    def solve(method, seed=0):
        js.statistics(DIMER_DECAY, [1e-3], n=64, seed=seed, method=method)
        return timed(lambda: js.statistics(DIMER_DECAY, [1, 10, 30], n=n, seed=seed, method=method))

    def error(stats):
        pairs = (stats.mean, exact.mean), (stats.std, exact.std)
        return max(np.abs(a(x) / b(x) - 1).max() for a, b in pairs for x in DIMER_DECAY.species)

    use_threads(2)
    exact, exact_seconds = solve(js.Direct(), seed=1)
    families = {
        "TauLeap(epsilon)": (js.TauLeap, (0.01, 0.03, 0.1, 0.3), "o-"),
        "TauLeap(dt)": (lambda dt: js.TauLeap(dt=dt), (0.002, 0.004, 0.008, 0.016), "s--"),
        "Langevin(dt)": (js.Langevin, (0.002, 0.004, 0.008, 0.016), "^-."),
    }
    ax = Figure(figsize=(6.5, 4), layout="constrained").subplots()
    for label, (make, settings, style) in families.items():
        runs = [solve(make(setting)) for setting in settings]
        points = [(seconds / exact_seconds, 100 * error(stats)) for stats, seconds in runs]
        print(label, points, flush=True)
        ax.loglog(*zip(*points, strict=True), style, label=label)
        for setting, point in zip(settings, points, strict=True):
            ax.annotate(f"{setting:g}", point, (4, 4), textcoords="offset points", fontsize=8)
    ax.axhspan(0, 200 / np.sqrt(n), color="0.9", label="sampling noise (2 standard errors)")
    ax.axvline(1, color="black", label="Direct()")
    ax.set(xlabel="time, as a share of the exact method's", ylabel="worst error in a mean or sd, %")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    ax.legend(fontsize="small")
    ax.figure.savefig(path, dpi=130)


if __name__ == "__main__":
    use_threads(1)
    figure(sys.argv[1]) if sys.argv[1:] else ratios()
