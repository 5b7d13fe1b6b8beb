"""Where the probability is at first."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxsim.errors import ModelError
from jaxsim.master.links import no_gradient
from jaxsim.network import Network
from jaxsim.network.arguments import check_inputs
from jaxsim.network.expression import show_number
from jaxsim.network.functions import Value, array_module
from jaxsim.network.holding import held_at
from jaxsim.network.inputs import is_traced
from jaxsim.network.overrides import named
from jaxsim.results.distribution import Distribution


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Stationary:
    """As `initial=`: the model's own stationary law, with `params` in place of its values.

    It is worked out, and differentiated, at the parameters of the call. Rates that depend on time
    are held at their values at `t0`. Events at set times have not happened yet, and are left out.
    `initial` overrides the counts that fix conserved totals.
    Under jit, vmap or grad it needs `bounds`, unless the solver has its own.

    >>> start = js.Stationary(params={"k": 4.0})
    >>> round(float(js.master.solve(js.models.birth_death(), 1.0, initial=start).mean("X")[0]), 6)
    4.0
    """

    params: Mapping[str, Any] | None = None
    initial: Mapping[str, Any] | None = None
    bounds: Mapping[str, Any] | None = None

    def model(self, network: Network, t0: Value = 0.0) -> Network:
        """The network whose stationary law this is, for a run that starts at `t0`."""
        once = all(event.every is None for event in network.events)
        events = [event for event in network.events if not once or _reads_counts(network, event)]
        network = network.replace(self.params, self.initial, events if network.events else None)
        check_inputs(network, t0)
        return held_at(network, t0)

    def tree_flatten(self) -> tuple[Any, Any]:
        bounds = [
            (name, tuple(np.ravel(ends).tolist()))
            for name, ends in named(self.bounds, "bounds").items()
        ]
        return (self.params, self.initial), tuple(bounds)

    @classmethod
    def tree_unflatten(cls, bounds: Any, leaves: Any) -> Self:
        return cls(leaves[0], leaves[1], dict(bounds) or None)


def with_counts_behind(network: Network, law: Any) -> Network:
    """So that a parameter such as N = S + I reads the counts that a law of the start came from."""
    structure = network.structure
    formulas = (formula for name, formula in network.assigned if name in structure.param_index)
    read = structure.names_read(*formulas) & structure.species_index.keys()
    if not read or not isinstance(law, Stationary | Distribution):
        return network
    counts = law.network.initial if isinstance(law, Distribution) else named(law.initial, "initial")
    return network.replace(initial={name: counts[name] for name in sorted(read & counts.keys())})


def _reads_counts(network: Network, event: Any) -> bool:
    leaves = network.structure.leaves(event.when) if event.when else ()
    return any(getattr(leaf, "name", None) in network.species for leaf in leaves)


class Start(NamedTuple):
    counts: Value  # (species, states)
    weights: Value
    error: Value  # that it came with


@jax.custom_jvp
def unseen(values: Value, where: Value = True) -> Value:
    """0, with a NaN derivative: added to a result, it keeps a gradient from passing for 0."""
    return jnp.float64(0)


@unseen.defjvp
def _unseen_slope(primals: tuple, tangents: tuple) -> tuple:
    return unseen(*primals), (jnp.where(primals[1], np.nan, 0.0) * tangents[0]).sum()


@jax.custom_jvp
def _held(amounts: Value, values: Value) -> Value:
    return amounts


@functools.partial(_held.defjvp, symbolic_zeros=True)
def _held_slope(primals: tuple, tangents: tuple) -> tuple:
    if isinstance(tangents[1], SymbolicZero):
        raise ModelError(
            "The master equation has no gradient with respect to an initial count, which is a "
            "whole number. Start from a Distribution and differentiate its probabilities, or use "
            "js.ODE()."
        )
    is_still = isinstance(tangents[0], SymbolicZero)
    return primals[0], jnp.zeros_like(primals[0]) if is_still else tangents[0]


def at_counts(network: Network, unit: float) -> Start:
    """All at the network's initial counts. A gradient of the whole network is NaN in those."""
    amounts = network.amounts
    if is_traced(amounts):
        amounts = _held(amounts, network.values)
        counts = jax.lax.stop_gradient(amounts) / unit
        possible = (is_count(counts)).all()
        weight = jnp.where(possible, 1 + unseen(amounts), np.nan)
        return Start(counts.round()[:, None], weight[None], np.float64(0))
    amounts = np.asarray(amounts)
    counts = amounts / unit if unit == 1 else np.round(amounts / unit)
    for species in np.flatnonzero(~is_count(counts)):
        raise not_a_count(network.species[species], amounts[species])
    return Start(counts.round()[:, None] + 0.0, np.ones(1), np.float64(0))


def not_a_count(species: str, amount: float) -> ModelError:
    remedy = (
        " Round it, or all of a file's with js.load(path, rounded=True). Amounts that are not "
        "molecules first need js.load(path, volume=) or molecules_per_unit=. Any amount will do "
        "for method=js.ODE()."
    )
    return ModelError(
        f"The initial count of {species!r} is {show_number(amount)}, but a count is a whole number "
        f"from 0 to 2^53.{remedy if amount > 0 else ''}"
    )


def is_count(counts: Value) -> Value:
    with np.errstate(invalid="ignore"):
        slack = 1e-9 * array_module(counts).clip(counts, 1, 1e5)
        return (abs(counts - counts.round()) <= slack) & (counts > -0.5) & (counts <= 2.0**53)


def spread(states: Value, weights: Value, error: Value, unit: float) -> Start:
    """From one row of a Distribution, less a far tail that would only widen the state space."""
    counts = (states.T / unit).round() if unit != 1 else states.T
    if is_traced(states, weights):
        return Start(no_gradient(counts), weights, error)
    counts, weights = np.asarray(counts, float), np.asarray(weights)
    if not is_count(counts[:, weights > 0]).all():
        raise ModelError(
            "initial= is a density over fractional amounts, and this solver counts molecules."
        )
    kept = weights > 1e-15 / len(weights)
    return Start(counts[:, kept], weights[kept], error + weights[~kept].sum())
