"""`sample`: Metropolis-Hastings for any JAX log-density."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.study import whole_number
from jaxsim.errors import ModelError
from jaxsim.lockstep.random import key_for
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.metropolis import proposals, tuning
from jaxsim.metropolis.arguments import checked_key, checked_temperatures
from jaxsim.metropolis.chains import Chains
from jaxsim.metropolis.launcher import Launcher, Stretch, Walkers, numpy_or_jax
from jaxsim.metropolis.proposals import Adaptive, GaussianStep, OwnStep
from jaxsim.metropolis.traced import Traced, trace
from jaxsim.metropolis.walk import MOST_FUSED, Moves, Plan, TemperedWalk, Walk
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.results.result import Origin, Sweep, Target
from jaxsim.results.room import check_room
from jaxsim.results.storage import storable

_MOST_THIN = 2**31 - 1
_NOISY_TRIES = 20  # for an estimate of the start's density that is not zero


@storable
@dataclasses.dataclass(frozen=True)
class Metropolis:
    """The settings of a run."""

    proposal: str
    steps: int
    warmup: int
    thin: int
    rungs: int

    def __repr__(self) -> str:
        tempered = f", {self.rungs} temperatures" if self.rungs > 1 else ""
        return f"Metropolis({self.proposal}, warmup={self.warmup}, thin={self.thin}{tempered})"


def sample(
    log_density: Callable[..., Any],
    start: Any,
    steps: int,
    *,
    n: int | None = None,
    seed: Any = None,
    proposal: Any = None,
    warmup: int | None = None,
    thin: int = 1,
    temperatures: Any = None,
    args: Sequence[Any] = (),
    noisy: bool = False,
    names: Sequence[str] | None = None,
    engine: str = "auto",
    progress: bool | None = None,
) -> Chains:
    """Runs `n` Metropolis-Hastings chains, and warns if they have not mixed.

    Args:
        log_density: a JAX function from a point to the log of its density, up to a constant.
        start: one point, or a row for each chain.
        steps: how many each chain takes after warm-up.
        n: the number of chains; by default 16, or the rows of `start`.
        seed: a whole number or a JAX key.
        proposal: by default a Gaussian step, tuned during warm-up. Or a fixed one, as a standard
            deviation, one for each dimension, or a covariance. Or a `Proposal`, or its `draw`.
        warmup: steps taken first and not kept; by default 1,000, or 400 for each dimension.
        thin: keeps every `thin`-th step.
        temperatures: for parallel tempering, increasing from 1.
        args: further arguments of `log_density`. New values compile nothing.
        noisy: whether it is `log_density(x, key)`, the log of an unbiased estimate.
        names: of the dimensions; by default "x0", "x1", ...
        engine: "auto", "fused" or "vmap".
        progress: whether to show a bar on a long run; by default, in terminals and notebooks.

    >>> chains = js.metropolis.sample(lambda x: -x @ x / 2, [0.0, 0.0], 1000, n=16, seed=0)
    >>> chains.samples.shape
    (16, 1000, 2)
    """
    key = checked_key(seed)
    starts, shape, n = _starts(start, n)
    d, ladder = math.prod(shape), _ladder(temperatures)
    names = _names(names, d)
    proposal = Adaptive() if proposal is None else proposal
    method = _settings(proposal, steps, warmup, thin, d, len(ladder))
    kept = method.steps // method.thin
    check_room(8.0 * n * d * (kept + tuning.RECORDS), "The samples", "Pass a larger thin=.")

    density, inputs = _traced_density(log_density, shape, args, noisy)
    choice = proposals.choose(proposal, shape)
    walk = Walk(density, choice.step, d, bool(noisy))
    keyed = noisy or (isinstance(choice.step, OwnStep) and choice.step.keyed)
    if engine == "auto" and (keyed or density.size + 20 * d > MOST_FUSED):
        engine = "vmap"
    keys, total = key_for(key, np.arange(len(ladder))), method.warmup + kept * method.thin
    with progress_bar(progress, n) as report:
        launcher = Launcher(inputs | choice.inputs, keys, ladder, engine, report, total)
        walkers, factors = _warm_up(launcher, walk, starts, n, choice.factor, proposal, method)
        seen = _draw(launcher, _with_swaps(walk, len(ladder)), walkers, factors, method)

    taken = kept * method.thin
    target = Target({}, getattr(log_density, "__name__", type(log_density).__name__))
    origin = Origin(target, Sweep((), ()), None, key, method, launcher.engine)
    chains = Chains(
        samples=seen.samples[0],
        acceptance=seen.accepted[0] / taken,
        nan_proposals=seen.undefined[0],
        swap_acceptance=seen.swapped[0].mean(0) / taken,
        proposal_covariance=_covariance(choice.step, factors[0]),
        origin=origin,
        names=names,
    )
    if not is_tracing():
        chains.warn_unless_mixed()
    return chains


def _starts(start: Any, n: Any) -> tuple[Value, tuple[int, ...], int]:
    """The starts as rows, the shape of a point, and the number of chains."""
    start = as_floats(start, "start")
    if start.ndim > 2 or not start.size:
        raise ModelError(
            f"start has the shape {start.shape}. Give one point, or a row for each chain."
        )
    if not is_traced(start) and not np.isfinite(start).all():
        raise ModelError("start must be finite, and it holds NaN or infinity.")
    n = whole_number((len(start) if start.ndim == 2 else 16) if n is None else n, "n", 1)
    if start.ndim == 2 and len(start) not in (1, n):
        raise ModelError(f"start has {len(start)} rows, but n is {n}.")
    return start.reshape(-1, *start.shape[-1:] or (1,)), start.shape[-1:], n


def _ladder(temperatures: Any) -> Value:
    ladder = checked_temperatures([1.0] if temperatures is None else temperatures)
    if ladder.ndim != 1 or not (
        is_traced(ladder) or (ladder[0] == 1 and (np.diff(ladder) > 0).all())
    ):
        raise ModelError(
            "temperatures must be a list that increases from 1, such as np.geomspace(1, 100, 8)."
        )
    return ladder


def _names(names: Sequence[str] | None, d: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"x{index}" for index in range(d))
    names = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in names) or not len(names) == len(set(names)) == d:
        raise ModelError(f"names must be {d} different strings, one for each dimension.")
    return names


def _settings(proposal: Any, steps: Any, warmup: Any, thin: Any, d: int, rungs: int) -> Metropolis:
    steps, thin = whole_number(steps, "steps", 1), whole_number(thin, "thin", 1)
    if thin > min(steps, _MOST_THIN):
        raise ModelError(f"thin is {thin:,}, and can be at most {min(steps, _MOST_THIN):,}.")
    if warmup is None:
        warmup = max(1000, 400 * d) * (1 if rungs == 1 else 3)
    if (warmup := whole_number(warmup, "warmup", 0)) > _MOST_THIN:
        raise ModelError(f"warmup can be at most {_MOST_THIN:,}.")
    own = isinstance(proposal, proposals.Proposal) or callable(proposal)
    kind = "adaptive" if isinstance(proposal, Adaptive) else "own" if own else "fixed"
    return Metropolis(kind, steps, warmup, thin, rungs)


def _traced_density(
    log_density: Any, shape: tuple[int, ...], args: Any, noisy: bool
) -> tuple[Traced, dict[str, Value]]:
    if not callable(log_density):
        raise ModelError(f"log_density must be a function, not {type(log_density).__name__}.")
    if not isinstance(args, tuple | list):
        raise ModelError("args must be a tuple, such as args=(data,).")

    def scalar(x: Value, *rest: Any) -> Value:
        value = log_density(x.reshape(shape), *rest)
        if value is None or isinstance(value, tuple) or jnp.size(value) != 1:
            raise ModelError(
                f"log_density must return one number for a point of shape {shape}, not "
                f"{repr(value)[:60]}. Sum over the dimensions, and over the data."
            )
        return jnp.asarray(value, float).reshape(())

    examples = np.zeros(math.prod(shape)), *([proposals.example_key()] if noisy else [])
    return trace("log_density", scalar, examples, args, log_density)


def _with_swaps(walk: Walk, rungs: int) -> Walk:
    if rungs == 1:
        return walk
    return TemperedWalk(walk.density, walk.proposal, walk.dimensions, walk.noisy, rungs)


def _warm_up(
    launcher: Launcher,
    walk: Walk,
    starts: Value,
    n: int,
    factor: Value,
    proposal: Any,
    method: Metropolis,
) -> tuple[Walkers, Value]:
    xp, rungs, d = numpy_or_jax(), method.rungs, walk.dimensions
    adapts = isinstance(proposal, Adaptive) and method.warmup > 0
    chains = max(n, 4 if walk.is_costly else tuning.TUNERS) if adapts else n
    points = xp.concatenate([starts, xp.full((len(starts), 1), -np.inf)], 1)
    points = xp.broadcast_to(points[np.arange(chains) % len(starts)], (rungs, chains, d + 1))
    walkers = Walkers(points, xp.zeros((rungs, chains, 4), np.uint32), xp.ones((rungs, chains)))
    factors = xp.sqrt(launcher.temperatures).reshape(-1, *[1] * factor.ndim) * factor

    evaluate = Plan(_NOISY_TRIES if walk.noisy else 1, _MOST_THIN, Moves.NONE)
    walkers, _ = launcher.run(walk, walkers, factors, evaluate, tuning.RECORDS)
    taken = 0
    if adapts:  # the last part is left for the chains to forget that the step was changing
        steps = int(method.warmup * (0.75 if rungs == 1 else 0.4))
        tuner = tuning.Tuner(launcher, walk, steps, one_start=len(starts) == 1)
        walkers, factors, taken = tuner.tune(walkers, factors, proposal.covariance is not None)
    walkers = Walkers(walkers.points[:, :n], walkers.streams[:, :n], xp.ones((rungs, n)))
    if method.warmup:
        rest = Plan(method.warmup - taken, _MOST_THIN, Moves.ALL)
        walkers, _ = launcher.run(_with_swaps(walk, rungs), walkers, factors, rest, tuning.RECORDS)
    return walkers, factors


def _draw(
    launcher: Launcher, walk: Walk, walkers: Walkers, factors: Value, method: Metropolis
) -> Stretch:
    kept, thin = method.steps // method.thin, method.thin
    if is_tracing() or not walk.is_costly:
        return launcher.run(walk, walkers, factors, Plan(kept * thin, thin, Moves.ALL), kept)[1]

    # In pieces of the shape that warm-up had, for which XLA has compiled the density already.
    pieces = []
    for records in np.diff([*range(0, kept, tuning.RECORDS), kept]):
        plan = Plan(records * thin, thin, Moves.ALL)
        walkers, seen = launcher.run(walk, walkers, factors, plan, tuning.RECORDS)
        pieces.append(seen)
    samples, *counts = zip(*pieces, strict=True)
    return Stretch(np.concatenate(samples, 2)[:, :, :kept], *map(sum, counts))


def _covariance(step: GaussianStep | OwnStep, factor: Value) -> Value:
    if isinstance(step, OwnStep):
        return None
    return factor.T @ factor if step.dense else numpy_or_jax().diag(factor**2)
