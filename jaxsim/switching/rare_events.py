"""`rare`: probabilities far below one over the number of chains."""

import dataclasses
from typing import Any, Unpack

import numpy as np

from jaxsim.ensemble.study import end_time, prepare, whole_number
from jaxsim.errors import ModelError
from jaxsim.methods import Direct
from jaxsim.methods.method import Exact
from jaxsim.network import Network
from jaxsim.network.arguments import given_options
from jaxsim.network.conditions import parse_condition
from jaxsim.network.expression import TIME, Symbol, show
from jaxsim.network.parser import parse
from jaxsim.network.structure import bind
from jaxsim.switching.coordinates import closeness, course_for, direction, hidden_species, routes
from jaxsim.switching.hosting import Options, check_effort, on_host
from jaxsim.switching.legs import Legs, Plan
from jaxsim.switching.outcomes import RareEvent
from jaxsim.switching.rounds import GROUPS, best_ladder, estimate
from jaxsim.switching.splitting import ABREAST, Climber, Starts


def rare(
    net: Network,
    condition: str,
    t_max: Any,
    *,
    coordinate: str | None = None,
    rtol: float = 0.05,
    budget: float = 1e10,
    n: int | None = None,
    **options: Unpack[Options],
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
    >>> bool(5e-12 < found.probability < 7.5e-12)
    True
    """
    check_effort(rtol, budget)
    size = None if n is None else -(-whole_number(n, "n", 1) // GROUPS)
    given = given_options(options, Options.__annotations__)
    study = prepare(net, end_time(t_max, "t_max"), given, "js.switching.rare")
    structure = study.network.structure
    if isinstance(study.method, Exact) and any(step.bursts for step in structure.reactions):
        study = dataclasses.replace(study, method=Direct())  # which alone can cut them in pieces
    target = parse_condition(structure, condition)
    ways = routes(structure, target) if coordinate is None else [target]
    formulas = nearness = [closeness(structure, way) for way in ways]
    if coordinate is not None:
        formulas = [bind(parse(coordinate), structure.names, "coordinate=")]
    leaves = (leaf for formula in formulas for leaf in structure.leaves(formula))
    reads = {leaf.name if isinstance(leaf, Symbol) else leaf for leaf in leaves}
    if coordinate is not None and not reads & {*structure.species, *structure.changing_params}:
        raise ModelError(f"coordinate= must read a species, and {coordinate!r} reads none.")
    # Roulette needs the least value on the way, which is known only at firings and stops.
    gambles = not reads & {TIME, *study.network.extras}
    hidden = hidden_species(structure, formulas)

    def plan(legs: Legs, point: int) -> Plan:
        study, starts, rows = legs.study, _starts(legs, point), list[tuple]()
        values = study.grid.values[point % len(study.grid.values), 0]
        likeliest = starts.walkers.amounts[starts.probabilities.argmax()]
        random = np.random.default_rng([*study.key, point])
        for route, pair in enumerate(zip(formulas, nearness, strict=True)):
            sign = direction(study.network, pair, likeliest, values, study.t0)
            slopes = np.array([sign] + [0.0] * len(hidden))
            climber = Climber(random, route, slopes, budget / len(ways))
            if so_far := sum(row[0] for row in rows):  # far less would be lost in its error
                climber.log_least = np.log(so_far * rtol / 100)
            ladder = yield from best_ladder(climber, starts, hidden, study.times[0], gambles)
            found = yield from estimate(climber, starts, ladder, rtol, size)
            rows.append((*found, len(ladder.rungs), climber.firings))
        return _added(rows)

    table, engine = on_host(study, course_for(study, ways, formulas), ABREAST, plan, _doubts, 5)
    probability, error, _, levels, firings = (table[..., column][()] for column in range(5))
    return RareEvent(
        probability=probability,
        standard_error=error,
        levels=levels.astype(int),
        firings=firings,
        t_max=study.times[0],
        origin=study.origin(engine),
        condition=show(target),
        coordinate=" or ".join(map(show, formulas)),
    )


def _added(rows: list[tuple]) -> tuple:
    """One row for all routes. One that is in doubt does no harm if it is lost in the error."""
    probabilities, errors, trusted, levels, firings = map(np.array, zip(*rows, strict=True))
    error = np.hypot.reduce(errors)
    is_trusted = (trusted | (probabilities + errors < error / 3)).all()
    return min(probabilities.sum(), 1.0), error, is_trusted, levels.sum(), firings.sum()


def _starts(legs: Legs, point: int) -> Starts:
    walkers, law = legs.starts(point), legs.study.drawn_from
    if law is None:
        return Starts(walkers, np.full(legs.study.n, 1 / legs.study.n))
    possible = law.weights[point] > 0
    states, weights = law.states[point, possible], law.weights[point, possible]
    walkers = walkers.take(np.zeros(len(states), int))
    walkers.amounts[:, : states.shape[1]] = states
    return Starts(walkers, weights / weights.sum())


def _doubts(legs: Legs, table: np.ndarray) -> list[str]:
    probability, trusted, sentences = table[:, 0], table[:, 2] > 0, []
    if (none := probability == 0).any():
        sentences.append(
            f"No chain met the condition{legs.where(none)}. It may be impossible; the standard "
            "error is about the least probability that would have shown."
        )
    if (rough := ~none & ~trusted).any():
        sentences.append(
            f"The probability rests on too few chains{legs.where(rough)}, and may be off by more "
            "than its standard error."
        )
    remedy = "Raise budget=, or give a coordinate= that tells better how near a chain is."
    return sentences and [*sentences, remedy]
