"""Gillespie's direct method."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import Buffer, Scalar, for_range
from jaxsim.lockstep.random import exponential_and_uniform
from jaxsim.methods.firing import Chosen
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Exact, Proposal, Scratch
from jaxsim.methods.system import Position, System, for_each_affected
from jaxsim.network.structure import Structure
from jaxsim.results.storage import storable

MOST_UNROLLED = 400  # species, parameters or reactions
_TREE = Buffer("sums")  # node i is the sum of nodes 2i and 2i + 1; the leaves are the propensities


def _levels(system: System) -> int:
    return max(system.reaction_count - 1, 1).bit_length()


def _leaf(kinetics: Kinetics, j: Scalar) -> Scalar:
    propensity = kinetics.propensity(j)
    return jnp.where(is_valid(propensity), propensity, np.nan)


def _add_children(node: Scalar) -> None:
    left, right = _TREE.read(2 * node, 2)
    _TREE[node] = left + right


@storable
@dataclasses.dataclass(frozen=True)
class Direct(Exact):
    """Exact. Draws the wait from the total propensity, then the reaction from its share of it.

    A small network is unrolled into registers. A large one keeps its propensities in a tree.

    >>> run = js.simulate(js.models.sir(), 10.0, n=100, seed=0, method=js.Direct())
    """

    def is_tabled(self, structure: Structure) -> bool:
        sizes = len(structure.reactions), len(structure.species), len(structure.params)
        return not structure.reactions or max(sizes) > MOST_UNROLLED

    def scratch(self, system: System) -> Scratch:
        return {_TREE.name: (2 << _levels(system), np.float64)} if system.tabled else {}

    def vectors(self, system: System) -> int:
        return 0 if system.tabled else 4 if system.reaction_count <= 12 else 2

    def keeps_proposals(self, system: System) -> bool:
        return True

    def init(self, kinetics: Kinetics, position: Position) -> Position:
        if kinetics.system.tabled:
            leaves, count = 1 << _levels(kinetics.system), kinetics.system.reaction_count
            for_range(0, count, lambda j, _: _TREE.write(leaves + j, [_leaf(kinetics, j)]))
            for_range(count, leaves, lambda j, _: _TREE.write(leaves + j, [0.0]))
            for_range(1, leaves, lambda k, _: _add_children(leaves - k))
        return position

    def propose(self, kinetics: Kinetics, position: Position) -> Proposal:
        stream, wait, u = exponential_and_uniform(position.stream)
        if kinetics.system.tabled:
            total, levels = _TREE[1], _levels(kinetics.system)
            node, rest = np.int64(1), u * total
            for _ in range(levels):
                left, right = _TREE.read(2 * node, 2)
                onward = (rest >= left) & (right > 0)
                node, rest = 2 * node + onward, jnp.where(onward, rest - left, rest)
            return Proposal(position.now + wait / jnp.abs(total), stream, node - (1 << levels))
        propensities = kinetics.propensities(position.counts)
        *partial_sums, total = itertools.accumulate(propensities)
        target = u * total
        chosen = Chosen(tuple(target >= partial for partial in partial_sums))
        arrival = position.now + wait / jnp.abs(total)  # the total can be -0.0: k * 0 * (0 - 1)
        return Proposal(kinetics.unless_invalid(propensities, arrival), stream, chosen)

    def commit(self, kinetics: Kinetics, position: Position, proposal: Proposal) -> Position:
        if not kinetics.system.tabled:
            return position
        levels = _levels(kinetics.system)

        def update(j: Scalar, _: None) -> None:
            _TREE[(1 << levels) + j] = _leaf(kinetics, j)
            for_range(1, levels + 1, lambda up, _: _add_children(((1 << levels) + j) >> up))

        for_each_affected(proposal.reaction, update, None)
        return position
