"""Many mass-action reactions as a few array operations, whose size does not affect compiling."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jaxsim.network.expression import ONE, Call, Expression, Number, Symbol
from jaxsim.network.functions import Value
from jaxsim.network.rates import Scope
from jaxsim.network.reaction import Step
from jaxsim.network.structure import Structure
from jaxsim.ode.polynomials import Polynomial, polynomial_law

_MAX_ORDER = 4  # every reaction's row is padded to the longest
_RUN = 16  # terms that are summed before they are scattered, which XLA does slowly


def _factored(constant: Expression) -> tuple[float, Expression]:
    match constant:
        case Number(value):
            return value, ONE
        case Call("mul", (Number(value), rest)):
            return value, rest
    return 1.0, constant


def terms_of(step: Step, structure: Structure, is_level: Callable) -> Polynomial | None:
    """Of mass action, or of a law that spells it out as SBML's do, perhaps in both directions."""
    counts = [count for _, count in (*step.reactants, *step.products)]
    if step.bursts or step.delay is not None or any(type(count) is not float for count in counts):
        return None
    if step.constant is None:
        terms = polynomial_law(structure, step, deterministic=True) or {}
    elif all(order in range(_MAX_ORDER + 1) for _, order in step.reactants):
        index, (weight, base) = structure.species_index, _factored(step.constant)
        taken = tuple(index[name] for name, order in step.reactants for _ in range(int(order)))  # type: ignore[arg-type]
        terms = {(taken, base): weight}
    else:
        return None
    suits = all(len(taken) <= _MAX_ORDER and is_level(base) for taken, base in terms)
    return terms if suits and 0 < len(terms) <= 2 else None


def _take(x: Value, places: np.ndarray) -> Value:
    return x.at[places.astype(np.uint32)].get(mode="promise_in_bounds")


class MassAction:
    """`places` gives the position, among the variables, of each species that the steps change."""

    def __init__(
        self,
        laws: Sequence[tuple[Step, Polynomial]],
        structure: Structure,
        places: Mapping[str, int],
    ) -> None:
        self.size, self.param_index = len(places), structure.param_index
        index, steps = structure.species_index, [step for step, terms in laws for _ in terms]
        taken, bases = zip(*(term for _, terms in laws for term in terms), strict=True)
        self.factors = np.array([weight for _, terms in laws for weight in terms.values()])
        self.bases = {base: place for place, base in enumerate(dict.fromkeys(bases))}
        self.base_of = np.array([self.bases[base] for base in bases])

        width = max(1, *map(len, taken))
        # Short rows are padded with a species one past the last, whose amount is 1.
        self.reactants = np.array([row + (len(index),) * (width - len(row)) for row in taken]).T
        variable = np.array([*(places.get(name, self.size) for name in index), self.size])
        entries = sorted(
            (places[name], reaction, change)
            for reaction, step in enumerate(steps)
            for name, change in step.change().items()
        )
        table = np.array(entries).reshape(-1, 3).T
        self.rows, self.columns, self.changes = table[0].astype(int), table[1].astype(int), table[2]
        # Each variable's terms in runs of equal length, its last filled up with terms of weight 0.
        counts = np.bincount(self.rows, minlength=self.size)
        ends, runs = np.cumsum(counts), -(-counts // _RUN)
        self._owners = np.repeat(np.arange(self.size), runs)
        firsts = (ends - counts - _RUN * (np.cumsum(runs) - runs))[self._owners]
        wanted = firsts + _RUN * np.arange(len(firsts)) + np.arange(_RUN)[:, None]
        terms = np.minimum(wanted, ends[self._owners] - 1)
        self._runs = list(
            zip(self.changes[terms] * (terms == wanted), self.columns[terms], strict=True)
        )
        variables = variable[self.reactants][:, self.columns]
        self._factor, self._term = np.nonzero(variables < self.size)
        # Where in the Jacobian each of `slopes` is to be added.
        self.entries = self.rows[self._term], variables[self._factor, self._term]

    def _constants(self, scope: Scope, values: Value, inputs: Mapping[str, object]) -> Value:
        def is_plain(base: Expression) -> bool:
            return (
                type(base) is Symbol and base.name in self.param_index and base.name not in inputs
            )

        places = [self.param_index[base.name] if is_plain(base) else 0 for base in self.bases]  # type: ignore[union-attr]
        table = jnp.append(jnp.asarray(values), 0.0)[np.array(places)]
        others = {place: base for base, place in self.bases.items() if not is_plain(base)}
        if others:
            worked_out = jnp.array([scope.number(base) for base in others.values()])
            table = table.at[np.array(list(others))].set(worked_out)
        return self.factors * table[self.base_of]

    def rates(self, scope: Scope, amounts: Value, values: Value, inputs: Mapping) -> Value:
        """These reactions' share of each variable's rate of change."""
        amounts, fluxes = jnp.append(amounts, 1.0), self._constants(scope, values, inputs)
        for species in self.reactants:
            fluxes *= _take(amounts, species)
        shares = sum(changes * _take(fluxes, columns) for changes, columns in self._runs)
        return jnp.zeros(self.size).at[self._owners].add(shares, indices_are_sorted=True)

    def slopes(self, scope: Scope, amounts: Value, values: Value, inputs: Mapping) -> Value:
        taken = jnp.append(amounts, 1.0)[self.reactants]
        others = [jnp.prod(jnp.delete(taken, place, axis=0), axis=0) for place in range(len(taken))]
        slopes = self._constants(scope, values, inputs) * jnp.stack(others)
        return self.changes[self._term] * slopes[self._factor, self.columns[self._term]]
