"""Closed moment equations, in the form that the integrator of the rate equations takes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from jaxsim.moments import closures
from jaxsim.moments.hierarchy import Coordinates, hierarchy
from jaxsim.moments.laws import reads_species
from jaxsim.network.expression import ZERO
from jaxsim.network.functions import Value
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure
from jaxsim.ode.equations import Equations, Numbers

_SLACK = 1e-6  # how far integration errors may take a moment past what is possible
_MOST_BLOCKED = 1e-3  # the share of a law's firings that may lack their reactants


class Model(NamedTuple):
    """What compiled code is cached by."""

    structure: Structure
    frame: Coordinates
    order: int
    closure: str | Callable[[Value], Value]


class Closed(Equations):
    """`y` is the means of the free species, then their central moments from the second on.

    Central moments keep their digits at any count. `numbers.amounts` fixes the conserved totals.
    """

    needs_sign = False

    def __init__(self, model: Model) -> None:
        super().__init__(model.structure)
        self.model, self.frame = model, model.frame
        self.deterministic = model.closure == "linear_noise"
        self.system = hierarchy(*model[:3], self.deterministic)
        self.size, index = self.system.size, self.system.tracked.index
        # At order 1 there are no covariances, and place 1 holds a 0 in their stead.
        pairs = [
            index.get((min(i, j), max(i, j)), 1) for i in range(self.size) for j in range(self.size)
        ]
        self._pairs = np.array(pairs, int).reshape(self.size, self.size)

    def central(self, y: Value) -> Value:
        return jnp.concatenate([np.ones(1), np.zeros(self.size), y[self.size :]])

    def packed(self, mean: Value, central: Value) -> Value:
        return jnp.append(self.frame.of(mean), central[self.size + 1 :])

    def at_point(self, amounts: Value) -> Value:
        return self.packed(amounts, np.zeros(len(self.system.tracked)))

    def means(self, y: Value, numbers: Numbers) -> Value:
        return self.frame.amounts(y[: self.size], jnp.asarray(numbers.amounts))

    def covariance(self, y: Value) -> Value:
        return self.frame.weights @ self.central(y)[self._pairs] @ self.frame.weights.T

    def scales(self, y: Value, peaks: Value) -> Value:
        """The size against which each entry of `y` counts as small."""
        variances, most = (jnp.abs(self.central(x)[np.diag(self._pairs)]) for x in (y, peaks))
        powers = self.system.tracked.powers
        # A count moves by whole molecules, so its high moments are no smaller than its variance.
        least = 1e-6 * powers(jnp.sqrt(1 + variances + 1e-2 * most))
        means = 1e-6 * (1 + 1e-2 * peaks[: self.size])
        return jnp.append(means, (powers(jnp.sqrt(variances)) + least)[self.size + 1 :])

    def placed(self, y: Any, numbers: Numbers) -> Numbers:
        return numbers._replace(amounts=self.means(y, numbers))

    def scope(self, t: Value, y: Any, numbers: Numbers) -> Scope:
        return Scope(self._smooth, *self.placed(y, numbers), t)

    def law(self, t: Value, numbers: Numbers, amounts: Value, index: int) -> Value:
        """Of one reaction, without the cut-off at which a reactant runs out."""
        scope = Scope(self._smooth, amounts, numbers.values, numbers.extras, t)
        step = self.steps.get(index, self.structure.reactions[index])
        is_whole = self.deterministic or step.constant is None
        return jnp.float64(scope.flux(step, index) if is_whole else scope.propensity(step, index))

    def couplings(self, t: Value, point: Value, numbers: Numbers) -> Value:
        scope = Scope(self._smooth, point, numbers.values, numbers.extras, t)
        series = self.system.laws.coefficients(
            point, scope, functools.partial(self.law, t, numbers)
        )
        return self.system.couplings(series, scope)

    def rates(self, t: Value, y: Any, numbers: Numbers) -> Any:
        central, closure = self.central(y), self.model.closure
        if not self.system.is_closed:
            close = (
                closures.from_function(closure) if callable(closure) else closures.FORMULAS[closure]
            )
            central = close(self.system, y[: self.size], central)
        couplings = self.couplings(t, self.means(y, numbers), numbers)
        return self.system.central_rates(couplings, central)

    def jacobian(self, t: Value, y: Value, numbers: Numbers) -> Value:
        return jax.jacfwd(self.rates, 1)(t, y, numbers)

    def faults(self, t: Value, y: Value, peaks: Value, numbers: Numbers) -> Value:
        """The first impossible one, or -1, among the rate constants, ignored cut-offs, variances,
        means, correlations and even moments."""
        means, covariance = self.means(y, numbers), self.covariance(y)
        variances, reach = jnp.diag(covariance), np.abs(self.frame.weights)
        most = reach @ jnp.sqrt(self.central(peaks)[np.diag(self._pairs)])
        slack = _SLACK * (1e-2 + most**2)
        spreads = jnp.sqrt(jnp.abs(variances) + slack)
        even = (self.system.tracked.exponents[1:] % 2 == 0).all(1)
        found = (
            self._constants(t, y, numbers) < 0,
            self._blocked(t, means, variances, numbers),
            variances < -slack,
            means < -_SLACK * (1e-2 + 1e-1 * reach @ peaks[: self.size]),
            jnp.abs(covariance) > 1.01 * jnp.outer(spreads, spreads),
            even & (y < -1e-2 * self.scales(y, peaks) - _SLACK * (1 + peaks)),
        )
        return jnp.stack([jnp.argmax(jnp.append(False, wrong)) - 1 for wrong in found])

    def _constants(self, t: Value, y: Value, numbers: Numbers) -> Value:
        """Of mass action; 0 for other laws, and for constants that read the counts."""
        scope, constants = self.scope(t, y, numbers), [s.constant for s in self.structure.reactions]
        plain = [ZERO if c is None or reads_species(self.structure, c) else c for c in constants]
        return jnp.array([scope.number(constant) for constant in plain], float)

    def _blocked(self, t: Value, means: Value, variances: Value, numbers: Numbers) -> Value:
        """For each cut-off, whether ignoring it matters, were the counts normally distributed."""
        found = []
        for index, species, needed in self.system.laws.cut_offs:
            spread = jnp.sqrt(jnp.abs(variances[species]) + 1e-12)
            short = ndtr((needed - 0.5 - means[species]) / spread)
            edge = self.law(t, numbers, means.at[species].set(needed - 1.0), index)
            usual = self.law(t, numbers, means, index)
            found.append(short * jnp.abs(edge) > _MOST_BLOCKED * jnp.abs(usual) + 1e-12)
        return jnp.array(found, bool)


closed = functools.lru_cache(maxsize=32)(Closed)
