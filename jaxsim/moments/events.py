"""What timed events do to moments: affine assignments and binomial thinning are both exact."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.master import timing
from jaxsim.moments.laws import as_polynomial, reads_species
from jaxsim.moments.monomials import Monomials, times
from jaxsim.network import Event
from jaxsim.network.functions import Value
from jaxsim.network.structure import Structure


def check_events(structure: Structure, extras: Any, affine: bool = True) -> None:
    try:
        timing.check_events(structure, dict(extras))
    except ModelError as refusal:
        raise ModelError(str(refusal).replace("the master equation", "moments")) from None
    if affine and (event := curved_event(structure)):
        raise ModelError(
            f"{event!r} sets a count to a formula that is not linear in the counts, which this "
            "closure cannot follow. Use closure='maxent', js.master or js.simulate."
        )


def curved_event(structure: Structure) -> Event | None:
    """The first that is neither affine in the counts nor a thinning."""
    for event in structure.events:
        for name, formula in event.set:
            terms = {} if timing.survival(name, formula) else as_polynomial(structure, formula)
            if terms is None or any(len(monomial) > 1 for monomial, _ in terms):
                return event
        if any(reads_species(structure, scale) for _, scale in event.scales):
            return event
    return None


def _composed(outer: np.ndarray, inner: Value) -> Value:
    """The power series outer(inner), where `inner` has no constant term."""
    found = jnp.zeros(len(inner))
    for coefficient in outer[::-1]:
        found = jnp.convolve(found, inner)[: len(inner)].at[0].add(coefficient)
    return found


def thinned(tracked: Monomials, central: Value, variable: int, mean: Value, kept: Value) -> Value:
    """The central moments after each molecule of one species survives with the chance `kept`.

    Their generating function M(s) becomes M(u) exp(mean (u - kept s)), for exp(u) = E[exp(s B)].
    """
    k = np.arange(tracked.degrees[-1] + 1)
    factorials = np.array([math.factorial(i) for i in k], float)
    logarithm = np.append(0, -((-1.0) ** k[1:]) / k[1:])
    u = _composed(logarithm, kept * (k > 0) / factorials)
    columns = [_composed(1 / factorials, mean * u * (k > 1))]
    for j in k[1:]:
        columns.append(jnp.convolve(columns[-1], u)[: len(k)] / j)
    shares = jnp.stack(columns, 1) * factorials[:, None]

    powers = tracked.exponents[:, variable]
    others = [tuple(i for i in monomial if i != variable) for monomial in tracked.listed]
    places = [[tracked.index.get(times(rest, (variable,) * j), 0) for j in k] for rest in others]
    found = jnp.sum((k <= powers[:, None]) * shares[powers] * central[np.array(places)], 1)
    return jnp.where(kept == 1, central, jnp.where((kept >= 0) & (kept <= 1), found, jnp.nan))
