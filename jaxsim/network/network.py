"""The model: a structure and its numbers."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Never, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, abridge
from jaxsim.network import description
from jaxsim.network.assembly import assembled, from_matrix
from jaxsim.network.events import Event, Formula
from jaxsim.network.expression import show
from jaxsim.network.functions import Value, array_module, as_number, evaluate
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.network.overrides import (
    check_name,
    named,
    overridden,
    refuse_frozen,
    refuse_keywords,
    with_entries,
)
from jaxsim.network.rates import Scope
from jaxsim.network.reaction import Reaction, Step, parse_reactions
from jaxsim.network.structure import Definitions, Structure, bind_events, in_dependency_order


def _plain(value: Value) -> Value:
    return value if is_traced(value) or np.ndim(value) else float(value)


@jax.tree_util.register_pytree_node_class
class Network:
    """A reaction network: immutable, and a pytree whose leaves are its numbers.

    A value in `params` or `initial` may be a formula in the others, worked out at the start.
    `derivatives` gives d/dt of a species or parameter, for the rate equations only.

    >>> decay = Network("A -> 0 @ k", params={"k": 0.5}, initial={"A": 100})
    >>> decay.propensities({"A": 10})
    array([5.])
    """

    structure: Structure
    assigned: Definitions  # starting values that follow from others, in dependency order
    values: Value  # one for each parameter; 0 for those in `extras`
    amounts: Value  # one for each species
    extras: Mapping[str, Any]  # the parameters that are inputs or pytrees

    def __init__(
        self,
        reactions: str | Iterable[str | Reaction | Step],
        params: Mapping[str, Any] | None = None,
        initial: Mapping[str, Any] | None = None,
        observables: Mapping[str, Formula] | None = None,
        events: Event | Iterable[Event] | None = None,
        derivatives: Mapping[str, Formula] | None = None,
        **stray: Never,
    ) -> None:
        refuse_keywords(stray, ("params", "initial", "observables", "events", "derivatives"))
        placed = list(parse_reactions(reactions))
        sides = (side for _, s in placed for side in (s.reactants, s.products, s.bursts))
        species = dict.fromkeys(name for side in sides for name, _ in side)
        self._build(placed, species, None, params, initial, observables, events, derivatives)

    def _build(
        self,
        placed: Sequence[tuple[str, Step]],
        species: Iterable[str],
        function: Callable[..., Any] | None,
        params: Mapping[str, Any] | None,
        initial: Mapping[str, Any] | None,
        observables: Mapping[str, Formula] | None,
        events: Event | Iterable[Event] | None,
        derivatives: Mapping[str, Formula] | None = None,
    ) -> None:
        names = named(params, "params"), named(initial, "initial")
        structure = assembled(placed, species, function, *names, observables, events, derivatives)
        vars(self).update(vars(self.blank(structure).replace(params=params, initial=initial)))

    @classmethod
    def blank(cls, structure: Structure) -> Self:
        """A network of this structure whose numbers are all 0, ready for `replace`."""
        numbers = np.zeros(len(structure.params)), np.zeros(len(structure.species)), ()
        return cls.tree_unflatten((structure, (), ()), numbers)

    @classmethod
    def from_arrays(
        cls,
        stoichiometry: Any,
        propensities: Callable[..., Any],
        species: Sequence[str] | None = None,
        params: Mapping[str, Any] | None = None,
        initial: Mapping[str, Any] | Sequence[float] | None = None,
        observables: Mapping[str, Formula] | None = None,
        events: Event | Iterable[Event] | None = None,
    ) -> Self:
        """A network from a species-by-reactions matrix and `propensities(x, p, t)`.

        `x` is the array of counts in the order of `species`, or maps their names to them if the
        function indexes it by name. `p` maps names to parameters.

        >>> rates = lambda x, p, t: [p["k"], x[0]]
        >>> Network.from_arrays([[1, -1]], rates, species=["X"], params={"k": 2}).species
        ('X',)
        """
        names, placed = from_matrix(stoichiometry, species)
        if not callable(propensities):
            raise ModelError("propensities must be a function of (x, p, t).")
        if initial is not None and not isinstance(initial, Mapping):
            if np.shape(initial) != (len(names),):
                raise ModelError(f"initial needs one count for each of {len(names)} species.")
            initial = dict(zip(names, initial, strict=True))
        network = object.__new__(cls)
        network._build(placed, names, propensities, params, initial, observables, events)
        return network

    def replace(
        self,
        params: Mapping[str, Any] | None = None,
        initial: Mapping[str, Any] | None = None,
        events: Event | Iterable[Event] | None = None,
        **stray: Never,
    ) -> Self:
        """A copy with some parameters or starting amounts changed, or with these events instead.

        >>> js.models.birth_death().replace(params={"k": 3}).params
        {'k': 3.0, 'gamma': 1.0}
        """
        refuse_keywords(stray, ("params", "initial", "events"))
        structure = self.structure
        if events is not None:
            structure = dataclasses.replace(structure, events=bind_events(events, structure))
        given, assigned, extras = overridden(structure, self.assigned, self.extras, params, initial)
        written = [name for name, x in named(params, "params").items() if isinstance(x, str)]
        refuse_frozen(structure, assigned, extras, written, events is not None)
        order = self.assigned
        if assigned != dict(order):
            everything = in_dependency_order(
                structure.definitions_behind(assigned.values()) | assigned
            )
            order = tuple(pair for pair in everything if pair[0] in assigned)
        static = structure, order, tuple(sorted(extras))
        others = [extras[name] for name in static[2]]
        network = self.tree_unflatten(static, (*self._with(given), others))
        return self.tree_unflatten(static, (*network._with(network.starting_values({})), others))

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """`replace`, for names that may each be a parameter or a species."""
        species = self.structure.species_index
        return self.replace(
            params={name: value for name, value in values.items() if name not in species},
            initial={name: value for name, value in values.items() if name in species},
        )

    def restructured(self, structure: Structure) -> Self:
        """The same numbers in a structure with the same species and parameters."""
        leaves, static = self.tree_flatten()
        return self.tree_unflatten((structure, *static[1:]), leaves)

    def starting_values(self, varied: Mapping[str, Value]) -> dict[str, Value]:
        """The values that follow from others, were `varied` (numbers or arrays) to hold."""
        wanted = {name: formula for name, formula in self.assigned if name not in varied}
        if not wanted:
            return {}
        found, scope = dict(varied), self.scope(self.amounts, np.float64(0))

        def lookup(name: str) -> Value:
            return found[name] if name in found else scope[name]

        needed = self.structure.definitions_behind(wanted.values())
        for name, formula in in_dependency_order(needed | wanted):
            found[name] = as_number(evaluate(formula, lookup, scope.t))
        return {name: found[name] for name in wanted}

    def check_name(self, name: str, argument: str) -> None:
        """Refuses a name that is no parameter (for "params") or no species (for "initial")."""
        check_name(self.structure, name, argument)

    def _with(self, given: Mapping[str, Value]) -> tuple[Value, Value]:
        def placed(index: Mapping[str, int]) -> dict[int, Value]:
            return {index[name]: value for name, value in given.items() if name in index}

        return (
            with_entries(self.values, placed(self.structure.param_index)),
            with_entries(self.amounts, placed(self.structure.species_index)),
        )

    @property
    def species(self) -> tuple[str, ...]:
        """The names of the species, in the order of the rows of `stoichiometry`."""
        return self.structure.species

    @property
    def reactions(self) -> tuple[Step, ...]:
        """The reactions, each of which prints as its line. A `<->` line gives two."""
        return self.structure.reactions

    @property
    def events(self) -> tuple[Event, ...]:
        """The events, in the order given."""
        return self.structure.events

    @property
    def observables(self) -> dict[str, str]:
        """The formula of each observable, as text."""
        return {name: show(formula) for name, formula in self.structure.observables}

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the parameters. To change one, use `replace`."""
        plain = zip(self.structure.params, map(_plain, self.values), strict=True)
        return dict(plain) | dict(self.extras)

    @property
    def initial(self) -> dict[str, Value]:
        """A copy of the starting amounts. To change one, use `replace`."""
        return dict(zip(self.species, map(_plain, self.amounts), strict=True))

    @property
    def stoichiometry(self) -> Value:
        """The net change of each species (rows) in each reaction (columns)."""
        return self.scope(self.amounts).stoichiometry()

    def scope(self, amounts: Any, t: Value = 0.0) -> Scope:
        """What every name and formula comes to at these amounts and this time."""
        return Scope(self.structure, amounts, self.values, self.extras, t)

    def propensities(self, counts: Any, t: Value = 0.0) -> Value:
        """One propensity a reaction, for counts by name or along the last axis of an array."""
        if isinstance(counts, Mapping):
            for name in counts:
                self.check_name(name, "initial")
            columns = [as_floats(counts.get(name, 0.0), "Counts") for name in self.species]
        else:
            counts = as_floats(counts, "Counts")
            if counts.shape[-1:] != (len(self.species),):
                raise ModelError(f"Give one count for each of {abridge(self.species)}.")
            columns = [counts[..., index] for index in range(len(self.species))]

        def at(t: Value, *amounts: Value) -> Value:
            scope = self.scope(amounts, t)
            rates = [scope.propensity(step, index) for index, step in enumerate(self.reactions)]
            xp = array_module(*rates)
            return xp.stack(xp.broadcast_arrays(t, *amounts, *rates)[1 + len(amounts) :], -1) + 0.0

        if self.structure.has_python:
            at = jnp.vectorize(at, signature=",".join(["()"] * (1 + len(columns))) + "->(r)")
        with np.errstate(all="ignore"):
            return at(as_floats(t, "The time"), *columns)

    def to_sbml(self, path: str | os.PathLike[str]) -> None:
        """Writes the network as an SBML Level 3 file."""
        from jaxsim import formats

        formats.write_sbml(self, path)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("A Network is immutable: make a changed copy with .replace().")

    def __reduce__(self) -> tuple[Any, ...]:
        return self.tree_unflatten, self.tree_flatten()[::-1]

    def __str__(self) -> str:
        return description.as_text(self)

    def __repr__(self) -> str:
        reactions = description.counted(len(self.reactions), "reaction")
        params = description.counted(len(self.structure.params), "parameter")
        return f"Network({len(self.species):,} species, {reactions}, {params})"

    def _repr_html_(self) -> str:
        return description.as_html(self)

    def tree_flatten(self) -> tuple[Any, Any]:
        static = self.structure, self.assigned, tuple(self.extras)
        return (self.values, self.amounts, list(self.extras.values())), static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        network = object.__new__(cls)
        vars(network).update(
            structure=static[0],
            assigned=static[1],
            values=leaves[0],
            amounts=leaves[1],
            extras=MappingProxyType(dict(zip(static[2], leaves[2], strict=True))),
        )
        return network
