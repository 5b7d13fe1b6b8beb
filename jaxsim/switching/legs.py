"""Runs plans, which decide on the host what legs their chains go next.

A plan is a generator for one point of a sweep: it yields an `Order` and is sent its `Ends`. The
orders of all points share a launch.
"""

import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsim import lockstep
from jaxsim.ensemble import failures, resuming
from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.study import Study
from jaxsim.errors import SimulationError, abridge
from jaxsim.lockstep import Output, resources
from jaxsim.methods.method import Exact
from jaxsim.results import plots
from jaxsim.results.room import check_room
from jaxsim.switching.kernel import Course, leg_for

_MOST_ABREAST = 1 << 18  # chains in a launch, unless one point has more
# Effort is counted in firings of a small network. These are what other things take in that unit.
_LAUNCH_EFFORT, _LEG_EFFORT = 1e5, 100.0


class Walkers(NamedTuple):
    """Where some chains stand, a row each."""

    time: np.ndarray
    amounts: np.ndarray
    changed: np.ndarray  # the parameters that events change
    events: np.ndarray
    pending: np.ndarray  # as wide as it has to be

    def take(self, rows: Any) -> "Walkers":
        return Walkers(*(array[rows] for array in self))

    def updated(self, rows: np.ndarray, others: "Walkers") -> "Walkers":
        order = np.arange(len(self.time))
        order[rows] = len(order) + np.arange(len(rows))
        return joined([self, others]).take(order)


def joined(groups: Sequence[Any]) -> Any:
    width = max(group.pending.shape[1] for group in groups)

    def widened(group: Walkers) -> Walkers:
        missing = width - group.pending.shape[1]
        return group._replace(pending=np.pad(group.pending, ((0, 0), (0, missing))))

    groups = [group if group.pending.shape[1] == width else widened(group) for group in groups]
    return (
        groups[0] if len(groups) == 1 else Walkers(*map(np.concatenate, zip(*groups, strict=True)))
    )


class Order(NamedTuple):
    walkers: Walkers
    dials: tuple[Any, ...]
    effort: float  # after which a chain is paused
    done: float  # the fraction of its work that the plan has behind it
    until: float = np.inf  # if before the end of the study


class Ends(NamedTuple):
    walkers: Walkers
    readings: np.ndarray  # (readings, chains)
    passed: np.ndarray  # whether the finish line was crossed
    expired: np.ndarray  # whether time ran out
    effort: np.ndarray
    firings: float


Plan = Generator[Order, Ends, Any]


