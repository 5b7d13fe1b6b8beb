"""Writes a network as SBML Level 3 Version 2, with amounts in one compartment of size 1."""

import collections
import math
import re
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from jaxsim.errors import ModelError
from jaxsim.formats.mathml_export import as_formula, as_mathml, element
from jaxsim.formats.sbml_marks import NAMESPACE, mass_action_factors
from jaxsim.network.events import Event
from jaxsim.network.expression import (
    ONE,
    TIME,
    Expression,
    Number,
    Symbol,
    call,
    product,
    substitute,
)
from jaxsim.network.inputs import Input, is_traced
from jaxsim.network.network import Network
from jaxsim.network.parser import parse
from jaxsim.network.reaction import Side, Step

_LISTS = (
    *("UnitDefinitions", "Compartments", "Species", "Parameters"),
    *("InitialAssignments", "Rules", "Reactions", "Events"),
)


def _mark() -> Element:
    return element("annotation", element("jaxsim:own", **{"xmlns:jaxsim": NAMESPACE}))


def _text(value: float) -> str:
    return "NaN" if math.isnan(value) else repr(float(value)).replace("inf", "INF")


def _flag(value: object) -> str:
    return "true" if value else "false"


def as_sbml(network: Network) -> str:
    if is_traced(network):
        raise ModelError("A network cannot be written to a file under jit, vmap or grad.")
    namespace = "http://www.sbml.org/sbml/level3/version2/core"
    root = element("sbml", _Writer(network).model(), xmlns=namespace, level="3", version="2")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


