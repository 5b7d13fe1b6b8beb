"""The runs behind a gradient: plain, with a tracker, or in coupled pairs."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.ensemble.launcher import Launcher, driver_for
from jaxsim.ensemble.paths import GROUPS
from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.readout import Column, readout_for
from jaxsim.ensemble.study import Study, prepare
from jaxsim.errors import ModelError, suggest
from jaxsim.inference.gradients import pathwise, refusals
from jaxsim.inference.gradients.observers import Kept
from jaxsim.inference.gradients.parameters import (
    Arrays,
    Parameter,
    appended,
    located,
    slope_inputs,
    with_slopes,
)
from jaxsim.inference.gradients.score import Score
from jaxsim.inference.gradients.tabled_score import TabledScore, is_bilinear
from jaxsim.inference.gradients.tracker import Tracker, is_blind
from jaxsim.methods import Direct, Langevin
from jaxsim.methods.direct import MOST_UNROLLED
from jaxsim.methods.method import Exact, Method
from jaxsim.methods.system import System
from jaxsim.network import Network
from jaxsim.network.functions import Value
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
    """`prepare`, with the direct method wherever a score needs every propensity anyway."""
    study = prepare(net, times, options, caller)
    if options.get("method") is not None or Direct().is_tabled(study.network.structure):
        return study
    system = study.system()
    if system.tabled and not all(is_bilinear(system, step) for step in system.structure.reactions):
        return dataclasses.replace(study, method=Direct())
    return study


@dataclasses.dataclass(frozen=True)
class Runner:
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
    ) -> "Runner":
        system = study.system()
        estimator = estimator or ("pathwise" if isinstance(study.method, Langevin) else "score")
        if not isinstance(estimator, str) or estimator not in ESTIMATORS:
            raise ModelError(
                f"There is no estimator {estimator!r}. {suggest(estimator, ESTIMATORS)}"
            )
        if step is not None and estimator != "coupled":
            raise ModelError("step= is for finite differences: add estimator='coupled'.")
        launcher = study.launcher(system, kept_for(system, columns, None))
        varied = frozenset({*study.grid.axes, *study.per_chain})
        step = _step_sizes(step, study)
        return Runner(launcher, estimator, step, varied, study.progress, otherwise)

    @property
    def system(self) -> System:
        return self.launcher.driver.system

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the sweep."""
        return tuple(len(axis) for _, axis in self.launcher.axes)

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.launcher.driver.observer.readout.columns  # type: ignore[attr-defined]

    def parameters(self, network: Network, names: Iterable[str]) -> tuple[Parameter, ...]:
        """The parameters to differentiate in. It refuses what the estimator would get wrong."""
        self._check_method()
        found = located(network, self.system, names, self.varied)
        reach = {parameter.name: (parameter.name, *parameter.followers) for parameter in found}
        saved = tuple(column.source for column in self.columns)
        refusals.check_seen(network, self.system, saved, reach, self.estimator, self.otherwise)
        if self.estimator == "pathwise":
            refusals.check_smooth(self.system, saved)
        return found

    def _check_method(self) -> None:
        method, estimator = self.launcher.driver.method, self.estimator
        if not isinstance(method, Langevin if estimator == "pathwise" else Exact):
            raise ModelError(
                f"The {estimator} estimator cannot differentiate {method!r}. 'score' and 'coupled' "
                "need an exact method, the default, and 'pathwise' needs method=js.Langevin(dt)."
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

    def sample(self, method: Method, observer: Kept, inputs: Arrays) -> Sample:
        arrays, engine = self.run(method, observer, inputs)
        paths: Arrays = {}
        for group, names in zip(GROUPS, observer.readout.names, strict=True):
            if names:
                saved = arrays[group].reshape(*arrays[group].shape[:2], len(names), -1)
                paths |= {name: saved[:, :, place] for place, name in enumerate(names)}
        return Sample(paths, arrays["outcome"][..., 0] == 0, arrays, engine)

    def plain(self, inputs: Arrays) -> Sample:
        return self.sample(
            self.launcher.driver.method, kept_for(self.system, self.columns, None), inputs
        )

    def tracking(
        self, network: Network, inputs: Arrays, parameters: tuple[Parameter, ...]
    ) -> tuple[Method, Kept, Arrays]:
        """The method, observer and inputs of a run that carries its own derivative."""
        system, method = with_slopes(self.system, parameters), self.launcher.driver.method
        inputs = slope_inputs(network, inputs, parameters, self.varied)
        tracker: Tracker = Score(system, parameters)
        by_groups = (
            system.tabled and isinstance(method, Exact) and TabledScore(system, parameters).applies
        )
        sizes = self.system.reaction_count, self.system.species_count
        if len(network.structure.params) > MOST_UNROLLED or (
            max(sizes) > MOST_UNROLLED and not by_groups
        ):
            raise ModelError(
                f"The {self.estimator} estimator takes at most {MOST_UNROLLED} parameters, and as "
                "many reactions and species (a score any number, if what it differentiates is mass "
                "action up to order 2). Use estimator='coupled', on the parameters that matter."
            )
        if by_groups:
            tracker = TabledScore(system, parameters)
        elif isinstance(method, Langevin):
            starts = [np.float64(pathwise.COUNTER_START)] * system.reaction_count
            inputs = inputs | {"amounts": appended(inputs["amounts"], starts)}
            tracker = pathwise.Pathwise(pathwise.with_counters(system), parameters, method.dt)
            method = pathwise.Remembering(method.dt)
        for column in self.columns:
            if column.extreme and tracker.moves(column.source):
                raise ModelError(
                    f"The {self.estimator} estimator cannot follow {column.name!r} between saved "
                    "times. Take the extreme of the saved values, or use estimator='coupled'."
                )
        return method, kept_for(tracker.system, self.columns, tracker), inputs

    def tracked(
        self, network: Network, inputs: Arrays, parameters: tuple[Parameter, ...]
    ) -> tuple[Sample, Arrays, Value]:
        """Also slopes of paths, (points, chains, times, numbers), and each chain's score."""
        method, observer, inputs = self.tracking(network, inputs, parameters)
        sample, slopes = self.sample(method, observer, inputs), {}
        score = sample.arrays["score"]
        for place, name in enumerate(observer.sloping):
            shape = *score.shape[:2], len(observer.sloping), -1, score.shape[-1]
            slopes[name] = sample.arrays["slopes"].reshape(shape)[:, :, place]
        blind = (is_blind(score) & sample.sound[..., None]).any((0, 1))
        return sample, slopes, self.unless_blind(parameters, blind, score)

    def unless_blind(self, parameters: Collection[Parameter], blind: Value, result: Value) -> Value:
        """`result`, unless one of the differentiated numbers is marked as `blind`."""
        names = [parameter.name for parameter in parameters for _ in range(parameter.size)]

        def check(blind: Any) -> np.ndarray:
            for place in np.flatnonzero(blind):
                role = "has a zero rate (or an infinite slope) where it acts, so no path shows it"
                remedy = f"{refusals.COUPLED} {self.otherwise}"
                refusals.refuse(names[place], role, self.estimator, remedy)
            return np.zeros(())

        def later() -> Value:
            return jax.pure_callback(check, np.zeros(()), blind, vmap_method="sequential")

        if is_traced(blind):
            return result + jax.lax.cond(blind.any(), later, lambda: np.zeros(()))
        check(blind)
        return result


def kept_for(system: System, columns: tuple[Column, ...], tracker: Tracker | None) -> Kept:
    counts = _FLOAT if system.fractional else np.dtype(np.int64)
    return Kept(readout_for(system, columns), (counts, _FLOAT), tracker)
