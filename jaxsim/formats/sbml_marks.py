"""Annotations by which an exported network reads back with its own names and mass action.

SBML has one law a reaction, so the file holds the deterministic `k*A^2`. The mark says that the
law is mass action, whose propensity is `k*A*(A - 1)`.
"""

import dataclasses
from typing import Any

from jaxsim.network.expression import (
    ONE,
    Call,
    Expression,
    Number,
    Symbol,
    call,
    negative,
    product,
    quotient,
    substitute,
    total,
)
from jaxsim.network.network import Network
from jaxsim.network.reaction import Side, Step, as_expression

NAMESPACE = "urn:jaxsim:network"


def is_ours(element: Any) -> bool:
    return NAMESPACE in element.getAnnotationString()


def mass_action_factors(reactants: Side) -> tuple[Expression, ...]:
    return tuple(
        Symbol(name) if order == 1 else call("pow", Symbol(name), as_expression(order))
        for name, order in reactants
    )


def _as_mass_action(step: Step, scale: float) -> Step:
    """Left as it is if the law no longer has the form, as after editing."""
    in_units = {name: quotient(Symbol(name), Number(scale)) for name, _ in step.reactants}
    factors = tuple(substitute(own, in_units) for own in mass_action_factors(step.reactants))
    if not factors:
        return step._replace(constant=step.law, law=None)
    law = step.law.arguments[-1] if scale != 1 and isinstance(step.law, Call) else step.law
    match law:
        case Call("mul", parts) if parts[-len(factors) :] == factors and len(parts) > len(factors):
            rest, order = parts[: -len(factors)], total(as_expression(n) for _, n in step.reactants)
            constant = call("mul", *rest) if rest[1:] else rest[0]
            if scale != 1:
                constant = product(
                    constant, call("pow", Number(scale), total([ONE, negative(order)]))
                )
            return step._replace(constant=constant, law=None)
    return step


def restore(network: Network, model: Any, scale: float) -> Network:
    """The network as it was before it was exported, if it was, with `scale` times the amounts."""
    if not is_ours(model):
        return network
    marked = {reaction.getId() for reaction in model.getListOfReactions() if is_ours(reaction)}
    elements = (*model.getListOfSpecies(), *model.getListOfParameters())
    originals = {each.getId(): each.getName() for each in elements if is_ours(each)}
    symbols = {name: Symbol(original) for name, original in originals.items()}

    def formula(tree: Expression) -> Expression:
        return substitute(tree, symbols)

    def keys(pairs: tuple) -> tuple:
        return tuple((originals.get(name, name), value) for name, value in pairs)

    def definitions(pairs: tuple) -> tuple:
        return keys(tuple((name, formula(tree)) for name, tree in pairs))

    old = network.structure
    steps = [
        _as_mass_action(step, scale) if step.name in marked else step for step in old.reactions
    ]
    structure = dataclasses.replace(
        old,
        species=tuple(originals.get(name, name) for name in old.species),
        params=tuple(originals.get(name, name) for name in old.params),
        reactions=tuple(
            step._replace(reactants=keys(step.reactants), products=keys(step.products)).map(formula)
            for step in steps
        ),
        observables=definitions(old.observables),
        events=tuple(event.map(formula, originals) for event in old.events),
        derivatives=definitions(old.derivatives),
        unlisted=definitions(old.unlisted),
        nominal=keys(old.nominal),
    )
    static = structure, definitions(network.assigned), ()
    return Network.tree_unflatten(static, (network.values, network.amounts, ()))
