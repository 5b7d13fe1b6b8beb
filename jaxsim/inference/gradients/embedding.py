"""Lets a Python propensity work in a larger network that is built around its own."""

import dataclasses
from collections.abc import Mapping

from jaxsim.network.functions import Value
from jaxsim.network.rates import Scope
from jaxsim.network.reaction import Step
from jaxsim.network.structure import Structure


def is_python(step: Step) -> bool:
    return step.constant is None and step.law is None


@dataclasses.dataclass(frozen=True)
class Borrowed:
    """A Python propensity that sees only its own network, whose names now end in `mark`."""

    structure: Structure
    index: int
    mark: str = ""

    def __call__(self, x: Mapping[str, Value], p: Mapping[str, Value], t: Value) -> Value:
        structure = self.structure
        amounts = [x[name + self.mark] for name in structure.species]
        values = {name: p[name + self.mark] for name in structure.params}
        scope = Scope(structure, amounts, (), values, t)
        return scope.propensity(structure.reactions[self.index], self.index)
