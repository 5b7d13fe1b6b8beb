"""What a network's formulas come to at one state and time."""

import copy
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.network.expression import Expression, names_in
from jaxsim.network.functions import Draw, Value, array_module, as_number, as_truth, evaluate
from jaxsim.network.inputs import Input
from jaxsim.network.reaction import Step, is_whole
from jaxsim.network.reciprocals import without_reciprocals
from jaxsim.network.structure import Structure


class _ByName(Mapping[str, Value]):
    """What a Python propensity gets as `x` or `p`."""

    def __init__(self, names: Collection[str], read: Callable[[str], Value], kind: str) -> None:
        self._names, self._read, self._kind = names, read, kind

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            raise ModelError(
                f"A propensity function asks for {name!r}, which is not a {self._kind}. "
                + suggest(name, self._names)
            )
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def get(self, name: str, default: Value = None) -> Value:
        return self._read(name) if name in self._names else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Scope:
    """The value of every name at one moment.

    `amounts` and `values` are indexed like the species and the parameters. `extras` holds the
    parameters that are not plain numbers (inputs and pytrees), and overrules `values`.
    """

    def __init__(
        self, structure: Structure, amounts: Any, values: Any, extras: Mapping[str, Any], t: Value
    ) -> None:
        self.structure, self.t = structure, t
        self._amounts, self._values, self._extras = amounts, values, extras
        self._known: dict[str, Value] = {}

    def fork(self) -> "Scope":
        """A copy with a memory of its own, for use inside a branch or loop."""
        twin = copy.copy(self)
        twin._known = dict(self._known)
        return twin

    def __getitem__(self, name: str) -> Value:
        if name not in self._known:
            self._known[name] = self._read(name)
        return self._known[name]

    def _read(self, name: str) -> Value:
        structure = self.structure
        if name in structure.species_index:
            return self._amounts[structure.species_index[name]]
        if name in structure.definitions:
            self._define_inputs_of(name)
            return self.number(structure.definitions[name])
        if name not in self._extras:
            return self._values[structure.param_index[name]]
        extra = self._extras[name]
        return extra(self.t) if isinstance(extra, Input) else extra

    def _define_inputs_of(self, name: str) -> None:
        """Works out the observables behind `name` first, so that a long chain cannot recurse."""
        definitions, needed, waiting = self.structure.definitions, set(), [name]
        while waiting:
            for part in names_in(definitions[waiting.pop()]):
                if part in definitions and part not in needed and part not in self._known:
                    needed.add(part)
                    waiting.append(part)
        for part in definitions if needed else ():
            if part in needed:
                self._known[part] = self.number(definitions[part])

    def number(self, expression: Expression, draw: Draw | None = None) -> Value:
        formula = without_reciprocals(self.structure, expression)
        return as_number(evaluate(formula, self.__getitem__, self.t, draw))

    def truth(self, expression: Expression) -> Value:
        return as_truth(evaluate(expression, self.__getitem__, self.t))

    def _unremembered(self, name: str) -> Value:
        """A Python function may ask from inside a branch, whose values must not leave it."""
        return self.fork()[name]

    def _params(self) -> _ByName:
        return _ByName(self.structure.param_index, self._unremembered, "parameter")

    def _species(self) -> _ByName:
        readable = dict.fromkeys((*self.structure.species, *self.structure.definitions))
        return _ByName(readable, self._unremembered, "species or observable")

    def _from_arrays(self) -> Value:
        assert self.structure.function is not None
        if "" not in self._known:
            counts = jnp.stack([self[name] for name in self.structure.species])
            try:
                listed = self.structure.function(counts, self._params(), self.t)
            except TypeError as error:
                if "string index" not in str(error):
                    raise
                listed = self.structure.function(self._species(), self._params(), self.t)
            rates = jnp.asarray(listed, float)
            if rates.shape != (len(self.structure.reactions),):
                raise ModelError(
                    f"propensities(x, p, t) returned shape {rates.shape}, but the stoichiometry "
                    f"has {len(self.structure.reactions)} reactions (columns)."
                )
            self._known[""] = rates
        return self._known[""]

    def _whole_law(self, step: Step, index: int) -> Value:
        if step.law is not None:
            return self.number(step.law)
        try:
            if step.function is None:
                return self._from_arrays()[index]
            rate = jnp.asarray(step.function(self._species(), self._params(), self.t), float)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise ModelError(
                f"The propensity of '{step}' is not a JAX function. Use jax.numpy in place of "
                "math or numpy, and jnp.where in place of if."
            ) from error
        if rate.size != 1:
            raise ModelError(f"The propensity of '{step}' has shape {rate.shape}, not one value.")
        return rate.reshape(())

    def factors(self, step: Step) -> list[Value]:
        """Those of a mass-action propensity, its constant first."""
        return [self.number(step.constant)] + [  # type: ignore[arg-type]
            self[name] - float(taken) if taken else self[name]
            for name, order in step.reactants
            for taken in range(int(order))  # type: ignore[arg-type]
        ]

    def propensity(self, step: Step, index: int) -> Value:
        """The chance a unit of time that reaction number `index` fires, given whole counts."""
        if step.constant is not None:
            factors = self.factors(step)
            rate = functools.reduce(operator.mul, factors)
            if factors[1:] and self.structure.reads_counts(step.constant):  # b/N at N = 0
                partners = functools.reduce(operator.mul, factors[1:])
                rate = array_module(rate).where(partners != 0, rate, 0.0)
            return rate
        rate = self._whole_law(step, index)
        numeric = all(isinstance(by, float) for _, by in (*step.reactants, *step.products))
        for name, change in step.change().items() if numeric and not step.reversible else ():
            if change < 0:
                rate = array_module(rate, self[name]).where(self[name] >= -change, rate, 0.0)
        return rate

    def flux(self, step: Step, index: int) -> Value:
        """The rate of reaction number `index` in the rate equations."""
        if step.constant is None:
            return self._whole_law(step, index)
        rate = self.number(step.constant)
        for name, order in step.reactants:
            exponent: Any = order
            rate = rate * self[name] ** (int(exponent) if is_whole(order) else exponent)
        return rate

    def stoichiometry(self) -> Value:
        """Species by reactions. A burst counts as its mean size."""
        index = self.structure.species_index
        entries = [
            (
                index[name],
                column,
                sign * (self.number(size) if isinstance(size, Expression) else size),
            )
            for column, step in enumerate(self.structure.reactions)
            for sign, side in ((-1, step.reactants), (1, step.products), (1, step.bursts))
            for name, size in side
        ]
        matrix = np.zeros((len(index), len(self.structure.reactions)))
        if not entries:
            return matrix.astype(int)
        rows, columns, amounts = map(list, zip(*entries, strict=True))
        if array_module(*amounts) is jnp:
            return jnp.asarray(matrix).at[np.array(rows), np.array(columns)].add(jnp.array(amounts))
        whole = all(is_whole(amount) and abs(amount) <= 2**53 for amount in amounts)
        matrix = np.zeros(matrix.shape, int) if whole else matrix
        np.add.at(matrix, (rows, columns), np.array(amounts, matrix.dtype))
        return matrix
