"""What happens at a stop: inputs move on, delayed reactions end, and events run."""

import functools
from collections import ChainMap
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import State
from jaxsim.ensemble.windows import Watched, next_window
from jaxsim.lockstep import Buffer, Chain, Scalar, loop, samplers, select, when
from jaxsim.lockstep.random import scrambled
from jaxsim.methods.firing import arrive, failing
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Method
from jaxsim.methods.system import MAX_COUNT, Line, Position, Setting, System
from jaxsim.network.functions import array_module
from jaxsim.network.rates import Scope
from jaxsim.network.switches import beyond, earliest, just_after
from jaxsim.results.status import Status

EVENT_FAULTS = 16  # a failed event's detail is its number times this, plus the queue's status


def snapped(amount: Scalar, fractional: bool) -> tuple[Scalar, Scalar]:
    """An amount without its rounding error, and whether a chain can have it."""
    xp = array_module(amount)
    whole = xp.round(amount)
    is_whole = xp.abs(amount - whole) <= xp.maximum(1e-9, 2.0**-48 * whole)
    amount = xp.where(is_whole, whole + 0.0, amount)
    return amount, (is_whole | fractional) & (amount >= 0) & (amount <= MAX_COUNT)


def watched(system: System, events: Any) -> Watched:
    conditions = list(zip(system.queue.triggers, system.queue.seen(events), strict=True))
    return conditions if system.passage is None else [*conditions, (system.passage, np.False_)]


def _piece(course: Buffer, t: Scalar) -> tuple[Line, Scalar]:
    """The piece of an input (its times, then its values) that holds at `t`, and when it ends."""
    count = course.width >> 1

    def bisect(bounds: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        middle = (bounds[0] + bounds[1]) >> 1
        return select(course[middle] <= just_after(t), (middle + 1, bounds[1]), (bounds[0], middle))

    passed, _ = loop(lambda bounds: bounds[0] < bounds[1], bisect, (np.int64(0), count))
    left, right = jnp.maximum(passed - 1, 0), jnp.minimum(passed, count - 1)
    level, end = course[count + left], course[count + right]
    slope = jnp.where(right > left, (end - level) / (course[right] - course[left]), 0.0)
    return Line(course[left], level, slope, end), jnp.where(passed < count, course[right], np.inf)


def follow_inputs(
    system: System, chain: Chain, setting: Setting, t: Scalar
) -> tuple[Setting, Scalar]:
    """The setting with its inputs at `t`, and their next breakpoint."""
    names = *system.stepped, *system.smooth
    pieces = [_piece(chain.buffer(f"input.{place}"), t) for place in range(len(names))]
    lines = [line for line, _ in pieces]
    index = system.structure.param_index
    levels = {index[name]: line.level for name, line in zip(system.stepped, lines, strict=False)}
    setting = setting._replace(
        values=system.assigned(system.values(setting), levels),
        lines=tuple(lines[len(system.stepped) :]),
        since=beyond(t),
    )
    return setting, earliest([end for _, end in pieces])


def _draw_from_amounts(stream: Any, name: str, first: Scalar, *others: Scalar) -> Any:
    """`samplers.draw`, where the fraction of a binomial trial counts as its mean."""
    if name != "binomial":
        return samplers.draw(stream, name, first, *others)
    stream, drawn = samplers.draw(stream, name, jnp.floor(first), *others)
    return stream, drawn + (first - jnp.floor(first)) * others[0]


def _run_events(system: System, state: State) -> State:
    position, setting = state.position, state.setting
    counts, values, extras = system.counts(position), system.values(setting), system.extras(setting)
    settled = system.queue.settle(
        state.events,
        ChainMap({}, counts),
        ChainMap({}, values),
        position.now,
        lambda amounts, values, t: Scope(system.structure, amounts, values, extras, t),
        position.stream,
        _draw_from_amounts if system.fractional else samplers.draw,
        halt=system.passage,
    )
    position = failing(position._replace(stream=settled.rng), settled.status != 0, Status.BAD_EVENT)
    amounts = {}
    for place, amount in settled.amounts.maps[0].items():
        amounts[place], possible = snapped(amount, system.fractional)
        position = failing(position, ~possible, Status.BAD_COUNT)
    return state._replace(
        touched=tuple(map(jnp.logical_or, state.touched, settled.assigned)),
        position=position._replace(counts=system.assigned(counts, amounts)),
        setting=setting._replace(values=system.assigned(values, settled.values.maps[0])),
        events=settled.state,
        detail=settled.event * EVENT_FAULTS + settled.status,
    )


def make_stop(system: System, method: Method, chain: Chain, state: State) -> State:
    """Takes the chain to its horizon, does what is due there, and finds the next one."""
    t, before, earlier, queue = state.horizon, state.position, state.setting, system.queue
    stream = when(~state.undisturbed, scrambled, before.stream)
    position: Position = before._replace(now=t, stream=stream)
    setting, breakpoint = follow_inputs(system, chain, state.setting, t)
    horizons = [breakpoint]
    if system.delayed:
        position = loop(
            lambda own: own.pending.due <= just_after(t),
            lambda own: arrive(system, setting, own),
            position,
        )
        horizons.append(position.pending.due)
    state = state._replace(position=position, setting=setting)
    has_arrived: Scalar = np.False_
    if queue.events and system.passage is not None:  # a threshold counts though an event resets it
        truth = system.scope(position, earlier, before.now).truth(system.passage)
        if system.passage in system.laws.smooth_conditions:
            truth |= system.scope(position, earlier, t).truth(system.passage)
        has_arrived = (t > state.stopped_at) & truth
    if queue.events:
        state = when(~has_arrived, functools.partial(_run_events, system), state)
    position, setting = state.position, state.setting
    scope = system.scope(position, setting)
    horizons.append(queue.next_time(state.events, scope))
    for switch in map(scope.number, system.laws.switches):
        horizons.append(jnp.where(switch >= setting.since, switch, np.inf))
    horizon = earliest(horizons)

    steady = Kinetics(system, setting).hoisted_parts(system.laws.steady, t)
    kinetics = Kinetics(system, setting._replace(steady=steady))
    if system.windowed:
        conditions = watched(system, state.events)
        window, possible = next_window(
            kinetics, position, method.window_slack, conditions, horizon, method.adapts
        )
        kinetics = Kinetics(system, kinetics.setting._replace(window=window))
        horizon = window.span.high
        position = failing(position, ~possible, Status.BAD_PROPENSITY)
        position = position._replace(now=jnp.where(possible, t, horizon))
    for constant in () if system.tabled else kinetics.fixed_constants().values():
        position = failing(position, ~jnp.asarray(is_valid(constant)), Status.BAD_PROPENSITY)
    position = method.init(kinetics, position)
    return state._replace(
        position=position._replace(now=jnp.where(state.undisturbed, before.now, position.now)),
        setting=kinetics.setting,
        stopped_at=t,
        horizon=horizon,
        undisturbed=np.False_,
        passed=has_arrived
        | (system.passage is not None and jnp.asarray(scope.truth(system.passage))),
    )
