"""Closed moment equations, in the form that the integrator of the rate equations takes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from jaxsim.moments import closures, events
from jaxsim.moments.hierarchy import Coordinates, hierarchy
from jaxsim.network.event_queue import EventQueue
from jaxsim.network.expression import ZERO
from jaxsim.network.functions import Value, array_module
from jaxsim.network.rates import Scope
from jaxsim.network.structure import Structure
from jaxsim.ode.equations import AfterEvents, Equations, Memory, Numbers
from jaxsim.ode.regrowth import regrowing

_FAULTS = "constant", "cut-off", "variance", "mean", "correlation", "even", "number"
_PLACES = 2**26  # for each kind of fault
_SLACK = 1e-6  # how far integration errors may take a moment past what is possible
_MOST_BLOCKED = 1e-3  # the share of a law's firings that may lack their reactants


class Model(NamedTuple):
    """What compiled code is cached by."""

    structure: Structure
    frame: Coordinates
    order: int
    closure: str | Callable[[Value], Value]


def read_fault(code: int) -> tuple[str, int]:
    """The kind of thing that is impossible, and its place among those of its kind."""
    return _FAULTS[code // _PLACES], code % _PLACES


class Closed(Equations):
    """`y` is the means of the free species, then their central moments from the second on.

    Central moments keep their digits at any count. `numbers.amounts` fixes the conserved totals.
    """

    needs_sign = has_pattern = False

    def __init__(self, model: Model) -> None:
        super().__init__(model.structure)
        self.model, self.frame = model, model.frame
        self.deterministic = model.closure == "linear_noise"
        self.system = hierarchy(*model[:3], self.deterministic)
        self.free, index = self.system.size, self.system.tracked.index
        self.size = len(index) - 1
        # At order 1 there are no covariances, and place 1 holds a 0 in their stead.
        pairs = [
            index.get((min(i, j), max(i, j)), 1) for i in range(self.free) for j in range(self.free)
        ]
        self._pairs = np.array(pairs, int).reshape(self.free, self.free)

    @functools.cached_property
    def may_regrow(self) -> np.ndarray:
        """Only means are watched: a step that suits them suits the other moments too."""
        names = [self.structure.species[place] for place in self.frame.free]
        found = regrowing(self.structure, names, set(self.names).difference(names))
        return np.array([name in found for name in names] + [False] * (self.size - self.free))

    def central(self, y: Value) -> Value:
        """Like `means` and `covariance`, this takes NumPy's arrays too, and leading axes."""
        xp, lowest = array_module(y), np.arange(self.free + 1) == 0
        return xp.concatenate([np.tile(1.0 * lowest, (*y.shape[:-1], 1)), y[..., self.free :]], -1)

    def packed(self, mean: Value, central: Value) -> Value:
        return jnp.append(self.frame.of(mean), central[self.free + 1 :])

    def variables(self, numbers: Numbers) -> Value:
        """Of counts that are certain."""
        return self.packed(numbers.amounts, np.zeros(len(self.system.tracked)))

    def means(self, y: Value, numbers: Numbers) -> Value:
        return self.frame.amounts(y[..., : self.free], numbers.amounts)

    def covariance(self, y: Value) -> Value:
        return self.frame.weights @ self.central(y)[..., self._pairs] @ self.frame.weights.T

    def scales(self, y: Value, peaks: Value) -> Value:
        variances, most = (jnp.abs(self.central(x)[np.diag(self._pairs)]) for x in (y, peaks))
        powers = self.system.tracked.powers
        # A count moves by whole molecules, so its high moments are no smaller than its variance.
        least = 1e-6 * powers(jnp.sqrt(1 + variances + 1e-2 * most))
        means = 1e-6 * (1 + 1e-2 * peaks[: self.free])
        return jnp.append(means, (powers(jnp.sqrt(variances)) + least)[self.free + 1 :])

    def placed(self, y: Value, numbers: Numbers) -> Numbers:
        return numbers._replace(amounts=self.means(y, numbers))

    def scope(self, t: Value, y: Value, numbers: Numbers) -> Scope:
        return Scope(self.smoothed, *self.placed(y, numbers), t)

    def law(self, t: Value, numbers: Numbers, amounts: Value, index: int) -> Value:
        """Of one reaction, without the cut-off at which a reactant runs out."""
        scope = Scope(self.smoothed, amounts, numbers.values, numbers.extras, t)
        step = self.steps.get(index, self.structure.reactions[index])
        is_whole = self.deterministic or step.constant is None
        return jnp.float64(scope.flux(step, index) if is_whole else scope.propensity(step, index))

    def couplings(self, t: Value, point: Value, numbers: Numbers) -> Value:
        scope = Scope(self.smoothed, point, numbers.values, numbers.extras, t)
        series = self.system.laws.coefficients(
            point, scope, functools.partial(self.law, t, numbers)
        )
        return self.system.couplings(series, scope)

    def rates(self, t: Value, y: Value, numbers: Numbers) -> Value:
        central, closure = self.central(y), self.model.closure
        if not self.system.is_closed:
            close = (
                closures.from_function(closure) if callable(closure) else closures.FORMULAS[closure]
            )
            central = close(self.system, y[: self.free], central)
        couplings = self.couplings(t, self.means(y, numbers), numbers)
        return self.system.central_rates(couplings, central)

    def jacobian(self, t: Value, y: Value, numbers: Numbers) -> Value:
        return jax.jacfwd(self.rates, 1)(t, y, numbers)

    def report(self, names: tuple[str, ...], t: Value, y: Value, numbers: Numbers) -> Value:
        return jnp.append(y, numbers.values)

    def split(self, report: Value) -> tuple[Value, Value]:
        """Back into `y` and the parameters. Where `y` is NaN, so are its derivatives."""
        y, xp = report[..., : self.size], array_module(report)
        return y * xp.where(xp.isnan(y), np.nan, 1.0), report[..., self.size :]

    def event_queue(self, slots: int) -> EventQueue:
        return events.schedule_of(self.structure).queue

    def after_events(
        self, queue: EventQueue, t: Value, y: Value, numbers: Numbers, memory: Memory
    ) -> AfterEvents:
        moments = y[: self.free], self.central(y)
        done, central = events.settled(self.system, t, *moments, numbers, memory.events)
        numbers, memory = numbers._replace(values=done.values), memory._replace(events=done.state)
        y = self.packed(done.amounts, central)
        assigned = done.assigned[: len(self.structure.changing_params)]
        return AfterEvents(y, numbers, memory, done.status, done.event, assigned)

    def fault(self, t: Value, y: Value, peaks: Value, numbers: Numbers) -> Value:
        """A code for `read_fault`."""
        means, covariance = self.means(y, numbers), self.covariance(y)
        variances, reach = covariance[np.diag_indices(len(means))], np.abs(self.frame.weights)
        most = reach @ jnp.sqrt(self.central(peaks)[np.diag(self._pairs)])
        slack = _SLACK * (1e-2 + most**2)
        spreads = jnp.sqrt(jnp.abs(variances) + slack)
        even = (self.system.tracked.exponents[1:] % 2 == 0).all(1)
        found = (
            self._constants(t, y, numbers) < 0,
            self._blocked(t, means, variances, numbers),
            variances < -slack,
            means < -_SLACK * (1e-2 + 1e-1 * reach @ peaks[: self.free]),
            jnp.abs(covariance) > 1.01 * jnp.outer(spreads, spreads),
            even & (y < -1e-2 * self.scales(y, peaks) - _SLACK * (1 + peaks)),
            ~jnp.isfinite(y),
        )
        codes = np.hstack([kind * _PLACES + np.arange(x.size) for kind, x in enumerate(found)])
        wrong = jnp.concatenate([jnp.ravel(x) for x in found])
        first = jnp.min(jnp.where(wrong, codes, np.inf))
        return jnp.where(first < np.inf, first, -1).astype(np.int32)

    def _constants(self, t: Value, y: Value, numbers: Numbers) -> Value:
        """Of mass action; 0 for other laws, and for constants that read the counts."""
        scope, constants = self.scope(t, y, numbers), [s.constant for s in self.structure.reactions]
        plain = [ZERO if c is None or self.structure.reads_counts(c) else c for c in constants]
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
