"""The open moment equations of a network, up to one order."""

import functools
import math
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.master.frame import frame_for, rows_of
from jaxsim.moments.laws import Laws
from jaxsim.moments.monomials import Bilinear, Monomials, complete, factorings, times, up_to
from jaxsim.network.functions import Value, array_module
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure

MAX_EQUATIONS = 5000
MAX_ORDER = 100  # past this the moments of ordinary counts overflow


class Coordinates(NamedTuple):
    """The amounts of all species are a constant plus `weights` times those of the `free` ones."""

    free: tuple[int, ...]
    rows: tuple[tuple[float, ...], ...]

    @property
    def weights(self) -> np.ndarray:
        return np.array(self.rows, float).reshape(len(self.rows), len(self.free))

    def of(self, amounts: Value) -> Value:
        return amounts[..., np.array(self.free, int)]

    def amounts(self, free: Value, reference: Value) -> Value:
        """With the conserved totals of `reference`."""
        return reference - self.of(reference) @ self.weights.T + free @ self.weights.T


def directions(structure: Structure) -> np.ndarray:
    """Rows that span every change that reactions and events make to the counts."""
    moves = [step.change() for step in structure.reactions]
    moves += [{name: 1} for step in structure.reactions for name, _ in step.bursts]
    moves += [{name: by} for e in structure.events for name, _ in e.set for by in (1, -1)]
    rows = [[move.get(name, 0) for name in structure.species] for move in moves]
    return np.array(rows, float).reshape(len(moves), len(structure.species))


def coordinates(moves: np.ndarray) -> Coordinates:
    """Keeps the earliest species, and eliminates a later one for each conserved total."""
    frame = frame_for(rows_of(moves), None, (math.inf,) * moves.shape[1])
    return Coordinates(tuple(frame.free[::-1].tolist()), rows_of(frame.weights[:, ::-1]))


def check_reactions(structure: Structure) -> None:
    if not structure.species:
        raise ModelError("The network has no species, so it has no moments.")
    for step in structure.reactions:
        if step.delay is not None:
            raise ModelError(
                f"'{step}' has a delay, so the counts alone do not fix what happens next and "
                "there are no moment equations. Use js.simulate or js.statistics."
            )
        if any(structure.reads_counts(size) for _, size in step.bursts):
            raise ModelError(
                f"The burst size in '{step}' depends on the counts, which moment equations cannot "
                "follow. Use js.master, js.simulate or js.statistics."
            )


def check_order(order: Any, variables: int, most: float) -> int:
    if (
        isinstance(order, bool)
        or not isinstance(order, Real)
        or order not in range(1, MAX_ORDER + 1)
    ):
        raise ModelError(f"order must be a whole number from 1 to {MAX_ORDER}, not {order!r}.")
    whole = int(float(order))
    if (count := math.comb(variables + whole, whole) - 1) > most:
        raise ModelError(
            f"Order {whole} in {variables:,} independent species takes {count:,} moment equations, "
            f"and the limit is {most:,.0f} (max_equations=). Lower the order, or use js.statistics."
        )
    return whole


class Hierarchy:
    """A polynomial f of the counts changes at the rate E[sum of a(x) (f(x + jump) - f(x))].

    Expanding both a and the difference about a point gives one small matrix, `couplings`, from
    which follow the equations of the moments about that point, be it the mean or 0.
    """

    def __init__(
        self, structure: Structure, frame: Coordinates, order: int, deterministic: bool
    ) -> None:
        self.structure, self.frame, self.order = structure, frame, order
        self.size = size = len(frame.free)
        self.laws = Laws(structure, frame.weights, order, deterministic)
        self.tracked = complete(size, order)
        self.names = tuple(structure.species[i] for i in frame.free)
        moved = [
            [i for i, name in enumerate(self.names) if name in step.change() | dict(step.bursts)]
            for step in structure.reactions
        ]
        self.jumps = Monomials([m for own in moved for m in up_to(own, order)], size)
        self._lower = self.tracked.listed[: self.tracked.count(order - 1)]
        higher = [times(term, rest) for term in self.laws.terms.listed for rest in self._lower]
        self.needed = Monomials([*self.tracked.listed, *higher], size)
        self._products = self.needed.table(self.laws.terms.listed, self._lower)
        self._differences = Bilinear.of(
            [
                (row, self.jumps.index[jump], self.tracked.index[rest], float(ways))
                for row, monomial in enumerate(self.tracked.listed)
                for jump, rest, ways in factorings(monomial)
                if jump and jump in self.jumps.index
            ],
            len(self.tracked),
        )

    @property
    def is_closed(self) -> bool:
        return len(self.needed) == len(self.tracked)

    def _jump_moments(self, scope: Scope) -> Value:
        """(reactions, jumps)"""
        steps = self.structure.reactions
        fixed = [[step.change().get(name, 0.0) for name in self.names] for step in steps]
        rows = list(self.jumps.powers(np.array(fixed, float).reshape(len(steps), self.size)))
        for index, step in enumerate(steps):
            for name, mean in step.bursts:
                powers = self.jumps.exponents[:, self.names.index(name)]
                burst = _geometric_moments(scope.number(mean), self.order)[powers]
                alone = powers == self.jumps.degrees
                rows[index] = self.jumps.convolution(rows[index], burst * alone)
        return array_module(*rows).array(rows).reshape(len(steps), len(self.jumps))

    def couplings(self, coefficients: Value, scope: Scope) -> Value:
        """(jumps, terms of the laws)"""
        return self._jump_moments(scope).T @ coefficients

    def central_rates(self, couplings: Value, central: Value) -> Value:
        """Of the means and then the higher central moments, given all the `needed` ones."""
        moments, first = central[self._products], slice(1, self.size + 1)
        drift = couplings[first] @ moments[:, 0]
        flows = jnp.asarray(couplings).at[first, 0].add(-drift) @ moments
        terms = self._differences
        return jnp.append(drift, terms.summed(flows[terms.left, terms.right])[first.stop :])

    def matrix(self, couplings: Value, rows: int | None = None) -> Value:
        """(tracked, needed), or its first `rows`: the linear equations of the raw moments."""
        terms, shape = self._differences, (rows or len(self.tracked), len(self.needed))
        own = terms.rows < shape[0]
        entries = terms.weights[own, None] * couplings[terms.left[own]]
        places = terms.rows[own, None], self._products[:, terms.right[own]].T
        if array_module(entries) is jnp:
            return jnp.zeros(shape).at[places].add(entries)
        np.add.at(found := np.zeros(shape), places, entries)
        return found


hierarchy = functools.lru_cache(maxsize=32)(Hierarchy)


def _geometric_moments(mean: Value, order: int) -> Value:
    # A burst is, with the chance mean / (1 + mean), one more than another burst.
    mean = array_module(mean).where(mean >= 0, mean, np.nan)
    moments = [1 + 0 * mean]
    for k in range(1, order + 1):
        moments.append(mean * sum(float(math.comb(k, j)) * moments[j] for j in range(k)))
    return array_module(mean).stack(moments)
