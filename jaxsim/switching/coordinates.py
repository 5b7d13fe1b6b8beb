"""The coordinate along which chains are split."""

import numpy as np

from jaxsim.network import Network
from jaxsim.network.expression import Call, Expression, call, negative, total
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure


def closeness(structure: Structure, condition: Expression) -> Expression:
    """A formula that rises as a condition comes nearer to holding."""
    if not isinstance(condition, Call):
        definition = structure.definitions.get(getattr(condition, "name", ""))
        return condition if definition is None else closeness(structure, definition)
    function, sides = condition
    if function in ("and", "or", "not"):
        parts = [closeness(structure, side) for side in sides]
        if function == "and":
            return total(call("min", part, total([])) for part in parts)
        return call("max", *parts) if function == "or" else negative(parts[0])
    if function not in ("lt", "le", "gt", "ge", "eq", "ne"):
        return condition
    excess = total([sides[0], negative(sides[1])])
    excess = call("abs", excess) if function in ("eq", "ne") else excess
    return excess if function in ("gt", "ge", "ne") else negative(excess)


def direction(
    network: Network,
    formulas: tuple[Expression, Expression],
    amounts: np.ndarray,
    values: np.ndarray,
    t: float,
) -> float:
    """-1 if more of the species that raise one formula would lower the other, else 1."""
    structure = network.structure
    leaves = {getattr(leaf, "name", "") for leaf in structure.leaves(formulas[0])}
    read = [structure.species_index[name] for name in sorted(leaves & {*structure.species})]
    moved = np.tile(amounts[:, None], len(read) + 1)
    moved[read, np.arange(len(read))] += 0.5
    scope = Scope(structure, moved, values, network.extras, t)
    with np.errstate(all="ignore"):
        first, second = (np.broadcast_to(scope.number(own), len(read) + 1) for own in formulas)
        return -1.0 if (first - first[-1]) @ (second - second[-1]) < 0 else 1.0
