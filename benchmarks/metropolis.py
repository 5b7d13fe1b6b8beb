"""Metropolis steps and spin flips a second, beside BlackJAX and Numba where they are installed.

    taskset -c 0 python benchmarks/metropolis.py [sample] [ising]

A flip is an attempt, accepted or not. On a GPU the peers are left out.
"""

import importlib.util
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from common import best, timed

import jaxsim as js

ON_GPU = jax.default_backend() != "cpu"
TEMPERATURES = 1.5, 2.269, 3.5


def has_peer(name):
    return not ON_GPU and importlib.util.find_spec(name)


def two_gaussians(point):
    x, y = point
    first = -((x + 10 * y - 1) ** 2) - (x - 0.1 * y + 2) ** 2
    return jnp.logaddexp(first, -((x - 5 * y + 2) ** 2) - (x + 0.2 * y - 1) ** 2)


def blackjax_rate(n, steps):
    """Its random walk in float32, keeping every position."""
    import blackjax

    with jax.enable_x64(False):
        walk = blackjax.additive_step_random_walk.normal_random_walk(
            two_gaussians, jnp.array([1.0, 0.2])
        )

        def step(states, key):
            states = jax.vmap(walk.step)(jax.random.split(key, n), states)[0]
            return states, states.position

        @jax.jit
        def run(key):
            states = jax.vmap(walk.init)(jnp.zeros((n, 2)))
            return jax.lax.scan(step, states, jax.random.split(key, steps))[1]

        return n * steps / best(lambda: run(jax.random.key(0)))[1]


def numba_rates():
    """One lattice, with an inline xorshift and a table of acceptance probabilities."""
    import numba

    @numba.njit
    def run(spins, temperature, attempts):
        size, state = np.uint64(len(spins)), np.uint64(88172645463325252)
        limits = (np.exp(-np.arange(5) * 2 / temperature) * 2.0**32).astype(np.uint64)
        after, before = np.roll(np.arange(len(spins)), -1), np.roll(np.arange(len(spins)), 1)
        for _ in range(attempts):
            state ^= state << np.uint64(13)
            state ^= state >> np.uint64(7)
            state ^= state << np.uint64(17)
            i = ((state & np.uint64(0xFFFF)) * size) >> np.uint64(16)
            j = (((state >> np.uint64(16)) & np.uint64(0xFFFF)) * size) >> np.uint64(16)
            around = spins[after[i], j] + spins[before[i], j]
            cost = spins[i, j] * (around + spins[i, after[j]] + spins[i, before[j]])
            if cost <= 0 or state >> np.uint64(32) < limits[cost]:
                spins[i, j] = -spins[i, j]

    attempts = 10_000_000
    return [
        attempts / best(lambda t=t: run(np.ones((20, 20), np.int8), t, attempts))[1]
        for t in TEMPERATURES
    ]


def report(label, rate, peer=None):
    print(f"{label:62} {rate:9.2e} a second" + (f"  {rate / peer:5.1f}x" if peer else ""))


def sampling():
    def run(n, steps, seed=0, **options):
        return js.metropolis.sample(two_gaussians, [-2.0, 0.3], steps, n=n, seed=seed, **options)

    peer = has_peer("blackjax") and blackjax_rate(4096, 500)
    if peer:
        report("BlackJAX, 4,096 chains", peer)
    print(f"first call: {timed(lambda: run(4096, 2000))[1]:.2f} s")
    for n in (16, 4096, *([2**17] if ON_GPU else [])):
        report(f"two Gaussians, {n:,} chains", n * 3000 / best(lambda n=n: run(n, 2000))[1], peer)
    seconds = best(lambda: run(4096, 2000, warmup=0, proposal=[1.0, 0.2]))[1]
    report("  4,096 chains, fixed step, no warm-up", 4096 * 2000 / seconds, peer)
    jitted = jax.jit(lambda seed: run(4096, 2000, seed).samples)
    report("  4,096 chains, under jit", 4096 * 3000 / best(lambda: jitted(0))[1], peer)


def flipping():
    def rate(size, temperature, n, update, attempts):
        sweeps = 32 * max(1, int(attempts / (32 * n * size**2)))
        options = {"n": n, "seed": 0, "update": update, "warmup": 0, "start": "up"}
        seconds = best(lambda: js.metropolis.ising(size, temperature, sweeps, **options))[1]
        return n * sweeps * size**2 / seconds

    peers = numba_rates() if has_peer("numba") else [None] * 3
    for temperature, peer in zip(TEMPERATURES, peers, strict=True):
        if peer:
            report(f"Numba, 20 x 20, T = {temperature}", peer)
        for update, attempts in (("random", 3e7), ("checkerboard", 2e8)):
            for n in [2**17] if ON_GPU else [1, 16, 256]:
                found = rate(20, temperature, n, update, attempts * (1000 if ON_GPU else 1))
                report(f"  20 x 20, T = {temperature}, {update}, n = {n:,}", found, peer)
    for n in (1, 64) if ON_GPU else (1, 8):
        found = rate(1024, 2.269, n, "checkerboard", 1e10 * n**0.5 if ON_GPU else 2e8)
        report(f"1,024 x 1,024, T = 2.269, checkerboard, n = {n}", found, peers[1])


if __name__ == "__main__":
    warnings.simplefilter("ignore", js.metropolis.MixingWarning)
    print(jax.devices()[0].device_kind, "jax", jax.__version__)
    for name, part in (("sample", sampling), ("ising", flipping)):
        if name in sys.argv[1:] or not sys.argv[1:]:
            part()
