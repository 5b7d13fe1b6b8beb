"""Sparse LU factors of a generator that are accurate in every entry, however small.

Eliminating a state sends what would enter it on to where it leads. Its pivot, the rate at which it
is left, is taken as the sum of the rates out of it (Grassmann, Taksar and Heyman), so nothing is
ever subtracted. The work is done on the dense fronts of a `dissection`, in compiled loops.

A derivative is the answer to small flows along the edges. Added up state by state, their rounding
would make probability, which a deep basin can keep for 1e30 jumps. So they are eliminated as flows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsim.master.dissection import Front, Plan
from jaxsim.master.native import LANES, Pinned, native

if TYPE_CHECKING:
    from jaxsim.master.native_code import Array, Code, Number


class Factors(NamedTuple):
    """Of -A. Each array has a row or an entry for each state, as of when that is eliminated."""

    plan: Any  # a `Plan`, which is pinned outside compiled code
    onward: Any  # the chances of the states that follow it
    stays: Any  # the mean time until then
    inward: Any  # the rates into it, times that

    @property
    def nnz(self) -> int:
        return 2 * self.plan.tree.factor_size

    def solved(self, sources: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The time spent in each state by what starts as `sources`. And the transpose: what a
        start in each state earns, at `rewards` in unit time."""
        _solve(self, time := sources.copy(), earned := rewards.copy())
        return time, earned

    def time_with_flows(self, sources: np.ndarray, flows: np.ndarray) -> np.ndarray:
        """That time, if `flows` of the shape of the rates are also moved along the edges."""
        _with_flows(self, np.zeros(self.plan.tree.work_size), flows.copy(), x := sources.copy())
        return x

    def earned_with_gains(self, rewards: np.ndarray, moves: int) -> tuple[np.ndarray, np.ndarray]:
        """The transpose of that: what is earned, and by how much it rises along each edge."""
        x, gains = rewards.copy(), np.zeros((moves, len(rewards)))
        _with_gains(self, np.zeros(self.plan.tree.work_size), gains, x)
        return x, gains


def factorize(plan: Pinned[Plan], rates: np.ndarray, losses: np.ndarray) -> Factors:
    """Each state also leads out at the rate `losses`, so that no pivot need be 0."""
    size = plan.tree.factor_size
    factors = Factors(plan, np.zeros(size), np.zeros(len(losses)), np.zeros(size))
    _factorize(factors, np.zeros(plan.tree.work_size), rates.copy(), losses)
    return factors


def _fronts(code: Code, plan: Plan, backwards: bool = False) -> Iterator[tuple[Front, Array]]:
    """A loop over the fronts, each with its states."""
    count, fields = plan.front_count, len(Front._fields)
    for index in code.range(count - 1, -1, -1) if backwards else code.range(0, count):
        front = Front(*(plan.fronts[index * fields + k] for k in range(fields)))
        yield front, plan.members.after(front.members)


def _border(code: Code, plan: Plan, front: Front) -> Iterator[tuple[Number, Number]]:
    """A loop over the entries that a front shares with its parent, as places in the workspace."""
    there = plan.in_parent.after(front.members)
    for i in code.range(front.pivots, front.size + 1):
        own, above = front.work + i * front.width, front.parent_work + there[i] * front.parent_width
        for j in code.range(front.pivots, front.size + 1):
            yield own + j, above + there[j]


def _assembled(
    code: Code, plan: Plan, work: Array, entries: Array
) -> Iterator[tuple[Front, Array, Array]]:
    """`_fronts`, each also with its matrix. What the loop leaves of that goes to the parent."""
    for front, states in _fronts(code, plan):
        matrix = work.after(front.work)
        for edge in code.range(front.first_edge, front.last_edge):
            matrix[plan.places[edge]] += entries[plan.edges[edge]]
        yield front, states, matrix
        for own, above in _border(code, plan, front):
            work[above] += work[own]
        for j in code.range(0, (front.size + 1) * front.width, LANES):
            matrix.vectors[j] = 0.0


