"""The master equation beside SciPy, at an L1 error of 1e-8.

    taskset -c 0 python benchmarks/master_equation.py [gene] [toggle] [schlogl] [million]

On a GPU, `python benchmarks/master_equation.py million` reports the device's time and memory.

SciPy is given its matrix ready made. jaxsim is timed from the network, once it has compiled.
"""

import sys

import jax
import numpy as np
from common import best, timed
from scipy import integrate, linalg, sparse
from scipy.sparse.linalg import expm_multiply

import jaxsim as js

TOGGLE = js.Network(
    """
    0 -> U ; a*repress(V, K, 2)
    0 -> V ; a*repress(U, K, 2)
    U -> 0 @ g
    V -> 0 @ g
    """,
    params={"a": 100.0, "K": 30.0, "g": 1.0},
)
CASCADE = js.Network(
    """
    0 -> A @ 45
    A -> B @ 1
    B -> C @ 1
    C -> 0 @ 1
    """
)
CASES = {
    "gene": (js.models.gene_expression(), {"M": (0, 45), "P": (0, 900)}, 100.0),
    "toggle": (TOGGLE, {"U": (0, 199), "V": (0, 199)}, 20.0),
    "schlogl": (js.models.schlogl(), {"X": (0, 200)}, 10.0),
}


def generator(net, bounds):
    """The truncated generator and the start, built apart from jaxsim's solvers."""
    shape = [bounds[name][1] + 1 for name in net.species]
    states = np.indices(shape).reshape(len(shape), -1).T
    rates = net.propensities(states)
    matrix = sparse.diags_array(-rates.sum(1))
    for change, rate in zip(net.stoichiometry.T, rates.T, strict=True):
        (inside,) = np.nonzero(((states + change >= 0) & (states + change < shape)).all(1))
        targets = np.ravel_multi_index((states[inside] + change).T, shape)
        matrix = matrix + sparse.coo_array((rate[inside], (targets, inside)), matrix.shape)
    return matrix.tocsr(), 1.0 * (states == net.amounts).all(1)


def by_dense_expm(matrix, start, times):
    step, rows = linalg.expm(matrix.toarray() * times[1]), [start]
    for _ in times[1:]:
        rows.append(step @ rows[-1])
    return np.array(rows)


def by_banded_lsoda(matrix, start, times, rtol):
    bands = np.zeros((3, len(start)))
    bands[0, 1:], bands[1], bands[2, :-1] = (matrix.diagonal(k) for k in (1, 0, -1))
    options = {"Dfun": lambda *_: bands, "ml": 1, "mu": 1, "rtol": rtol, "atol": rtol / 100}
    return integrate.odeint(lambda p, _: matrix @ p, start, times, mxstep=10**6, **options)


def loosest_lsoda(matrix, start, times, exact):
    """A solve at the loosest tolerance that comes within 1e-8 of `exact`."""
    for rtol in 10 ** -np.arange(7, 13, 0.25):
        if np.abs(by_banded_lsoda(matrix, start, times, rtol) - exact).sum(1).max() <= 1e-8:
            break
    return lambda: by_banded_lsoda(matrix, start, times, rtol)


def peers(name, matrix, start, times):
    if name != "schlogl":
        options = {"start": 0, "stop": times[-1], "num": len(times)}
        return {"expm_multiply": timed(lambda: expm_multiply(matrix, start, **options))}
    dense = best(lambda: by_dense_expm(matrix, start, times), 20)
    lsoda = best(loosest_lsoda(matrix, start, times, dense[0]), 20)
    return {"dense expm": dense, "banded LSODA": lsoda}


def first_and_later(call, repeats):
    first = timed(call)[1]
    return first, *best(call, repeats)


def compare(name):
    net, bounds, end = CASES[name]
    times, repeats = np.linspace(0, end, 11), 20 if name == "schlogl" else 2
    first, _, found = first_and_later(lambda: js.master.solve(net, times), repeats)
    _, result, given = first_and_later(lambda: js.master.solve(net, times, bounds=bounds), repeats)
    print(f"{name}: {given:.4f} s, .error {result.error[-1]:.1e}")
    print(f"  with no bounds: {found:.3f} s, and {first:.2f} s at first")
    pmf = result.pmf(*net.species).reshape(len(times), -1)
    for peer, (theirs, seconds) in peers(name, *generator(net, bounds), times).items():
        gap = np.abs(pmf - theirs).sum(1).max()
        print(f"  {peer}: {seconds:.4f} s, {seconds / given:.1f}x ours, L1 difference {gap:.1e}")

    def means(params):
        return js.master.solve(net, times, bounds=bounds, params=params).mean(net.species[-1]).sum()

    gradient = jax.jit(jax.grad(means))
    print(f"  a gradient: {best(lambda: gradient(net.params), repeats)[1] / given:.1f} solves")


def million():
    import resource

    bounds = dict.fromkeys(CASCADE.species, (0, 99))
    result, first = timed(lambda: js.master.solve(CASCADE, 5.0, bounds=bounds))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(f"million: {result!r}\n  {first:.1f} s with compiling, peak host memory {peak:.2f} GB")
    del result
    device = jax.devices()[0]
    if device.platform == "cpu":
        return
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use", np.nan) / 1e9
    print(f"  peak device memory {peak:.2f} GB")
    again = timed(lambda: js.master.solve(CASCADE, 5.0, bounds=bounds))[1]
    means = jax.jit(lambda end: js.master.solve(CASCADE, end, bounds=bounds).mean("C"))
    jitted = best(lambda: means(5.0), 2)[1]
    print(f"  again: {again:.2f} s, and {jitted:.3f} s under jit, for the means alone")


if __name__ == "__main__":
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in sys.argv[1:] or ["million", *CASES]:
        million() if name == "million" else compare(name)
