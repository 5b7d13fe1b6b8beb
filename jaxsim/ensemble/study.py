"""The arguments that all path functions share, checked and gathered into a `Study`."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar

import numpy as np

from jaxsim import lockstep
from jaxsim.ensemble import going_on, resuming, starts
from jaxsim.ensemble.event_memory import slots_in
from jaxsim.ensemble.launcher import Launcher, driver_for, extra_inputs, shared_row
from jaxsim.ensemble.progress import Progress
from jaxsim.ensemble.state import Observer
from jaxsim.ensemble.stops import snapped
from jaxsim.errors import ModelError, NoRoomForEvent
from jaxsim.lockstep.random import key_for, key_words
from jaxsim.master.starts import not_a_count, with_counts_behind
from jaxsim.methods import Direct, Rejection
from jaxsim.methods.direct import unrolled_cost
from jaxsim.methods.method import Method
from jaxsim.methods.system import System, tree_shape
from jaxsim.network import Interpolated, Network, Steps
from jaxsim.network.arguments import (
    Grid,
    check_inputs,
    check_network,
    given_options,
    make_grid,
    saved_times,
    with_overrides,
)
from jaxsim.network.event_queue import MOST_SLOTS, SLOTS
from jaxsim.network.expression import Expression
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import Input, as_floats, is_traced
from jaxsim.network.jumps import for_jumps
from jaxsim.network.overrides import named
from jaxsim.ode import ODE
from jaxsim.results.final import Final
from jaxsim.results.result import Origin, Sweep
from jaxsim.results.room import check_room

# Above this, the direct method's lanes gain too little on rejection to repay their compiling.
MOST_FOR_DIRECT = 200  # mass-action reactions, or their worth in other laws

Found = TypeVar("Found")


class Options(TypedDict, total=False):
    """The keyword arguments of `simulate` that the other path functions take too."""

    n: int
    seed: Any
    method: Any
    params: Mapping[str, Any] | None
    initial: Mapping[str, Any] | Final | starts.Law | None
    sweep: Mapping[str, Any] | None
    per_chain: Mapping[str, Any] | None
    first_chain: int
    t0: float | None
    engine: str
    on_failure: str
    max_firings: float
    max_pending: int
    progress: bool | None


def whole_number(value: Any, name: str, least: int) -> int:
    """Accepts 1e6 too."""
    if is_traced(value):
        raise ModelError(
            f"{name} sets the size of the result, so it cannot be traced by jit or vmap."
        )
    number = value.item() if getattr(value, "shape", None) == () else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_number and least <= number < 2**62 and number == int(number)):
        raise ModelError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return int(number)


def end_time(value: Any, name: str) -> Value:
    """One time, as the only one to save."""
    time = as_floats(value, name)
    if time.ndim:
        raise ModelError(f"{name} is one time, not an array.")
    return time[None]


def default_method(network: Network) -> Method:
    structure = network.structure
    small = not Direct().is_tabled(structure) and unrolled_cost(structure) <= MOST_FOR_DIRECT
    # All of from_arrays' propensities come at once, so there is nothing to gain by picking some.
    return Direct() if small or structure.function else Rejection()


_system = functools.lru_cache(maxsize=64)(System)


@dataclasses.dataclass(frozen=True)
class Study:
    network: Network
    method: Any
    times: Value
    t0: Value
    n: int
    key: Value
    grid: Grid
    per_chain: dict[str, Value]
    first_chain: Value
    final: Final | None
    engine: str
    on_failure: str
    max_firings: float
    max_pending: int
    event_slots: int
    progress: bool | None
    first_counts: Value = None  # (*sweep, n, species), if a parameter's formula reads them
    drawn_from: starts.Starts | None = None  # the law of the counts in `grid`, if they have one

    @property
    def points(self) -> int:
        return math.prod(self.grid.shape)

    @property
    def swept(self) -> Sweep:
        return Sweep(tuple(self.grid.axes), tuple(self.grid.axes.values()))

    def with_room(self, run: Callable[["Study"], Found]) -> Found:
        """`run(self)`, and again with longer queues if a delayed event finds no room."""
        try:
            return run(self)
        except NoRoomForEvent:
            if self.event_slots >= MOST_SLOTS // 2:
                raise
        more = min(4 * self.event_slots, MOST_SLOTS // 2)
        return dataclasses.replace(self, event_slots=more).with_room(run)

    def origin(self, engine: str) -> Origin:
        varied = tuple(self.per_chain)
        return Origin(self.network, self.swept, self.t0, self.key, self.method, engine, varied)

    def final_state(
        self, amounts: Value, changed: Value, memory: dict[str, Value], layout: Any
    ) -> Final:
        touched = memory.get("touched", np.ones(changed.shape)) != 0
        changing, changed, touched = going_on.remembered(
            self.network, self.final, self.grid, changed, touched
        )
        memory = memory | ({"touched": touched} if changing else {})
        memory |= {} if self.first_counts is None else {"first counts": self.first_counts}
        return Final(
            time=self.times[-1],
            amounts=amounts,
            changed=changed,
            memory=memory,
            key=self.key,
            swept=self.swept,
            species=self.network.species,
            changing=changing,
            layout=layout,
            first_chain=self.first_chain,
        )

    def shaped(self, array: Value, *tail: int) -> Value:
        """A kernel's (points, rows, width) output as (*sweep, rows, *tail)."""
        return array.reshape(*self.grid.shape, array.shape[1], *tail)

    def system(self, passage: Expression | None = None) -> System:
        structure, extras = for_jumps(self.network), self.network.extras
        return _system(
            structure,
            tuple(name for name, value in extras.items() if isinstance(value, Steps)),
            tuple(name for name, value in extras.items() if isinstance(value, Interpolated)),
            tuple(tree_shape(*pair) for pair in extras.items() if not isinstance(pair[1], Input)),
            passage,
            self.method.is_tabled(structure),
            self.method.fractional,
            self.event_slots,
        )

    def inputs(self, system: System) -> dict[str, Value]:
        """What the driver reads, each as (points or 1, chains or 1, width)."""
        extras, grid = self.network.extras, self.grid
        _check_counts(system, grid.amounts)
        xp = array_module(self.first_chain)
        place = xp.stack([np.arange(self.points), xp.full(self.points, self.first_chain)], -1)
        found = {
            "times": shared_row(self.times),
            "span": shared_row(self.t0, np.float64(self.max_firings)),
            "key": key_for(self.key, np.arange(self.points))[:, None],
            "place": place[:, None],
            "values": grid.values,
            "amounts": grid.amounts,
        }
        arguments = self.final, self.t0, self.key, self.first_chain, grid, self.n, extras
        return (
            found | extra_inputs(system, extras) | resuming.inputs(system, self.method, *arguments)
        )

    def launcher(self, system: System, observer: Observer) -> Launcher:
        room = self.max_pending if system.delayed else 0
        driver = driver_for(system, self.method, observer, room, self.on_failure == "raise")
        axes = tuple(
            (name, (None,) * len(axis) if is_traced(axis) else tuple(np.asarray(axis).tolist()))
            for name, axis in self.grid.axes.items()
        )
        return Launcher(driver, axes, self.n, self.engine)

    def run(
        self,
        system: System,
        observer: Observer,
        inputs: Mapping[str, Value],
        outputs: Mapping[str, lockstep.Output],
        progress: Progress | None,
        chains: range | None = None,
    ) -> lockstep.Results:
        return self.launcher(system, observer).run(inputs, outputs, progress, chains)


