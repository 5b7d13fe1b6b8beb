"""The rejection method (RSSA) with composition-rejection selection.

Each reaction has a ceiling, a power of two, that its propensity stays under while the counts stay
under their bounds. Trials come at the total of the ceilings and are accepted in proportion to the
true propensity, so a firing usually updates nothing but the counts.

A bound is raised as soon as a count passes it, but lowered only once the trials wasted on it have
cost as much as lowering it will. Laws other than plain mass action need not rise with the counts,
so their ceilings follow every change.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep import Buffer, Scalar, as_index, for_range, when
from jaxsim.lockstep.random import exponential_and_uniform
from jaxsim.methods.kinetics import Kinetics, is_valid, product_law
from jaxsim.methods.method import Exact, Proposal, Scratch
from jaxsim.methods.system import NUMBERS, Position, System, for_each_entry
from jaxsim.methods.tables import PRODUCT
from jaxsim.results.storage import storable

_GROUPS = 64  # one for each ceiling; the lowest also takes all smaller propensities
_NONE = _GROUPS  # the group of the reactions that cannot fire
_HEADROOM = 14  # groups above the largest ceiling, when they are laid out
_SLACK = 1.1
_UPDATES_PER_TRIAL = 3.0  # what a wasted trial costs, in updates of a ceiling

_BOUNDS, _WASTED = Buffer("bounds"), Buffer("wasted")
_GROUP, _PLACE = Buffer("group"), Buffer("group.place")
_MEMBERS, _SIZES, _BELOW = Buffer("members"), Buffer("members.count"), Buffer("below")


class _Groups(NamedTuple):
    floor: Scalar  # the float64 exponent field of the lowest group's ceiling
    lowest: Scalar  # the lowest group whose size has changed since the sums were made
    top: Scalar  # no group above it has members
    valid: Scalar
    stale: Scalar


def _exponent(value: Scalar) -> Scalar:
    """The exponent field of the power of two at or above a value."""
    return ((lax.bitcast_convert_type(value, np.int64) - 1) >> 52) + 1


def _ceiling(groups: _Groups, group: Scalar) -> Scalar:
    return lax.bitcast_convert_type((groups.floor + group) << 52, np.float64)


def _whole_part(value: Scalar) -> Scalar:
    """For 0 <= value < 2^52, without the checks of a general conversion."""
    return lax.bitcast_convert_type(jnp.floor(value) + 2.0**52, np.int64) & ((1 << 52) - 1)


def _bound_for(count: Scalar) -> Scalar:
    return jnp.floor(count * _SLACK)


def _regroup(system: System, j: Scalar, bound: Scalar, groups: _Groups) -> _Groups:
    """Moves a reaction to the group for a new bound on its propensity."""
    wanted = _exponent(bound) - groups.floor
    new = jnp.where(bound > 0, jnp.clip(wanted, 0, _GROUPS - 1), _NONE)
    old, room = as_index(_GROUP[j]), system.reaction_count

    def leave(_: None) -> None:
        size = _SIZES[old] - 1
        last, place = _MEMBERS[old * room + size], _PLACE[j]
        _MEMBERS[old * room + place], _PLACE[last], _SIZES[old] = last, place, size

    def join(_: None) -> None:
        size = _SIZES[new]
        _MEMBERS[new * room + size], _PLACE[j], _SIZES[new] = j, size, size + 1

    def move(groups: _Groups) -> _Groups:
        when(old != _NONE, leave, None)
        when(new != _NONE, join, None)
        _GROUP[j] = new
        # The sums above the old top have never been made.
        lowest = jnp.minimum(jnp.minimum(old, new), groups.top + 1)
        return groups._replace(
            lowest=jnp.minimum(groups.lowest, lowest),
            top=jnp.maximum(groups.top, new % _NONE),
        )

    return when(new != old, move, groups._replace(stale=groups.stale | (wanted >= _GROUPS)))


def _summed(groups: _Groups) -> _Groups:
    """Brings up to date, for each group, the total of the ceilings in those below it."""

    def add(group: Scalar, total: Scalar) -> Scalar:
        total = total + _SIZES[group] * _ceiling(groups, group)
        _BELOW[group + 1] = total
        return total

    total = for_range(groups.lowest, groups.top + 1, add, _BELOW[groups.lowest])
    # Once the catch-all group weighs much, most trials are wasted on it.
    stale = groups.stale | (2 * _BELOW[1] > total)
    return groups._replace(lowest=np.int64(_NONE), stale=stale)


@storable
@dataclasses.dataclass(frozen=True)
class Rejection(Exact):
    """Exact, for large networks: the cost of a firing hardly grows with their size.

    >>> run = js.simulate(js.models.sir(), 10.0, n=100, seed=0, method=js.Rejection())
    """

    def scratch(self, system: System) -> Scratch:
        count = system.reaction_count
        return {
            _BOUNDS.name: (system.entry_count, np.float64),
            _WASTED.name: (system.entry_count, np.float64),
            _GROUP.name: (count + 1, np.int8),
            _PLACE.name: (count + 1, np.int32),
            _MEMBERS.name: (_GROUPS * count + 1, np.int32),
            _SIZES.name: (_GROUPS, np.int64),
            _BELOW.name: (_GROUPS + 1, np.float64),
        }

    def vectors(self, system: System) -> int:
        return 0

    def blank(self, system: System) -> Any:
        return _Groups(np.int64(1), np.int64(_NONE), np.int64(0), np.True_, np.False_)

    def is_stale(self, position: Position) -> Scalar:
        return position.own.stale & position.own.valid

    def init(self, kinetics: Kinetics, position: Position) -> Position:
        system = kinetics.system

        def bound_entry(entry: Scalar, _: None) -> None:
            _BOUNDS[entry], _WASTED[entry] = _bound_for(NUMBERS[entry]), 0.0

        def bound(j: Scalar) -> Scalar:
            if not system.tables.kinds:
                return product_law(j, _BOUNDS)
            is_product = Buffer("law")[4 * j] == PRODUCT
            return lax.cond(
                is_product, lambda: product_law(j, _BOUNDS), lambda: kinetics.propensity(j)
            )

        def survey(j: Scalar, carry: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            _GROUP[j], own = _NONE, bound(j)
            return jnp.where(own > carry[0], own, carry[0]), carry[1] & is_valid(own)

        for_range(0, system.entry_count, bound_entry)
        for_range(0, _GROUPS, lambda group, _: _SIZES.write(group, [0]))
        start = np.float64(0), np.True_
        largest, valid = for_range(0, system.reaction_count, survey, start)
        floor = _exponent(jnp.where(largest > 0, largest, 1.0)) + _HEADROOM - _GROUPS
        groups = _Groups(
            jnp.clip(floor, 1, 2000 - _GROUPS), np.int64(0), np.int64(0), valid, np.False_
        )
        groups = for_range(
            0, system.reaction_count, lambda j, own: _regroup(system, j, bound(j), own), groups
        )
        _BELOW[0] = 0.0
        groups = groups._replace(valid=groups.valid & ~groups.stale)
        return position._replace(own=_summed(groups)._replace(stale=np.False_))

    def propose(self, kinetics: Kinetics, position: Position) -> Proposal:
        groups: _Groups = position.own
        stream, wait, u = exponential_and_uniform(position.stream)
        total = _BELOW[groups.top + 1]
        target = u * total
        group: Scalar = np.int64(0)
        for stride in (32, 16, 8, 4, 2, 1):
            probe = jnp.minimum(group + stride, groups.top)
            group = jnp.where(target >= _BELOW[probe], probe, group)
        # What is left of the one draw picks the member, and then decides on it.
        ceiling, rest = _ceiling(groups, group), target - _BELOW[group]
        inverse = lax.bitcast_convert_type((2046 - groups.floor - group) << 52, np.float64)
        place = jnp.maximum(jnp.minimum(_whole_part(rest * inverse), _SIZES[group] - 1), 0)
        j = jnp.where(
            total > 0, as_index(_MEMBERS[group * kinetics.system.reaction_count + place]), 0
        )
        propensity = kinetics.propensity(j)
        accepted = rest - place * ceiling < propensity
        time = jnp.where(groups.valid, position.now + wait / total, np.nan)
        return Proposal(time, stream, j, accepted, note=propensity < 0.4 * ceiling)

    def commit(self, kinetics: Kinetics, position: Position, proposal: Proposal) -> Position:
        system, j = kinetics.system, proposal.reaction

        def checked(reader: Scalar, bound: Scalar, groups: _Groups) -> _Groups:
            return _regroup(
                system, reader, bound, groups._replace(valid=groups.valid & is_valid(bound))
            )

        def rebound(species: Scalar, groups: _Groups) -> _Groups:
            _BOUNDS[species], _WASTED[species] = _bound_for(NUMBERS[species]), 0.0
            return for_each_entry(
                "readers",
                2 * species,
                lambda k, _, own: checked(k, product_law(k, _BOUNDS), own),
                groups,
            )

        def changed(species: Scalar, _: Scalar, groups: _Groups) -> _Groups:
            groups = when(
                NUMBERS[species] > _BOUNDS[species], lambda own: rebound(species, own), groups
            )
            if not system.tables.kinds:
                return groups
            return for_each_entry(
                "readers",
                2 * species + 1,
                lambda k, _, own: checked(k, kinetics.propensity(k), own),
                groups,
            )

        def blame(species: Scalar, groups: _Groups) -> _Groups:
            def charge(groups: _Groups) -> _Groups:
                _WASTED[species] = wasted = _WASTED[species] + _UPDATES_PER_TRIAL
                first, end = Buffer("readers.start").read(2 * species, 2)
                return when(wasted >= end - first, lambda own: rebound(species, own), groups)

            return when(_BOUNDS[species] > _SLACK * _bound_for(NUMBERS[species]), charge, groups)

        def rejected(groups: _Groups) -> _Groups:
            return for_range(
                2, 4, lambda k, own: blame(as_index(Buffer("law")[4 * j + k]), own), groups
            )

        def update(groups: _Groups) -> _Groups:
            groups = when(exceeded, lambda own: for_each_entry("changes", j, changed, own), groups)
            groups = when(is_loose & (Buffer("law")[4 * j] == PRODUCT), rejected, groups)
            return when(groups.lowest < _NONE, _summed, groups)

        exceeded, is_loose = proposal.accepted, proposal.note & ~proposal.accepted
        if (width := system.tables.width) and not system.tables.kinds:
            entries = Buffer("padded").read(width * j, width)
            exceeded = functools.reduce(operator.or_, (NUMBERS[i] > _BOUNDS[i] for i in entries))
        return position._replace(own=when(exceeded | is_loose, update, position.own))
