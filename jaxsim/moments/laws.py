"""Rate laws as power series about a point: exact for polynomials, and Taylor's for the rest."""

import collections
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.moments.monomials import Bilinear, Monomial, Monomials, padded, products, times, up_to
from jaxsim.network.expression import Call
from jaxsim.network.functions import Value, array_module
from jaxsim.network.rates import Scope
from jaxsim.network.reaction import MAX_ORDER, Step
from jaxsim.network.structure import Structure
from jaxsim.network.switches import JUMPING
from jaxsim.ode.polynomials import Polynomial, polynomial_law

Law = Callable[[Value, int], Value]  # from the amounts of all species, and a reaction's number


def _vanishes(polynomial: Polynomial, species: int, count: int) -> bool:
    rest: Polynomial = collections.defaultdict(float)
    for (monomial, formula), weight in polynomial.items():
        others = tuple(i for i in monomial if i != species)
        rest[others, formula] += weight * count ** (len(monomial) - len(others))
    return not any(rest.values())


def jumps_with_counts(structure: Structure, step: Step) -> bool:
    return any(
        isinstance(node, Call)
        and node.function in {*JUMPING, "factorial"}
        and structure.reads_counts(node)
        for node in structure.nodes(step.expressions())
    )


class Laws:
    """Series in the deviations d of the free species, where the amounts are point + weights @ d.

    `deterministic` takes the laws of the rate equations, to first degree.
    """

    def __init__(
        self, structure: Structure, weights: np.ndarray, order: int, deterministic: bool
    ) -> None:
        self.structure, self.weights = structure, weights
        self.polynomials = [
            polynomial_law(structure, step, deterministic) for step in structure.reactions
        ]
        self.taylor = {
            index: self._taylor_plan(structure.reactions[index], order, deterministic)
            for index, polynomial in enumerate(self.polynomials)
            if polynomial is None
        }
        terms = [
            (index, deviation, formula, rest, weight * share)
            for index, polynomial in enumerate(self.polynomials)
            for (monomial, formula), weight in (polynomial or {}).items()
            for (deviation, rest), share in self._expanded(monomial).items()
            if len(deviation) <= 1 or not deterministic
        ]
        series = [m for plan in self.taylor.values() for m in up_to(*plan)]
        self.terms = Monomials([*(term[1] for term in terms), *series], weights.shape[1])
        formulas = {formula: k for k, formula in enumerate(dict.fromkeys(t[2] for t in terms))}
        self.formulas, self._rests = list(formulas), padded([term[3] for term in terms])
        width = len(self.terms)
        self._sum = Bilinear.of(
            [
                (index * width + self.terms.index[deviation], formulas[formula], k, weight)
                for k, (index, deviation, formula, _, weight) in enumerate(terms)
            ],
            len(structure.reactions) * width,
        )

    def _expanded(self, monomial: Monomial) -> dict[tuple[Monomial, Monomial], float]:
        """A product of species, as products of deviations and of entries of the point."""
        found: dict[tuple[Monomial, Monomial], float] = {((), ()): 1.0}
        for species in monomial:
            before, found = found, collections.defaultdict(float)
            for (deviation, rest), weight in before.items():
                found[deviation, (*rest, species)] += weight
                for j in np.flatnonzero(self.weights[species]).tolist():
                    found[times(deviation, (j,)), rest] += weight * self.weights[species, j]
        return found

    def _taylor_plan(self, step: Step, order: int, deterministic: bool) -> tuple[list[int], int]:
        """The free species that a law depends on, and the degree to expand it to."""
        index, in_python = self.structure.species_index, step.law is None and step.constant is None
        names = {*self.structure.names_read(*step.expressions()), *dict(step.reactants)}
        read = [i for name, i in index.items() if in_python or name in names]
        variables = np.flatnonzero(self.weights[read].any(0)).tolist()
        if deterministic:
            return variables, 1
        # A Python function may well be a cubic mass-action law, which should come out exact.
        return variables, 2 if len(variables) > 4 else min(max(order, 2 + in_python), 4)

    @functools.cached_property
    def cut_offs(self) -> list[tuple[int, int, int]]:
        """Laws that may not fall to 0 when a reactant runs out: reaction, species, count needed."""
        index = self.structure.species_index
        return [
            (r, index[name], int(-change))
            for r, (step, polynomial) in enumerate(
                zip(self.structure.reactions, self.polynomials, strict=True)
            )
            for name, change in (step.change().items() if step.constant is None else ())
            if any(
                polynomial is None or not _vanishes(polynomial, index[name], count)
                for count in range(min(int(-change), MAX_ORDER + 1))
            )
        ]

    @property
    def is_linear(self) -> bool:
        return not self.taylor and not self.cut_offs and int(self.terms.degrees[-1]) <= 1

    def polynomial(self, point: Value, factors: Value) -> Value:
        """The coefficients of the polynomial laws, given the value of each of `formulas`."""
        found = self._sum(factors, products(point, self._rests))
        return found.reshape(len(self.polynomials), len(self.terms))

    def coefficients(self, point: Value, scope: Scope, law: Law) -> Value:
        """(reactions, terms)"""
        factors = [scope.number(formula) for formula in self.formulas]
        found = self.polynomial(point, array_module(*factors).array(factors))
        for index, (variables, degree) in self.taylor.items():
            places = np.array([self.terms.index[m] for m in up_to(variables, degree)])
            along = self.weights[:, variables]
            series = _taylor(lambda d, r=index, w=along: law(point + w @ d, r), along, degree)
            found = jnp.asarray(found).at[index, places].set(series)
        return found


def _taylor(function: Callable[..., Value], along: np.ndarray, degree: int) -> Value:
    """The coefficients at 0, in the order of `up_to`."""

    def deepened(inner: Callable[..., tuple]) -> Callable[..., tuple]:
        def outer(d: Value) -> tuple:
            slope, lower = jax.jacfwd(lambda d: ((own := inner(d))[-1], own), has_aux=True)(d)
            return *lower, slope

        return outer

    size = along.shape[1]
    derivatives: Callable[..., tuple] = lambda d: (function(d),)  # noqa: E731
    for _ in range(degree if size else 0):
        derivatives = deepened(derivatives)
    flat = jnp.concatenate([jnp.ravel(tensor) for tensor in derivatives(jnp.zeros(size))])
    monomials = up_to(range(size), degree)
    places = [sum((i + 1) * size**k for k, i in enumerate(m)) for m in monomials]
    repeats = [math.prod(map(math.factorial, collections.Counter(m).values())) for m in monomials]
    return flat[np.array(places)] / np.array(repeats, float)
