"""Timed events, applied to every state at once."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxsim.master.links import Links
from jaxsim.master.process import Numbers, Process
from jaxsim.master.space import IMPOSSIBLE, Space, faces
from jaxsim.master.timing import survival
from jaxsim.master.uniformization import uniformize
from jaxsim.network import Event
from jaxsim.network.event_queue import EventQueue
from jaxsim.network.expression import Symbol, product
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input
from jaxsim.network.rates import Scope
from jaxsim.network.switches import just_after, switch_times
from jaxsim.results.indexing import summed

BAD_VALUE = -1  # beside the statuses of an EventQueue
NEGLIGIBLE = 1e-12  # of probability in a wrong place: implicit steps leave less than this
_LEAST_CHANCE = 1e-13  # of surviving a draw: below it, rounding spoils the slope


class Happened(NamedTuple):
    p: Value
    values: Value
    queued: Any
    error: Value
    status: Value
    event: Value


class Schedule:
    """The events of a process, and the other times at which its rates jump or bend.

    `X = binomial(X, q)` is run as an event that multiplies a hidden parameter by q. Thinning by
    that parameter is then a decay of X at the rate -log(q), for unit time.
    """

    def __init__(self, process: Process, extras: Any) -> None:
        structure = process.structure
        assignments = [pair for event in structure.events for pair in event.set]
        self.thinned = tuple(dict.fromkeys(name for name, by in assignments if survival(name, by)))
        hidden = {name: f"survival of {name}" for name in self.thinned}

        def without_draws(event: Event) -> Event:
            changes: Any = {}
            for name, formula in event.set:
                if chance := survival(name, formula):
                    name, formula = hidden[name], product(Symbol(hidden[name]), chance)
                changes[name] = formula
            fields: dict[str, Any] = {"set": changes, "scales": dict(event.scales)}
            return Event(**vars(event) | fields)

        self.structure = dataclasses.replace(
            structure,
            params=(*structure.params, *hidden.values()),
            events=tuple(map(without_draws, structure.events)),
        )
        self.process, self.extras, self.queue = process, extras, EventQueue(self.structure)

    def _scope(self, amounts: Any, values: Value, t: Value) -> Scope:
        return Scope(self.structure, amounts, values, lax.stop_gradient(self.extras), t)

    def start(self, values: Value, t: Value) -> Any:
        return self.queue.start(self._scope((), values, t))

    def next_time(self, queued: Any, values: Value, t: Value) -> Value:
        scope = self.process.scope((), Numbers(values, self.extras), t)
        knots = [value.times for value in self.extras.values() if isinstance(value, Input)]
        knots += [jnp.atleast_1d(scope.number(time)) for time in switch_times(self.structure)]
        times = jnp.concatenate([jnp.full(1, jnp.inf), *knots])
        times = jnp.where(times > t, times, jnp.inf)
        first, due = times[jnp.argmin(times)], self.queue.next_time(queued, scope)
        return jnp.where(due <= just_after(first), due, first)

    def settle(self, space: Space, p: Value, values: Value, queued: Any, t: Value) -> Happened:
        kept = jnp.concatenate([values, jnp.ones(len(self.thinned))])
        flat, unravel = ravel_pytree((queued, kept, t))
        still = lax.stop_gradient(flat)

        def run(flat: Value, counts: Value) -> Any:
            queued, values, t = unravel(flat)
            return self.queue.settle(queued, tuple(counts), values, t, self._scope)

        def shared(flat: Value) -> tuple[Value, Any]:
            done = run(flat, jnp.zeros(len(space.counts)))
            numbers = ravel_pytree((done.state, done.values, t))[0]
            return numbers, (numbers, done.status, done.event)

        # The queue's loop has no reverse mode, so its few numbers are linearised forwards.
        slopes, (after, status, event) = jax.jacfwd(shared, has_aux=True)(still)
        nudge = jnp.where(jnp.isfinite(still), flat - jnp.nan_to_num(still), 0.0)
        queued, kept, _ = unravel(lax.stop_gradient(after) + lax.stop_gradient(slopes) @ nudge)

        moves = space.live & ~self.process.arrived(space.counts, Numbers(values, self.extras))
        wrong, error = jnp.asarray(False), jnp.float64(0)
        if set(self.queue.targets) & set(self.structure.species):
            unit = self.process.unit
            counts = jax.vmap(lambda x: jnp.stack(run(still, x).amounts), 1, 1)(space.counts * unit)
            counts = counts if unit == 1 else (counts / unit).round()
            impossible = moves & (faces(counts, space.limits) == IMPOSSIBLE)
            wrong = jnp.abs(p) @ impossible > NEGLIGIBLE
            places = space.locate(self._within_walls(counts.round()))
            p = summed(jnp.where(moves & ~impossible, places, jnp.arange(len(p))), p, len(p))
        for name, chance in zip(self.thinned, kept[len(values) :], strict=True):
            wrong |= ~((chance >= 0) & (chance <= 1))
            p, more = self._thin(space, p, name, jnp.nan_to_num(chance), moves)
            error += more
        status = jnp.where(wrong, jnp.int32(BAD_VALUE), status)
        return Happened(p, kept[: len(values)], queued, error, status, event)

    def _within_walls(self, counts: Value) -> Value:
        for species, low, high in self.process.walls:
            counts = counts.at[species].set(jnp.clip(counts[species], low, high))
        return counts

    def _thin(self, space: Space, p: Value, name: str, chance: Value, moves: Value) -> tuple:
        species = self.structure.species_index[name]
        loss = -1 * (np.arange(len(space.counts)) == species)
        moves = moves & space.live & ~self.process.is_walled(space.counts, loss[None])
        raised = lax.stop_gradient(jnp.maximum(_LEAST_CHANCE - chance, 0.0))
        chance = jnp.where(chance > 1, 1.0, chance + raised)
        rates = -jnp.log(chance) * space.counts[species] * moves
        links = Links(space.locate(space.counts + loss[:, None])[None], (), len(p), 1)
        saved, errors = uniformize(links, rates, p, jnp.ones(1), 1e-14)
        spared = raised * (lax.stop_gradient(p) * space.counts[species] * moves).sum()
        return saved[0], errors[0] + 2 * spared

    def explain(self, status: int, event: int) -> str:
        if status == BAD_VALUE:
            return (
                "an event gave a species a count that is negative or not whole, or drew with a "
                "probability outside 0 to 1. Round with floor(), and keep it at 0 or "
                "more with max()."
            )
        return EventQueue(self.process.structure).explain(status, event)
