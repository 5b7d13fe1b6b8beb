"""Reads formulas into trees. Nothing is ever executed."""

import numbers
import re
from typing import NoReturn

from jaxsim.errors import ModelError, suggest
from jaxsim.network import hints
from jaxsim.network.expression import (
    MAX_DEPTH,
    OPERATORS,
    Call,
    Expression,
    Number,
    Symbol,
    call,
    depth,
    walk,
)
from jaxsim.network.functions import FUNCTIONS, RANDOM, TRIGONOMETRIC
from jaxsim.network.inputs import as_floats

NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"  # dots name local parameters: reaction.k
NUMBER = r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TOKEN = re.compile(rf"{NUMBER}|{NAME}|\*\*|[<>=!]=|&&|\|\||\S")
_INFIX = {
    spelling.strip(): name
    for name, (spelling, _) in OPERATORS.items()
    if name not in ("neg", "not")
} | {"-": "add", "**": "pow", "%": "mod", "&&": "and", "||": "or"}
_STRENGTH = {name: strength for name, (_, strength) in OPERATORS.items()}
_STRENGTH["mod"] = _STRENGTH["mul"]
_ASSOCIATIVE = ("add", "mul", "and", "or")
_SYNONYMS = {"ln": "log", "ceiling": "ceil", "power": "pow"}
_SYNONYMS |= {f"arc{name}": f"a{name}" for name in TRIGONOMETRIC}
_USAGES = {
    "hill": "hill(x, K, n)",
    "repress": "repress(x, K, n)",
    "where": "where(condition, a, b)",
    "binomial": "binomial(trials, probability)",
    "normal": "normal(mean, deviation)",
}


class Parser:
    """A cursor over the tokens of one piece of text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = _TOKEN.findall(text)[::-1]
        self.nesting = 0
        self.spare = 1000 + 2 * len(self.tokens)  # nodes that a < b < c may repeat

    def peek(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        if found:
            self.tokens.pop()
        return found

    def fail(self, problem: str) -> NoReturn:
        text = self.text.strip()
        raise ModelError(
            f"Cannot read {text if len(text) < 90 else text[:80] + '...'!r}: {problem}"
        )

    def unexpected(self, wanted: str) -> NoReturn:
        found = repr(self.peek()[:60]) if self.tokens else "the end"
        hint = hints.for_token(self.peek(), self.text)
        self.fail(f"expected {wanted} but found {found}. {hint}".strip())

    def finish(self) -> None:
        if self.tokens:
            self.unexpected("an operator such as '*'")

    def expression(self) -> Expression:
        """Reads as much as makes one formula."""
        tree = self._operation(0)
        if isinstance(tree, Call) and depth(tree) > MAX_DEPTH:
            self._too_deep()
        return tree

    def _too_deep(self) -> NoReturn:
        self.fail(f"it is nested more than {MAX_DEPTH} deep. Name its parts as observables.")

    def _repeat(self, tree: Expression) -> None:
        """Chains within chains would double the tree at every level."""
        self.spare -= sum(1 for _ in walk(tree))
        if self.spare < 0:
            self.fail("it has too many chains of comparisons. Name its parts as observables.")

    def _next_operator(self) -> str | None:
        return _INFIX.get(self.peek())

    def _operation(self, stronger_than: int) -> Expression:
        self.nesting += 1
        if self.nesting > MAX_DEPTH:
            self._too_deep()
        left = self._operand()
        compared = None
        while (name := self._next_operator()) and (strength := _STRENGTH[name]) > stronger_than:
            operands = [left]
            while len(operands) == 1 or (name in _ASSOCIATIVE and self._next_operator() == name):
                negated = self.tokens.pop() == "-"
                right = self._operation(strength - (name == "pow"))
                operands.append(call("neg", right) if negated else right)
            if strength != _STRENGTH["lt"]:
                left, compared = call(name, *operands), None
            elif compared is None:
                left, compared = call(name, *operands), right
            else:  # a < b < c
                self._repeat(compared)
                left, compared = call("and", left, call(name, compared, right)), right
        self.nesting -= 1
        return left

    def _operand(self) -> Expression:
        if self.accept("-"):
            operand = self._operation(_STRENGTH["neg"])
            return Number(-operand.value) if isinstance(operand, Number) else call("neg", operand)
        if self.accept("+"):
            return self._operation(_STRENGTH["neg"])
        if self.accept("not") or self.accept("!"):
            return call("not", self._operation(_STRENGTH["not"]))
        if self.accept("("):
            inner = self._operation(0)
            self._close()
            return inner
        if re.fullmatch(NUMBER, self.peek()):
            return Number(float(self.tokens.pop()))
        if not re.fullmatch(NAME, self.peek()):
            self.unexpected("a number, a name or '('")
        name = self.tokens.pop()
        return self._call(_SYNONYMS.get(name, name)) if self.accept("(") else Symbol(name)

    def _close(self) -> None:
        if not self.accept(")"):
            self.unexpected("')'")

    def _call(self, name: str) -> Expression:
        function = FUNCTIONS.get(name) or RANDOM.get(name)
        if function is None:
            choices = [known for known in (*FUNCTIONS, *RANDOM) if known not in OPERATORS]
            self.fail(
                f"{name!r} is not a function. {hints.for_function(name)} " + suggest(name, choices)
            )
        arguments = [self._operation(0)]
        while self.accept(","):
            arguments.append(self._operation(0))
        self._close()
        if function.arity not in (None, len(arguments)):
            usage = _USAGES.get(name, f"{name}({', '.join('abc'[: function.arity])})")
            self.fail(
                f"{name} takes {function.arity} argument(s), not {len(arguments)}. Write {usage}."
            )
        return call(name, *arguments)


def parse(formula: "str | float | Expression") -> Expression:
    """The tree for a formula given as text, a number or a tree."""
    if isinstance(formula, Expression):
        return formula
    if isinstance(formula, numbers.Real):
        return Number(float(as_floats(formula, "A formula")))
    if callable(formula):
        raise ModelError("A formula is text, such as 'P >= 80' or 'k*A', not a Python function.")
    if not isinstance(formula, str):
        raise ModelError(
            f"A formula is text or a plain number, not {type(formula).__name__}. "
            "Put arrays and traced values in params, and name them in the formula."
        )
    parser = Parser(formula)
    tree = parser.expression()
    parser.finish()
    return tree
