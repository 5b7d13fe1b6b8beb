"""The quantities that a run saves, and how a kernel reads them."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.lockstep import Scalar, for_range
from jaxsim.methods.system import NUMBERS, Position, Setting, System, for_each_entry
from jaxsim.methods.tables import sparse_rows
from jaxsim.network import Network
from jaxsim.network.expression import linear_terms
from jaxsim.network.inputs import Input
from jaxsim.network.structure import Structure
from jaxsim.results.trace import drifts

_EXTREME = re.compile(r"\s*(max|min)\s*\(\s*(.*?)\s*\)\s*")


class Column(NamedTuple):
    name: str
    source: str  # the species, observable or parameter
    extreme: str | None  # "max" or "min" for a running extreme


@functools.lru_cache(maxsize=64)
def _everything(structure: Structure) -> tuple[Column, ...]:
    names = *structure.species, *dict(structure.observables), *structure.changing_params
    return tuple(Column(name, name, None) for name in names)


def columns_for(network: Network, save: str | Iterable[str] | None) -> tuple[Column, ...]:
    structure = network.structure
    if save is None:
        return _everything(structure)
    if not isinstance(save, Iterable):
        raise ModelError("save= takes a list of names, such as ['P', 'max(I)'].")
    columns = []
    for name in dict.fromkeys([save] if isinstance(save, str) else map(str, save)):
        extreme = None if name in structure.names else _EXTREME.fullmatch(name)
        column = Column(name, extreme[2], extreme[1]) if extreme else Column(name, name, None)
        if column.source not in structure.names:
            raise ModelError(
                f"Cannot save {column.source!r}: it is not a species, observable or parameter. "
                + suggest(column.source, structure.names)
            )
        if column.source in network.extras and not isinstance(network.extras[column.source], Input):
            raise ModelError(f"Cannot save {column.source!r}: it is not a single number.")
        if column.extreme and drifts(network, column.source):
            raise ModelError(
                f"{column.source!r} changes with time between firings, so {name!r} would miss its "
                f"extremes. Save {column.source!r} at many times, and take the extreme of those."
            )
        columns.append(column)
    return tuple(columns)


@dataclasses.dataclass(frozen=True)
class Readout:
    system: System
    columns: tuple[Column, ...]

    def is_count(self, column: Column) -> bool:
        structure = self.system.structure
        counted = column.source in structure.species_index or column.source in structure.totals
        return counted and not self.system.fractional

    def _terms(self, column: Column) -> dict[int, float] | None:
        """A column as a sum of species, if a tabled system can read it so."""
        index, definitions = self.system.structure.species_index, self.system.structure.definitions
        if not self.system.tabled or column.extreme:
            return None
        formula = definitions.get(column.source)
        terms = {column.source: 1.0} if formula is None else linear_terms(formula)
        if terms is None or not terms.keys() <= index.keys():
            return None
        return {index[name]: weight for name, weight in terms.items()}

    @functools.cached_property
    def groups(self) -> tuple[tuple[Column, ...], tuple[Column, ...]]:
        """The counts and the real values, each in the order that `visit` numbers them."""
        ordered = sorted(self.columns, key=lambda column: self._terms(column) is None)
        counts = tuple(filter(self.is_count, ordered))
        return counts, tuple(column for column in ordered if not self.is_count(column))

    @functools.cached_property
    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        counts, reals = (tuple(column.name for column in group) for group in self.groups)
        return counts, reals

    @functools.cached_property
    def _sums(self) -> list[list[dict[int, float]]]:
        return [[t for c in group if (t := self._terms(c)) is not None] for group in self.groups]

    @functools.cached_property
    def tables(self) -> dict[str, np.ndarray]:
        return sparse_rows("saved", self._sums[0] + self._sums[1]) if self.system.tabled else {}

    def first_extremes(self) -> dict[str, Scalar]:
        starts = {"max": np.float64(-np.inf), "min": np.float64(np.inf)}
        return {column.name: starts[column.extreme] for column in self.columns if column.extreme}

    def extremes(self, so_far: dict[str, Scalar], position: Position, setting: Setting) -> Any:
        scope, best = self.system.scope(position, setting), {"max": jnp.maximum, "min": jnp.minimum}
        return {
            column.name: best[column.extreme](so_far[column.name], scope[column.source])
            for column in self.columns
            if column.extreme
        }

    def visit(
        self,
        group: int,
        view: tuple[Position, Setting, Scalar, dict[str, Scalar]],
        body: Callable[[Scalar, Scalar, Any], Any],
        state: Any = None,
    ) -> Any:
        """Folds `body(place, value, state)` over a group, for a chain at a time."""
        position, setting, t, extremes = view
        summed, first = len(self._sums[group]), len(self._sums[0]) * group

        def visit_sum(place: Scalar, state: Any) -> Any:
            total = for_each_entry(
                "saved", first + place, lambda i, by, total: total + by * NUMBERS[i], np.float64(0)
            )
            return body(place, total, state)

        if summed:
            state = for_range(0, summed, visit_sum, state)
        scope = self.system.scope(position, setting, t)
        for place, column in list(enumerate(self.groups[group]))[summed:]:
            value = extremes[column.name] if column.extreme else scope[column.source]
            state = body(np.int64(place), jnp.asarray(value, float), state)
        return state


readout_for = functools.lru_cache(maxsize=64)(Readout)
