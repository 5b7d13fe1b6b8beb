"""Formulas and rate laws as polynomials in the species."""

import collections

from jaxsim.network.expression import ONE, Call, Expression, Number, Symbol, product, quotient
from jaxsim.network.reaction import MAX_ORDER, Step
from jaxsim.network.structure import Structure

# The weight of each product of species, by their numbers, and of a formula that reads none.
Polynomial = dict[tuple[tuple[int, ...], Expression], float]
_MOST_TERMS = 10_000


def _multiplied(a: Polynomial, b: Polynomial) -> Polynomial:
    found: Polynomial = collections.defaultdict(float)
    for (left, first), x in a.items():
        for (right, second), y in b.items():
            found[tuple(sorted(left + right)), product(first, second)] += x * y
    return dict(found)


def as_polynomial(structure: Structure, formula: Expression) -> Polynomial | None:
    """In the species; None if it is not one. Terms of weight 0 stay, as for a symbol."""
    if isinstance(formula, Number):
        return {((), ONE): formula.value}
    if not structure.reads_counts(formula):
        return {((), formula): 1.0}
    match formula:
        case Symbol(name) if name in structure.definitions:
            return as_polynomial(structure, structure.definitions[name])
        case Symbol(name):
            return {((structure.species_index[name],), ONE): 1.0}
        case Call("neg", (inner,)):
            function, operands = "mul", [Number(-1.0), inner]
        case Call("div", (top, bottom)) if not structure.reads_counts(bottom):
            function, operands = "mul", [top, quotient(ONE, bottom)]
        case Call("pow", (base, Number(power))) if power in range(MAX_ORDER + 1):
            function, operands = "mul", [base] * int(power)
        case Call("add" | "mul" as function, arguments):
            operands = list(arguments)
        case _:
            return None
    found: Polynomial = {((), ONE): 1.0} if function == "mul" else {}
    for operand in operands:
        part = as_polynomial(structure, operand)
        if part is None or len(part) * len(found) > _MOST_TERMS:
            return None
        if function == "mul":
            found = _multiplied(found, part)
        else:
            found |= {key: found.get(key, 0.0) + weight for key, weight in part.items()}
    return found


def polynomial_law(structure: Structure, step: Step, deterministic: bool) -> Polynomial | None:
    formula = step.law if step.constant is None else step.constant
    found = None if formula is None else as_polynomial(structure, formula)
    if found is None or step.constant is None:
        return found
    for name, order in step.reactants:
        for taken in range(int(order)):  # type: ignore[arg-type]
            factor: Polynomial = {((structure.species_index[name],), ONE): 1.0}
            if taken and not deterministic:
                factor[(), ONE] = -float(taken)
            found = _multiplied(found, factor)
    return found
