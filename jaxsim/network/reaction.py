"""Reactions, and the lines of text that describe them."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from jaxsim.errors import ModelError
from jaxsim.network import hints
from jaxsim.network.expression import Expression, Number, show, show_number
from jaxsim.network.parser import NAME, Parser, parse

Coefficient = float | Expression
Side = tuple[tuple[str, Coefficient], ...]


class Step(NamedTuple):
    """A reaction as a network holds it. At most one of its three kinds of rate is set."""

    reactants: Side
    products: Side
    constant: Expression | None = None  # mass action, after "@"
    law: Expression | None = None  # the whole propensity, after ";"
    function: Callable[..., Any] | None = None  # the whole propensity, in Python
    name: str | None = None
    delay: Expression | None = None
    bursts: tuple[tuple[str, Expression], ...] = ()  # (species, mean size)
    reversible: bool = False  # `law` is a net rate and may be negative

    def expressions(self) -> Iterator[Expression]:
        for _, coefficient in (*self.reactants, *self.products, *self.bursts):
            if isinstance(coefficient, Expression):
                yield coefficient
        yield from (part for part in (self.constant, self.law, self.delay) if part is not None)

    def map(self, change: Callable[[Expression], Expression]) -> "Step":
        """The same reaction with `change` applied to each of its formulas."""

        def apply(part: Any) -> Any:
            return change(part) if isinstance(part, Expression) else part

        def side(terms: Side) -> Any:
            return tuple((name, apply(coefficient)) for name, coefficient in terms)

        return self._replace(
            reactants=side(self.reactants),
            products=side(self.products),
            bursts=side(self.bursts),
            constant=apply(self.constant),
            law=apply(self.law),
            delay=apply(self.delay),
        )

    def change(self) -> dict[str, float]:
        """The net change of each species that has one, given numeric coefficients."""
        net: dict[str, Any] = dict(self.products)
        for name, coefficient in self.reactants:
            net[name] = net.get(name, 0.0) - coefficient
        return {name: amount for name, amount in net.items() if amount != 0}

    def __str__(self) -> str:
        def term(name: str, coefficient: Coefficient) -> str:
            if isinstance(coefficient, Expression):
                return f"({show(coefficient)}) {name}"
            return name if coefficient == 1 else f"{show_number(coefficient)} {name}"

        made = [term(*product) for product in self.products]
        made += [f"geometric({show(mean)}) {name}" for name, mean in self.bursts]
        used = [term(*reactant) for reactant in self.reactants]
        arrow = "<->" if self.reversible else "->"
        text = f"{' + '.join(used) or 0} {arrow} {' + '.join(made) or 0}"
        if self.constant is not None:
            text += f" @ {show(self.constant)}"
        elif self.law is not None:
            text += f" ; {show(self.law)}"
        elif self.function is not None:
            text += f" ; {getattr(self.function, '__name__', 'function')}(x, p, t)"
        if self.delay is not None:
            text += f" after {show(self.delay)}"
        return f"{self.name}: {text}" if self.name else text

    def __repr__(self) -> str:
        return repr(str(self))


@dataclasses.dataclass(frozen=True)
class Reaction:
    """A reaction line, or an equation whose propensity is a JAX function `f(x, p, t)`.

    `x` maps species and observables to their values, and `p` does so for parameters.

    >>> uptake = Reaction("S -> P", propensity=lambda x, p, t: p["v"] * x["S"] / (5 + x["S"]))
    """

    equation: str
    propensity: Callable[..., Any] | None = None
    delay: str | float | None = None

    def steps(self) -> list[Step]:
        if self.propensity is not None and not callable(self.propensity):
            raise ModelError(
                f"The propensity of {self.equation!r} must be a function f(x, p, t). "
                "Write a formula in the line itself, after ';'."
            )
        steps = parse_line(self.equation, self.propensity)
        if self.delay is None:
            return steps
        return [step._replace(delay=parse(self.delay)) for step in steps]


_ARROW = re.compile(r"<-++>|<=>|↔|⇌|(?<!-)-++>|→")
_LABEL = re.compile(rf"\s*({NAME})\s*:")
_TERM = re.compile(rf"(?:([0-9]++\.?+[0-9]*+|\.[0-9]+)\s*(?:\*\s*)?)?({NAME})")
_BURST = re.compile(rf"geometric\s*\((.*)\)\s*(?:\*\s*)?({NAME})")
MAX_ORDER = 100


def _terms(text: str) -> Iterator[str]:
    """Splits at each plus sign that is outside brackets."""
    start, nesting = 0, 0
    for mark in re.finditer(r"[+()]", text):
        nesting += {"(": 1, ")": -1, "+": 0}[mark[0]]
        if mark[0] == "+" and nesting == 0:
            yield text[start : mark.start()].strip()
            start = mark.end()
    yield text[start:].strip()


def _parse_side(text: str, has_rate: bool) -> tuple[Side, tuple[tuple[str, Expression], ...]]:
    amounts: dict[str, float] = {}
    bursts = []
    for term in _terms(text) if text.strip() not in ("", "0", "∅", "Ø", "⌀") else ():
        if burst := _BURST.fullmatch(term):
            bursts.append((burst[2], parse(burst[1])))
        elif plain := _TERM.fullmatch(term):
            amounts[plain[2]] = amounts.get(plain[2], 0.0) + float(plain[1] or 1)
        else:
            raise ModelError(
                f"Expected a species, as in 'A' or '2 A', but found {term[:80]!r}. "
                + hints.for_species(has_rate)
            )
    if max(amounts.values(), default=0) > 2**53:
        raise ModelError("A reaction changes a count by 2^53 at most. Use a larger unit.")
    return tuple(amounts.items()), tuple(bursts)


def _parse_rates(text: str) -> tuple[list[Expression], Expression | None]:
    parser = Parser(text)
    rates = [parser.expression()]
    while parser.accept(","):
        rates.append(parser.expression())
    delay = parser.expression() if parser.accept("after") else None
    parser.finish()
    return rates, delay


def parse_line(line: str, function: Callable[..., Any] | None = None) -> list[Step]:
    """The reactions on one line: none, one, or a reversible pair."""
    text = line.partition("#")[0]
    if not text.strip() and function is None:
        return []
    label = _LABEL.match(text)
    equation, *rate = re.split(r"([@;])", text[label.end() if label else 0 :], maxsplit=1)
    arrows = _ARROW.findall(equation)
    if len(arrows) != 1:
        rule = "A reaction has one arrow, '->' or '<->', as in 'A + B -> C @ k'."
        raise ModelError(f"{rule} {hints.for_arrows(text, len(arrows))}".strip())
    sides = (_parse_side(side, bool(rate or function)) for side in _ARROW.split(equation))
    (reactants, left_bursts), (products, bursts) = sides
    paired = arrows[0][0] in "<↔⇌"
    if left_bursts or (bursts and paired):
        raise ModelError("A burst can only be the product of a one-way reaction.")
    name = label[1] if label else None
    forward = Step(reactants, products, function=function, name=name, bursts=bursts)
    if function is not None:
        if rate or paired:
            raise ModelError("With propensity=, write a one-way equation with no '@' or ';'.")
        return [forward]
    if not rate:
        raise ModelError("The rate is missing: add '@ constant' or '; propensity'.")
    rates, delay = _parse_rates(rate[1])
    if len(rates) != 1 + paired:
        comma = " Write decimals with a point." * bool(re.search(r"\d,\d", rate[1]))
        raise ModelError(f"'->' takes one rate, and '<->' takes two: '@ forward, backward'.{comma}")
    if paired and delay is not None:
        raise ModelError("A delayed reaction goes one way: write the pair as two lines.")
    backward = Step(products, reactants, name=name and f"{name}_reverse")
    return [
        step._replace(constant=formula, delay=delay)
        if rate[0] == "@"
        else step._replace(law=formula, delay=delay)
        for step, formula in zip((forward, backward), rates, strict=False)
    ]


def parse_reactions(reactions: str | Iterable[str | Reaction | Step]) -> Iterator[tuple[str, Step]]:
    """Each reaction, with words for where it was written."""
    entries: list[Any] = []
    if isinstance(reactions, str | Reaction | Step) or not isinstance(reactions, Iterable):
        reactions = [reactions]  # type: ignore[list-item]
    for entry in reactions:
        entries += (entry.splitlines() or [""]) if isinstance(entry, str) else [entry]
    for number, entry in enumerate(entries, start=1):
        if isinstance(entry, Step):
            yield f"Reaction {number} ({entry})", entry
            continue
        if not isinstance(entry, str | Reaction):
            raise ModelError(
                f"Reactions are lines of text or js.Reaction objects, not {type(entry).__name__}. "
                "Read a model file with js.load."
            )
        reaction = Reaction(entry) if isinstance(entry, str) else entry
        place = f"Line {number} ({reaction.equation.strip()[:120]})"
        try:
            steps = reaction.steps()
        except ModelError as error:
            raise ModelError(f"{place}: {error}") from None
        yield from ((place, step) for step in steps)


def is_whole(coefficient: Coefficient) -> bool:
    return not isinstance(coefficient, Expression) and float(coefficient).is_integer()


def as_expression(coefficient: Coefficient) -> Expression:
    return coefficient if isinstance(coefficient, Expression) else Number(coefficient)
