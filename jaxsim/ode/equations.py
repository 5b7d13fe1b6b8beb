"""A network's rate equations, dy/dt = f(t, y), and their Jacobian."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network.event_queue import EventQueue, State
from jaxsim.network.expression import Expression, rewrite
from jaxsim.network.functions import Value, array_module
from jaxsim.network.network import Network
from jaxsim.network.rates import Scope
from jaxsim.network.reaction import Step, as_expression
from jaxsim.network.reciprocals import without_reciprocals
from jaxsim.network.structure import Structure
from jaxsim.ode import mass_action
from jaxsim.ode.regrowth import regrowing
from jaxsim.ode.smoothing import smooth_at_zero

_MOST_WRITTEN = 40  # more mass-action reactions than this are worked out as arrays


class Numbers(NamedTuple):
    """A network's numbers. Where they hold a variable, `y` overrules them."""

    amounts: Value
    values: Value
    extras: Mapping[str, Any]


def numbers_of(network: Network) -> Numbers:
    return Numbers(network.amounts, network.values, dict(network.extras))


class Memory(NamedTuple):
    events: State
    tosses: Value | None  # how many ties between events have been drawn for


class AfterEvents(NamedTuple):
    y: Value
    numbers: Numbers
    memory: Memory
    status: Value
    event: Value  # the one at fault
    assigned: tuple[Value, ...]  # as in `Settled`


def _toss(count: Value) -> tuple[Value, Value]:
    """A fixed sequence of uniforms: the method has no seed, yet SBML breaks ties at random."""
    return count + 1, jax.random.uniform(jax.random.key(count))


class _Overlay:
    """A vector with some entries replaced, read one at a time."""

    def __init__(self, vector: Value, entries: Mapping[int, int], y: Any) -> None:
        self.vector, self.entries, self.y = vector, entries, y

    def __getitem__(self, index: int) -> Value:
        return self.y[self.entries[index]] if index in self.entries else self.vector[index]


def _moved(step: Step) -> list[str]:
    sides = (*step.reactants, *step.products)
    numeric = all(type(count) is float for _, count in sides)
    return [*(step.change() if numeric else dict(sides)), *dict(step.bursts)]


