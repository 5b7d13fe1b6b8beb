"""Noticing that a chain cannot go on, and saying why."""

from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import State, Watchdog
from jaxsim.ensemble.stops import EVENT_FAULTS, snapped
from jaxsim.errors import NoRoomForEvent, SimulationError, abridge
from jaxsim.lockstep import Buffer, Chain, Scalar
from jaxsim.methods.firing import failing
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Exact, Method
from jaxsim.methods.system import System
from jaxsim.network.event_queue import MOST_SLOTS, OVERFLOW
from jaxsim.network.expression import show_number
from jaxsim.results.status import Status

_FIRST_LOOK = 1 / 256  # of max_firings


def first_watchdog(method: Method, t0: Scalar, max_firings: Scalar) -> Watchdog:
    early = isinstance(method, Exact) & (max_firings >= 1e8)
    return Watchdog(jnp.where(early, _FIRST_LOOK * max_firings, max_firings), t0, np.float64(0))


def look(system: System, chain: Chain, state: State) -> State:
    """Looks at a chain each time its firings have doubled.

    It has blown up if each doubling takes less time than the last, nothing is running out, and
    its pace would take it far past `max_firings`. Waiting for that would take minutes.
    """
    position, (limit, last_look, last_gap) = state.position, state.watchdog
    max_firings = chain.buffer("span")[1]
    gap, left = position.now - last_look, state.end - position.now

    def runs_out(index: Scalar, count: Scalar, so_far: Scalar) -> Scalar:
        used = chain.buffer("amounts")[index] - count
        return so_far | ((used > 1000) & (count * limit < used * max_firings))

    racing = (limit > 3 * _FIRST_LOOK * max_firings) & (gap <= 0.9 * last_gap)
    hopeless = limit * left > 200 * max_firings * gap
    blown = racing & hopeless & ~system.for_each_species(position, runs_out, np.False_)
    position = failing(position, limit >= max_firings, Status.MAX_FIRINGS)
    return state._replace(
        position=failing(position, blown, Status.BLOW_UP),
        watchdog=Watchdog(jnp.minimum(2 * limit, max_firings), position.now, gap),
    )


class _Report(NamedTuple):
    status: Any
    detail: Any
    time: Any
    point: Any
    chain: Any
    max_firings: Any


def report_width(system: System) -> int:
    return len(_Report._fields) + system.species_count + 2 * system.reaction_count


def write_report(system: System, chain: Chain, state: State) -> None:
    """A `_Report`, the counts, the propensities, and the constants that were checked once."""
    position, kinetics = state.position, Kinetics(system, state.setting)
    point, first_chain = chain.buffer("place").read(0, 2)
    number, max_firings = first_chain + chain.number, chain.buffer("span")[1]
    head = _Report(position.fault, state.detail, position.now, point, number, max_firings)
    Buffer("report").write(0, head)
    counts, rates = Buffer("report", len(head)), Buffer("report", len(head) + system.species_count)
    system.for_each_species(position, lambda i, count, _: counts.write(i, [count]), None)
    kinetics.for_each(
        system.counts(position), position.now, lambda j, rate, _: rates.write(j, [rate.high]), None
    )
    for j, constant in ({} if system.tabled else kinetics.fixed_constants()).items():
        rates[system.reaction_count + j] = constant


def explain(system: System, points: list[str], numbers: np.ndarray) -> NoReturn:
    """Raises from a kernel's report. `points` describes each point of a sweep."""
    report = _Report(*numbers[: len(_Report._fields)])
    structure = system.structure
    amounts, rates = np.split(numbers[len(report) :], [system.species_count])
    counts = dict(zip(structure.species, amounts, strict=True))
    # The first reaction with an impossible propensity, or else the fastest.
    blame = np.where(is_valid(rates), rates * (np.arange(rates.size) < rates.size / 2), np.inf)
    worst = int(blame.argmax()) if rates.size else 0
    reaction = structure.reactions[worst % len(structure.reactions)] if rates.size else None
    laws = list(reaction.expressions()) if reaction else []
    involved = structure.names_read(*laws)
    involved |= set(dict(reaction.reactants)) if reaction else set()
    largest = max(counts, key=counts.__getitem__, default="")
    impossible = [name for name, x in counts.items() if not snapped(x, system.fractional)[1]]
    status, kind = Status(int(report.status)), SimulationError
    if status == Status.BAD_EVENT:
        event, fault = divmod(int(report.detail), EVENT_FAULTS)
        cause = system.queue.explain(fault, event)
        if fault == OVERFLOW:
            kind = NoRoomForEvent
            cause += f" Or pass a max_pending= above {system.event_slots}, of {MOST_SLOTS} at most."
    else:
        cause = _CAUSES[status].format(
            reaction=reaction,
            propensity=rates[worst] if rates.size else 0.0,
            largest=largest,
            culprit=(impossible or [largest])[0],
            limit=report.max_firings,
            delayed=abridge(f"'{structure.reactions[j]}'" for j in system.delayed),
        )
    first = [name for name in counts if name in involved or name in (largest, *impossible[:1])]
    state = abridge(
        f"{name} = {show_number(counts[name])}" for name in dict.fromkeys([*first, *counts])
    )
    place = f" at {points[int(report.point)]}" if points else ""
    raise kind(
        f"At t = {report.time:.6g}, {cause} This is chain {int(report.chain)}{place}, "
        f"with {state}. With on_failure='flag', such chains are marked in .status and the rest "
        "go on."
    )


_CAUSES = {
    Status.MAX_FIRINGS: "the chain has passed max_firings = {limit:g}. Its fastest reaction is "
    "'{reaction}' and its largest count is {largest}. Raise max_firings=, or use js.TauLeap().",
    Status.BLOW_UP: "{largest} is blowing up: '{reaction}' fires ever faster, and would pass "
    "max_firings = {limit:g} many times over. Check that rate, or raise max_firings=.",
    Status.BAD_PROPENSITY: "the propensity of '{reaction}' is {propensity:g}. A propensity cannot "
    "be negative, infinite or NaN: check its formula and parameters. If it is below 0 only by "
    "rounding, write it as max(..., 0).",
    Status.BAD_COUNT: "{culprit} has an impossible count. Counts are whole numbers from 0 to 2^53: "
    "it has blown up, or was given such a value by initial=, a burst or an event (use round(...) "
    "or binomial(...) there).",
    Status.DOES_NOT_FIT: "a saved value is too large for the dtype ({largest} is the largest "
    "count), or is negative. Pass a wider or a signed dtype=.",
    Status.TOO_MANY_PENDING: "more delayed reactions ({delayed}) are under way than there is room "
    "for. Raise max_pending=.",
    Status.BAD_DELAY: "the delay of a reaction ({delayed}) is negative or NaN.",
    Status.STEP_TOO_LONG: "the probability that a reaction fires in one step is above 1: "
    "'{reaction}' alone has the propensity {propensity:g}. Use a smaller dt.",
    Status.SOLVER_FAILED: "the chain had already failed in the run that this one goes on from.",
}