class Legs:
    def __init__(self, study: Study, course: Course, abreast: int) -> None:
        """`abreast` is the most chains in one order."""
        self.study, self.course, self.abreast = study, course, abreast
        system = study.system()
        self.leg = leg_for(system, study.method, course, study.max_pending * bool(system.delayed))
        self.inputs = study.inputs(system)
        self.engine = study.engine
        structure = system.structure
        self._changing = [structure.param_index[name] for name in structure.changing_params]
        self._pending_room = 8
        self.point_names = [
            ", ".join(words) for _, words in plots.grid_points(list(study.grid.axes.items()))
        ]
        reactions = system.reaction_count
        if not isinstance(study.method, Exact):
            self._step_effort = 20.0 + 8.0 * reactions
        else:
            self._step_effort = 30.0 if system.tabled else max(1.0, reactions / 8)
        width = system.entry_count + 30
        check_room(32.0 * width * abreast, f"{abreast:,} chains", "Lower n.")

    def starts(self, point: int) -> Walkers:
        n, inputs = self.study.n, self.inputs

        def rows(name: str) -> np.ndarray:
            array = inputs.get(name, np.zeros((1, 1, 0)))
            return np.broadcast_to(array[point % len(array)], (n, array.shape[-1]))

        changed = rows("values")[:, self._changing]
        added = len(self.course.structure.species) - len(self.study.network.species)
        amounts = np.pad(rows("amounts"), ((0, 0), (0, added)))
        memory = rows("resumed.events"), rows("resumed.pending")
        return Walkers(np.full(n, self.study.t0), amounts, changed, *memory)

    def where(self, flagged: Any) -> str:
        """Words for some points of the sweep, to go in a sentence."""
        names = [f"({name})" if "," in name else name for name in self.point_names]
        return f" at {abridge(itertools.compress(names, flagged), 6)}" if names[0] else ""

    def follow(self, make_plan: Callable[["Legs", int], Plan]) -> list[Any]:
        """What each point's plan returns."""
        points = self.study.points
        waiting = iter(range(points))
        answers: dict[int, Any] = {}
        plans: dict[int, Plan] = {}
        orders: dict[int, Order] = {}
        sent = np.zeros(points, int)  # each leg has a number, and so a stream, of its own
        with progress_bar(self.study.progress, points * self.abreast) as progress:
            while len(answers) < points:
                room = max(1, _MOST_ABREAST // self.abreast) - len(orders)
                for point in itertools.islice(waiting, room):
                    plans[point] = make_plan(self, point)
                    orders[point] = next(plans[point])
                for point, ends in self._launch(orders, sent).items():
                    sent[point] += len(ends.passed)
                    try:
                        orders[point] = plans[point].send(ends)
                    except StopIteration as stop:
                        answers[point] = stop.value
                        del orders[point], plans[point]
                if progress:
                    progress(
                        (len(answers) + sum(min(own.done, 0.99) for own in orders.values()))
                        / points
                    )
        return [answers[point] for point in range(points)]

    def _launch(self, orders: dict[int, Order], sent: np.ndarray) -> dict[int, Ends]:
        sizes = [len(order.walkers.time) for order in orders.values()]
        firsts, points = np.cumsum([0, *sizes]), np.array(list(orders))
        walkers = joined([order.walkers for order in orders.values()])

        def each(values: Any) -> np.ndarray:
            return np.repeat(values, sizes, 0) if len(sizes) > 1 else np.asarray(values)

        count, known = firsts[-1], self.inputs["values"]
        values = np.zeros((count, known.shape[-1] + self.course.dials))
        values[:, : -self.course.dials] = each(known[points % len(known), 0])
        values[:, self._changing] = walkers.changed
        for first, last, order in zip(firsts, firsts[1:], orders.values(), strict=False):
            for place, dial in enumerate(order.dials, -self.course.dials):
                values[first:last, place] = dial
        rows = {
            "values": values,
            "times": each([[min(own.until, self.study.times[0])] for own in orders.values()]),
            "amounts": walkers.amounts,
            "span": _beside(walkers.time, np.inf),
            "resumed": _beside(walkers.time, 0.0, 1.0, 0.0),  # with a new stream
            "resumed.stream": np.zeros((1, 4), np.uint32),
            "resumed.events": walkers.events,
            "resumed.pending": walkers.pending,
            "key": each(self.inputs["key"][points, 0]),
            "place": each(np.stack([points, sent[points] - firsts[:-1]], -1)),
            "allowance": each([[50 + own.effort / self._step_effort] for own in orders.values()]),
        }
        found = self._run({name: array for name, array in rows.items() if array.size}, count)
        species = self.leg.system.species_count
        nothing = np.zeros((count, 0))
        final, (passed, expired, work, firings) = found["final"], found["outcome"].T
        memory = found.get("events", nothing), found.get("pending", nothing)
        walkers = Walkers(final[:, -1], final[:, :species], final[:, species:-1], *memory)
        upkeep = _LEG_EFFORT + 3.0 * (values.shape[1] + species + walkers.pending.shape[1])
        effort = work * self._step_effort + upkeep + each(_LAUNCH_EFFORT / np.array(sizes))
        return {
            point: Ends(
                walkers.take(own),
                found["readings"][own].T,
                passed[own] > 0,
                expired[own] > 0,
                effort[own],
                firings[own].sum(),
            )
            for point, own in zip(orders, map(slice, firsts, firsts[1:]), strict=False)
        }

    def _run(self, rows: dict[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
        system, padded = self.leg.system, count
        if not self._takes_any_size():
            padded = max(4096, 1 << 2 * -(-int(count - 1).bit_length() // 2))
            rows["allowance"] = np.broadcast_to(rows["allowance"], (count, 1))
            last = np.minimum(np.arange(padded), count - 1)
            rows = {name: x[np.minimum(last, len(x) - 1)] for name, x in rows.items()}
            rows["allowance"][count:] = 0.0
        inputs = self.inputs | {name: array[None] for name, array in rows.items()}
        while True:
            outputs = resuming.outputs(system, self._pending_room) | {
                "readings": Output(len(self.course.readings) + 1, np.float64),
                "outcome": Output(4, np.float64),
            }
            arrays, self.engine = lockstep.run(
                self.leg,
                inputs,
                outputs,
                1,
                int(padded),
                engine=self.study.engine,
                explain=self._explain,
                part_of=self.abreast,
            )
            found = {name: np.asarray(array)[0, :count] for name, array in arrays.items()}
            needed = found["pending"][:, 0].max() if system.delayed else 0
            if needed <= self._pending_room:
                return found
            self._pending_room = int(1.5 * needed)

    def _takes_any_size(self) -> bool:
        """Everywhere else XLA compiles for each size, so launches are padded to a few."""
        devices = resources.devices()
        return self.engine != "vmap" and len(devices) == 1 and devices[0].platform == "cpu"

    def _explain(self, report: np.ndarray) -> Any:
        try:
            failures.explain(self.leg.system, list(filter(None, self.point_names)), report)
        except SimulationError as error:
            raise SimulationError(str(error).partition(" With on_failure=")[0]) from None


def _beside(column: np.ndarray, *constants: float) -> np.ndarray:
    table = np.empty((len(column), 1 + len(constants)))
    table[:, 0], table[:, 1:] = column, constants
    return table
