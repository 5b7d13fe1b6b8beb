"""A network as sparse tables, so that the size of a kernel does not depend on it.

A chain's numbers lie in one scratch array: its counts, its parameters, and two ones.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsim.methods.laws import Laws, plain_constant
from jaxsim.network.expression import Call, Expression, Number, Symbol, call
from jaxsim.network.reaction import Step

_WIDEST_PADDED = 6
PRODUCT = 0  # the kind of law that is a number times three entries: mass action up to order 2


class Template(NamedTuple):
    """A shape of law. Its symbols "@0", "@1", ... are entries, and "#0", "#1", ... numbers."""

    formula: Expression
    entries: int
    numbers: int


class Tables(NamedTuple):
    arrays: dict[str, np.ndarray]
    kinds: tuple[Template | int, ...]  # after PRODUCT; an int is a reaction with a Python law
    width: int  # of the table "padded": "changes" in rows of one length. 0 if there is none


def sparse_rows(name: str, rows: Sequence[Mapping[int, float]]) -> dict[str, np.ndarray]:
    """Row i has the columns `name[k]` and the weights `name.weight[k]`, from `name.start[i]` on."""
    chain = itertools.chain.from_iterable
    return {
        f"{name}.start": np.cumsum([0, *map(len, rows)], dtype=np.int32),
        name: np.array([*chain(rows), 0], np.int32),
        f"{name}.weight": np.array([*chain(row.values() for row in rows), 0.0]),
    }


def immediate_change(step: Step) -> dict[str, float]:
    """What a firing changes at once. Burst species are listed, at 0 if the burst is all."""
    if step.delay is not None:
        return {name: amount for name, amount in step.change().items() if amount < 0}
    return dict.fromkeys(dict(step.bursts), 0.0) | step.change()


def whole_law(step: Step, fractional: bool) -> Expression:
    if step.constant is not None:
        factors = [
            call("max", call("add", Symbol(name), Number(-taken)), Number(0.0))
            if taken
            else Symbol(name)
            for name, order in step.reactants
            for taken in map(float, range(int(order)))  # type: ignore[arg-type]
        ]
        return call("mul", step.constant, *factors)
    assert step.law is not None
    enough = [
        call("gt", Symbol(name), Number(0.0 if fractional else -amount - 1))
        for name, amount in step.change().items()
        if amount < 0
    ]
    return call("where", call("and", *enough), step.law, Number(0.0)) if enough else step.law


def _abstract(law: Expression, laws: Laws, place: Mapping[str, int]) -> tuple[Template, Any, Any]:
    entries: dict[int, str] = {}
    numbers: list[float] = []

    def visit(node: Expression, exponent: bool = False) -> Expression:
        if isinstance(node, Call):
            last = len(node.arguments) - 1 if node.function in ("pow", "hill", "repress") else -1
            parts = [visit(part, index == last) for index, part in enumerate(node.arguments)]
            return Call(node.function, tuple(parts))
        if isinstance(node, Number):
            if exponent and node.value in range(9):  # these become products
                return node
            numbers.append(node.value)
            return Symbol(f"#{len(numbers) - 1}")
        if node.name in place:
            return Symbol(entries.setdefault(place[node.name], f"@{len(entries)}"))
        return node  # an observable, or a part that was hoisted

    formula = visit(law)
    return Template(formula, len(entries), len(numbers)), list(entries), numbers


def tabulate(
    laws: Laws, python_reads: Mapping[int, Iterable[str]], varying: Iterable[int], fractional: bool
) -> Tables:
    structure = laws.hoisted
    species = structure.species_index
    place = species | {name: len(species) + i for name, i in structure.param_index.items()}
    ones = [len(place), len(place) + 1]  # two, so that equal entries mean a dimer
    kinds: dict[Template | int, int] = {}
    records, factors, entries, numbers = [], [], [0], [0.0]
    # For each species, the PRODUCT laws that read it (with its order in them), then the others.
    readers: list[dict[int, float]] = [{} for _ in range(2 * len(species))]
    for j, step in enumerate(structure.reactions):
        constant = plain_constant(step, structure)
        orders: Any = step.reactants
        if constant and sum(order for _, order in orders) <= 2:
            molecules = [species[name] for name, order in orders for _ in range(int(order))]
            records.append(
                (PRODUCT, place.get(constant[1] or "", ones[0]), *(molecules + ones)[:2])
            )
            factors.append(constant[0])
            for name, order in orders:
                readers[2 * species[name]][j] = order
            continue
        own_entries: list[int]
        own_numbers: list[float]
        if j in python_reads:
            kind: Template | int = 0 if structure.function else j
            own_entries, own_numbers, read = [], [], python_reads[j]
        else:
            law = whole_law(step, fractional)
            kind, own_entries, own_numbers = _abstract(law, laws, place)
            read = [leaf.name for leaf in structure.leaves(law) if isinstance(leaf, Symbol)]
        records.append((kinds.setdefault(kind, len(kinds) + 1), len(entries), len(numbers), 0))
        factors.append(0.0)
        entries += own_entries
        numbers += own_numbers
        for name in species.keys() & read:
            readers[2 * species[name] + 1][j] = 1.0
    changes = [
        {species[name]: amount for name, amount in immediate_change(step).items()}
        for step in structure.reactions
    ]
    arrays: dict[str, np.ndarray] = {
        "law": np.array(records or [(0,) * 4], np.int32).ravel(),
        "law.factor": np.array([*factors, 0.0]),
        "law.entries": np.array(entries, np.int32),
        "law.numbers": np.array(numbers),
        "varying": np.array([*sorted(varying), 0], np.int32),
        "special": np.array(
            [*(bool(s.bursts) or s.delay is not None for s in structure.reactions), 0], np.int8
        ),
        **sparse_rows("changes", changes),
        **sparse_rows("readers", readers),
    }
    width = max(map(len, changes), default=0)
    if not 0 < width <= _WIDEST_PADDED:
        return Tables(arrays, tuple(kinds), 0)
    padded = [[*row.items(), *[(ones[0], 0.0)] * (width - len(row))] for row in [*changes, {}]]
    columns, weights = np.array(padded).reshape(-1, 2).T
    arrays |= {"padded": columns.astype(np.int32), "padded.weight": weights.copy()}
    return Tables(arrays, tuple(kinds), width)