def _check_counts(system: System, amounts: Value) -> None:
    if is_traced(amounts):
        return
    amounts = np.asarray(amounts)
    with np.errstate(invalid="ignore"):
        impossible = ~snapped(amounts, system.fractional)[1]
    if impossible.any():
        place = tuple(np.argwhere(impossible)[0])
        raise not_a_count(system.structure.species[place[-1]], amounts[place])


def prepare(network: Any, times: Any, options: Mapping[str, Any], sampler: str = "") -> Study:
    """`sampler` names the calling function, if it takes only random methods."""
    given = given_options(options, Options.__annotations__)
    network = check_network(network)
    method = given.get("method") or default_method(network)
    if isinstance(method, type) and issubclass(method, Method | ODE):
        raise ModelError(f"method must be an object, so call it: method=js.{method.__name__}().")
    if not isinstance(method, Method | ODE):
        raise ModelError(
            f"method must be an object such as js.Direct() or js.TauLeap(), not {method!r}."
        )
    if sampler and isinstance(method, ODE):
        raise ModelError(f"{sampler} is for random methods. Pass js.ODE() to js.simulate.")
    if given.get("on_failure", "raise") not in ("raise", "flag"):
        raise ModelError(f"on_failure must be 'raise' or 'flag', not {given['on_failure']!r}.")
    max_firings = given.get("max_firings", 1e9)
    if not (isinstance(max_firings, numbers.Real) and float(max_firings) >= 1):
        raise ModelError(f"max_firings must be 1 or more, not {max_firings!r}.")

    final = given.pop("initial") if isinstance(given.get("initial"), Final) else None
    law = given.pop("initial") if isinstance(given.get("initial"), starts.Law) else None
    params, sweep = named(given.get("params"), "params"), named(given.get("sweep"), "sweep")
    sweep = sweep or getattr(law, "sweep", sweep)
    per_chain = {
        name: as_floats(values, f"The per_chain values of {name!r}")
        for name, values in named(given.get("per_chain"), "per_chain").items()
    }
    if params or "initial" in given:
        network = with_overrides(network, params, given.get("initial"))
    network = with_counts_behind(network, law)
    implied = final.n if final else next((values.size for values in per_chain.values()), 1)
    n = whole_number(given.get("n", implied), "n", 1)
    if final is not None:
        if "t0" in given and not is_traced(given["t0"], final.time) and given["t0"] != final.time:
            raise ModelError(
                f"The final state is at t = {final.time}, so t0 cannot be {given['t0']}."
            )
        given["t0"] = final.time
    times, t0 = saved_times(times, given.get("t0", 0.0))
    check_inputs(network, t0)
    if final is None:
        grid = make_grid(network, sweep, per_chain, n)
    else:
        grid = going_on.first_grid(network, final, params, sweep, per_chain, n)
    first_counts = going_on.counts_behind_params(network, grid, n)
    if final is not None:
        grid = going_on.carried(network, final, grid, {*params, *sweep, *per_chain})
        per_chain |= {} if sweep else going_on.overruled(network, grid, params, n)

    key = None
    if isinstance(method, Method):
        key = key_words(given["seed"]) if "seed" in given else final and final.key
        if key is None:
            raise ModelError("A random method needs a seed, such as seed=0.")
        key = key if is_traced(key) else np.asarray(key)
    first_chain = given.get("first_chain", final.first_chain if final else 0)
    if not is_traced(first_chain):
        first_chain = np.int64(whole_number(first_chain, "first_chain", 0))
    drawn_from = None
    if law is not None:
        size = 8.0 * math.prod(grid.shape) * n * (len(network.species) + 6)
        check_room(size, "The chains' starts", "Use first_chain= to run pieces.")
        drawn_from = starts.Starts.of(network, law, grid, per_chain, t0)
        grid = grid._replace(amounts=drawn_from.amounts(key, first_chain, n))
    max_pending = whole_number(given.get("max_pending", 10_000), "max_pending", 1)
    is_delayed = any(event.delay is not None for event in network.events)
    asked = max_pending if is_delayed and max_pending <= MOST_SLOTS else 0
    return Study(
        network=network,
        method=method,
        times=times,
        t0=t0,
        n=n,
        key=key,
        grid=grid,
        per_chain=per_chain,
        first_chain=first_chain,
        final=final,
        engine=given.get("engine", "auto"),
        on_failure=given.get("on_failure", "raise"),
        max_firings=min(float(max_firings), 2.0**53),
        max_pending=max_pending,
        event_slots=max(SLOTS, asked, slots_in(final)),
        progress=given.get("progress"),
        first_counts=first_counts,
        drawn_from=drawn_from,
    )
