"""What `rates` and `rare` share: their arguments, and running on the host even under jit."""

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import numpy as np

from jaxsim.ensemble.study import Study
from jaxsim.errors import ModelError
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.network.arguments import Grid
from jaxsim.switching.kernel import Course
from jaxsim.switching.legs import Legs, Plan
from jaxsim.switching.outcomes import TooFewEvents


class Options(TypedDict, total=False):
    """The keyword arguments of `simulate` that these functions take too."""

    seed: Any
    sweep: Mapping[str, Any] | None
    method: Any
    params: Mapping[str, Any] | None
    initial: Any
    t0: float | None
    engine: str
    max_pending: int
    progress: bool | None


def check_effort(rtol: Any, budget: Any) -> None:
    if not (isinstance(rtol, numbers.Real) and 0 < float(rtol) < 1):
        raise ModelError(f"rtol is a relative error between 0 and 1, such as 0.01, not {rtol!r}.")
    if not (isinstance(budget, numbers.Real) and 1e7 <= float(budget) < np.inf):
        raise ModelError(f"budget is a finite number of firings, 1e7 or more, not {budget!r}.")


def on_host(
    study: Study,
    course: Course,
    abreast: int,
    plan: Callable[[Legs, int], Plan],
    doubts: Callable[[Legs, np.ndarray], list[str]],
    width: int,
) -> tuple[Any, str]:
    """The `width` numbers that each point's plan returns, as (*sweep, width), and the engine.

    It warns of any `doubts` about that table. Under a transformation all this is called back.
    """
    names, engine = tuple(study.grid.axes), study.engine
    fields = "network", "times", "t0", "key", "final", "first_counts", "drawn_from"
    leaves = [getattr(study, field) for field in fields], study.grid[1:], study.swept.values

    def solve(leaves: Any) -> np.ndarray:
        nonlocal engine
        own, tables, axes = jax.tree.map(np.asarray, leaves)
        grid = Grid(dict(zip(names, axes, strict=True)), *tables)
        concrete = dataclasses.replace(study, grid=grid, **dict(zip(fields, own, strict=True)))
        legs = Legs(concrete, course, abreast)
        table, engine = np.array(legs.follow(plan), float), legs.engine
        if sentences := doubts(legs, table):
            warnings.warn(" ".join(sentences), TooFewEvents, stacklevel=4)
        return table.reshape(*grid.shape, width)

    def called_back(leaves: Any) -> np.ndarray:
        # The device is busy waiting for this answer.
        with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return solve(leaves)

    if not is_tracing():
        return solve(leaves), engine
    blank = np.zeros((*study.grid.shape, width))
    return jax.pure_callback(called_back, blank, leaves, vmap_method="sequential"), engine
