"""The score of a large mass-action network, at a cost for each firing that stays small.

Reactions with the same constant c form a group, whose score is firings/c less the integral of its
rate over c. That rate is a sum of terms, each a busy species (its hub) times a sum of partners, so
a changed count touches few terms however many reactions read it. The integral needs no work between
changes: it is the last rate times the time, less each change in the rate times its own time.
"""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.state import State
from jaxsim.inference.gradients.derivatives import pullback
from jaxsim.inference.gradients.embedding import is_python
from jaxsim.inference.gradients.tracker import BLIND, Move, Tracker, Vector
from jaxsim.lockstep import Buffer, Chain, Scalar, as_index, for_range, only_if, when
from jaxsim.methods.laws import plain_constant
from jaxsim.methods.method import Scratch
from jaxsim.methods.system import NUMBERS, Setting, System, for_each_entry
from jaxsim.methods.tables import sparse_rows
from jaxsim.network.expression import Expression, Symbol
from jaxsim.network.reaction import Step

_COUNTS = Buffer("score.counts")  # as the sums have them, and then a one
_PARTNERS = Buffer("score.partners")  # the sum in each term
_GROUPS = Buffer("score.groups")  # for each: firings, rate, and the changes times their times


def is_bilinear(system: System, step: Step) -> bool:
    """Whether it is mass action up to order 2, with a constant that holds between stops."""
    if step.constant is None or step.bursts or sum(by for _, by in step.reactants) > 2:  # type: ignore[misc]
        return False
    constant, structure = step.constant, system.structure
    return structure.is_level(constant) and structure.names_read(constant).isdisjoint(system.smooth)


class _Tracked(NamedTuple):
    total: Vector  # up to the last stop
    setting: Setting  # since then, which the next stop overwrites


class _Layout(NamedTuple):
    constants: list[Expression]
    tables: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class TabledScore(Tracker):
    @functools.cached_property
    def _reached(self) -> dict[int, Step]:
        structure, moving = self.system.structure, self.moving
        return {
            j: step
            for j, step in enumerate(structure.reactions)
            if is_python(step) or structure.names_read(*step.expressions()) & moving
        }

    @functools.cached_property
    def applies(self) -> bool:
        return all(is_bilinear(self.system, step) for step in self._reached.values())

    @functools.cached_property
    def _layout(self) -> _Layout:
        structure, one = self.system.structure, self.system.species_count
        index = structure.species_index
        molecules = {
            j: [index[name] for name, order in step.reactants for _ in range(int(order))]  # type: ignore[arg-type]
            for j, step in self._reached.items()
        }
        degrees = collections.Counter(i for own in molecules.values() if len(own) == 2 for i in own)
        groups: dict[Expression, int] = {}
        terms: dict[tuple[int, int], int] = {}
        partners: list[Any] = [collections.defaultdict(float) for _ in range(one + 1)]
        member = np.full(self.system.reaction_count + 1, -1, np.int32)
        for j, step in self._reached.items():
            plain: Any = plain_constant(step, structure)
            factor, constant = (plain[0], Symbol(plain[1])) if plain else (1.0, step.constant)
            member[j] = group = groups.setdefault(constant, len(groups))  # type: ignore[arg-type]
            partner, hub = [*sorted(molecules[j], key=degrees.__getitem__), one, one][:2]
            term = terms.setdefault((group, hub), len(terms))
            partners[partner][term] += factor
            if partner == hub != one:
                partners[one][term] -= factor
        hubs: list[dict[int, float]] = [{} for _ in range(one + 1)]
        for (_, hub), term in terms.items():
            hubs[hub][term] = 1.0
        tables = {
            "score.terms": np.array([*terms, (0, 0)], np.int32).ravel(),
            "score.member": np.where(member < 0, len(groups), member).astype(np.int32),
            **sparse_rows("score.as_partner", partners),
            **sparse_rows("score.as_hub", hubs),
        }
        return _Layout(list(groups), tables)

    @property
    def tables(self) -> dict[str, np.ndarray]:
        return self._layout.tables

    @property
    def scratch(self) -> Scratch:
        return {
            _COUNTS.name: (self.system.species_count + 1, np.float64),
            _PARTNERS.name: (self.tables["score.terms"].size // 2, np.float64),
            _GROUPS.name: (3 * len(self._layout.constants) + 3, np.float64),
        }

    def start(self) -> _Tracked:
        return _Tracked(np.zeros(self.width), self.blank_setting())

    def stepped(self, chain: Chain, tracked: _Tracked, move: Move) -> _Tracked:
        def take_note() -> None:
            _GROUPS.add(3 * as_index(Buffer("score.member")[move.reaction]), [1.0])
            t = move.after.now - move.setting.since
            for_each_entry("changes", move.reaction, lambda i, *_: _update(i, NUMBERS[i], t))

        only_if(move.fired, take_note)
        return tracked

    def _total(self, chain: Chain, tracked: _Tracked, until: Scalar) -> Vector:
        formulas, setting, courses = self._layout.constants, tracked.setting, self.courses(chain)

        def constants(nudges: Any) -> list[Scalar]:
            scope = self.scope((), self.nudged(setting, courses, nudges), setting.since)
            return [jnp.asarray(scope.number(formula), float) for formula in formulas]

        values, back = pullback(constants, self.no_nudges())
        scores = []
        for group, value in enumerate(values):
            firings, rate, changes = _GROUPS.read(3 * group, 3)
            score = firings / value - (rate * (until - setting.since) - changes)
            scores.append(jnp.where(value == 0, BLIND, score))
        return tracked.total + jnp.where(until > setting.since, jnp.concatenate(back(scores)), 0.0)

    def stopped(self, chain: Chain, tracked: _Tracked, before: State, after: State) -> _Tracked:
        def total(_: Vector) -> Vector:
            return self._total(chain, tracked, after.stopped_at)

        so_far = when(after.stopped_at > before.stopped_at, total, tracked.total)
        for name, (size, _) in self.scratch.items():
            for_range(0, size, lambda k, _, name=name: Buffer(name).write(k, [0.0]))  # type: ignore[misc]
        species = self.system.species_count
        for_range(
            0, species + 1, lambda i, _: _update(i, jnp.where(i < species, NUMBERS[i], 1.0), 0.0)
        )
        return _Tracked(so_far, self.setting_of(after.setting))

    def score(self, chain: Chain, tracked: _Tracked, state: State) -> Vector:
        return self._total(chain, tracked, state.next_save)


def _update(species: Scalar, count: Scalar, elapsed: Scalar) -> None:
    """Brings the sums up to date with one count."""
    change, terms = count - _COUNTS[species], Buffer("score.terms")

    def add(term: Scalar, rate: Scalar) -> None:
        _GROUPS.add(3 * as_index(terms[2 * term]) + 1, [rate, rate * elapsed])

    def as_partner(term: Scalar, weight: Scalar, _: None) -> None:
        _PARTNERS.add(term, [weight * change])
        add(term, weight * change * _COUNTS[terms[2 * term + 1]])

    for_each_entry("score.as_partner", species, as_partner)
    for_each_entry("score.as_hub", species, lambda term, *_: add(term, change * _PARTNERS[term]))
    _COUNTS[species] = count
