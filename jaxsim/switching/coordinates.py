"""The coordinate along which chains are split."""

from collections.abc import Generator

import numpy as np

from jaxsim.ensemble.study import Study
from jaxsim.methods import Direct
from jaxsim.network import Network
from jaxsim.network.expression import Call, Expression, Symbol, call, negative, product, total
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure
from jaxsim.switching.bursts import in_pieces
from jaxsim.switching.kernel import Course, dials
from jaxsim.switching.legs import Ends, Order
from jaxsim.switching.splitting import Climber, Starts

_MOST_HIDDEN = 24  # species
_SAMPLE = 2048
_WORTHWHILE = 0.015  # of the variance, to be explained by the hidden species


def closeness(structure: Structure, condition: Expression) -> Expression:
    """A formula that rises as a condition comes nearer to holding."""
    if not isinstance(condition, Call):
        definition = structure.definitions.get(getattr(condition, "name", ""))
        return condition if definition is None else closeness(structure, definition)
    function, sides = condition
    if function in ("and", "or", "not"):
        parts = [closeness(structure, side) for side in sides]
        if function == "and":
            return total(call("min", part, total([])) for part in parts)
        return call("max", *parts) if function == "or" else negative(parts[0])
    if function not in ("lt", "le", "gt", "ge", "eq", "ne"):
        return condition
    excess = total([sides[0], negative(sides[1])])
    excess = call("abs", excess) if function in ("eq", "ne") else excess
    return excess if function in ("gt", "ge", "ne") else negative(excess)


def direction(
    network: Network,
    formulas: tuple[Expression, Expression],
    amounts: np.ndarray,
    values: np.ndarray,
    t: float,
) -> float:
    """-1 if the first formula has to fall for the second to rise, else 1."""
    structure = network.structure
    leaves = structure.leaves(formulas[0]) | structure.leaves(formulas[1])
    read = [place for place, name in enumerate(structure.species) if Symbol(name) in leaves]
    moved = np.tile(amounts[:, None], len(read) + 1)
    moved[read, np.arange(len(read))] += 0.5
    scope = Scope(structure, moved, values, network.extras, t)
    with np.errstate(all="ignore"):
        found = np.array([np.broadcast_to(scope.number(own), len(read) + 1) for own in formulas])
        slopes = found[:, :-1] - found[:, -1:]
        if agreement := slopes[0] @ slopes[1]:
            return -1.0 if agreement < 0 else 1.0
        # They share no species, but a conserved total may tie them, or the first may only fall.
        first, second = slopes @ np.asarray(network.stoichiometry)[read]
        is_opposed = first @ second < -0.9 * np.linalg.norm(first) * np.linalg.norm(second)
        return -1.0 if is_opposed or (first < 0).any() > (first > 0).any() else 1.0


def hidden_species(structure: Structure, coordinate: Expression) -> list[int]:
    """Those that the coordinate does not read, unless they are too many to weigh."""
    read = structure.leaves(coordinate)
    hidden = [place for place, name in enumerate(structure.species) if Symbol(name) not in read]
    return hidden if len(hidden) <= _MOST_HIDDEN else []


def course_for(study: Study, target: Expression, coordinate: Expression) -> Course:
    """Ends at the target, above a level or on a floor, along a weighted sum of terms."""
    structure = study.system().structure
    hidden = (Symbol(structure.species[place]) for place in hidden_species(structure, coordinate))
    terms = [coordinate, *hidden]
    level, floor, *slopes = dials(2 + len(terms))
    height = total(map(product, slopes, terms))
    if isinstance(study.method, Direct):
        structure, target, height = in_pieces(structure, target, height)
    finish_line = call("or", target, call("gt", height, level), call("le", height, floor))
    return Course(structure, 2 + len(terms), finish_line, (height, target), followed=height)


def forecast(
    climber: Climber, starts: Starts, hidden: list[int], end: float
) -> Generator[Order, Ends, np.ndarray | None]:
    """Slopes that foretell the coordinate from hidden species too, if that is any better.

    A protein's level says less about its prospects than its level and its mRNA's together. The
    forecast is a regression on ordinary paths, as far ahead as half of the variance is explained.
    """
    start = starts.walkers.time[0]
    if not hidden or end <= start:
        return None
    chances = starts.probabilities / starts.probabilities.sum()
    walkers = starts.walkers.take(climber.random.choice(len(chances), _SAMPLE, p=chances))
    middle = (start + end) / 2
    present = yield from climber.go(walkers, until=middle)
    walkers = present.walkers.take(present.expired)
    walkers.time[:] = middle
    known = np.column_stack([present.readings[0, present.expired], walkers.amounts[:, hidden]])
    if len(known) < _SAMPLE / 4 or not (np.isfinite(known).all() and known[:, 0].std() > 0):
        return None
    near, far = 2.0**-16 * (end - middle), end - middle
    for _ in range(7):
        ahead = np.sqrt(near * far)
        future = (yield from climber.go(walkers, until=middle + ahead)).readings[0]
        slopes, explained = _regression(known, future)
        near, far = (ahead, far) if explained > 0.5 else (near, ahead)
    if not (slopes[0] > 0 and explained > _regression(known[:, :1], future)[1] + _WORTHWHILE):
        return None
    return np.array([climber.slopes[0], *(slopes[1:] / slopes[0])])


def _regression(known: np.ndarray, future: np.ndarray) -> tuple[np.ndarray, float]:
    """The slopes, and the share of the variance that they explain."""
    if not (np.isfinite(future).all() and future.std() > 0):
        return np.zeros(known.shape[1]), 0.0
    scales = np.where(known.std(0) > 0, known.std(0), 1.0)
    x, y = (known - known.mean(0)) / scales, (future - future.mean()) / future.std()
    # A little ridge, so that a species tied to the coordinate by a conserved total gets nothing.
    ridge = np.diag(np.sign(np.arange(x.shape[1])) * 0.01 * len(y))
    slopes = np.linalg.solve(x.T @ x + ridge, x.T @ y)
    return slopes / scales, 1 - np.mean((y - x @ slopes) ** 2)
