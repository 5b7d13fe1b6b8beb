"""What events do and when, for one chain, in plain JAX. Every solver runs them through this.

A driver keeps the queue's state beside its own, and goes round:

    queue = EventQueue(structure)
    state = queue.start(scope)                       # at t0; then settle at t0
    due = queue.next_time(state, scope)              # holds until the next settle
    ... advance to `due`, or until queue.changed(state, scope) ...
    state, amounts, values, *_ = queue.settle(state, amounts, values, t, ...)

Before saving at a time s, go on to every `due` that is at most `just_after(s)`, and settle there.
Settling when nothing is due is harmless, and so is settling again on resuming a run.
"""

import functools
from collections import ChainMap
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.network.events import Event
from jaxsim.network.expression import Call, Expression, walk
from jaxsim.network.functions import RANDOM, Value
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure
from jaxsim.network.switches import beyond, earliest, just_after, refuse_instants, switch_times

MAX_AT_ONCE = 1000
SLOTS, MOST_SLOTS = 8, 256  # kernels unroll each, and the most take half a minute to compile
OK, CASCADE, OVERFLOW, BAD_DELAY, BAD_PERIOD = range(5)
Draw = Callable[..., tuple[Any, Value]]  # draw(rng, "binomial", trials, p) -> (rng, value)


class Pending(NamedTuple):
    """The triggered instances of one event that have yet to run."""

    due: Value  # (slots,), inf where a slot is free
    values: tuple[Value, ...]  # (slots,) for each assignment, if worked out at the trigger


class EventState(NamedTuple):
    mark: Value  # `when`: its truth as last seen. `at`, `every`: the time it was last triggered
    pending: Pending | None  # only an event with a delay keeps any between instants


State = tuple[EventState, ...]


class Settled(NamedTuple):
    state: State
    amounts: Any
    values: Any
    rng: Any
    status: Value  # int32: OK, or what `EventQueue.explain` puts into words
    event: Value  # int32: the event at fault
    assigned: tuple[Value, ...]  # whether each of the structure's `changing_params` was


class _Instant(NamedTuple):
    """What changes while one instant's events run."""

    marks: tuple[Value, ...]
    pending: tuple[Pending, ...]
    targets: dict[str, Value]
    assigned: dict[str, Value]
    rng: Any
    status: Value
    event: Value


def _next_multiple(last: Value, period: Value, t: Value) -> Value:
    """The first time, a whole number of periods after `last`, that is not before `t`."""
    time = last + period * jnp.maximum(jnp.ceil((t - last) / period - 1e-9), 1.0)
    on_grid = period * jnp.round(time / period)  # so that rounding errors do not add up
    return jnp.where(jnp.abs(on_grid - time) < 1e-9 * period, on_grid, time)


def _timed(event: Event, mark: Value, scope: Scope) -> Value:
    """When an `at` or `every` event is next triggered."""
    if event.every is not None:
        return _next_multiple(mark, scope.number(event.every), scope.t)
    assert event.at is not None
    time = scope.number(event.at)
    return jnp.where((just_after(time) >= scope.t) & (time != mark), time, jnp.inf)


def _failing(now: _Instant, condition: Value, status: int, event: Value) -> _Instant:
    first = condition & (now.status == OK)
    return now._replace(
        status=jnp.where(first, jnp.int32(status), now.status),
        event=jnp.where(first, jnp.int32(event), now.event),
    )


def _replaced(items: tuple, index: int, item: Any) -> tuple:
    return (*items[:index], item, *items[index + 1 :])


