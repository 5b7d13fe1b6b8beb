"""Rewrites `V/(1 + (K/X)^n)`, whose way to 0 at X = 0 leads through infinity and has no slope."""

from jaxsim.network.expression import (
    ONE,
    Call,
    Expression,
    Number,
    call,
    product,
    quotient,
    rewrite,
    total,
)
from jaxsim.network.structure import Structure

_HUGE = Number(1e150)  # in place of infinity


def _factors(node: Expression) -> tuple[Expression, ...]:
    return node.arguments if isinstance(node, Call) and node.function == "mul" else (node,)


def _is_tame(structure: Structure, formula: Expression) -> bool:
    """Whether it is finite for all counts."""

    def is_safe(node: Call) -> bool:
        if node.function in ("div", "pow"):
            second = node.arguments[1]
            return not structure.reads_counts(second) and not (
                type(second) is Number and second.value < 0
            )
        return node.function in ("add", "mul", "neg") or not structure.reads_counts(node)

    return all(is_safe(node) for node in structure.nodes([formula]) if type(node) is Call)


def _as_power(structure: Structure, node: Expression) -> tuple[Expression, ...] | None:
    """X, K and n, if this is (K/X)^n and only X reads counts."""
    base, power = node.arguments if isinstance(node, Call) and node[0] == "pow" else (node, ONE)
    match base:
        case Call("div", (half, x)) if structure.reads_counts(x) and _is_tame(structure, x):
            return None if structure.reads_counts(half) else (x, half, power)
    return None


def _as_fraction(structure: Structure, node: Expression) -> tuple[Expression, Expression]:
    """A sum with one such term as a top and a bottom that stay finite. Two may make 0/0."""
    terms = node.arguments if isinstance(node, Call) and node.function == "add" else ()
    poles = [
        (i, j, arguments)
        for i, term in enumerate(terms)
        for j, factor in enumerate(_factors(term))
        if (arguments := _as_power(structure, factor))
    ]
    if len(poles) != 1:
        return node, ONE
    ((i, j, arguments),) = poles
    rest, factors = total(terms[:i] + terms[i + 1 :]), _factors(terms[i])
    x, half, power = arguments
    if not (type(power) is Number and power.value in (1, 2, 3, 4)):
        half = call("min", half, _HUGE)
        x, half = [quotient(own, call("max", x, half)) for own in (x, half)]  # against overflow
    if power != ONE:
        x, half = (call("pow", own, power) for own in (x, half))
    if not (type(power) is Number and power.value > 0):
        x, half = (call("min", own, _HUGE) for own in (x, half))
    return total([product(rest, x), product(*factors[:j], *factors[j + 1 :], half)]), x


def without_reciprocals(structure: Structure, formula: Expression) -> Expression:
    """The same values, as `V*X^n/(X^n + K^n)`."""

    def rule(node: Expression) -> Expression:
        match node:
            case Call("div", (top, bottom)):
                fractions = [_as_fraction(structure, factor) for factor in _factors(bottom)]
                below, above = zip(*fractions, strict=True)
                if any(factor != ONE for factor in above):
                    return quotient(product(top, *above), product(*below))
        return node

    if not isinstance(formula, Call):
        return formula
    known = structure.memo.setdefault(without_reciprocals, {})
    return known.get(formula) or known.setdefault(formula, rewrite(formula, rule))
