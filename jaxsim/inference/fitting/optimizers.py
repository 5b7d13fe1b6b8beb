"""One descent from one start: optax's L-BFGS by default, or any optax optimiser."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.inference.fitting.hessian import Hessian, measure
from jaxsim.inference.fitting.loss import Loss, Trial, best_of
from jaxsim.network.functions import Value

CONVERGED = 1e-3  # of log-likelihood left to gain, which is 0.045 standard errors to go
_AIMED_FOR = 1e-7
_LONGEST_STEP = 1.5  # in any coordinate: wilder trial points can be very dear to solve
_MEMORY = 20
_PATIENCE = 100  # steps in which a user's optimiser must gain something


class Descent(NamedTuple):
    best: Trial
    hessian: Hessian | None = None  # a rough one, near the best point
    is_out_of_work: bool = False


@functools.cache
def _lbfgs(is_whitened: bool) -> tuple[Callable, Callable]:
    import optax

    steer = optax.scale_by_lbfgs(_MEMORY, scale_init_precond=not is_whitened)
    return jax.jit(steer.init), jax.jit(steer.update)


def _line_search(loss: Loss, start: Trial, direction: np.ndarray) -> tuple[Trial, float]:
    """A step that meets Wolfe's weak conditions, or else the best found, and its length.

    optax's own searches would compile the likelihood a second time, which can take longer than
    the whole fit.
    """
    slope, longest = start.slope @ direction, _LONGEST_STEP / np.abs(direction).max()
    low, high, length, best = 0.0, np.inf, min(1.0, longest), (start, 0.0)
    for _ in range(25):
        trial = loss.within_limits(start.point + length * direction)
        promised = min(start.slope @ (trial.point - start.point), 0.0)
        if not trial.loss < min(start.loss + 1e-4 * promised, best[0].loss):
            high = length
            excess = trial.loss - start.loss - slope * length
            length *= np.clip(-slope * length / (2 * max(excess, 1e-300)), 0.1, 0.5)
            if low > 0 or -slope * length < _AIMED_FOR / 10:
                break
            continue
        low, best = length, (trial, length)
        if trial.slope @ direction > 0.9 * slope or high < np.inf or length >= longest:
            break
        length = min(4 * length, longest)
    return best


def lbfgs_round(
    loss: Loss,
    at: Trial,
    hessian: Hessian | None,
    steps: int,
    is_enough: Callable[[list[float]], bool] = lambda losses: False,
) -> Trial:
    """L-BFGS along the hessian's whitened axes, until it stalls or meets a limit."""
    held = loss.is_held(at)
    basis = np.eye(len(held))[:, ~held] if hessian is None else hessian.whitening
    basis = np.pad(basis, ((0, 0), (0, len(held) - basis.shape[1])))  # optax compiles one shape
    init, update = _lbfgs(hessian is not None)
    place, losses = np.zeros(len(held)), [at.loss]
    state, is_fresh = init(place), True
    for _ in range(steps):
        slope = at.slope @ basis
        step, state = update(slope, state, place)
        step = -np.asarray(step)
        if hessian is None and is_fresh and slope.any():
            step = -slope / np.linalg.norm(slope)  # on a plateau the slope gives no scale
        is_there = hessian is not None and slope @ slope < 2 * _AIMED_FOR
        if is_there or not -step @ slope > (0 if is_fresh else _AIMED_FOR / 10):
            break
        before, (at, length) = at, _line_search(loss, at, basis @ step)
        is_clipped = np.abs(at.point - before.point - length * basis @ step).max() > 1e-12
        losses.append(at.loss)
        is_stalled = before.loss - at.loss < _AIMED_FOR / 10
        if is_stalled or is_clipped or loss.is_out_of_work or is_enough(losses):
            break
        place = place + length * step
        is_fresh = (at.slope - before.slope) @ basis @ step <= 0  # a concave step teaches nothing
        state = init(place) if is_fresh else state
    return at


