"""The score of an exact path: the derivative of its log-likelihood, summed as the chain runs.

Each firing adds the derivative of the log of its propensity, and each wait takes away that of
the total propensity's integral. The hot loop keeps as few sums as it can, and the chain rule
turns them into one for each parameter only at a stop or a save.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import State
from jaxsim.inference.gradients.derivatives import pullback
from jaxsim.inference.gradients.tracker import BLIND, Move, Tracker, Vector, burst_weight, exposure
from jaxsim.lockstep import Chain, Scalar, when
from jaxsim.lockstep.elementary import multiply_add
from jaxsim.lockstep.random import Stream, scrambled, uniform
from jaxsim.methods.firing import Chosen
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.system import Position, Setting
from jaxsim.network.intervals import reads

_GOLDEN = (math.sqrt(5) - 1) / 2


class _Plan(NamedTuple):
    """The parts of a model that the parameters reach."""

    tallied: list[list[int]]  # mass action whose constant holds until the next stop, by constant
    steady: list[int]  # other reactions that do not read the time
    varying: list[int]
    bursts: list[tuple[int, str, Any]]  # reaction, species and mean
    leaves: list[int]  # of the setting, that the last three read


class _Sums(NamedTuple):
    """Since the last stop."""

    tallies: tuple[Scalar, ...]  # firings, less their expected number
    leaves: tuple[Any, ...]  # the score in those leaves of the setting


class _Tracked(NamedTuple):
    total: Vector  # up to the last stop
    sums: _Sums
    # Where in a wait time-dependent rates are sampled. It is uniform and independent of the path,
    # so one sample is an unbiased integral. Thinning's own candidates would not be.
    fraction: Scalar  # or None
    held: Any  # a tabled chain's counts and setting, which a step or a stop overwrites


class _Firing:
    """Which reaction has fired, if any, in floats: vector lanes handle those faster than masks."""

    def __init__(self, reaction: Chosen | Scalar, go: Scalar, count: int) -> None:
        if not isinstance(reaction, Chosen):
            reaction = Chosen(tuple(reaction > j for j in range(count - 1)))
        any_fired = jnp.where(go, 1.0, 0.0)
        later = (jnp.where(mask, any_fired, 0.0) for mask in reaction.masks)
        self.reached: list[Scalar] = [any_fired, *later, 0.0]  # 1 if that or a later one has fired

    def of(self, reactions: list[int]) -> Scalar:
        """1 if it is one of these, else 0."""
        firsts = [j for j in reactions if j - 1 not in reactions]
        lasts = [j for j in reactions if j + 1 not in reactions]
        runs = (self.reached[a] - self.reached[b + 1] for a, b in zip(firsts, lasts, strict=True))
        return functools.reduce(operator.add, runs)

    def rate(self, rates: dict[int, Scalar]) -> Scalar:
        """Its own if it is among these, and in any case not 0."""
        fired = (self.of([j]) * rate for j, rate in rates.items())
        total = functools.reduce(operator.add, fired)
        return jnp.where(total > 0, total, 1.0)


@dataclasses.dataclass(frozen=True)
class Score(Tracker):
    @functools.cached_property
    def _plan(self) -> _Plan:
        view, blank = self.view, self.blank_setting()
        zero, steps = np.float64(0), view.structure.reactions
        counts = (zero,) * view.species_count
        courses = {parameter.name: np.arange(parameter.size) * 1.0 for parameter in self.parameters}
        nudged = reads(lambda by, at: self.nudged(at, courses, by), self.no_nudges(), blank)
        moving = {leaf for leaf, parameters in enumerate(nudged) if parameters}
        bursts = [(j, *burst) for j in view.bursting for burst in steps[j].bursts]

        def everything(setting: Setting, counts: Any, t: Scalar) -> list[Scalar]:
            rates = self._rates(range(len(steps)), counts, t, setting)
            return rates + self._means(bursts, counts, t, setting)

        read = [leaves & moving for leaves in reads(everything, blank, counts, zero)]
        reached = {j for j in range(len(steps)) if read[j]}
        tallied = reached & set(
            jax.eval_shape(lambda s: Kinetics(view, s).fixed_constants(), blank)
        )
        groups: dict[Any, list[int]] = {}
        for j in sorted(tallied):
            groups.setdefault(steps[j].constant, []).append(j)
        return _Plan(
            list(groups.values()),
            sorted(reached - tallied - view.varying),
            sorted(reached & view.varying),
            [burst for burst, leaves in zip(bursts, read[len(steps) :], strict=True) if leaves],
            sorted(set().union(*(leaves for j, leaves in enumerate(read) if j not in tallied))),
        )

    def _rates(self, reactions: Any, counts: Any, t: Scalar, setting: Setting) -> list[Scalar]:
        rates = self.kinetics(setting, t).propensities(counts, t) if reactions else []
        return [rates[j] for j in reactions]

    def _means(self, bursts: Any, counts: Any, t: Scalar, setting: Setting) -> list[Scalar]:
        scope = self.scope(counts, setting, t)
        return [jnp.asarray(scope.number(mean), float) for _, _, mean in bursts]

    def _leaves(self, setting: Setting) -> tuple[Any, ...]:
        leaves = jax.tree.leaves(setting)
        return tuple(leaves[place] for place in self._plan.leaves)

    def start(self) -> _Tracked:
        zero, blank = np.float64(0), self.blank_setting()
        sums = _Sums((zero,) * len(self._plan.tallied), self._leaves(blank))
        held = ((zero,) * self.view.species_count, blank) if self.system.tabled else None
        return _Tracked(np.zeros(self.width), sums, zero if self._plan.varying else None, held)

    def _standing(self, tracked: _Tracked, position: Position, setting: Setting) -> Any:
        """The counts and setting in which the chain has been waiting, and since when."""
        counts, setting = tracked.held or (position.counts, self.setting_of(setting))
        # A chain that goes on from an earlier run keeps the time of its last firing there.
        return counts, setting, jnp.where(position.now < setting.since, setting.since, position.now)

    def _added(
        self,
        sums: _Sums,
        setting: Setting,
        function: Callable[[Setting], list[Scalar]],
        weigh: Callable[[list[Scalar]], list[Scalar]],
    ) -> _Sums:
        """With the derivatives of some values, each times a weight that may depend on them."""
        leaves, shape = jax.tree.flatten(setting)

        def of_leaves(own: Sequence[Any]) -> list[Scalar]:
            replaced = dict(zip(self._plan.leaves, own, strict=True))
            return function(
                jax.tree.unflatten(shape, [replaced.get(*pair) for pair in enumerate(leaves)])
            )

        values, back = pullback(of_leaves, self._leaves(setting), hot=True)
        return sums._replace(leaves=jax.tree.map(jnp.add, sums.leaves, back(weigh(values))))

    def _waited(
        self, tracked: _Tracked, standing: Any, until: Scalar, firing: _Firing | None
    ) -> _Sums:
        """The sums after a wait, which ends in a firing or, given None, in nothing."""
        plan, (counts, setting, since) = self._plan, standing
        less = jnp.where(since < until, since - until, 0.0)  # the wait, negated
        every = self._rates(range(self.view.reaction_count), counts, until, setting)
        tallies = []
        for group, tally in zip(plan.tallied, tracked.sums.tallies, strict=True):
            rate = functools.reduce(operator.add, [every[j] for j in group])
            tallies.append(multiply_add(rate, less, tally + firing.of(group) if firing else tally))
        sums = tracked.sums._replace(tallies=tuple(tallies))
        at_end = plan.steady + (plan.varying if firing else [])

        def weigh(rates: list[Scalar]) -> list[Scalar]:
            pairs = zip(at_end, rates, strict=True)
            weights = [exposure(a, less) if j in plan.steady else np.float64(0) for j, a in pairs]
            if not firing:
                return weights
            inverse = 1 / firing.rate(dict(zip(at_end, rates, strict=True)))
            pairs = zip(at_end, weights, strict=True)
            return [multiply_add(firing.of([j]), inverse, weight) for j, weight in pairs]

        if at_end:
            final = functools.partial(self._rates, at_end, counts, until)
            sums = self._added(sums, setting, final, weigh)
        if plan.varying:
            t = since - tracked.fraction * less
            sampled = functools.partial(self._rates, plan.varying, counts, t)
            sums = self._added(sums, setting, sampled, lambda own: [exposure(a, less) for a in own])
        return sums

    def stepped(self, chain: Chain, tracked: _Tracked, move: Move) -> _Tracked:
        firing = _Firing(move.reaction, move.fired, self.view.reaction_count)
        structure, bursts = self.view.structure, self._plan.bursts
        old, setting, _ = standing = self._standing(tracked, move.before, move.setting)
        new, now = self.counts_of(move.after), move.after.now

        def weigh(means: list[Scalar]) -> list[Scalar]:
            weights = []
            for (j, name, _), mean in zip(bursts, means, strict=True):
                place = structure.species_index[name]
                size = new[place] - old[place] - structure.reactions[j].change().get(name, 0.0)
                weights.append(jnp.where(firing.of([j]) > 0, burst_weight(size, mean), 0.0))
            return weights

        sums = self._waited(tracked, standing, now, firing)
        if bursts:
            means = functools.partial(self._means, bursts, old, now)
            sums = self._added(sums, setting, means, weigh)
        fraction = tracked.fraction
        if fraction is not None:
            turn = jnp.where(fraction < 1 - _GOLDEN, _GOLDEN, _GOLDEN - 1)
            fraction = jnp.where(now > move.before.now, fraction + turn, fraction)
        return _Tracked(tracked.total, sums, fraction, tracked.held and (new, setting))

    def _total(self, chain: Chain, tracked: _Tracked, state: State, until: Scalar) -> Vector:
        _, setting, _ = standing = self._standing(tracked, state.position, state.setting)
        sums, courses = self._waited(tracked, standing, until, None), self.courses(chain)

        def summed_over(nudges: Any) -> _Sums:
            nudged = self.nudged(setting, courses, nudges)
            constants = Kinetics(self.view, nudged).fixed_constants()
            return _Sums(tuple(constants[j] for j, *_ in self._plan.tallied), self._leaves(nudged))

        (constants, _), back = pullback(summed_over, self.no_nudges())
        tallies = tuple(
            jnp.where(constant == 0, BLIND, tally * (1 / constant))
            for tally, constant in zip(sums.tallies, constants, strict=True)
        )
        gained = jnp.concatenate(back(sums._replace(tallies=tallies)))
        return tracked.total + jnp.where(until > setting.since, gained, 0.0)

    def stopped(self, chain: Chain, tracked: _Tracked, before: State, after: State) -> _Tracked:
        def total(_: Vector) -> Vector:
            return self._total(chain, tracked, before, after.stopped_at)

        fresh, position = self.start(), after.position
        return _Tracked(
            when(after.stopped_at > before.stopped_at, total, tracked.total),
            fresh.sums,
            None if fresh.fraction is None else _spare_uniform(position.stream),
            fresh.held and (self.counts_of(position), self.setting_of(after.setting)),
        )

    def score(self, chain: Chain, tracked: _Tracked, state: State) -> Vector:
        return self._total(chain, tracked, state, state.next_save)


def _spare_uniform(stream: Stream) -> Scalar:
    """Unrelated to the chain's own draws, which go on from `stream` or from it scrambled."""
    return uniform(scrambled(Stream(*(~word for word in stream))))[1]
