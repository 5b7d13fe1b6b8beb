"""Parts a reversible reaction's net law into its forward and backward propensities.

Names are taken to be positive. Whatever that lets through wrongly, such as a negative constant,
still stops a run as a negative propensity.
"""

from jaxsim.errors import ModelError
from jaxsim.network.expression import (
    ONE,
    ZERO,
    Call,
    Expression,
    Number,
    Symbol,
    call,
    names_in,
    negative,
    product,
    quotient,
    show,
    total,
)
from jaxsim.network.one_way import falls_with, never_exceeds
from jaxsim.network.reaction import Step
from jaxsim.network.remainders import is_remainder, taken_from_total
from jaxsim.network.structure import Structure

Parts = tuple[Expression, Expression]  # the value is the first less the second
_SIGNED = frozenset({"log", "log2", "log10", "sin", "cos", "tan", "acos"})
_SIGN_KEEPING = frozenset(
    {"pow", "min", "max", "sinh", "tanh", "asin", "atan", "asinh", "atanh", "expm1", "log1p"}
    | {"sign", "floor", "ceil", "round", "trunc", "rem"}
)


def split(step: Step, structure: Structure) -> list[Step]:
    """One reaction if the law has no backward term, or else two."""
    assert step.law is not None
    # In kon*(total - C) - koff*C the first difference is an amount. Alone, it may be a net flow.
    for keeps_remainders in (True, False):
        splitter = _Splitter(step, structure, keeps_remainders)
        forward, backward = splitter.parts(step.law, frozenset())
        if backward != ZERO:
            break
    else:
        return [step._replace(reversible=False)]
    if splitter.makes and not splitter.species(backward) & splitter.products:
        raise splitter.refusal(negative(backward))
    name = step.name and f"{step.name}_reverse"
    return [
        step._replace(law=forward, reversible=False),
        Step(step.products, step.reactants, law=backward, name=name),
    ]


class _Splitter:
    def __init__(self, step: Step, structure: Structure, keeps_remainders: bool) -> None:
        self.step, self.structure, self.keeps_remainders = step, structure, keeps_remainders
        self.products = {name for name, _ in step.products}
        self.involved = self.products | {name for name, _ in step.reactants}
        self.paired = {name for name, count in step.reactants if count != 1}
        self.makes = any(change > 0 for change in step.change().values())

    def species(self, *formulas: Expression) -> frozenset[str]:
        names = (node.name for node in self.structure.nodes(formulas) if isinstance(node, Symbol))
        return frozenset(name for name in names if name in self.structure.species_index)

    def refusal(self, part: Expression) -> ModelError:
        return ModelError(
            f"The reversible reaction '{str(self.step)[:200]}' cannot be split into a forward and "
            f"a backward propensity, because of {show(part)[:120]}. Write it as two one-way "
            "reactions, mark it irreversible if it is, or use method=js.ODE()."
        )

    def parts(self, node: Expression, beside: frozenset[str]) -> Parts:
        """`beside` holds the species in the factors that multiply this one."""
        match node:
            case Number(value) if value < 0:
                return ZERO, Number(-value)
            case Symbol(name) if name in self.structure.definitions:
                definition = self.structure.definitions[name]
                if is_remainder(self.structure, definition, self.involved):
                    return node, ZERO
                opened = self.parts(definition, beside)
                return (node, ZERO) if opened[1] == ZERO else opened
            case Call("neg", (inner,)):
                return self.parts(inner, beside)[::-1]
            case Call("mul", factors):
                return self._product(node, factors, beside)
            case Call("div", (top, bottom)):
                gain, loss = self.parts(top, beside)
                return quotient(gain, bottom), quotient(loss, bottom)
            case Call() if not self.species(node) & self.involved:
                return node, ZERO  # such as 1 - inhibition: the reaction cannot turn it round
            case Call("add", terms):
                return self._sum(node, terms, beside)
            case Call("where", (condition, *branches)):
                gains, losses = zip(*(self.parts(each, beside) for each in branches), strict=True)
                if losses == (ZERO, ZERO):
                    return node, ZERO
                return call("where", condition, *gains), call("where", condition, *losses)
            case Call("pow", (_, Number(power))) if power % 2 == 0:
                return node, ZERO
            case Call("max", options) if any(type(x) is Number and x.value >= 0 for x in options):
                return node, ZERO
            case Call(function, operands) if function in _SIGN_KEEPING:
                signed = operands[:1] if function == "pow" else operands
                if any(self.parts(operand, beside)[1] != ZERO for operand in signed):
                    raise self.refusal(node)
            case Call(function, _) if function in _SIGNED:
                raise self.refusal(node)
        return node, ZERO

    def _product(self, node: Call, factors: tuple[Expression, ...], beside: frozenset) -> Parts:
        gain: Expression = Number(1.0)
        loss: Expression = ZERO
        for index, factor in enumerate(factors):
            others = self.species(*factors[:index], *factors[index + 1 :])
            plus, minus = self.parts(factor, beside | others)
            if ZERO not in (gain, loss, plus, minus):
                raise self.refusal(node)
            gain, loss = (
                total([product(gain, plus), product(loss, minus)]),
                total([product(gain, minus), product(loss, plus)]),
            )
        return gain, loss

    def _sum(self, node: Call, terms: tuple[Expression, ...], beside: frozenset) -> Parts:
        gains, losses = zip(*(self.parts(term, beside) for term in terms), strict=True)
        gain, loss = total(gains), total(losses)
        if loss == ZERO or never_exceeds(self.structure, loss, gain):
            return node, ZERO
        ahead, behind = self.species(gain), self.species(loss)
        is_apart = not (ahead & self.involved or behind & beside)
        if is_apart and taken_from_total(self.structure, node):
            needs_reactant = bool(beside & self.involved - self.products)  # which no way back does
            if self.keeps_remainders or needs_reactant or gain == ONE:
                return node, ZERO
        if behind & self.products:
            is_one_way = self.makes and not beside & self.products
            is_one_way = is_one_way and falls_with(self.structure, loss, self.products)
            return (node, ZERO) if is_one_way else (gain, loss)
        is_alike = behind & self.paired and {*names_in(gain)} == {*names_in(loss)}
        if is_alike or (not behind and ahead & beside):
            return total([gain, negative(loss)]), ZERO  # counts pairs, as A*(A - 1) or A^2 - A does
        if self.makes and not ahead & self.products:
            raise self.refusal(node)
        return gain, loss
