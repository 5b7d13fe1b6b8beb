"""The runs behind a gradient: plain, with a tracker, or in coupled pairs."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.ensemble.launcher import Launcher, driver_for
from jaxsim.ensemble.paths import GROUPS
from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.readout import Column, readout_for
from jaxsim.ensemble.study import Study, prepare
from jaxsim.errors import ModelError, suggest
from jaxsim.inference.gradients import coupled, obstacles, pathwise
from jaxsim.inference.gradients.knobs import (
    Arrays,
    Knob,
    appended,
    first_slopes,
    knobs_for,
    slope_inputs,
    with_slopes,
)
from jaxsim.inference.gradients.observers import Kept
from jaxsim.inference.gradients.score import Score
from jaxsim.inference.gradients.tracker import Tracker, is_blind
from jaxsim.methods import Direct, Langevin
from jaxsim.methods.direct import MOST_UNROLLED
from jaxsim.methods.method import Exact, Method
from jaxsim.methods.system import System
from jaxsim.network import Network
from jaxsim.network.arguments import check_network
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.results.room import check_room

ESTIMATORS = "score", "coupled", "pathwise"
_FLOAT = np.dtype(np.float64)


class Sample(NamedTuple):
    paths: Arrays  # each (points, chains, times)
    sound: Value  # (points, chains): whether a chain came to the end
    arrays: Arrays
    engine: str


def _step_sizes(step: Any, study: Study) -> float | tuple[tuple[str, float], ...]:
    if step is None:
        return ()
    for name in step if isinstance(step, Mapping) else ():
        study.network.check_name(name, "params")
    sizes = step.values() if isinstance(step, Mapping) else [step]
    below = math.inf if isinstance(step, Mapping) else 1
    if not all(isinstance(size, numbers.Real) and 0 < float(size) < below for size in sizes):
        raise ModelError(
            "step= is a relative step between 0 and 1, or maps parameters to positive steps, "
            f"and cannot be {step!r}."
        )
    return tuple(step.items()) if isinstance(step, Mapping) else float(step)


def study_for(net: Any, times: Any, options: Mapping[str, Any], caller: str) -> Study:
    """`prepare`, with the method that suits a score: it needs every propensity at every firing."""
    if options.get("method") is None and not Direct().is_tabled(check_network(net).structure):
        options = {**options, "method": Direct()}
    return prepare(net, times, options, caller)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """All of a call but its numbers, which come as the driver's inputs."""

    launcher: Launcher
    estimator: str
    step: float | tuple[tuple[str, float], ...]
    varied: frozenset[str]  # by sweep= or per_chain=
    progress: bool | None
    otherwise: str  # how to leave a parameter out, for a refusal to end on

    @staticmethod
    def of(
        study: Study, columns: tuple[Column, ...], estimator: Any, step: Any, otherwise: str
    ) -> "Experiment":
        system = study.system()
        estimator = estimator or ("pathwise" if isinstance(study.method, Langevin) else "score")
        if not isinstance(estimator, str) or estimator not in ESTIMATORS:
            raise ModelError(
                f"There is no estimator {estimator!r}. {suggest(estimator, ESTIMATORS)}"
            )
        if step is not None and estimator != "coupled":
            raise ModelError("step= is for finite differences: add estimator='coupled'.")
        launcher = study.launcher(system, _kept(system, columns, None))
        varied = frozenset({*study.grid.axes, *study.per_chain})
        step = _step_sizes(step, study)
        return Experiment(launcher, estimator, step, varied, study.progress, otherwise)

    @property
    def system(self) -> System:
        return self.launcher.driver.system

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.launcher.driver.observer.readout.columns  # type: ignore[attr-defined]

    def knobs(self, network: Network, names: Iterable[str]) -> tuple[Knob, ...]:
        """The parameters to differentiate in. It refuses what the estimator would get wrong."""
        self._check_method()
        found = knobs_for(network, self.system, names, self.varied)
        reach = {knob.name: (knob.name, *knob.followers) for knob in found}
        obstacles.check_seen(network, self.system, reach, self.estimator, self.otherwise)
        if self.estimator == "pathwise":
            obstacles.check_smooth(self.system)
        return found

    def _check_method(self) -> None:
        method, system, estimator = self.launcher.driver.method, self.system, self.estimator
        if not isinstance(method, Langevin if estimator == "pathwise" else Exact):
            raise ModelError(
                f"The {estimator} estimator cannot differentiate {method!r}. 'score' and 'coupled' "
                "need an exact method, the default, and 'pathwise' needs method=js.Langevin(dt)."
            )
        if (
            estimator != "coupled"
            and Direct().is_tabled(system.structure)
            and system.reaction_count
        ):
            raise ModelError(
                f"The {estimator} estimator takes at most {MOST_UNROLLED} reactions, species and "
                "parameters. Use estimator='coupled', on the parameters that matter."
            )
        if self.launcher.n < 2:
            raise ModelError("A gradient needs an ensemble: pass n=10_000, say.")

    def run(self, method: Method, observer: Kept, inputs: Arrays) -> tuple[Arrays, str]:
        plain, chains = self.launcher.driver, self.launcher.n * len(inputs["key"])
        driver = driver_for(
            observer.readout.system, method, observer, plain.max_pending, plain.gives_up
        )
        outputs = observer.outputs(inputs["times"].shape[-1])
        size = sum(own.width * (1 if own.summed else chains) for own in outputs.values())
        check_room(8.0 * size, f"The paths of {chains:,} chains", "Use fewer chains or times.")
        # An eager jax.grad has the numbers at hand, and so can have Ctrl-C and a progress bar.
        context = contextlib.nullcontext if is_traced(inputs) else jax.core.eval_context
        with context(), progress_bar(self.progress, chains) as progress:
            return dataclasses.replace(self.launcher, driver=driver).run(inputs, outputs, progress)

    def _sample(self, method: Method, observer: Kept, inputs: Arrays) -> Sample:
        arrays, engine = self.run(method, observer, inputs)
        paths = {}
        for group, names in zip(GROUPS, observer.readout.names, strict=True):
            if names:
                saved = arrays[group].reshape(*arrays[group].shape[:2], len(names), -1)
                paths |= {name: saved[:, :, place] for place, name in enumerate(names)}
        return Sample(paths, arrays["outcome"][..., 0] == 0, arrays, engine)

    def plain(self, inputs: Arrays) -> Sample:
        return self._sample(
            self.launcher.driver.method, _kept(self.system, self.columns, None), inputs
        )

    def tracking(
        self, network: Network, inputs: Arrays, knobs: tuple[Knob, ...]
    ) -> tuple[Method, Kept, Arrays]:
        """The method, observer and inputs of a run that carries its own derivative."""
        system, method = with_slopes(self.system, knobs), self.launcher.driver.method
        inputs = slope_inputs(network, inputs, knobs, self.varied)
        tracker: Tracker = Score(system, knobs)
        if isinstance(method, Langevin):
            starts = [np.float64(pathwise.COUNTER_START)] * system.reaction_count
            inputs = inputs | {"amounts": appended(inputs["amounts"], starts)}
            tracker = pathwise.Pathwise(pathwise.with_counters(system), knobs, method.dt)
            method = pathwise.Remembering(method.dt)
        for column in self.columns:
            if column.extreme and tracker.moves(column.source):
                raise ModelError(
                    f"The {self.estimator} estimator cannot follow {column.name!r} between saved "
                    "times. Take the extreme of the saved values, or use estimator='coupled'."
                )
        return method, _kept(tracker.system, self.columns, tracker), inputs

    def tracked(
        self, network: Network, inputs: Arrays, knobs: tuple[Knob, ...]
    ) -> tuple[Sample, Arrays, Value]:
        """Also slopes of paths, (points, chains, times, numbers), and each chain's score."""
        method, observer, inputs = self.tracking(network, inputs, knobs)
        sample, slopes = self._sample(method, observer, inputs), {}
        score = sample.arrays["score"]
        for place, name in enumerate(observer.sloping):
            shape = *score.shape[:2], len(observer.sloping), -1, score.shape[-1]
            slopes[name] = sample.arrays["slopes"].reshape(shape)[:, :, place]
        blind = (is_blind(score) & sample.sound[..., None]).any((0, 1))
        return sample, slopes, self.unless_blind(knobs, blind, score)

    def unless_blind(self, knobs: Collection[Knob], blind: Value, result: Value) -> Value:
        """`result`, unless one of the differentiated numbers is marked as `blind`."""
        names = [knob.name for knob in knobs for _ in range(knob.size)]

        def check(blind: Any) -> np.ndarray:
            for place in np.flatnonzero(blind):
                role = "has a zero rate (or an infinite slope) where it acts, so no path shows it"
                remedy = f"{obstacles.COUPLED} {self.otherwise}"
                obstacles.refuse(names[place], role, self.estimator, remedy)
            return np.zeros(())

        def later() -> Value:
            return jax.pure_callback(check, np.zeros(()), blind, vmap_method="sequential")

        if is_traced(blind):
            return result + jax.lax.cond(blind.any(), later, lambda: np.zeros(()))
        check(blind)
        return result

    def differences(
        self,
        network: Network,
        inputs: Arrays,
        knob: Knob,
        reduce: Callable[[Value, Arrays, Arrays, Value], Any],
    ) -> Any:
        """`reduce(index, low paths, high paths, gap)` for each of a knob's numbers, stacked."""
        system, value = coupled.doubled(self.system), knob.of(inputs)
        marked = [
            Column(own.name + coupled.MARK, own.source + coupled.MARK, own.extreme)
            for own in self.columns
        ]
        observer = _kept(system, (*self.columns, *marked), None)
        steps, index = self._steps(knob, value), self.system.structure.param_index
        slopes = first_slopes(network, inputs, knob, self.varied) | {knob.name: np.float64(1)}
        places = np.arange(inputs[knob.buffer].shape[-1])

        def one(entry: Value) -> Any:
            xp = array_module(entry, value)
            above = xp.asarray(steps)[..., entry, None]
            below = xp.where(
                xp.asarray(value)[..., entry, None] == 0, 0.0, above
            )  # no rate below 0
            direction = places == knob.start + entry
            if knob.buffer == "values":
                direction = sum(
                    (places == index[name]) * by[..., None] for name, by in slopes.items()
                )
            pair = (
                inputs | {knob.buffer: inputs[knob.buffer] + by * direction}
                for by in (-below, above)
            )
            paths, sound, *_ = self._sample(
                coupled.Paired(), observer, coupled.doubled_inputs(self.system, *pair)
            )
            low = {own.name: paths[own.name] for own in self.columns}
            high = {name: paths[name + coupled.MARK] for name in low}
            return reduce(
                entry,
                low,
                high,
                array_module(sound, above).where(sound, (above + below)[..., 0], np.nan),
            )

        if is_traced(inputs):
            return jax.lax.map(one, np.arange(knob.size))
        return jax.tree.map(
            lambda *rows: array_module(*rows).stack(rows), *map(one, range(knob.size))
        )

    def _steps(self, knob: Knob, value: Value) -> Value:
        xp, absolute = array_module(value), dict(self.step if isinstance(self.step, tuple) else ())
        if knob.name in absolute:
            return np.full(value.shape, float(absolute[knob.name]))
        # Bias goes as the step squared and variance as its inverse, so this keeps their ratio.
        relative = self.step if isinstance(self.step, float) else 0.05 * self.launcher.n**-0.2
        # Entries of both signs are weights, not rates: a small one needs no small step.
        typical = xp.sqrt((value**2).mean(-1, keepdims=True)) * (value < 0).any(-1, keepdims=True)
        size = xp.maximum(abs(value), typical)
        return relative * xp.where(size == 0, 1.0, size)


def _kept(system: System, columns: tuple[Column, ...], tracker: Tracker | None) -> Kept:
    counts = _FLOAT if system.fractional else np.dtype(np.int64)
    return Kept(readout_for(system, columns), (counts, _FLOAT), tracker)
