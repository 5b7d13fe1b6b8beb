"""Rewrites `V/(1 + (K/X)^n)`, whose way to 0 at X = 0 leads through infinity and has no slope."""

from jaxsim.network.expression import ONE, Call, Expression, call, product, quotient, rewrite, total
from jaxsim.network.structure import Structure


def _factors(node: Expression) -> tuple[Expression, ...]:
    return node.arguments if isinstance(node, Call) and node.function == "mul" else (node,)


def _as_hill(structure: Structure, node: Expression) -> tuple[Expression, ...] | None:
    """X, K and n, if this is (K/X)^n and only X reads counts."""
    base, power = node.arguments if isinstance(node, Call) and node[0] == "pow" else (node, ONE)
    match base:
        case Call("div", (half, x)) if structure.reads_counts(x):
            return None if structure.reads_counts(half) else (x, half, power)
    return None


def _as_fraction(structure: Structure, node: Expression) -> tuple[Expression, Expression]:
    """A sum with one such term as a top and a bottom that stay finite. Two may make 0/0."""
    terms = node.arguments if isinstance(node, Call) and node.function == "add" else ()
    poles = [
        (i, j, arguments)
        for i, term in enumerate(terms)
        for j, factor in enumerate(_factors(term))
        if (arguments := _as_hill(structure, factor))
    ]
    if len(poles) != 1:
        return node, ONE
    ((i, j, arguments),) = poles
    rest, factors = total(terms[:i] + terms[i + 1 :]), _factors(terms[i])
    weight, rising = product(*factors[:j], *factors[j + 1 :]), call("hill", *arguments)
    if rest == weight:
        return rest, rising
    return total([product(rest, rising), product(weight, call("repress", *arguments))]), rising


def without_reciprocals(structure: Structure, formula: Expression) -> Expression:
    """The same values, by way of `hill`."""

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
