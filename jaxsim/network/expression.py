"""The one tree that every formula is held in, and ways to inspect, rewrite and print it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

MAX_DEPTH = 200


class Number(NamedTuple):
    value: float


class Symbol(NamedTuple):
    name: str


class Call(NamedTuple):
    """A function from `functions.FUNCTIONS` or `functions.RANDOM`, or `TIME`."""

    function: str
    arguments: tuple["Expression", ...]


Expression = Number | Symbol | Call
TIME = Call("time", ())
ZERO, ONE = Number(0.0), Number(1.0)


def call(function: str, *arguments: Expression) -> Call:
    return Call(function, arguments)


def total(terms: Iterable[Expression]) -> Expression:
    """The sum, without its zeros."""
    kept = tuple(term for term in terms if term != ZERO)
    return Call("add", kept) if len(kept) > 1 else kept[0] if kept else ZERO


def product(*factors: Expression) -> Expression:
    """The product, without its ones; zero if any factor is."""
    if ZERO in factors:
        return ZERO
    kept = tuple(factor for factor in factors if factor != ONE)
    return Call("mul", kept) if len(kept) > 1 else kept[0] if kept else ONE


def quotient(top: Expression, bottom: Expression) -> Expression:
    return top if bottom == ONE or top == ZERO else call("div", top, bottom)


def negative(term: Expression) -> Expression:
    return Number(0.0 - term.value) if isinstance(term, Number) else call("neg", term)


def walk(expression: Expression) -> Iterator[Expression]:
    """Every node, parents first and left to right."""
    waiting = [expression]
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, Call):
            waiting.extend(reversed(node.arguments))


def names_in(expression: Expression) -> list[str]:
    """The symbols an expression reads, in order of first use."""
    return list({node.name: None for node in walk(expression) if type(node) is Symbol})


def depth(expression: Expression) -> int:
    levels, layer = 0, [expression]
    while layer:
        levels += 1
        layer = [child for node in layer if isinstance(node, Call) for child in node.arguments]
    return levels


def rewrite(expression: Expression, rule: Callable[[Expression], Expression]) -> Expression:
    """Applies `rule` to every node, children first."""
    if isinstance(expression, Call):
        arguments = [rewrite(argument, rule) for argument in expression.arguments]
        expression = Call(expression.function, tuple(arguments))
    return rule(expression)


def substitute(expression: Expression, meanings: Mapping[str, Expression]) -> Expression:
    def meaning(node: Expression) -> Expression:
        return meanings.get(node.name, node) if isinstance(node, Symbol) else node

    return rewrite(expression, meaning)


def linear_terms(expression: Expression) -> dict[str, float] | None:
    """The weight of each symbol if the expression is a weighted sum of symbols, else None."""
    match expression:
        case Symbol(name):
            return {name: 1.0}
        case Number(0.0):
            return {}
        case Call("mul", (Number(scale), rest) | (rest, Number(scale))):
            scaled = [(scale, rest)]
        case Call("neg", (rest,)):
            scaled = [(-1.0, rest)]
        case Call("add", parts):
            scaled = [(1.0, part) for part in parts]
        case _:
            return None
    weights: dict[str, float] = {}
    for scale, part in scaled:
        terms = linear_terms(part)
        if terms is None:
            return None
        for name, weight in terms.items():
            weights[name] = weights.get(name, 0.0) + scale * weight
    return weights


# Function name -> (spelling, binding strength). There is no "sub": a - b is add(a, neg(b)).
OPERATORS = {
    "or": (" or ", 1),
    "and": (" and ", 2),
    "not": ("not ", 3),
    "lt": (" < ", 4),
    "le": (" <= ", 4),
    "gt": (" > ", 4),
    "ge": (" >= ", 4),
    "eq": (" == ", 4),
    "ne": (" != ", 4),
    "add": (" + ", 5),
    "mul": ("*", 6),
    "div": ("/", 6),
    "neg": ("-", 7),
    "pow": ("^", 8),
}


def show_number(value: float) -> str:
    whole = math.isfinite(value) and value == int(value) and abs(value) < 1e15
    return str(int(value)) if whole else repr(float(value))


def show(expression: Expression, within: int = 0) -> str:
    """The expression as text, in brackets if it binds less strongly than `within`."""
    if isinstance(expression, Symbol):
        return expression.name
    if isinstance(expression, Number):
        text = show_number(expression.value)
        return f"({text})" if text.startswith("-") and within > OPERATORS["neg"][1] else text
    function, arguments = expression
    if expression == TIME:
        return "t"
    if function not in OPERATORS:
        return f"{function}({', '.join([show(argument) for argument in arguments])})"
    spelling, strength = OPERATORS[function]
    if function in ("neg", "not"):
        text = spelling + show(arguments[0], strength)
    else:
        text = show(arguments[0], strength + (function not in ("add", "mul", "div")))
        for argument in arguments[1:]:
            if function == "add" and isinstance(argument, Call) and argument.function == "neg":
                text += " - " + show(argument.arguments[0], strength + 1)
            else:
                text += spelling + show(argument, strength + 1)
    return f"({text})" if strength < within else text
