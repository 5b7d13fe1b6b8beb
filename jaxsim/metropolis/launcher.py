"""Runs chains for some steps, and hands them back ready to go on."""

import dataclasses
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep
from jaxsim.ensemble.progress import Progress
from jaxsim.errors import ModelError, SimulationError, abridge
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.metropolis.walk import Moves, Plan, Walk
from jaxsim.network.functions import Value


def numpy_or_jax() -> Any:
    """What works on the small arrays between launches. NumPy compiles nothing."""
    return jnp if is_tracing() else np


class Walkers(NamedTuple):
    points: Value  # (rungs, chains, dimensions + 1), with the log-density last
    streams: Value  # (rungs, chains, 4): zeros until seeded
    strides: Value  # (rungs, chains): longer steps for chains that lag during warm-up, else 1


class Stretch(NamedTuple):
    """What a launch saw. Where the rungs swap, the first axis has only the coldest."""

    samples: Value  # (rungs, chains, records, dimensions)
    undefined: Value  # (rungs, chains)
    accepted: Value  # (rungs, chains)
    swapped: Value  # (rungs, chains, pairs of rungs)


@dataclasses.dataclass
class Launcher:
    inputs: dict[str, Value]  # for the user's functions
    keys: Value  # (rungs, 2)
    temperatures: Value
    engine: str  # after a launch, the one that ran
    progress: Progress | None
    total_steps: int
    steps_done: int = 0

    def run(
        self, walk: Walk, walkers: Walkers, factors: Value, plan: Plan, records: int
    ) -> tuple[Walkers, Stretch]:
        """Rungs swap if `walk` has them, and are otherwise separate jobs. `records` is the room."""
        xp, (rungs, chains, _) = numpy_or_jax(), walkers.points.shape
        jobs = rungs // walk.rungs
        points = walkers.points if walk.rungs == 1 else walkers.points.swapaxes(0, 1)
        inputs = {
            "points": points.reshape(jobs, chains, -1),
            "streams": walkers.streams[:jobs],
            "stride": walkers.strides[:jobs, :, None],
            "key": self.keys[:jobs, None],
            "factor": factors.reshape(jobs, 1, -1),
            "temperature": self.temperatures.reshape(jobs, 1, -1),
            "plan": xp.array(plan, np.int64)[None, None],
        }
        progress = None
        if self.progress and not is_tracing() and plan.moves != Moves.NONE:
            steps = range(self.steps_done, self.steps_done + int(plan.steps))
            progress = lockstep.share_of(self.progress, steps, self.total_steps)
            self.steps_done = steps.stop
        arrays, self.engine = lockstep.run(
            walk,
            self.inputs | inputs,
            walk.outputs(records),
            jobs,
            chains,
            engine=self.engine,
            explain=_explain,
            progress=progress,
        )
        if progress:
            progress(1.0)
        samples = arrays.pop("samples").reshape(jobs, chains, records, walk.dimensions)
        points, streams, counts = (
            xp.asarray(arrays[name]) for name in ("last_points", "last_streams", "counts")
        )
        if walk.rungs > 1:
            points = points.reshape(chains, rungs, -1).swapaxes(0, 1)
        stretch = Stretch(samples, counts[..., 0], counts[..., 1], counts[..., 2:])
        return Walkers(points, streams, walkers.strides), stretch


def _explain(report: np.ndarray) -> NoReturn:
    chain, accepted, value, *x = report
    place = f"[{abridge(f'{coordinate:g}' for coordinate in x)}]"
    if value > 0 and accepted > 1:
        raise SimulationError(
            f"The log-density is +inf at {place}, where chain {chain:.0f} would stay for ever. "
            "Keep it finite: work with logarithms throughout, or change variables."
        )
    fault = "NaN" if np.isnan(value) else "infinite" if value > 0 else "zero (its log is -inf)"
    raise ModelError(
        f"The density at the start, {place} (chain {chain:.0f}), is {fault}. "
        "Start where the log-density is finite."
    )
