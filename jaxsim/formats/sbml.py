"""Gives an SBML model its meaning as a network, whose species are amounts."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxsim.errors import ModelError, suggest
from jaxsim.formats import sbml_marks
from jaxsim.formats.mathml import NAN, RATE_OF, MathReader
from jaxsim.formats.rate_of import Rates
from jaxsim.formats.sbml_document import Element, place, read_document, refuse
from jaxsim.formats.sbml_units import declared_substance, molecules_per_unit
from jaxsim.formats.scaling import Scaling
from jaxsim.network.events import Event
from jaxsim.network.expression import (
    MAX_DEPTH,
    ONE,
    ZERO,
    Expression,
    Number,
    Symbol,
    call,
    depth,
    names_in,
    negative,
    product,
    quotient,
    substitute,
    total,
)
from jaxsim.network.network import Network
from jaxsim.network.reaction import Coefficient, Side, Step, as_expression
from jaxsim.network.structure import Structure, in_dependency_order


def read(text: str, path: Path, scaling: Scaling) -> Network:
    document = read_document(text, path)
    model = document.getModel()
    if scaling.volume is not None and sbml_marks.is_ours(model):
        raise ModelError("An exported network has no real volume. Use molecules_per_unit=.")

    @functools.cache
    def size_of(compartment: str) -> float:
        unscaled = read(text, path, Scaling())
        return float(unscaled.scope(unscaled.amounts)[compartment])

    substance = None if scaling.given else declared_substance(model)
    network = _Reader(model, *molecules_per_unit(model, scaling, size_of)).network(substance)
    return sbml_marks.restore(network, model, scaling.per_unit)


def _references(reaction: Element) -> list[Element]:
    return [*reaction.getListOfReactants(), *reaction.getListOfProducts()]


def _number(value: float) -> Number:
    return NAN if math.isnan(value) else Number(float(value))


class _Reader:
    def __init__(self, model: Element, scales: Mapping[str, float], extent: float) -> None:
        self.model, self.scales, self.extent = model, scales, extent
        self.math = MathReader(model)
        self.elements: dict[str, Element] = {}
        for element in self._named():
            if self.elements.setdefault(element.getId(), element) is not element:
                refuse(element, "this id is used twice.")
        self.species = {name: self.elements[name] for name in scales}
        rules = list(model.getListOfRules())
        self.assigned = self._by_target([rule for rule in rules if rule.isAssignment()])
        self.drifting = self._by_target([rule for rule in rules if rule.isRate()])
        self.started = self._by_target(list(model.getListOfInitialAssignments()))
        self.changed = {*self.drifting}
        for event in model.getListOfEvents():
            self.changed.update(self._by_target(list(event.getListOfEventAssignments())))
        for name in self.changed & self.assigned.keys():
            refuse(self.assigned[name], "a rate rule or an event also changes this variable.")
        self.starts: dict[str, Expression | None] = {}  # None: the file gives no value
        self.definitions: dict[str, Expression] = {}

    def _named(self) -> Iterator[Element]:
        model = self.model
        yield from model.getListOfSpecies()
        yield from model.getListOfParameters()
        yield from model.getListOfCompartments()
        for reaction in model.getListOfReactions():
            references = _references(reaction) if model.getLevel() > 2 else []
            yield from (each for each in (reaction, *references) if each.isSetId())

    def _by_target(self, setters: list[Element]) -> dict[str, Element]:
        targets = {}
        for setter in setters:
            if not setter.isSetMath():
                continue
            initial = setter.getElementName() == "initialAssignment"
            name = setter.getSymbol() if initial else setter.getVariable()
            if name not in self.elements or self.elements[name].getElementName() == "reaction":
                refuse(setter, f"{name!r} cannot be set. {suggest(name, self.elements)}")
            if name in targets:
                refuse(setter, f"{name!r} is set twice.")
            targets[name] = setter
        return targets

    def _size(self, name: str) -> Expression:
        """The compartment that divides a species' amount in formulas, or 1."""
        species = self.species.get(name)
        if species is None:
            return ONE
        compartment = self.model.getCompartment(species.getCompartment())
        if compartment is None:
            refuse(species, f"there is no compartment {species.getCompartment()!r}.")
        return ONE if species.getHasOnlySubstanceUnits() else Symbol(compartment.getId())

    def _unit(self, name: str) -> Expression:
        """Our value of a name, over the value that the file's formulas see."""
        return product(self._size(name), Number(self.scales.get(name, 1.0)))

    def _meaning(self, name: str, owner: Element) -> Expression:
        if name not in self.elements:
            refuse(owner, f"{name!r} is not defined. {suggest(name, self.elements)}")
        # A size may follow from a concentration that is given outright, with no circle between.
        size = self._size(name)
        if isinstance(size, Symbol) and name in self.assigned:
            if size.name in self.assigned or size.name in self.started:
                return self.formula(self.assigned[name])
        elif isinstance(size, Symbol) and self.started.get(size.name) is owner:
            if name in self.started:
                return self.formula(self.started[name])
            if self.species[name].isSetInitialConcentration():
                return _number(self.species[name].getInitialConcentration())
        return quotient(Symbol(name), self._unit(name))

    def formula(self, owner: Element, local: Mapping[str, Expression] | None = None) -> Expression:
        """The mathematics of an element, in terms of our names."""
        try:
            tree = self.math.read(owner.getMath())
        except ModelError as error:
            raise ModelError(f"{place(owner)}: {error}") from None
        if depth(tree) > MAX_DEPTH:
            refuse(owner, f"the formula is nested more than {MAX_DEPTH} deep.")
        local = local or {}
        return substitute(
            tree, {name: local.get(name) or self._meaning(name, owner) for name in names_in(tree)}
        )

    def _start(self, name: str, element: Element) -> Expression | None:
        if name in self.started:
            return product(self.formula(self.started[name]), self._unit(name))
        if name in self.species:
            scale = self.scales[name]
            if element.isSetInitialConcentration():
                amount = _number(element.getInitialConcentration() * scale)
                return product(amount, Symbol(element.getCompartment()))
            return _number(
                element.getInitialAmount() * scale if element.isSetInitialAmount() else 0
            )
        if element.getElementName() == "parameter":
            return _number(element.getValue()) if element.isSetValue() else None
        if element.getElementName() == "compartment":
            return _number(element.getSize()) if element.isSetSize() else ONE
        return _number(element.getStoichiometry()) if element.isSetStoichiometry() else ONE

    def _declare(self, name: str, element: Element) -> None:
        self._size(name)
        if name in self.assigned:
            self.definitions[name] = product(self.formula(self.assigned[name]), self._unit(name))
        elif element.getElementName() != "reaction":
            self.starts[name] = self._start(name, element)

    def _coefficient(self, reference: Element) -> Coefficient:
        name, species = reference.getId(), self.species[reference.getSpecies()]
        if self.elements.get(name) is not None and self.model.getLevel() > 2:
            count: Expression = Symbol(name)
        elif reference.isSetStoichiometryMath():
            count = self.formula(reference.getStoichiometryMath())
        else:
            given = reference.getStoichiometry()
            count = Number(1.0 if math.isnan(given) else given / reference.getDenominator())
        factor = species.getConversionFactor() or self.model.getConversionFactor()
        converted = self._meaning(factor, species) if factor else ONE
        whole = product(count, converted, Number(self.scales[species.getId()] / self.extent))
        return whole.value if isinstance(whole, Number) else whole

    def _side(self, references: Element) -> Side:
        terms: dict[str, list[Coefficient]] = {}
        for reference in references:
            name = reference.getSpecies()
            if name not in self.species:
                refuse(reference, f"there is no species {name!r}. {suggest(name, self.species)}")
            if self.species[name].getBoundaryCondition() or self.species[name].getConstant():
                continue
            if name in self.assigned or name in self.drifting:
                refuse(self.species[name], "a rule and a reaction both change this species.")
            terms.setdefault(name, []).append(self._coefficient(reference))

        def combined(parts: list) -> Coefficient:
            numeric = all(isinstance(part, float) for part in parts)
            return sum(parts) if numeric else total(map(as_expression, parts))

        return tuple((name, combined(parts)) for name, parts in terms.items())

    def _step(self, reaction: Element) -> Step:
        name, law = reaction.getId(), reaction.getKineticLaw()
        sides = self._side(reaction.getListOfReactants()), self._side(reaction.getListOfProducts())
        if law is None and any(sides):
            refuse(reaction, "it has no kinetic law, so its rate is unknown.")
        local = {}
        for parameter in law.getListOfParameters() if law is not None else ():
            local[parameter.getId()] = symbol = Symbol(f"{name}.{parameter.getId()}")
            given = parameter.isSetValue()
            self.starts[symbol.name] = _number(parameter.getValue()) if given else None
        rate = self.formula(law, local) if law is not None and law.isSetMath() else ZERO
        self.definitions[name] = rate
        if forces := self._driving_forces(reaction):
            rate = substitute(rate, forces)
        scaled = product(Number(self.extent), rate)
        return Step(*sides, law=scaled, name=name, reversible=reaction.getReversible())

    def _driving_forces(self, reaction: Element) -> dict[str, Expression]:
        """The rules, like `S0 - S`, that are in the boundary species of a reversible reaction.

        A step leaves those species out, so by name these would pass for what is left of a total.
        """
        if not (self.assigned and reaction.getReversible()):
            return {}
        names = {each.getSpecies() for each in _references(reaction)} - self.assigned.keys()
        fixed = {name for name in names if self.species[name].getBoundaryCondition()}
        rules = self.assigned.keys() - self.species.keys() if fixed else ()
        return {x: self.definitions[x] for x in rules if fixed & {*names_in(self.definitions[x])}}

    def _derivative(self, name: str) -> Expression:
        """A rule for a concentration also moves the amount with the compartment's size."""
        rate, size = product(self.formula(self.drifting[name]), self._unit(name)), self._size(name)
        if not isinstance(size, Symbol):
            return rate
        return total([rate, product(call(RATE_OF, size), quotient(Symbol(name), size))])

    def _events(self) -> Iterator[Event]:
        def optional(element: Element) -> Expression | None:
            return self.formula(element) if element is not None and element.isSetMath() else None

        for event in self.model.getListOfEvents():
            trigger, priority = event.getTrigger(), optional(event.getPriority())
            if (condition := optional(trigger)) is None:
                continue
            targets = self._by_target(list(event.getListOfEventAssignments()))
            yield Event(
                when=condition,
                set={name: self.formula(setter) for name, setter in targets.items()},
                scales={name: self._unit(name) for name in targets if self._unit(name) != ONE},
                delay=optional(event.getDelay()),
                priority=priority,
                initially=trigger.getInitialValue(),
                persistent=trigger.getPersistent(),
                values_at_trigger=event.getUseValuesFromTriggerTime(),
                shuffled=priority is not None,
                name=event.getId() or None,
            )

    def network(self, substance: str | None) -> Network:
        for name, element in self.elements.items():
            self._declare(name, element)
        steps = [self._step(reaction) for reaction in self.model.getListOfReactions()]
        derivatives = {name: self._derivative(name) for name in self.drifting}

        def rate_of(name: str) -> Expression:
            changes = (
                product(sign(as_expression(count)), step.law)  # type: ignore[arg-type]
                for step in steps
                for sign, side in ((negative, step.reactants), (product, step.products))
                for species, count in side
                if species == name
            )
            return derivatives.get(name) or total(changes)

        expand = Rates(self.definitions, rate_of).expand
        defined = {name: expand(formula) for name, formula in self.definitions.items()}
        starts = {name: expand(start or NAN) for name, start in self.starts.items()}
        structure = Structure(
            species=tuple(name for name in starts if name in self.species),
            params=tuple(name for name in starts if name not in self.species),
            reactions=tuple(step.map(expand) for step in steps),
            observables=in_dependency_order(defined),
            events=tuple(event.map(expand) for event in self._events()),
            derivatives=tuple((name, expand(rate)) for name, rate in derivatives.items()),
            substance=substance,
        )
        return self._with_values(structure, starts)

    def _with_values(self, structure: Structure, starts: dict[str, Expression]) -> Network:
        formulas = (*structure.expressions(), *starts.values())
        read = {name for formula in formulas for name in names_in(formula)}
        for name, start in self.starts.items():
            if start is None and (name in self.drifting or name in read - self.changed):
                raise ModelError(f"The parameter {name!r} is used, but the file gives it no value.")
        idle = {step.name for step in structure.reactions} - read
        structure = dataclasses.replace(
            structure,
            observables=tuple(pair for pair in structure.observables if pair[0] not in idle),
            unlisted=tuple(pair for pair in structure.observables if pair[0] in idle),
        )
        given = {
            name: start.value if isinstance(start, Number) and start is not NAN else start
            for name, start in starts.items()
        }
        network = Network.blank(structure).replace(
            params={name: given[name] for name in structure.params},
            initial={name: given[name] for name in structure.species},
        )
        sides = (side for step in structure.reactions for side in (step.reactants, step.products))
        counts = [count for side in sides for _, count in side if not isinstance(count, float)]
        behind = {node.name for node in structure.nodes(counts) if isinstance(node, Symbol)}
        nominal = tuple(pair for pair in network.params.items() if pair[0] in behind)
        return network.restructured(dataclasses.replace(structure, nominal=nominal))