def _add_rows(code: Code, front: Front, row: Array, first: Number, terms: list[tuple]) -> None:
    """Adds weight * other for each of `terms`, from the vector that holds the column `first`."""
    for j in code.range(first // LANES * LANES, front.width, LANES):
        total = row.vectors[j]
        for weight, other in terms:
            total = total.plus_product(weight, other.vectors[j])
        row.vectors[j] = total


@native
def _factorize(code: Code, factors: Factors, work: Array, rates: Array, losses: Array) -> None:
    for front, states, matrix in _assembled(code, factors.plan, work, rates):
        onward, inward = factors.onward.after(front.factors), factors.inward.after(front.factors)
        for first in code.range(0, front.pivots, LANES):  # a few pivots share a pass over the rows
            for i in code.range(first, front.size):
                row, done = matrix.after(i * front.width), i.at_most(front.pivots)
                terms: list[tuple[Number, Array]] = []
                for pivot in (first + k for k in range(LANES)):
                    rate = row[pivot]
                    for earlier, chances in terms:
                        rate = rate.plus_product(earlier, chances[pivot])
                    rate = (pivot < done).choose(rate, 0.0)
                    inward[pivot * front.width + i] = rate * factors.stays[states[pivot.at_most(i)]]
                    terms.append((rate, onward.after(pivot * front.width)))
                with code.only_if(sum((rate for rate, _ in terms[1:]), terms[0][0]) > 0.0):
                    _add_rows(code, front, row, first, terms)
                with code.only_if(i < (first + LANES).at_most(front.pivots)):
                    row[front.size] += losses[states[i]]
                    leaving = code.variable(0.0)
                    for j in code.range(i + 1, front.size + 1):
                        leaving[0] += row[j]
                    factors.stays[states[i]] = stay = 1.0 / leaving[0]
                    for j in code.range(i + 1, front.size + 1):
                        onward[i * front.width + j] = row[j] * stay


def _forwards(code: Code, plan: Plan, *solves: tuple[Array, Array]) -> None:
    """For pairs of a factor and a vector. Each step waits for the last, so two cost as one."""
    for front, states in _fronts(code, plan):
        for i in code.range(0, front.pivots):
            row, heres = front.factors + i * front.width, [x[states[i]] for _, x in solves]
            for j in code.range(i + 1, front.size):
                state = states[j]
                for (lower, x), here in zip(solves, heres, strict=True):
                    x[state] = x[state].plus_product(lower[row + j], here)


def _backwards(code: Code, plan: Plan, stays: Array, *solves: tuple[Array, Array]) -> None:
    for front, states in _fronts(code, plan, backwards=True):
        for i in code.range(front.pivots - 1, -1, -1):
            row, own = front.factors + i * front.width, states[i]
            totals = [code.variable(x[own] * stays[own]) for _, x in solves]
            for j in code.range(front.size - 1, i, -1):
                state = states[j]
                for (upper, x), total in zip(solves, totals, strict=True):
                    total[0] = total[0].plus_product(upper[row + j], x[state])
            for (_, x), total in zip(solves, totals, strict=True):
                x[own] = total[0]


@native
def _solve(code: Code, factors: Factors, time: Array, earned: Array) -> None:
    plan, onward, stays, inward = factors
    _forwards(code, plan, (onward, time), (inward, earned))
    _backwards(code, plan, stays, (inward, time), (onward, earned))


@native
def _with_flows(code: Code, factors: Factors, work: Array, flows: Array, x: Array) -> None:
    """A flow out of an eliminated state becomes flows out of those that follow it."""
    for front, states, matrix in _assembled(code, factors.plan, work, flows):
        for i in code.range(0, front.pivots):
            row = matrix.after(i * front.width)
            row[front.size] -= x[states[i]]
            gained = code.variable(0.0)
            for j in code.range(i + 1, front.size + 1):
                row[j] -= matrix[j * front.width + i]
                gained[0] -= row[j]
            x[states[i]] = gained[0]
            for j in code.range(i + 1, front.size + 1):
                chance = factors.onward[front.factors + i * front.width + j]
                with code.only_if(chance > 0.0):
                    _add_rows(code, front, matrix.after(j * front.width), i, [(chance, row)])
    _backwards(code, factors.plan, factors.stays, (factors.inward, x))


@native
def _with_gains(code: Code, factors: Factors, work: Array, gains: Array, x: Array) -> None:
    """Each front's matrix gets x[row] - x[column], without subtracting one from the other."""
    plan = factors.plan
    _forwards(code, plan, (factors.inward, x))
    for front, states in _fronts(code, plan, backwards=True):
        matrix = work.after(front.work)
        for own, above in _border(code, plan, front):
            work[own] = work[above]
        for i in code.range(front.pivots - 1, -1, -1):
            row, earned = matrix.after(i * front.width), x[states[i]] * factors.stays[states[i]]
            for j in code.range(0, front.width, LANES):
                row.vectors[j] = earned
            for j in code.range(i + 1, front.size + 1):
                chance = factors.onward[front.factors + i * front.width + j]
                with code.only_if(chance > 0.0):
                    _add_rows(code, front, row, i, [(chance, matrix.after(j * front.width))])
            for j in code.range(i + 1, front.size + 1):
                matrix[j * front.width + i] = -row[j]
            row[i], x[states[i]] = 0.0, row[front.size]
        for edge in code.range(front.first_edge, front.last_edge):
            gains[plan.edges[edge]] = -matrix[plan.places[edge]]
