"""The coordinate along which chains are split."""

import itertools
from collections.abc import Generator, Sequence

import numpy as np

from jaxsim.ensemble.study import Study
from jaxsim.errors import ModelError
from jaxsim.methods import Direct
from jaxsim.network import Network
from jaxsim.network.expression import (
    ONE,
    ZERO,
    Call,
    Expression,
    Number,
    Symbol,
    call,
    negative,
    product,
    total,
)
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure
from jaxsim.switching.bursts import in_pieces
from jaxsim.switching.kernel import Course, dials
from jaxsim.switching.legs import Ends, Order
from jaxsim.switching.splitting import Climber, Starts

_MOST_HIDDEN = 24  # species
_MOST_ROUTES = 32
_SAMPLE = 2048
_WORTHWHILE = 0.015  # of the variance, to be explained by the hidden species


def closeness(structure: Structure, condition: Expression) -> Expression:
    """A formula that rises as a condition comes nearer to holding."""
    condition = _defined(structure, condition)
    if not isinstance(condition, Call):
        return condition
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


def _defined(structure: Structure, node: Expression) -> Expression:
    while isinstance(node, Symbol) and node.name in structure.definitions:
        node = structure.definitions[node.name]
    return node


def _spelled_out(structure: Structure, condition: Expression) -> Expression:
    """With `and` or `or` on top, if that is hidden under a `not`, `max`, `min` or `abs`."""
    match condition := _defined(structure, condition):
        case Call("not", (inner,)):
            match inner := _spelled_out(structure, inner):
                case Call("and" | "or" as joint, sides):
                    return call("or" if joint == "and" else "and", *(call("not", x) for x in sides))
                case Call("not", (twice,)):
                    return _spelled_out(structure, twice)
        case Call("lt" | "le" | "gt" | "ge" as relation, sides):
            for place, side in enumerate(_defined(structure, side) for side in sides):
                if isinstance(side, Call) and side.function in ("max", "min", "abs"):
                    name, options = side
                    options = (*options, negative(options[0])) if name == "abs" else options
                    is_greater = (relation in ("gt", "ge")) == (place == 0)
                    each = (call(relation, *sides[:place], x, *sides[place + 1 :]) for x in options)
                    return call("or" if is_greater == (name != "min") else "and", *each)
    return condition


def routes(structure: Structure, condition: Expression) -> list[Expression]:
    """Conditions of which one must hold. Along one coordinate, the easiest start would win."""
    match _spelled_out(structure, condition):
        case Call("or", sides):
            found = [way for side in sides for way in routes(structure, side)]
        case Call("and", sides):
            choices = itertools.product(*(routes(structure, side) for side in sides))
            found = [call("and", *ways) for ways in itertools.islice(choices, _MOST_ROUTES + 1)]
        case _:
            found = []
    if len(found) > _MOST_ROUTES:
        raise ModelError(
            f"The condition can be met in more than {_MOST_ROUTES} ways, which are split one by "
            "one. Give a coordinate= that measures headway along all of them."
        )
    return found if len(found) > 1 else [condition]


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


def hidden_species(structure: Structure, coordinates: Sequence[Expression]) -> list[int]:
    """Those that some coordinate does not read, unless they are too many to weigh."""
    read = set.intersection(*(set(structure.leaves(own)) for own in coordinates))
    hidden = [place for place, name in enumerate(structure.species) if Symbol(name) not in read]
    return hidden if len(hidden) <= _MOST_HIDDEN else []


def course_for(
    study: Study, ways: Sequence[Expression], coordinates: Sequence[Expression]
) -> Course:
    """Ends at the target, above a level or on a floor, along a weighted sum of terms.

    A dial picks one of the `ways` to the target. Arriving reads 1 if that is the first way that
    holds, and -1 if another is, so the ways' probabilities add up.
    """
    structure = study.system().structure
    hidden = [Symbol(structure.species[place]) for place in hidden_species(structure, coordinates)]
    own = dials(4 + len(hidden))
    level, floor, chosen, *slopes = own
    coordinate, credit = coordinates[-1], call("eq", chosen, Number(len(ways) - 1.0))
    for place in reversed(range(len(ways) - 1)):
        is_chosen = call("eq", chosen, Number(float(place)))
        coordinate = call("where", is_chosen, coordinates[place], coordinate)
        credit = call("where", ways[place], is_chosen, credit)
    target = call("or", *ways) if ways[1:] else ways[0]
    height = total(map(product, slopes, [coordinate, *hidden]))
    if isinstance(study.method, Direct):
        structure, target, height = in_pieces(structure, target, height)
    finish_line = call("or", target, call("gt", height, level), call("le", height, floor))
    arrival = call("where", target, call("where", credit, ONE, negative(ONE)), ZERO)
    return Course(structure, len(own), finish_line, (height, arrival), followed=height)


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
