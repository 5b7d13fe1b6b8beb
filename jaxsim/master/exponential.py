"""Picks the cheapest way to apply a matrix exponential."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.master import dense, implicit, uniformization
from jaxsim.master.links import Links
from jaxsim.network.functions import Value, array_module

METHODS: dict[str, Callable[..., tuple]] = {
    "uniformization": uniformization.uniformize,
    "dense": dense.square,
    "implicit": implicit.integrate,
}
MOST_DENSE = 2500
_MOST_DENSE_UNSEEN = 500  # when the rates are not known in advance


def factor_work(links: Links) -> float:
    """Of one sparse LU factorization. All work is in units of about a nanosecond of one core."""
    return (
        links.size * (1500.0 + 20 * links.section) + 1.5 * min(links.section, links.size / 9) ** 3
    )


def work(links: Links, jumps: Value, gaps: int, bold: bool = False) -> dict[str, Value]:
    """Of each method, if the fastest state would be left `jumps` times in all."""
    xp, size = array_module(jumps), float(links.size)
    per_state = 0.25 * len(links.shifts) if links.table is None else 2.0 * len(links.table)
    doublings = xp.log2(2 + jumps)
    travel = 2 * xp.sqrt(xp.minimum(jumps, size / links.section))  # a peak moves its width a step
    steps = 4 if bold else 30 + doublings + gaps + travel
    sparse = (6 if bold else 4) * (steps if bold else doublings) * factor_work(links)
    found = {
        "uniformization": gaps
        * uniformization.terms(jumps / gaps, 1e-11, xp)
        * (size * per_state + 200),
        "implicit": steps * (size * 100 + 3e4)
        if links.is_tridiagonal
        else sparse + steps * (size * 2e3 + 2e6),
    }
    if size <= MOST_DENSE:
        found["dense"] = (doublings + 14) * size**2 * (size + gaps) / 15
    return found


def stiff_method(links: Links, bold: bool = False) -> str:
    """For rates that are not known in advance."""
    is_small = links.size <= (100 if links.is_tridiagonal and not bold else _MOST_DENSE_UNSEEN)
    return "dense" if is_small else "implicit"


def jumps_worth_a_stiff_step(links: Links) -> float:
    """With rates that vary: how many jumps a series covers for the work of one Magnus step."""
    costs = work(links, 1e4, 1, True)
    return 6 * (costs[stiff_method(links, True)] + 1e5) / (5 * costs["uniformization"] / 1e4)


def exponential(
    method: str | None,
    links: Links,
    rates: Value,
    p: Value,
    gaps: Value,
    accuracy: Value,
    bold: bool = False,
) -> tuple[Value, Value]:
    """The distribution after each of the successive `gaps`, and its error.

    With no `method`, the choice is made as the compiled code runs.
    """

    def apply(name: str, gaps: Value, rates: Value, p: Value) -> tuple:
        options: dict[str, Any] = {"bold": bold} if name == "implicit" else {}
        return METHODS[name](links, rates, p, gaps, accuracy, **options)

    if method is not None:
        return apply(method, gaps, rates, p)
    stiff = stiff_method(links)
    costs = work(links, lax.stop_gradient(rates.sum(0).max() * gaps.sum()), len(gaps))
    is_stiff = costs[stiff] < costs["uniformization"]
    # Under vmap both branches run, so the one that is not wanted is given no time to cover.
    return lax.cond(
        is_stiff,
        functools.partial(
            jax.checkpoint(functools.partial(apply, stiff)), jnp.where(is_stiff, gaps, 0.0)
        ),
        functools.partial(apply, "uniformization", jnp.where(is_stiff, 0.0, gaps)),
        rates,
        p,
    )
