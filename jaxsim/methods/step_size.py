"""How far a leap can go before the propensities change too much."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import Buffer, Scalar, for_range, when
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.leaping import CARE, LEAPS, PLENTIFUL, RATES
from jaxsim.methods.method import Scratch
from jaxsim.methods.system import NUMBERS, Position, System, for_each_entry
from jaxsim.network.expression import Call
from jaxsim.network.structure import Structure
from jaxsim.network.switches import JUMPING

_CORNERED = JUMPING | {"min", "max", "abs", "where"}
_RESPONSE = Buffer("response")  # of each propensity to a relative change in all that leaps
_STEEPNESS = Buffer("steepness")  # the largest relative response to each species
_SUMS = Buffer("tendencies")  # for each species: its drift, its diffusion, and how fast it relaxes


def step_size_scratch(system: System) -> Scratch:
    return {
        _RESPONSE.name: (system.reaction_count + 1, np.float64),
        _STEEPNESS.name: (system.species_count + 1, np.float64),
        _SUMS.name: (3 * system.species_count + 1, np.float64),
    }


def _has_corners(structure: Structure) -> bool:
    """Whether a law may be flat on one side of a count and steep on the other."""
    nodes = structure.nodes(law for step in structure.reactions for law in step.expressions())
    return structure.has_python or any(
        isinstance(node, Call) and node.function in _CORNERED and structure.reads_counts(node)
        for node in nodes
    )


def longest_leap(
    kinetics: Kinetics, position: Position, epsilon: float, least_change: float, noisy: bool
) -> Scalar:
    """Cao, Gillespie and Petzold's rule, with a limit by the fastest relaxation as well.

    Their rule keeps each count within a fraction `epsilon`, or `least_change` molecules. Near a
    steady state it allows leaps longer than the relaxation time, which inflate the variance.
    """
    system, has_corners = kinetics.system, _has_corners(kinetics.system.structure)
    # At epsilon = 0.03, this share of a relaxation time puts a stationary variance 1.2% high.
    share = min(0.4 * math.sqrt(epsilon / 0.03), 1.0)

    def probe(species: Scalar, _: None) -> None:
        def by_order(j: Scalar, order: Scalar, steepest: Scalar) -> Scalar:
            _RESPONSE.add(j, [order * RATES[j]])
            return jnp.maximum(steepest, order)

        def by_trying(j: Scalar, _: Scalar, steepest: Scalar) -> Scalar:
            count = NUMBERS[species]

            def tried(side: Scalar, most: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
                NUMBERS[species] = count * jnp.where(side == 0, 1 + epsilon, 1 - epsilon)
                rate = kinetics.propensity(j, position.now)
                response = jnp.where(jnp.isfinite(rate), jnp.abs(rate - RATES[j]) / epsilon, 0.0)
                relative = response / jnp.maximum(rate, RATES[j])
                return jnp.maximum(response, most[0]), jnp.where(
                    relative > most[1], relative, most[1]
                )

            first = np.float64(0), steepest
            response, steepest = for_range(0, 2, tried, first) if has_corners else tried(0, first)
            NUMBERS[species] = count
            _RESPONSE.add(j, [response])
            return steepest

        def if_plentiful(_: None) -> None:
            steepest = for_each_entry("readers", 2 * species, by_order, CARE[species])
            if system.tables.kinds:
                steepest = for_each_entry("readers", 2 * species + 1, by_trying, steepest)
            _STEEPNESS[species] = steepest

        _SUMS.write(3 * species, [0.0] * 3)
        when(PLENTIFUL[species] != 0, if_plentiful, None)

    def add_reaction(j: Scalar, _: None) -> None:
        rate, response = RATES[j] * LEAPS[j], _RESPONSE[j] * LEAPS[j]

        def add(species: Scalar, by: Scalar, _: None) -> None:
            _SUMS.add(3 * species, [by * rate, by * by * rate, jnp.abs(by) * response])

        for_each_entry("changes", j, add)

    def limit(species: Scalar, longest: Scalar) -> Scalar:
        drift, diffusion, relaxation = _SUMS.read(3 * species, 3)
        size = jnp.maximum(NUMBERS[species], least_change / epsilon)
        allowed = jnp.maximum(epsilon * size / _STEEPNESS[species], least_change)
        limits: list[Any] = [allowed / jnp.abs(drift), share * size / relaxation]
        limits += [4 * allowed * allowed / diffusion] if noisy else []
        matters = (PLENTIFUL[species] != 0) & (CARE[species] > 0)
        for own in limits:
            longest = jnp.where(matters & (own < longest), own, longest)
        return longest

    for_range(0, system.reaction_count, lambda j, _: _RESPONSE.write(j, [0.0]))
    for_range(0, system.species_count, probe)
    for_range(0, system.reaction_count, add_reaction)
    return for_range(0, system.species_count, limit, np.float64(np.inf))
