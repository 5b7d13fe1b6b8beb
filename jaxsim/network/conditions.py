"""Conditions that a user asks about, such as "X >= 80"."""

from jaxsim.errors import ModelError
from jaxsim.network.expression import Call, Expression, Symbol, show
from jaxsim.network.functions import LOGICAL
from jaxsim.network.parser import parse
from jaxsim.network.structure import Structure, bind
from jaxsim.network.switches import COMPARISONS, refuse_instants


def parse_condition(structure: Structure, text: str, place: str = "The condition") -> Expression:
    formula = bind(parse(text), structure.names, place)
    is_count = isinstance(formula, Symbol) and formula.name in structure.species_index
    if is_count or (isinstance(formula, Call) and formula.function not in COMPARISONS | LOGICAL):
        raise ModelError(f"{show(formula)!r} is not a condition. Compare it, as in 'X >= 80'.")
    refuse_instants(structure, formula, has_stops=False)
    return formula