class EventQueue:
    """The events of a structure. An event with a delay may be pending `slots` times at once.

    `every` counts its periods from time 0, or, once its period has changed, from its last firing.
    """

    def __init__(self, structure: Structure, slots: int = SLOTS) -> None:
        self.structure, self.events, self.slots = structure, structure.events, slots
        self.targets = tuple(dict.fromkeys(name for each in self.events for name, _ in each.set))
        self.triggers = tuple(event.when for event in self.events if event.when is not None)
        self._switches = switch_times(structure, self.triggers)
        for trigger in self.triggers:
            refuse_instants(structure, trigger, has_stops=True)

    def _empty(self, event: Event) -> Pending:
        # With no delay, it queues up only if other events trigger it again before its turn.
        again = event.when is not None and event.persistent and len(self.events) > 1
        turns = max(2, self.slots // 4)
        size = self.slots if event.delay is not None else turns if again else 1
        kept = event.set if event.values_at_trigger else ()
        return Pending(jnp.full(size, jnp.inf), tuple(jnp.zeros(size) for _ in kept))

    def start(self, scope: Scope) -> State:
        """The state just before the start, `scope.t`. Settle at the start next."""

        def mark(event: Event) -> Value:
            if event.when is not None:
                return jnp.asarray(bool(event.initially))
            if event.every is None:
                return jnp.float64(-jnp.inf)
            period = scope.number(event.every)
            return period * jnp.maximum(jnp.ceil(scope.t / period - 1e-9) - 1.0, 0.0)

        return tuple(
            EventState(mark(event), None if event.delay is None else self._empty(event))
            for event in self.events
        )

    def next_time(self, state: State, scope: Scope) -> Value:
        """When to settle next, or inf: a timed event, the end of a delay, or a time that a trigger
        compares bare `t` with (and a moment later, for `t > T`). Call it after settling."""
        times = []
        for event, (mark, pending) in zip(self.events, state, strict=True):
            if event.when is None:
                times.append(_timed(event, mark, scope))
            if pending is not None:
                times.append(jnp.min(pending.due))
        for time in map(scope.number, self._switches):
            later = jnp.where(beyond(time) > scope.t, beyond(time), jnp.inf)
            times.append(jnp.where(time > scope.t, time, later))
        return jnp.asarray(earliest(times))

    def truths(self, scope: Scope) -> tuple[Value, ...]:
        """Each of `triggers`, the conditions of the `when` events, as it is now."""
        return tuple(jnp.asarray(scope.truth(trigger)) for trigger in self.triggers)

    def seen(self, state: State) -> tuple[Value, ...]:
        """Each of `triggers` as the last `settle` left it."""
        pairs = zip(self.events, state, strict=True)
        return tuple(own.mark for event, own in pairs if event.when is not None)

    def changed(self, state: State, scope: Scope) -> Value:
        """Whether a trigger has turned true or false, either of which calls for `settle`."""
        flips = map(jnp.not_equal, self.truths(scope), self.seen(state))
        return functools.reduce(jnp.logical_or, flips, jnp.asarray(False))

    def settle(
        self,
        state: State,
        amounts: Any,
        values: Any,
        t: Value,
        make_scope: Callable[[Any, Any, Value], Scope],
        rng: Any = None,
        draw: Draw | None = None,
        toss: Callable[[Any], tuple[Any, Value]] | None = None,
        halt: Expression | None = None,
    ) -> Settled:
        """Runs everything that is due at `t`, and all that this sets off.

        `amounts` and `values` are tuples, arrays or ChainMaps, and come back alike; only the
        entries in `targets` change. Nothing checks that the new amounts are whole or positive.
        `rng` is any pytree. `draw(rng, name, *arguments)` gives a new one and a draw from
        `functions.RANDOM`, and is called only for an event that happens; without it, draws are
        their means. `toss(rng)` gives uniforms to order `shuffled` events, by default from `draw`.
        Where events make `halt` hold, what they set off is left for the next call.
        """
        none = dict.fromkeys(self.structure.changing_params, jnp.asarray(False))
        if not self.events:
            fine = jnp.int32(OK), jnp.int32(0)
            return Settled(state, amounts, values, rng, *fine, tuple(none.values()))

        def placed(targets: dict[str, Value]) -> tuple[Any, Any]:
            return (
                _with(amounts, self.structure.species_index, targets),
                _with(values, self.structure.param_index, targets),
            )

        def turn(carry: tuple[_Instant, Value, Value]) -> tuple[_Instant, Value, Value]:
            now, count, _ = carry
            scope = make_scope(*placed(now.targets), t)
            for index in range(len(self.events)):
                now = self._watch(index, now, scope, draw)
            now, chosen = self._choose(now, scope, toss or (draw and _uniform_from(draw)))
            now = _failing(now, (chosen >= 0) & (count >= MAX_AT_ONCE), CASCADE, chosen)
            for index in range(len(self.events)):
                now = self._run(index, chosen == index, now, scope, draw)
            goes_on = (chosen >= 0) & (now.status == OK)
            if halt is not None:
                waiting = earliest(jnp.min(own.due) for own in now.pending) <= just_after(t)
                goes_on &= waiting | ~jnp.asarray(make_scope(*placed(now.targets), t).truth(halt))
            return now, count + 1, goes_on

        before, owners = make_scope(amounts, values, t), list(zip(self.events, state, strict=True))
        first = _Instant(
            tuple(own.mark for own in state),
            tuple(own.pending or self._empty(event) for event, own in owners),
            {name: jnp.float64(before[name]) for name in self.targets},
            none,
            rng,
            jnp.int32(OK),
            jnp.int32(0),
        )
        carry = first, jnp.int32(0), jnp.asarray(True)
        last = jax.lax.while_loop(lambda carry: carry[2], turn, carry)[0]
        after = tuple(
            EventState(mark, None if event.delay is None else pending)
            for event, mark, pending in zip(self.events, last.marks, last.pending, strict=True)
        )
        assigned = tuple(last.assigned[name] for name in none)
        return Settled(after, *placed(last.targets), last.rng, last.status, last.event, assigned)

    def _watch(self, index: int, now: _Instant, scope: Scope, draw: Draw | None) -> _Instant:
        """Queues the event if it has just been triggered, and drops it if it has lapsed."""
        event, mark, (due, kept) = self.events[index], now.marks[index], now.pending[index]
        if event.when is not None:
            truth = jnp.asarray(scope.truth(event.when))
            triggered, mark = truth & ~mark, truth
            due = due if event.persistent else jnp.where(truth, due, jnp.inf)
        else:
            time = _timed(event, mark, scope)
            triggered = time <= just_after(scope.t)
            mark = jnp.where(triggered, time, mark)
            if event.every is not None:
                now = _failing(now, ~jnp.asarray(scope.number(event.every) > 0), BAD_PERIOD, index)
        formulas = [value for _, value in event.set] if event.values_at_trigger else []
        formulas += [] if event.delay is None else [event.delay]
        rng, results = _work_out(formulas, triggered, scope, now.rng, draw)
        delay = 0.0 if event.delay is None else results.pop()
        if event.delay is not None:
            now = _failing(now, triggered & ~(delay >= 0), BAD_DELAY, index)
        now = _failing(now, triggered & (jnp.max(due) < jnp.inf), OVERFLOW, index)
        slot = triggered & _first(due == jnp.inf)
        kept = tuple(jnp.where(slot, new, old) for new, old in zip(results, kept, strict=True))
        pending = Pending(jnp.where(slot, scope.t + delay, due), kept)
        return now._replace(
            marks=_replaced(now.marks, index, mark),
            pending=_replaced(now.pending, index, pending),
            rng=rng,
        )

    def _choose(self, now: _Instant, scope: Scope, toss: Any) -> tuple[_Instant, Value]:
        """The event to run next, or -1. One with no priority comes after all that have one."""
        shuffling = toss is not None and sum(event.shuffled for event in self.events) > 1
        chosen, rng = jnp.int32(-1), now.rng
        best = best_lot = jnp.float64(-jnp.inf)
        for index, (event, pending) in enumerate(zip(self.events, now.pending, strict=True)):
            ready = jnp.min(pending.due) <= just_after(scope.t)
            priority = -jnp.inf if event.priority is None else scope.number(event.priority)
            lot: Value = 0.0
            if shuffling and event.shuffled:
                tossed, lot = toss(rng)
                rng = jax.tree.map(functools.partial(jnp.where, ready), tossed, rng)
            ahead = (priority > best) | ((priority == best) & (lot > best_lot))
            wins = ready & ((chosen < 0) | ahead)
            chosen = jnp.where(wins, jnp.int32(index), chosen)
            best, best_lot = jnp.where(wins, priority, best), jnp.where(wins, lot, best_lot)
        return now._replace(rng=rng), chosen

    def _run(
        self, index: int, chosen: Value, now: _Instant, scope: Scope, draw: Draw | None
    ) -> _Instant:
        event, (due, kept) = self.events[index], now.pending[index]
        slot, rng = _first(due == jnp.min(due)), now.rng
        if event.values_at_trigger:
            results = [jnp.sum(jnp.where(slot, column, 0.0)) for column in kept]
        else:
            rng, results = _work_out([value for _, value in event.set], chosen, scope, rng, draw)
        targets, scales = dict(now.targets), dict(event.scales)
        for (name, _), result in zip(event.set, results, strict=True):
            value = result * scope.number(scales[name]) if name in scales else result
            targets[name] = jnp.where(chosen, value, targets[name])
        pending = Pending(jnp.where(chosen & slot, jnp.inf, due), kept)
        assigned = {
            x: so | chosen if x in dict(event.set) else so for x, so in now.assigned.items()
        }
        now = now._replace(pending=_replaced(now.pending, index, pending), rng=rng)
        return now._replace(targets=targets, assigned=assigned)

    def explain(self, status: int, event: int) -> str:
        """A failed `settle` in words, to follow "At t = ..., "."""
        culprit = self.events[event]
        label = f"the event {culprit.name!r}" if culprit.name else repr(culprit)[:200]
        return {
            CASCADE: f"over {MAX_AT_ONCE:,} events ran at one instant, and {label} was due again. "
            "Events are setting each other off without end.",
            OVERFLOW: f"{label} was triggered with no room left for it to wait in. If it should "
            "run only while its condition holds, give it persistent=False.",
            BAD_DELAY: f"the delay of {label} is negative or NaN.",
            BAD_PERIOD: f"the period of {label} is not positive.",
        }[status]


def _first(mask: Value) -> Value:
    """The mask with only its first true entry left."""
    if mask.shape == (1,):
        return mask
    places = jnp.arange(mask.size)
    return places == jnp.min(jnp.where(mask, places, mask.size))


def _uniform_from(draw: Draw) -> Callable[[Any], tuple[Any, Value]]:
    return lambda rng: draw(rng, "uniform", jnp.float64(0), jnp.float64(1))


def _with(vector: Any, index: dict[str, int], targets: dict[str, Value]) -> Any:
    changes = {index[name]: value for name, value in targets.items() if name in index}
    if isinstance(vector, ChainMap):
        return vector.new_child(changes)
    if isinstance(vector, tuple | list):
        return tuple(changes.get(place, old) for place, old in enumerate(vector))
    for place, value in changes.items():
        vector = jnp.asarray(vector).at[place].set(value)
    return vector


def _work_out(
    formulas: list, wanted: Value, scope: Scope, rng: Any, draw: Draw | None
) -> tuple[Any, list[Value]]:
    """The formulas' values, which use up random numbers only if they are `wanted`."""
    nodes = (node for formula in formulas for node in walk(formula))
    if draw is None or not any(type(node) is Call and node.function in RANDOM for node in nodes):
        return rng, [jnp.float64(scope.number(formula)) for formula in formulas]

    def drawn(rng: Any) -> tuple[Any, list[Value]]:
        def next_draw(name: str, *arguments: Value) -> Value:
            nonlocal rng
            rng, value = draw(rng, name, *map(jnp.float64, arguments))
            return jnp.float64(value)

        inner = scope.fork()  # what is traced inside a branch must not be remembered outside it
        results = [jnp.float64(inner.number(formula, next_draw)) for formula in formulas]
        return rng, results

    return jax.lax.cond(wanted, drawn, lambda rng: (rng, [jnp.float64(0)] * len(formulas)), rng)