class _Writer:
    def __init__(self, network: Network) -> None:
        self.network, self.structure = network, network.structure
        self.lists: dict[str, list[Element]] = collections.defaultdict(list)
        unlisted = dict(self.structure.unlisted)
        names = [name for name in self.structure.names if name not in unlisted]
        self.ids = {name: name for name in names if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)}
        self.taken, self.tries = set(self.ids), collections.Counter[str]()
        self.ids |= {name: self._fresh(name) for name in names if name not in self.ids}
        self.unlisted = unlisted

    def _fresh(self, wish: str) -> str:
        """An unused SBML id, as like `wish` as it can be."""
        chosen = stem = re.sub(r"\W|^(?=\d)|^$", "_", wish, flags=re.ASCII)
        while chosen in self.taken:
            self.tries[stem] += 1
            chosen = f"{stem}_{self.tries[stem]}"
        self.taken.add(chosen)
        return chosen

    def _math(self, tag: str, formula: Expression, **attributes: str) -> Element:
        formula = substitute(formula, self.unlisted)
        return element(tag, as_mathml(formula, self.ids, tag == "trigger"), **attributes)

    def _named(self, tag: str, name: str, **attributes: str) -> Element:
        if self.ids[name] == name:
            return element(tag, id=name, **attributes)
        return element(tag, _mark(), id=self.ids[name], name=name, **attributes)

    def _rule(self, kind: str, target: str, formula: Expression) -> None:
        self.lists["Rules"].append(self._math(f"{kind}Rule", formula, variable=target))

    def _quantities(self) -> None:
        space = self._fresh("compartment")
        self.lists["Compartments"].append(
            element("compartment", id=space, spatialDimensions="3", size="1", constant="true")
        )
        flags = {"hasOnlySubstanceUnits": "true", "boundaryCondition": "false", "constant": "false"}
        self.lists["Species"] = [
            self._named("species", name, compartment=space, initialAmount=_text(amount), **flags)
            for name, amount in self.network.initial.items()
        ]
        ruled = dict(self.structure.observables)
        for name, value in self.network.params.items():
            if isinstance(value, Input):
                ruled[name] = as_formula(value)
            elif not isinstance(value, float):
                raise ModelError(f"SBML cannot hold the parameter {name!r}, which is not a number.")
            else:
                constant = _flag(name not in self.structure.changing_params)
                made = self._named("parameter", name, value=_text(value), constant=constant)
                self.lists["Parameters"].append(made)
        for name, formula in ruled.items():
            self.lists["Parameters"].append(self._named("parameter", name, constant="false"))
            self._rule("assignment", self.ids[name], formula)
        self.lists["InitialAssignments"] = [
            self._math("initialAssignment", formula, symbol=self.ids[name])
            for name, formula in self.network.assigned
        ]

    def _references(self, side: Side) -> Iterator[Element]:
        for name, count in side:
            made = element("speciesReference", species=self.ids[name], constant="true")
            if isinstance(count, Expression):
                made.attrib |= {"id": self._fresh(f"{name}_stoichiometry"), "constant": "false"}
                self._rule("assignment", made.attrib["id"], count)
            else:
                made.set("stoichiometry", _text(count))
            yield made

    def _reaction(self, step: Step) -> Element:
        rate = step.law if step.constant is None else step.constant
        if rate is None or step.delay is not None or step.bursts:
            what = (
                "a Python propensity" if rate is None else "a burst" if step.bursts else "a delay"
            )
            raise ModelError(f"SBML cannot hold '{step}', which has {what}.")
        marks = []
        if step.constant is not None:
            factors, marks = mass_action_factors(step.reactants), [_mark()]
            rate = call("mul", rate, *factors) if factors else rate
        involved = dict((*step.reactants, *step.products))
        read = (node.name for node in self.structure.nodes([rate]) if isinstance(node, Symbol))
        modifiers = [
            element("modifierSpeciesReference", species=self.ids[name])
            for name in dict.fromkeys(read)
            if name in self.structure.species_index and name not in involved
        ]
        lists = {
            "listOfReactants": list(self._references(step.reactants)),
            "listOfProducts": list(self._references(step.products)),
            "listOfModifiers": modifiers,
        }
        return element(
            "reaction",
            *marks,
            *(element(tag, *items) for tag, items in lists.items() if items),
            self._math("kineticLaw", rate),
            id=self._fresh(step.name or "reaction"),
            reversible=_flag(step.reversible),
        )

    def _reactions(self) -> None:
        steps = list(self.structure.reactions)
        reacting = {name for step in steps for name, _ in (*step.reactants, *step.products)}
        for name, rate in self.structure.derivatives:
            if name in reacting:  # SBML lets either reactions or a rule change a species
                steps.append(Step((), ((name, 1.0),), law=rate, reversible=True))
            else:
                self._rule("rate", self.ids[name], rate)
        self.lists["Reactions"] = [self._reaction(step) for step in steps]

    def _triggered(self, event: Event) -> Iterator[Event]:
        """The event with a `when`. A periodic one needs another, to note each time it fires."""
        if event.when is not None:
            yield event
            return
        if event.at is not None:
            when = call("and", call("ge", TIME, event.at), call("ge", event.at, Number(0.0)))
        else:
            assert event.every is not None
            note = self._fresh("last_firing")
            self.ids[note] = note
            self.lists["Parameters"].append(
                element("parameter", id=note, value="0", constant="false")
            )
            steady = not self._changes(event.every)
            due, noted = ("(n + 1)*p", "floor(x/p + 1e-9)") if steady else ("n + p", "x")
            meanings = {"n": Symbol(note), "p": event.every, "x": TIME}
            when = call("ge", TIME, substitute(parse(due), meanings))
            yield Event(when=when, set={note: substitute(parse(noted), meanings)})
        yield Event(
            when=when,
            set=dict(event.set),
            scales=dict(event.scales),
            delay=event.delay,
            priority=event.priority,
            values_at_trigger=event.values_at_trigger,
            shuffled=event.shuffled,
            name=event.name,
        )

    def _changes(self, formula: Expression) -> bool:
        changing = {*self.structure.changing_params, *self.network.extras}
        leaves = self.structure.leaves(formula)
        return not self.structure.is_level(formula) or any(Symbol(x) in leaves for x in changing)

    def _event(self, event: Event, priority: Expression | None) -> Element:
        assert event.when is not None
        scales, waits = (
            dict(event.scales),
            event.delay is not None or len(self.structure.events) > 1,
        )
        if event.values_at_trigger and waits and any(map(self._changes, scales.values())):
            raise ModelError(
                f"{event!r} sets a concentration in a compartment whose size may change while it "
                "waits, which cannot be written in amounts."
            )
        flags = {"initialValue": _flag(event.initially), "persistent": _flag(event.persistent)}
        parts = [self._math("trigger", event.when, **flags)]
        optional = {"priority": priority, "delay": event.delay}
        parts += [self._math(tag, formula) for tag, formula in optional.items() if formula]
        assignments = [
            self._math(
                "eventAssignment", product(value, scales.get(name, ONE)), variable=self.ids[name]
            )
            for name, value in event.set
        ]
        parts += [element("listOfEventAssignments", *assignments)] if assignments else []
        name, early = self._fresh(event.name or "event"), _flag(event.values_at_trigger)
        return element("event", *parts, id=name, useValuesFromTriggerTime=early)

    def _events(self) -> None:
        events = [part for event in self.structure.events for part in self._triggered(event)]
        priorities = [event.priority for event in events]
        if len(events) > 1 and not any(event.shuffled for event in events):
            # Listed order means nothing in SBML, so it is spelled out where it can be.
            levels = [priority or Number(-math.inf) for priority in priorities]
            if all(isinstance(level, Number) for level in levels):
                order = sorted(range(len(events)), key=lambda index: (levels[index], -index))
                priorities = [Number(float(order.index(index))) for index in range(len(events))]
        self.lists["Events"] = list(map(self._event, events, priorities))

    def _units(self) -> dict[str, str]:
        if self.structure.substance is None:
            return {}
        *factor, base = self.structure.substance.split()
        kind = base if base in ("gram", "kilogram", "item", "avogadro", "dimensionless") else "mole"
        unit = element("unit", kind=kind, exponent="1", scale="0", multiplier=[*factor, "1"][0])
        definition = element("unitDefinition", element("listOfUnits", unit), id="amount")
        self.lists["UnitDefinitions"].append(definition)
        return {"substanceUnits": "amount", "extentUnits": "amount"}

    def model(self) -> Element:
        self._quantities()
        self._reactions()
        self._events()
        units = self._units()
        lists = (element(f"listOf{kind}", *self.lists[kind]) for kind in _LISTS if self.lists[kind])
        return element("model", _mark(), *lists, id=self._fresh("network"), **units)
