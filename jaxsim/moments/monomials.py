"""Sets of monomials, and the arithmetic of the moments that they index."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.network.functions import Value, array_module

Monomial = tuple[int, ...]  # its variables in order, with repeats: x0^2 x3 is (0, 0, 3)


def times(*factors: Monomial) -> Monomial:
    return tuple(sorted(itertools.chain(*factors)))


def up_to(variables: Iterable[int], degree: int) -> list[Monomial]:
    """From the constant on, by degree."""
    listed, choose = sorted(variables), itertools.combinations_with_replacement
    return [monomial for k in range(degree + 1) for monomial in choose(listed, k)]


def factorings(monomial: Monomial) -> Iterator[tuple[Monomial, Monomial, int]]:
    """Each way to write it as a product of two, with its binomial coefficient."""
    powers = collections.Counter(monomial).items()
    for taken in itertools.product(*(range(power + 1) for _, power in powers)):
        left: Monomial = ()
        right: Monomial = ()
        ways = 1
        for (variable, power), k in zip(powers, taken, strict=True):
            left, right = left + (variable,) * k, right + (variable,) * (power - k)
            ways *= math.comb(power, k)
        yield left, right, ways


def padded(monomials: list[Monomial]) -> np.ndarray:
    """(highest degree, monomials): the variables of each, and then -1."""
    width = max([1, *map(len, monomials)])
    return np.array([m + (-1,) * (width - len(m)) for m in monomials], int).reshape(-1, width).T


def products(x: Value, factors: np.ndarray) -> Value:
    """The values of `padded` monomials, for variables along the last axis."""
    xp = array_module(x)
    x = xp.concatenate([x, xp.ones((*x.shape[:-1], 1))], -1)
    return functools.reduce(operator.mul, [x[..., row] for row in factors])


class Bilinear(NamedTuple):
    """A sparse sum of products: out[row] += weight * a[left] * b[right]."""

    rows: np.ndarray
    left: np.ndarray
    right: np.ndarray
    weights: np.ndarray
    size: int

    @classmethod
    def of(cls, terms: list[tuple[int, int, int, float]], size: int) -> "Bilinear":
        rows, left, right, weights = np.array(terms, float).reshape(-1, 4).T
        return cls(rows.astype(int), left.astype(int), right.astype(int), weights, size)

    def summed(self, terms: Value) -> Value:
        if array_module(terms) is np:
            return np.bincount(self.rows, self.weights * terms, self.size).astype(float)
        return jnp.zeros(self.size).at[self.rows].add(self.weights * terms)

    def __call__(self, a: Value, b: Value) -> Value:
        return self.summed(a[self.left] * b[self.right])


class Monomials:
    """Some monomials and all that divide them, by degree. A vector of moments has one for each."""

    def __init__(self, monomials: Iterable[Monomial], variables: int) -> None:
        found: set[Monomial] = {(), *((i,) for i in range(variables))}
        fresh = set(monomials)
        while fresh := fresh - found:
            found |= fresh
            fresh = {m[:k] + m[k + 1 :] for m in fresh for k in range(len(m))}
        self.listed = sorted(found, key=lambda m: (len(m), m))
        self.index = {monomial: place for place, monomial in enumerate(self.listed)}
        self.variables, self.factors = variables, padded(self.listed)
        self.degrees = np.array([len(m) for m in self.listed])

    def __len__(self) -> int:
        return len(self.listed)

    def count(self, degree: int) -> int:
        """How many have this degree or less."""
        return int(np.sum(self.degrees <= degree))

    @functools.cached_property
    def exponents(self) -> np.ndarray:
        """(monomials, variables)"""
        return (self.factors[..., None] == np.arange(self.variables)).sum(0)

    def table(self, rows: list[Monomial], columns: list[Monomial]) -> np.ndarray:
        """The place of each product of a row and a column."""
        places = [self.index[times(row, column)] for row in rows for column in columns]
        return np.array(places, int).reshape(len(rows), len(columns))

    def powers(self, x: Value) -> Value:
        return products(x, self.factors)

    @functools.cached_property
    def convolution(self) -> Bilinear:
        """From the moments of two independent vectors, those of their sum."""
        terms = [
            (row, self.index[left], self.index[right], float(ways))
            for row, monomial in enumerate(self.listed)
            for left, right, ways in factorings(monomial)
        ]
        return Bilinear.of(terms, len(self))

    def shifted(self, moments: Value, by: Value) -> Value:
        """The moments of x + by."""
        return self.convolution(self.powers(by), moments)

    def shift_matrix(self, by: Value) -> Value:
        """`shifted`, as a matrix."""
        terms, square = self.convolution, jnp.zeros((len(self), len(self)))
        return square.at[terms.rows, terms.right].add(terms.weights * self.powers(by)[terms.left])

    @functools.cached_property
    def cumulant_terms(self) -> list[Bilinear]:
        """For each degree from 2: its central moments less its cumulants, from lower ones."""
        levels = []
        for degree in range(2, self.degrees[-1] + 1):
            level = self.listed[self.count(degree - 1) : self.count(degree)]
            terms = [
                (row, self.index[monomial[:1] + left], self.index[right], float(ways))
                for row, monomial in enumerate(level)
                for left, right, ways in factorings(monomial[1:])
                if left and len(right) > 1
            ]
            levels.append(Bilinear.of(terms, len(level)))
        return levels

    def with_cumulants(self, central: Value, higher: Value) -> tuple[Value, Value]:
        """All central moments and cumulants, from the first moments and the other cumulants."""
        known = len(central)
        moments = cumulants = central[: self.variables + 1]
        for terms in self.cumulant_terms:
            low, high, rest = len(moments), len(moments) + terms.size, terms(cumulants, moments)
            if high <= known:
                new = central[low:high], central[low:high] - rest
            else:
                given = higher[low - known : high - known]
                new = given + rest, given
            moments, cumulants = jnp.append(moments, new[0]), jnp.append(cumulants, new[1])
        return moments, cumulants


def mapped(moments: Value, matrix: Value, order: int) -> Value:
    """From all moments of x up to `order`, those of `matrix @ x`."""
    source, target = complete(matrix.shape[1], order), complete(matrix.shape[0], order)
    # A row for each monomial in matrix @ x of one degree, times each in x that is still allowed.
    mixed, found = moments[None], [moments[:1]]
    for degree in range(1, target.degrees[-1] + 1):
        level = target.listed[target.count(degree - 1) : target.count(degree)]
        parents = np.array([target.index[m[1:]] for m in level]) - target.count(degree - 2)
        rest = source.listed[: source.count(order - degree)]
        raised = mixed[:, source.table(rest, source.listed[1 : source.variables + 1])]
        mixed = (raised @ matrix.T)[parents, :, np.array([m[0] for m in level])]
        found.append(mixed[:, 0])
    return jnp.concatenate(found)


@functools.lru_cache(maxsize=64)
def complete(variables: int, order: int) -> Monomials:
    return Monomials(up_to(range(variables), order), variables)
