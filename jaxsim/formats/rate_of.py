"""SBML's rateOf, written out as a formula by the chain rule."""

from collections.abc import Callable, Mapping

from jaxsim.errors import ModelError
from jaxsim.formats.mathml import RATE_OF, check_size
from jaxsim.network.expression import (
    ONE,
    TIME,
    ZERO,
    Call,
    Expression,
    Number,
    Symbol,
    call,
    negative,
    product,
    quotient,
    rewrite,
    substitute,
    total,
)
from jaxsim.network.parser import parse

_SLOPES = {
    "neg": "-1",
    "exp": "exp(x)",
    "log": "1/x",
    "log10": "1/(x*log(10))",
    "sqrt": "0.5/sqrt(x)",
    "abs": "where(x < 0, -1, 1)",
    "sin": "cos(x)",
    "cos": "-sin(x)",
    "tan": "1/cos(x)^2",
    "sinh": "cosh(x)",
    "cosh": "sinh(x)",
    "tanh": "1/cosh(x)^2",
    "asin": "1/sqrt(1 - x^2)",
    "acos": "-1/sqrt(1 - x^2)",
    "atan": "1/(1 + x^2)",
    "asinh": "1/sqrt(x^2 + 1)",
    "acosh": "1/sqrt(x^2 - 1)",
    "atanh": "1/(1 - x^2)",
}


class Rates:
    """Time derivatives, given the observables and a way to get the rate of any other name."""

    def __init__(
        self, definitions: Mapping[str, Expression], rate: Callable[[str], Expression]
    ) -> None:
        self._definitions, self._rate = definitions, rate
        self._known: dict[str, Expression | None] = {}

    def expand(self, formula: Expression) -> Expression:
        """The formula with no rateOf left in it."""

        def rule(node: Expression) -> Expression:
            match node:
                case Call(function, (operand,)) if function == RATE_OF:
                    return check_size(self._of(operand))
            return node

        return rewrite(formula, rule)

    def _of_name(self, name: str) -> Expression:
        if name not in self._known:
            self._known[name] = None
            if name in self._definitions:
                self._known[name] = self._of(self.expand(self._definitions[name]))
            else:
                self._known[name] = self.expand(self._rate(name))
        rate = self._known[name]
        if rate is None:
            raise ModelError(f"The rate of change of {name!r} is defined in terms of itself.")
        return rate

    def _of(self, node: Expression) -> Expression:
        if isinstance(node, Number):
            return ZERO
        if isinstance(node, Symbol):
            return self._of_name(node.name)
        if node == TIME:
            return ONE
        function, parts = node
        if function == "where":
            branches = [self._of(part) for part in parts[1:]]
            return ZERO if branches == [ZERO, ZERO] else call("where", parts[0], *branches)
        rates = [self._of(part) for part in parts]
        if all(rate == ZERO for rate in rates):
            return ZERO
        if function in _SLOPES:
            return product(substitute(parse(_SLOPES[function]), {"x": parts[0]}), rates[0])
        if function == "add":
            return total(rates)
        if function == "mul":
            return total(product(*parts[:i], rate, *parts[i + 1 :]) for i, rate in enumerate(rates))
        if function == "div":
            return quotient(total([rates[0], negative(product(node, rates[1]))]), parts[1])
        if function == "pow":
            lowered = call("pow", parts[0], call("add", parts[1], Number(-1.0)))
            by_exponent = product(node, call("log", parts[0]), rates[1])
            return total([product(parts[1], lowered, rates[0]), by_exponent])
        if function in ("min", "max"):
            rate = rates[-1]
            for part, own in zip(parts[-2::-1], rates[-2::-1], strict=True):
                rate = call("where", call("eq", part, node), own, rate)
            return rate
        raise ModelError(f"The rate of change of {function}(...) is needed, and it has none.")
