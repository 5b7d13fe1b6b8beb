"""What timed events do to moments: affine assignments and binomial thinning are both exact."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.master import timing
from jaxsim.master.events import Schedule
from jaxsim.master.process import Process
from jaxsim.moments.hierarchy import Hierarchy
from jaxsim.moments.monomials import Monomials, mapped, times
from jaxsim.network import Event
from jaxsim.network.event_queue import Settled, State
from jaxsim.network.functions import Value
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure
from jaxsim.ode.equations import Numbers
from jaxsim.ode.polynomials import as_polynomial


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
        if any(structure.reads_counts(scale) for _, scale in event.scales):
            return event
    return None


@functools.lru_cache(maxsize=32)
def schedule_of(structure: Structure) -> Schedule:
    return Schedule(Process(dataclasses.replace(structure, reactions=())), {})


def settled(
    system: Hierarchy, t: Value, free: Value, central: Value, numbers: Numbers, state: State
) -> tuple[Settled, Value]:
    """After all that is due at `t`: the queue, with means for amounts, and the central moments."""
    structure, frame, schedule = system.structure, system.frame, schedule_of(system.structure)
    count = len(numbers.values)  # after these come the chances of surviving, one for each thinning
    values = jnp.append(numbers.values, np.ones(len(schedule.thinned)))

    def scope(amounts: Value, values: Value, t: Value) -> Scope:
        return Scope(schedule.structure, amounts, values, numbers.extras, t)

    def moved(free: Value) -> tuple[Value, Settled]:
        done = schedule.queue.settle(state, frame.amounts(free, numbers.amounts), values, t, scope)
        return frame.of(done.amounts), done

    slopes, done = jax.jacfwd(moved, has_aux=True)(free)
    if set(schedule.queue.targets) & set(structure.species):
        central = mapped(central, slopes, system.order)
    mean = done.amounts
    for name, kept in zip(schedule.thinned, done.values[count:], strict=True):
        species = structure.species_index[name]
        central = _thinned(system.tracked, central, frame.free.index(species), mean[species], kept)
        mean = mean.at[species].multiply(kept)
    return done._replace(amounts=mean, values=done.values[:count]), central


def _product(a: Value, b: Value) -> Value:
    """Of two power series, cut to their length."""
    lags = np.subtract.outer(range(len(a)), range(len(a)))
    return jnp.where(lags >= 0, a[np.abs(lags)], 0.0) @ b


def _composed(outer: np.ndarray, inner: Value) -> Value:
    """The power series outer(inner), where `inner` has no constant term."""
    found = jnp.zeros(len(inner))
    for coefficient in outer[::-1]:
        found = _product(found, inner).at[0].add(coefficient)
    return found


def _thinned(tracked: Monomials, central: Value, variable: int, mean: Value, kept: Value) -> Value:
    """The central moments after each molecule of one species survives with the chance `kept`.

    Their generating function M(s) becomes M(u) exp(mean (u - kept s)), for exp(u) = E[exp(s B)].
    """
    k = np.arange(tracked.degrees[-1] + 1)
    factorials = np.array([math.factorial(i) for i in k], float)
    logarithm = np.append(0, -((-1.0) ** k[1:]) / k[1:])
    u = _composed(logarithm, kept * (k > 0) / factorials)
    columns = [_composed(1 / factorials, mean * u * (k > 1))]
    for j in k[1:]:
        columns.append(_product(columns[-1], u) / j)
    shares = jnp.stack(columns, 1) * factorials[:, None]

    powers = tracked.exponents[:, variable]
    others = [tuple(i for i in monomial if i != variable) for monomial in tracked.listed]
    places = [[tracked.index.get(times(rest, (variable,) * j), 0) for j in k] for rest in others]
    found = jnp.sum((k <= powers[:, None]) * shares[powers] * central[np.array(places)], 1)
    return jnp.where(kept == 1, central, jnp.where((kept >= 0) & (kept <= 1), found, jnp.nan))
