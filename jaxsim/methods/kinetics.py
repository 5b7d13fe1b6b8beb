"""The propensities of one chain between two stops."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.lockstep import Buffer, Scalar, as_index, for_range
from jaxsim.lockstep.elementary import multiply_add
from jaxsim.methods.laws import SINCE
from jaxsim.methods.system import NUMBERS, Setting, System
from jaxsim.methods.tables import Template
from jaxsim.network.functions import as_number, evaluate
from jaxsim.network.intervals import Interval, enclose, widened
from jaxsim.network.rates import Scope


def is_valid(propensity: Scalar) -> Scalar:
    return (propensity >= 0) & (propensity < np.inf)


def product_law(j: Scalar, numbers: Buffer = NUMBERS) -> Scalar:
    """The propensity of a reaction of the kind PRODUCT, were its entries `numbers`."""
    constant, first, second = Buffer("law").read(4 * j + 1, 3)
    partners = numbers[second] - (first == second)
    partners = jnp.where(partners > 0, partners, 0.0)
    return Buffer("law.factor")[j] * NUMBERS[constant] * numbers[first] * partners


class Kinetics:
    """A propensity is asked for at a time `t`, or without one as a bound over the whole window."""

    def __init__(self, system: System, setting: Setting) -> None:
        self.system, self.setting = system, setting

    def hoisted_parts(self, parts: Sequence[Any], t: Scalar) -> tuple[Scalar, ...]:
        """The values of `laws.steady` or `laws.signals`."""
        system = self.system
        extras = system.extras(self.setting) | {SINCE.name: self.setting.since}
        scope = Scope(system.laws.clocked, (), system.values(self.setting), extras, t)
        return tuple(jnp.asarray(scope.number(formula), float) for _, formula in parts)

    def scope(self, counts: Any, t: Scalar, signals: Sequence[Scalar]) -> Scope:
        system, setting, laws = self.system, self.setting, self.system.laws
        extras = system.extras(setting) | {SINCE.name: setting.since}
        extras |= zip(dict(laws.steady), setting.steady, strict=True)
        extras |= zip(dict(laws.signals), signals, strict=True)
        return Scope(laws.hoisted, counts, system.values(setting), extras, t)

    def _steady_scope(self, counts: Any) -> Scope:
        """For the laws that do not move with time."""
        return self.scope(counts, self.setting.since, [None] * len(self.system.laws.signals))

    def _worked_out(self, rates: Callable[[Scope], Any], counts: Any, t: Scalar) -> Any:
        """`rates(scope)` at `t`, or with None as Intervals over the window."""

        def at(t: Scalar, signals: Sequence[Scalar]) -> Any:
            return rates(self.scope(counts, t, signals))

        window = self.setting.window
        if not self.system.varying:
            return at(self.setting.since, ())
        if t is not None:
            return at(t, self.hoisted_parts(self.system.laws.signals, t))
        assert window is not None
        return enclose(at, window.span, window.signals)

    def ranges(self, counts: Any, t: Scalar = None) -> list[Interval]:
        """Every propensity of an unrolled system."""

        def rates(scope: Scope) -> list[Scalar]:
            steps = enumerate(scope.structure.reactions)
            return [jnp.asarray(scope.propensity(step, j), float) for j, step in steps]

        return [widened(rate) for rate in self._worked_out(rates, counts, t)]

    def propensities(self, counts: Any, t: Scalar = None) -> list[Scalar]:
        return [rate.high for rate in self.ranges(counts, t)]

    def running_sums(
        self, counts: Any, reactions: range, propensities: Sequence[Scalar]
    ) -> list[Scalar]:
        """Of some of an unrolled system's `propensities`. None of the sums is -0.0."""
        scope = self._steady_scope(counts)
        sums: list[Scalar] = [np.float64(0)]
        for j in reactions:
            factors = scope.factors(scope.structure.reactions[j]) if self._is_fixed[j] else []
            if len(factors) > 1:
                most = jnp.asarray(functools.reduce(operator.mul, factors[:-1]), float)
                sums.append(multiply_add(most, factors[-1], sums[-1]))
            else:
                sums.append(propensities[j] + sums[-1])
        return sums[1:]

    def range_of(self, j: Scalar, t: Scalar = None) -> Interval:
        """One propensity of a tabled system."""
        kinds = self.system.tables.kinds
        if not kinds:
            return widened(product_law(j))

        def branch(kind: Template | int) -> Interval:
            rate = functools.partial(_of_kind, kind, j)
            return widened(self._worked_out(rate, NUMBERS, t))

        branches = [functools.partial(branch, kind) for kind in kinds]
        return lax.switch(Buffer("law")[4 * j], [lambda: widened(product_law(j)), *branches])

    def propensity(self, j: Scalar, t: Scalar = None) -> Scalar:
        return self.range_of(j, t).high

    def for_each(
        self,
        counts: Any,
        t: Scalar,
        body: Callable[..., Any],
        state: Any,
        only_varying: bool = False,
    ) -> Any:
        """Folds `body(j, interval, state)` over the reactions, unrolled or tabled."""
        system = self.system
        if not system.tabled:
            for j, rate in enumerate(self.ranges(counts, t)):
                if j in system.varying or not only_varying:
                    state = body(np.int64(j), rate, state)
            return state

        def visit(index: Scalar, state: Any) -> Any:
            j = as_index(Buffer("varying")[index]) if only_varying else index
            return body(j, self.range_of(j, t), state)

        count = len(system.varying) if only_varying else system.reaction_count
        return for_range(0, count, visit, state)

    @functools.cached_property
    def _is_fixed(self) -> list[bool]:
        """Which reactions are mass action with a constant that holds until the next stop."""
        structure = self.system.laws.hoisted
        return [
            step.constant is not None
            and j not in self.system.varying
            and sum(order for _, order in step.reactants) <= 6  # type: ignore[misc]
            and not structure.reads_counts(step.constant)
            for j, step in enumerate(structure.reactions)
        ]

    def fixed_constants(self) -> dict[int, Scalar]:
        """Checking these once clears their reactions of being negative, infinite or NaN."""
        scope = self._steady_scope(())
        steps = enumerate(scope.structure.reactions)
        return {j: scope.number(step.constant) for j, step in steps if self._is_fixed[j]}  # type: ignore[arg-type]

    def unless_invalid(self, propensities: Sequence[Scalar], arrival: Scalar) -> Scalar:
        """`arrival`, or NaN if one of an unrolled system's propensities is impossible."""
        suspects = [a for a, fixed in zip(propensities, self._is_fixed, strict=True) if not fixed]
        if not suspects:
            return arrival
        valid = sum(suspects[1:], suspects[0]) < np.inf
        for propensity in suspects:
            valid &= propensity >= 0
        return jnp.where(valid, arrival, np.nan)


def _of_kind(kind: Template | int, j: Scalar, scope: Scope) -> Scalar:
    steps = scope.structure.reactions
    if not isinstance(kind, Template):
        if scope.structure.function is None:
            return scope.propensity(steps[kind], kind)
        return jnp.stack([scope.propensity(step, k) for k, step in enumerate(steps)])[j]
    first_entry, first_number = Buffer("law").read(4 * j + 1, 2)
    entries = Buffer("law.entries").read(first_entry, kind.entries)
    numbers = Buffer("law.numbers").read(first_number, kind.numbers)
    own = {f"@{place}": NUMBERS[entry] for place, entry in enumerate(entries)}
    own |= {f"#{place}": number for place, number in enumerate(numbers)}

    def lookup(name: str) -> Scalar:
        return own[name] if name in own else scope[name]

    return jnp.asarray(as_number(evaluate(kind.formula, lookup, scope.t)), float)
