"""Launches the driver on arrays of numbers, and raises for a chain that fails."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsim import lockstep
from jaxsim.ensemble import failures
from jaxsim.ensemble.driver import Driver
from jaxsim.ensemble.progress import Progress
from jaxsim.methods.system import System
from jaxsim.network.functions import Value, array_module

driver_for = functools.lru_cache(maxsize=64)(Driver)


def shared_row(*parts: Value) -> Value:
    """An input that is the same for all chains."""
    xp = array_module(*parts)
    return xp.concatenate([xp.ravel(part) for part in parts])[None, None]


def extra_inputs(system: System, extras: Mapping[str, Any]) -> dict[str, Value]:
    """The parameters that are inputs or pytrees, as the driver reads them."""
    found = {
        f"input.{number}": shared_row(extras[name].times, extras[name].values)
        for number, name in enumerate((*system.stepped, *system.smooth))
    }
    if system.trees:
        leaves = jax.tree.leaves([extras[own.name] for own in system.trees])
        found["trees"] = shared_row(*leaves, np.zeros(1))
    return found


@dataclasses.dataclass(frozen=True)
class Launcher:
    """All of a study but its numbers. It is hashable, so jit can take it as a static argument."""

    driver: Driver
    axes: tuple[tuple[str, tuple[float | None, ...]], ...]  # of the sweep; None where traced
    n: int
    engine: str

    def run(
        self,
        inputs: Mapping[str, Value],
        outputs: Mapping[str, lockstep.Output],
        progress: Progress | None = None,
        chains: range | None = None,
    ) -> lockstep.Results:
        """Launches all the chains, or some of them."""
        if chains is not None:
            inputs = {name: lockstep.rows_of(array, chains) for name, array in inputs.items()}
            inputs["place"] = inputs["place"] + np.array([0, chains.start])
        return lockstep.run(
            self.driver,
            inputs,
            outputs,
            math.prod(len(axis) for _, axis in self.axes),
            self.n if chains is None else len(chains),
            engine=self.engine,
            explain=self._explain,
            progress=progress,
            part_of=self.n,
        )

    def _explain(self, report: np.ndarray) -> Any:
        settings = [
            [f"value {i} of {name}" if x is None else f"{name} = {x:g}" for i, x in enumerate(axis)]
            for name, axis in self.axes
        ]
        points = [", ".join(point) for point in itertools.product(*settings)] if settings else []
        failures.explain(self.driver.system, points, report)
