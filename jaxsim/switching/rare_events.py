"""`rare`: probabilities far below one over the number of chains."""

import warnings
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from jaxsim.ensemble.starts import Law
from jaxsim.ensemble.study import Study, end_time, prepare, whole_number
from jaxsim.errors import ModelError
from jaxsim.network import Network
from jaxsim.network.conditions import parse_condition
from jaxsim.network.expression import TIME, Expression, Symbol, call, product, show
from jaxsim.network.parser import parse
from jaxsim.network.structure import bind
from jaxsim.switching.coordinates import closeness, direction
from jaxsim.switching.kernel import DIALS, Course
from jaxsim.switching.legs import Ends, Legs, Order, Plan, Walkers, check_effort, on_host, where
from jaxsim.switching.outcomes import RareEvent, TooFewEvents
from jaxsim.switching.scouting import Ladder, scout
from jaxsim.switching.splitting import ABREAST, NO_ROULETTE, Climber, Crowd, Rung

_GROUPS = 40
_GROUP_SIZES = 16, 1 << 15
_DRAWN_STARTS = 2048 * _GROUPS  # from a distribution
_TRUSTED = 0.2  # above this relative error the groups are too skewed for it to mean much


def rare(
    net: Network,
    condition: str,
    t_max: Any,
    *,
    coordinate: str | None = None,
    seed: Any = None,
    sweep: Mapping[str, Any] | None = None,
    method: Any = None,
    params: Mapping[str, Any] | None = None,
    initial: Any = None,
    rtol: float = 0.05,
    budget: float = 1e10,
    n: int | None = None,
    t0: float | None = None,
    engine: str = "auto",
    max_pending: int = 10_000,
    progress: bool | None = None,
) -> RareEvent:
    """The probability that `condition` holds at some time up to `t_max`, by splitting.

    Chains that make headway along `coordinate` are copied, at levels that trial runs lay out. If
    none arrives, or the error is too large to trust, there is a `TooFewEvents` warning. The other
    arguments are those of `js.simulate`.

    Args:
        coordinate: a formula that measures headway, rising or falling; by default the condition's.
        rtol: the relative standard error to stop at, if the budget reaches it.
        budget: the most work at one point of a sweep, counted in firings of a small network.
        n: the chains at each level, in place of as many as `rtol` takes.

    >>> found = js.switching.rare(js.models.birth_death(), "X >= 42", 10.0, seed=0)
    >>> round(found.probability, 11), found.relative_error < 0.1
    (np.float64(1e-11), np.True_)
    """
    check_effort(rtol, budget)
    size = None if n is None else -(-whole_number(n, "n", 1) // _GROUPS)
    options = {"seed": seed, "sweep": sweep, "method": method, "params": params, "t0": t0}
    options |= {"engine": engine, "max_pending": max_pending, "progress": progress}
    options |= {"initial": initial, "n": _DRAWN_STARTS if isinstance(initial, Law) else None}
    study = prepare(net, end_time(t_max, "t_max"), options, "js.switching.rare")
    structure = study.network.structure
    target = parse_condition(structure, condition)
    nearness = closeness(structure, target)
    formula = nearness
    if coordinate is not None:
        formula = bind(parse(coordinate), structure.names, "coordinate=")
    reads = {leaf.name if isinstance(leaf, Symbol) else leaf for leaf in structure.leaves(formula)}
    if coordinate is not None and not reads & {*structure.species, *structure.changing_params}:
        raise ModelError(f"coordinate= must read a species, and {coordinate!r} reads none.")
    # Roulette needs the least value on the way, which is known only at firings and stops.
    gambles = not reads & {TIME, *study.network.extras}
    engines = [engine]

    def solve(study: Study) -> np.ndarray:
        legs = Legs(study, _course(target, formula), ABREAST)

        def plan(point: int) -> Plan:
            starts, values = legs.starts(point), study.grid.values[point % len(study.grid.values)]
            sign = direction(
                study.network, (formula, nearness), starts.amounts[0], values[0], study.t0
            )
            climber = Climber(np.random.default_rng([*study.key, point]), sign, budget)
            span = float(study.times[0] - study.t0)
            ladder = yield from scout(climber, _grouped(starts, 1), span, gambles)
            found = yield from _estimate(climber, _grouped(starts, _GROUPS), ladder, rtol, size)
            return *found, len(ladder.rungs), climber.firings

        table = np.array(legs.follow(plan), float)
        _warn(study, table[:, 0], table[:, 1])
        engines.append(legs.engine)
        return table

    table = on_host(solve, study, np.zeros((study.points, 4)))
    probability, error, levels, firings = table.T.reshape(4, *study.grid.shape)
    return RareEvent(
        probability=probability,
        standard_error=error,
        levels=levels.astype(int),
        firings=firings,
        t_max=study.times[0],
        origin=study.origin(engines[-1]),
        condition=show(target),
        coordinate=show(formula),
    )


def _course(target: Expression, coordinate: Expression) -> Course:
    sign, level, floor = DIALS
    height = product(sign, coordinate)
    finish_line = call("or", target, call("gt", height, level), call("le", height, floor))
    return Course(finish_line, (height, target), followed=height)


def _grouped(starts: Walkers, groups: int) -> Crowd:
    """Each group gets starts of its own if there are enough, so that their scatter is counted."""
    count = len(starts.time)
    rows = np.arange(count if count >= groups else count * groups)
    weights = np.full(len(rows), np.log(groups / len(rows)))
    return Crowd(starts.take(rows % count), weights, rows * groups // len(rows))


def _estimate(
    climber: Climber, start: Crowd, ladder: Ladder, rtol: float, fixed_size: int | None
) -> Generator[Order, Ends, tuple[float, float]]:
    """The probability and its standard error, from as many rounds as it takes."""
    if ladder.log_found == -np.inf:
        return 0.0, np.exp(ladder.log_missed)
    sums, chains, scouting = np.zeros(_GROUPS), 0, climber.effort
    wanted, cost = max(1.5 * ladder.variance, 10) / rtol**2 / _GROUPS, _GROUPS * ladder.effort
    while True:
        size = int(np.clip(min(wanted, (climber.budget - climber.effort) / cost), *_GROUP_SIZES))
        size = fixed_size or size
        sums += size * (yield from _round(climber, start, ladder, size))
        chains += size
        estimates = sums / chains  # in units of what the scouts found
        mean, error = estimates.mean(), estimates.std(ddof=1) / np.sqrt(_GROUPS)
        cost = (climber.effort - scouting) / chains
        if fixed_size or 0 < mean >= error / rtol:
            break
        if climber.effort + 0.25 * cost * min(chains, _GROUP_SIZES[1]) > climber.budget:
            break
        wanted = (
            chains * np.clip(1.3 * (error / (rtol * mean)) ** 2 - 1, 0.5, 8) if mean else 8 * chains
        )
    unit = np.exp(ladder.log_found)
    return min(mean * unit, 1.0), (error if mean else 1.0) * unit


def _round(
    climber: Climber, crowd: Crowd, ladder: Ladder, size: int
) -> Generator[Order, Ends, np.ndarray]:
    """The weight that each group brings to the target."""
    found = np.zeros(_GROUPS)
    rungs = [
        *ladder.rungs,
        Rung(np.inf, ladder.rungs[-1].roulette if ladder.rungs else NO_ROULETTE),
    ]
    for place, rung in enumerate(rungs):
        climber.done = max(place / len(rungs), climber.effort / climber.budget) * 0.99
        arrivals = yield from climber.climb(crowd, rung, ladder.hurry, int(size * rung.effort))
        crowd, there = arrivals.crowd, arrivals.on_target
        weights = np.exp(crowd.log_weight[there] - ladder.log_found)
        found += np.bincount(crowd.group[there], weights, _GROUPS)
        if there.all():
            break
        crowd = crowd.take(np.flatnonzero(~there)) if there.any() else crowd
    return found


def _warn(study: Study, probability: np.ndarray, error: np.ndarray) -> None:
    sentences = []
    if (none := probability == 0).any():
        sentences.append(
            f"No chain met the condition{where(study, none)}. It may be impossible; the standard "
            "error is about the least probability that would have shown."
        )
    if (rough := ~none & (error > _TRUSTED * probability)).any():
        sentences.append(
            f"The probability rests on too few chains{where(study, rough)}, and may be off by more "
            "than its standard error."
        )
    if sentences:
        remedy = "Raise budget=, or give a coordinate= that tells better how near a chain is."
        warnings.warn(" ".join([*sentences, remedy]), TooFewEvents, stacklevel=5)
