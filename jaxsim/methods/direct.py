"""Gillespie's direct method."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxsim.lockstep import Buffer, Scalar, for_range
from jaxsim.lockstep.random import BegunWait, begin_wait, exponential_and_uniform
from jaxsim.methods.firing import Chosen, change_tables, index_of
from jaxsim.methods.kinetics import Kinetics, is_valid
from jaxsim.methods.method import Exact, Proposal, Scratch
from jaxsim.methods.system import Position, System, for_each_affected
from jaxsim.network.expression import Call, Expression
from jaxsim.network.structure import Structure
from jaxsim.results.storage import storable

MOST_UNROLLED = 400  # species, parameters or reactions
_MOST_FLAT = 40  # reactions that are searched one by one
_COSTLY = frozenset({"pow", "hill", "repress", "exp", "log", "tanh"})
_TREE = Buffer("sums")  # node i is the sum of nodes 2i and 2i + 1; the leaves are the propensities


def _levels(system: System) -> int:
    return max(system.reaction_count - 1, 1).bit_length()


def _leaf(kinetics: Kinetics, j: Scalar) -> Scalar:
    propensity = kinetics.propensity(j)
    return jnp.where(is_valid(propensity), propensity, np.nan)


def _add_children(node: Scalar) -> None:
    left, right = _TREE.read(2 * node, 2)
    _TREE[node] = left + right


@functools.lru_cache(maxsize=64)
def unrolled_cost(structure: Structure) -> int:
    """What working out every propensity costs, in mass-action reactions."""
    formulas = (step.constant or step.law for step in structure.reactions)
    laws = [
        formula for formula in formulas if formula is not None and structure.reads_counts(formula)
    ]
    calls = [node.function for node in structure.nodes(laws) if isinstance(node, Call)]
    return len(structure.reactions) + len(laws) + 5 * sum(name in _COSTLY for name in calls)


def _groups(system: System) -> list[range]:
    """The reactions of an unrolled system: in one group, or if many in about its square root."""
    count = system.reaction_count
    size = count if count <= _MOST_FLAT else math.isqrt(count) + 1
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def _search_flat(sums: list[Scalar], u: Scalar) -> tuple[Chosen, Scalar]:
    """The reaction that `u` picks among running sums, and their total."""
    target = u * sums[-1]
    return Chosen(tuple(target >= partial for partial in sums[:-1])), sums[-1]


def _search_groups(sums: list[list[Scalar]], u: Scalar) -> tuple[Chosen, Scalar]:
    """Picks a group, then a reaction in it. The groups' sums do not wait for each other."""
    size, ends = len(sums[0]), list(itertools.accumulate(own[-1] for own in sums))
    group, total = _search_flat(ends, u)
    start = group.pick([np.float64(0), *ends[:-1]])
    # Added as they were for `ends`, so that rounding never picks a reaction that cannot fire.
    columns = [[own[min(place, len(own) - 1)] for own in sums] for place in range(size - 1)]
    member = Chosen(tuple(u * total >= start + group.pick(column) for column in columns))
    count = sum(map(len, sums))
    number = group.pick(list(np.arange(0, count, size))) + index_of(member)
    number = jnp.minimum(number, count - 1)  # when nothing can fire
    return Chosen(tuple(number > j for j in range(count - 1)), number), total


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

    def tables(self, system: System, watched: Sequence[Expression]) -> dict[str, np.ndarray]:
        return {} if system.tabled or len(_groups(system)) == 1 else change_tables(system)

    def vectors(self, system: System) -> int:
        if system.tabled or system.reaction_count > _MOST_FLAT:
            return 0 if system.tabled else 1
        return 4 if unrolled_cost(system.structure) <= _MOST_FLAT else 2

    def keeps_proposals(self, system: System) -> bool:
        return True

    def blank(self, system: System) -> BegunWait:
        return BegunWait(np.float32(0), np.float32(0))

    def init(self, kinetics: Kinetics, position: Position) -> Position:
        if kinetics.system.tabled:
            leaves, count = 1 << _levels(kinetics.system), kinetics.system.reaction_count
            for_range(0, count, lambda j, _: _TREE.write(leaves + j, [_leaf(kinetics, j)]))
            for_range(count, leaves, lambda j, _: _TREE.write(leaves + j, [0.0]))
            for_range(1, leaves, lambda k, _: _add_children(leaves - k))
        return position._replace(own=begin_wait(position.stream))

    def propose(self, kinetics: Kinetics, position: Position) -> Proposal:
        stream, wait, u = exponential_and_uniform(position.stream, position.own)
        if kinetics.system.tabled:
            total, levels = _TREE[1], _levels(kinetics.system)
            node, rest = np.int64(1), u * total
            for _ in range(levels):
                left, right = _TREE.read(2 * node, 2)
                onward = (rest >= left) & (right > 0)
                node, rest = 2 * node + onward, jnp.where(onward, rest - left, rest)
            return Proposal(position.now + wait / jnp.abs(total), stream, node - (1 << levels))
        propensities = kinetics.propensities(position.counts)
        sums = [
            kinetics.running_sums(position.counts, group, propensities)
            for group in _groups(kinetics.system)
        ]
        chosen, total = _search_flat(sums[0], u) if len(sums) == 1 else _search_groups(sums, u)
        arrival = position.now + wait / total
        return Proposal(kinetics.unless_invalid(propensities, arrival), stream, chosen)

    def commit(self, kinetics: Kinetics, position: Position, proposal: Proposal) -> Position:
        position = position._replace(own=begin_wait(position.stream))
        if not kinetics.system.tabled:
            return position
        levels = _levels(kinetics.system)

        def update(j: Scalar, _: None) -> None:
            _TREE[(1 << levels) + j] = _leaf(kinetics, j)
            for_range(1, levels + 1, lambda up, _: _add_children(((1 << levels) + j) >> up))

        for_each_affected(proposal.reaction, update, None)
        return position
