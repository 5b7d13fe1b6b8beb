"""Moment closure against plain NumPy and SciPy. Run on one core: taskset -c 0 python ..."""

import jax
import numpy as np
from common import best, timed
from numpy.polynomial.chebyshev import chebvander
from scipy.integrate import solve_ivp

import jaxsim as js


def numpy_continuation(k4s, order=12, top=200):
    """Schlögl's means by damped Newton in a Chebyshev basis, continued in order and then in k4."""
    x = np.arange(top + 1.0)
    basis, up, down = (chebvander(2 * (x + step) / top - 1, order)[:, 1:] for step in (0, 1, -1))
    fixed = (0.15 * x * (x - 1) + 20)[:, None] * (up - basis)
    fixed += (0.0015 * x * (x - 1) * (x - 2))[:, None] * (down - basis)
    decay = x[:, None] * (down - basis)

    def density(weights):
        exponent = basis[:, : len(weights)] @ weights
        p = np.exp(exponent - exponent.max())
        return p / p.sum()

    def newton(weights, k4):
        own, drift = basis[:, : len(weights)], (fixed + k4 * decay)[:, : len(weights)]
        for _ in range(200):
            p = density(weights)
            centred = own - p @ own
            inverse = np.linalg.pinv((drift.T * p) @ centred, rcond=1e-15)
            step = -inverse @ (p @ drift)
            size = p @ (centred @ step) ** 2
            if size < 1e-12:
                break
            length = 1.0
            while length > 1e-6:
                trial = density(weights + length * step)
                if p @ (centred @ (inverse @ (trial @ drift))) ** 2 < size:
                    break
                length /= 2
            weights = weights + length * step
        return weights

    weights = np.polynomial.chebyshev.chebfit(2 * x / top - 1, -((x - 85) ** 2) / 240, 2)[1:]
    for own in range(2, order + 1, 2):
        weights = newton(np.pad(weights, (0, own - len(weights))), k4s[0])
    return np.array([density(weights := newton(weights, k4)) @ x for k4 in k4s])


def schlogl_sweep(points):
    net, k4 = js.models.schlogl(), np.linspace(2, 5, points)

    def sweep(k4):
        return js.moments.stationary(net, sweep={"k4": k4}).mean("X")

    first = timed(lambda: sweep(k4))[1]
    means, later = best(lambda: sweep(k4), 5)
    plain, seconds = best(lambda: numpy_continuation(k4))
    print(
        f"Schlögl, order 12, {points} points: first call {first:.1f} s, then {later:.3f} s; "
        f"NumPy {seconds:.3f} s, {seconds / later:.1f} times as long. "
        f"Means differ by {np.abs(means / plain - 1).max():.0e}"
    )
    if points == 300:
        jitted = jax.jit(sweep)
        first = timed(lambda: jitted(k4))[1]
        print(f"  under jit: first call {first:.1f} s, then {best(lambda: jitted(k4))[1]:.3f} s")


def twenty_species():
    lines = [f"0 <-> X{i} @ k, 1\nX{i} + X{(i + 1) % 20} -> X{(i + 2) % 20} @ c" for i in range(20)]
    net = js.Network(lines, {"k": 20.0, "c": 0.02})
    built = timed(lambda: js.moments.equations(net, 2).A)[1]
    first = timed(lambda: js.moments.solve(net, 10.0))[1]
    result, later = best(lambda: js.moments.solve(net, 10.0))
    print(
        f"20 species, 230 equations: A and A' in {built:.2f} s; solve, first call {first:.1f} s, "
        f"then {later:.3f} s (mean {result.mean('X0')[-1]:.4f})"
    )


def gene_sweep(points=200):
    net, km, times = (
        js.models.gene_expression(),
        np.linspace(1, 5, points),
        np.linspace(0, 100, 101),
    )

    def rates(_, y, km):
        m, p, mm, mp, pp = y
        covariances = (
            km + 0.2 * m - 0.4 * mm,
            2 * mm - 0.25 * mp,
            2 * m + 0.05 * p + 4 * mp - 0.1 * pp,
        )
        return km - 0.2 * m, 2 * m - 0.05 * p, *covariances

    def by_scipy():
        options = {"t_eval": times, "rtol": 1e-8, "atol": 1e-10, "method": "LSODA"}
        return np.array(
            [solve_ivp(rates, (0, 100), [0] * 5, args=(k,), **options).y[4] for k in km]
        )

    ours, seconds = best(lambda: js.moments.solve(net, times, sweep={"km": km}).var("P"))
    theirs, slower = best(by_scipy, 1)
    print(
        f"Gene expression, order 2, {points} points: {seconds:.3f} s; SciPy's LSODA takes "
        f"{slower / seconds:.1f} times as long. "
        f"Variances differ by {np.abs(ours - theirs).max():.0e}"
    )


if __name__ == "__main__":
    schlogl_sweep(300)
    twenty_species()
    gene_sweep()
    schlogl_sweep(3000)