class Equations:
    """The variables `y` are the species and parameters that change between events.

    This is all that the integrator knows of a model. Closed moment equations are a subclass.
    """

    has_pattern = True  # whether it is known which entries of the Jacobian are 0

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        moving = {name for step in structure.reactions for name in _moved(step)}
        moving.update(name for name, _ in structure.derivatives)
        self.names = tuple(
            name for name in (*structure.species, *structure.params) if name in moving
        )
        self.size = len(self.names)
        self.places = {name: place for place, name in enumerate(self.names)}
        self._species, self._params = (
            {index[name]: place for name, place in self.places.items() if name in index}
            for index in (structure.species_index, structure.param_index)
        )
        is_level = functools.cache(structure.is_level)
        plain = [mass_action.terms_of(step, structure, is_level) for step in structure.reactions]
        plain = plain if sum(map(bool, plain)) > _MOST_WRITTEN else [None] * len(plain)
        bulk = [(x, terms) for x, terms in zip(structure.reactions, plain, strict=True) if terms]
        self.bulk = mass_action.MassAction(bulk, structure, self.places) if bulk else None

        def smooth(formula: Expression) -> Expression:
            return rewrite(without_reciprocals(structure, formula), smooth_at_zero)

        rest = {i: step for i, step in enumerate(structure.reactions) if not plain[i]}
        self.steps = {index: step.map(smooth) for index, step in rest.items()}
        self.smoothed = dataclasses.replace(
            structure,
            observables=tuple((name, smooth(tree)) for name, tree in structure.observables),
            derivatives=tuple((name, smooth(tree)) for name, tree in structure.derivatives),
        )
        self.formulas = [formula for step in rest.values() for formula in step.expressions()]
        self.formulas += [rate for _, rate in structure.derivatives]
        self.formulas += self.bulk.bases if self.bulk else []
        self.opaque = structure.function is not None or any(s.function for s in rest.values())

    @classmethod
    def of(cls, structure: Structure) -> "Equations":
        """The same object for equal structures, since compiled code is cached by it."""
        if cls not in structure.memo:
            structure.memo[cls] = _equations(structure)
        return structure.memo[cls]

    def refuse_delays(self) -> None:
        for step in self.steps.values():
            if step.delay is not None:
                raise ModelError(
                    f"'{step}' is a delayed reaction, which js.ODE does not simulate. Use an exact "
                    "method, or pass the product through a chain of intermediates."
                )

    @functools.cached_property
    def needs_sign(self) -> bool:
        """Whether a rate may be undefined for an amount that is a hair below 0."""
        orders = (order for step in self.steps.values() for _, order in step.reactants)
        nodes = self.structure.nodes(self.formulas)
        return (
            self.opaque
            or any(type(order) is float and not order.is_integer() for order in orders)
            or any(smooth_at_zero(node) is not node for node in nodes)
        )

    @functools.cached_property
    def may_regrow(self) -> np.ndarray:
        """For each variable: see `regrowing`."""
        found = regrowing(self.structure, self.names)
        return np.array([name in found for name in self.names], bool)

    def variables(self, numbers: Numbers) -> Value:
        amounts = numbers.amounts[np.array(list(self._species), int)]
        values = numbers.values[np.array(list(self._params), int)]
        return array_module(amounts, values).concatenate([amounts, values])

    def placed(self, y: Value, numbers: Numbers) -> Numbers:
        """The numbers with the variables written in."""

        def written(vector: Value, entries: dict[int, int]) -> Value:
            if not entries:
                return vector
            own = y[min(entries.values()) : max(entries.values()) + 1]
            if len(entries) == len(vector):
                return own
            return jnp.asarray(vector).at[np.array(list(entries))].set(own)

        return Numbers(
            written(numbers.amounts, self._species),
            written(numbers.values, self._params),
            numbers.extras,
        )

    def scope(self, t: Value, y: Value, numbers: Numbers) -> Scope:
        amounts = _Overlay(numbers.amounts, self._species, y)
        values = _Overlay(numbers.values, self._params, y)
        return Scope(self.smoothed, amounts, values, numbers.extras, t)

    def plain_scope(self, numbers: Numbers, t: Value) -> Scope:
        return Scope(self.structure, *numbers, t)

    def _written(self, t: Value, y: Value, numbers: Numbers) -> Value:
        """The rates of all but the `bulk`, written out one by one."""
        scope = self.scope(t, y, numbers)
        terms: dict[str, list[Value]] = {name: [] for name in self.names}
        for index, step in self.steps.items():
            flux, moved = scope.flux(step, index), _moved(step)
            net: dict[str, Value] = dict.fromkeys(moved, 0.0)
            for sign, side in ((-1.0, step.reactants), (1.0, step.products), (1.0, step.bursts)):
                for name, count in side:
                    if name in net:
                        net[name] = net[name] + sign * scope.number(as_expression(count))
            for name, change in net.items():
                terms[name].append(change * flux)
        for name, rate in self.smoothed.derivatives:
            terms[name].append(scope.number(rate))
        sums = {
            self.places[name]: jnp.float64(functools.reduce(operator.add, parts))
            for name, parts in terms.items()
            if parts
        }
        if len(sums) == len(self.names):
            return jnp.array(list(sums.values()))
        return jnp.zeros(len(y)).at[np.array(list(sums), int)].set(jnp.array(list(sums.values())))

    def rates(self, t: Value, y: Value, numbers: Numbers) -> Value:
        rates = self._written(t, y, numbers)
        if self.bulk is None:
            return rates
        return rates + self.bulk.rates(self.scope(t, y, numbers), *self.placed(y, numbers))

    def written_jacobian(self, t: Value, y: Value, numbers: Numbers) -> Value:
        if self.steps or self.structure.derivatives or self.bulk is None:
            return jax.jacfwd(self._written, 1)(t, y, numbers)
        return jnp.zeros((len(y), len(y)))

    def jacobian(self, t: Value, y: Value, numbers: Numbers) -> Value:
        """df/dy"""
        matrix = self.written_jacobian(t, y, numbers)
        if self.bulk is None:
            return matrix
        slopes = self.bulk.slopes(self.scope(t, y, numbers), *self.placed(y, numbers))
        return matrix.at[self.bulk.entries].add(slopes)

    def written_entries(self) -> tuple[np.ndarray, ...]:
        """The rows and columns in `written_jacobian` that may not be 0."""
        read = self.structure.names_read
        links = [([name], read(rate)) for name, rate in self.structure.derivatives]
        for step in self.steps.values():
            known = step.law is not None or step.constant is not None
            sources = read(*step.expressions()) if known else set(self.names)
            taken = {name for name, _ in step.reactants if step.constant is not None}
            links.append((_moved(step), sources | taken))
        entries = {
            (self.places[row], self.places[column])
            for rows, columns in links
            for row in rows
            for column in columns
            if column in self.places
        }
        return tuple(np.array(sorted(entries), int).reshape(-1, 2).T)

    def scales(self, y: Value, peaks: Value) -> Value | None:
        """The size against which each variable counts as small. A model's units are not known."""
        return None

    def fault(self, t: Value, y: Value, peaks: Value, numbers: Numbers) -> Value | None:
        """A code for what is impossible about `y`, or -1. Amounts may be anything."""
        return None

    def event_queue(self, slots: int) -> EventQueue:
        return EventQueue(self.structure, slots)

    def after_events(
        self, queue: EventQueue, t: Value, y: Value, numbers: Numbers, memory: Memory
    ) -> AfterEvents:
        def scope(amounts: Value, values: Value, t: Value) -> Scope:
            return Scope(self.structure, amounts, values, numbers.extras, t)

        amounts, values, _ = self.placed(y, numbers)
        done = queue.settle(memory.events, amounts, values, t, scope, memory.tosses, toss=_toss)
        numbers = numbers._replace(amounts=done.amounts, values=done.values)
        memory = Memory(done.state, done.rng)
        y = self.variables(numbers)
        return AfterEvents(y, numbers, memory, done.status, done.event, done.assigned)

    def report(self, names: tuple[str, ...], t: Value, y: Value, numbers: Numbers) -> Value:
        """What is saved. Species and long sums of them are gathered, so thousands compile fast."""
        numbers, totals = self.placed(y, numbers), self.structure.totals
        index, scope = self.structure.species_index, self.plain_scope(numbers, t)
        counted = [name for name in names if name in index]
        others = [name for name in names if name not in index]
        amounts = jnp.asarray(numbers.amounts)

        def value(name: str) -> Value:
            if len(totals.get(name, ())) < 10:
                return scope[name]
            places = np.array([index[part] for part in totals[name]])
            return amounts[places] @ np.array(list(totals[name].values()))

        gathered = amounts[np.array([index[name] for name in counted], int)]
        found = jnp.concatenate([gathered, jnp.array([value(name) for name in others], float)])
        position = {name: place for place, name in enumerate((*counted, *others))}
        return found[np.array([position[name] for name in names], int)]


_equations = functools.lru_cache(maxsize=128)(Equations)