def _off_saddle(loss: Loss, at: Trial, hessian: Hessian) -> Trial:
    """A symmetric start can lead to a point with no slope that is still no minimum."""
    if not (hessian.sizes[:1] < -0.1).any():
        return at
    axis = hessian.axes[:, 0]
    tried = [loss.within_limits(at.point + by * axis) for by in (0.1, -0.1)]
    return best_of([at, *tried])


def by_lbfgs(loss: Loss, start: Descent, max_steps: int) -> Descent:
    """Rounds of L-BFGS, between which the Hessian is measured to start the next one well."""
    at, hessian, _ = start
    length = min(max_steps, 12 + 2 * len(at.point))
    for _ in range(-(-max_steps // length)):
        if hessian is not None and not hessian.spans(~loss.is_held(at)):
            hessian = None
        before, was_plain = at, hessian is None
        at = lbfgs_round(loss, at, hessian, length)
        if loss.is_out_of_work:
            break
        if at is before and not was_plain:
            if hessian is not None and hessian.gain(at.slope) < CONVERGED:
                break
            # Whitened steps can point out through a limit, where the plain slope does not.
            if (at := lbfgs_round(loss, at, None, length)) is before:
                break
        hessian = measure(loss, at, hessian)
        gained, left = before.loss - at.loss, hessian.gain(at.slope)
        is_crawling = not was_plain and gained < (CONVERGED if left < CONVERGED / 2 else _AIMED_FOR)
        if left < _AIMED_FOR or is_crawling:
            before, at = at, _off_saddle(loss, at, hessian)
            if before.loss - at.loss < CONVERGED / 10:
                return Descent(before, hessian)
    return Descent(at, hessian, loss.is_out_of_work)


def polished(loss: Loss, at: Trial, hessian: Hessian) -> Trial:
    """A last Newton step across any ridge. Off its crest, a curved ridge does not look flat."""
    steep = hessian.whitening[:, hessian.sizes > 1]
    is_on_crest = np.linalg.norm(at.slope) <= 1e-4 * np.abs(hessian.sizes).min(initial=np.inf)
    if is_on_crest or not 0 < hessian.gain(at.slope) < CONVERGED:
        return at
    trial = loss.within_limits(at.point - steep @ (at.slope @ steep))
    is_nearer = np.linalg.norm(trial.slope @ steep) < np.linalg.norm(at.slope @ steep)
    return trial if is_nearer and trial.loss < at.loss + CONVERGED / 10 else at


def by_optax(loss: Loss, start: Descent, max_steps: int, optimizer: Any) -> Descent:
    """The optimiser sees the loss per row, so that a learning rate suits tables of any length."""
    import optax

    likelihood, coordinates = loss.likelihood, loss.coordinates
    rows, optimizer = sum(map(len, likelihood.tables)), optax.with_extra_args_support(optimizer)

    def mean_loss(point: Value) -> Value:
        values = coordinates.decode(coordinates.clip(point))
        total = likelihood.evaluate(values, floor=loss.floor).total
        return jax.numpy.where(total > -np.inf, -total / rows, np.inf)

    @jax.jit
    def update(slope: Value, state: Any, point: Value, value: Value) -> tuple[Value, Any]:
        return optimizer.update(slope, state, point, value=value, grad=slope, value_fn=mean_loss)

    at = best = start.best
    state, waited = optimizer.init(jax.numpy.asarray(at.point)), 0
    state = jax.tree.map(np.asarray, state)  # weak types would compile the update twice
    for _ in range(max_steps):
        slope = np.where(loss.is_held(at), 0.0, at.slope) / rows
        step, state = update(slope, state, at.point, np.float64(at.loss / rows))
        tried = (coordinates.clip(at.point + np.nan_to_num(step) / 4**k) for k in range(10))
        before, at = at, next((t for t in map(loss, tried) if t.loss < np.inf), at)
        waited = 0 if at.loss < best.loss - _AIMED_FOR else waited + 1
        best = best_of([best, at])
        if waited > _PATIENCE or (waited > 3 and np.abs(at.point - before.point).max() < 1e-9):
            break
    return Descent(best)
