"""Means, covariances and higher moments, from a closure."""

import dataclasses
import functools
import html
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, SimulationError, abridge, suggest
from jaxsim.network.expression import Call, Symbol, call, linear_terms
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.network.rates import Scope
from jaxsim.network.switches import JUMPING
from jaxsim.results import distribution_plots, plots
from jaxsim.results.distribution import Distribution
from jaxsim.results.result import Origin, Outcome, Result, record, static
from jaxsim.results.storage import storable

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.axes import Axes


@storable
@dataclasses.dataclass(frozen=True)
class Closure:
    name: str
    order: int

    def __repr__(self) -> str:
        if self.name == "linear_noise":
            return "linear noise approximation"
        return f"{self.name} closure of order {self.order}"


@record
class Moments(Result):
    """Answers have the shape (*sweep, times), or (*sweep,) if it is stationary and `times` is None.

    Only the maximum-entropy closure knows a whole distribution, and so `pmf` and `quantile`.
    """

    times: Value
    means: Value  # (*sweep, times, species)
    covariance: Value  # (*sweep, times, species, species); NaN at order 1
    higher: Value  # (*sweep, times, species, order - 2): central moments from the third on
    values: Value  # (*sweep, times, parameters), for observables to read
    origin: Origin
    jacobian: Value = None  # of the closed equations at rest, in some basis
    density: Distribution | None = None
    start: Any = None  # for `rebuild`, which finds the density if the moments did not need it
    rebuild: Callable[..., Distribution] | None = static(default=None)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.network.species, *self.network.observables)

    @property
    def order(self) -> int:
        """The degree of the highest moments that were followed."""
        return self.method.order

    @property
    def failed(self) -> Value:
        """Where the closure broke down, under on_failure="flag"."""
        return array_module(self.means).isnan(self.means).any(-1)

    def _weights(self, name: str) -> np.ndarray | None:
        """Of each species, if the name is a weighted sum of them."""
        structure = self.network.structure
        if not isinstance(name, str) or name not in {*structure.species, *structure.definitions}:
            raise ModelError(f"This result has no {name!r}. {suggest(name, self.names)}")
        is_species = name in structure.species_index
        terms = {name: 1.0} if is_species else linear_terms(structure.definitions[name])
        if terms is None or not terms.keys() <= structure.species_index.keys():
            return None
        return np.array([terms.get(species, 0.0) for species in structure.species])

    def _expansion(self, name: str) -> tuple[Value, Value, Value]:
        """An observable at the means, its gradient, and its Hessian times the covariance."""
        structure, extras = self.network.structure, self.network.extras

        calls = [
            node
            for node in structure.nodes([Symbol(name)])
            if isinstance(node, Call) and structure.reads_counts(node)
        ]
        jumps = [node for node in calls if node.function in JUMPING]
        corners = [
            call("eq", node, argument)
            for node in calls
            if node.function in ("abs", "min", "max")
            for argument in node.arguments
        ]

        def at(means: Value, covariance: Value, values: Value, t: Value) -> tuple[Value, ...]:
            def read(amounts: Value) -> Value:
                return jnp.float64(Scope(structure, amounts, values, extras, t)[name])

            def differs(formulas: list[Call], moves: Value) -> Value:
                def branches(amounts: Value) -> Value:
                    scope = Scope(structure, amounts, values, extras, t)
                    return jnp.array([*map(scope.number, formulas)])

                return (jax.vmap(branches)(means + moves) != branches(means)).any()

            # Each species in turn goes a few standard deviations out, and takes the others along.
            moves = 4 * covariance / jnp.sqrt(jnp.diag(covariance)[:, None] + 1e-300)
            moves = jnp.vstack([moves, -moves])
            # A corner where a count runs out is only a guard, so these stop short of that.
            room = jnp.maximum(means - 0.5, means / 2)
            share = jnp.where(moves < -room, room / -moves, 1.0).min(1, keepdims=True)
            is_near = differs(jumps, moves) | differs(corners, jnp.nan_to_num(share * moves))
            return read(means), jax.grad(read)(means), jax.hessian(read)(means), is_near

        t = np.float64(0) if self.times is None else self.times
        each = jnp.vectorize(at, signature="(s),(s,s),(p),()->(),(s),(s,s),()")
        found = each(self.means, self.covariance, self.values, t)
        value, slope, curvature, is_near = found if is_traced(found) else map(np.asarray, found)
        if not is_traced(is_near) and (is_near & ~self.failed).any():
            warnings.warn(
                f"{name!r} jumps within the spread of the counts, or has a corner there, and a "
                "closure cannot tell its moments, so they are NaN. Use closure='maxent' or "
                "js.master.",
                RuntimeWarning,
                stacklevel=3,
            )
        unknown = array_module(is_near).where(is_near, np.nan, 0.0)
        value, slope = value + unknown, slope + unknown[..., None]
        return value, slope, curvature @ self.covariance

    def mean(self, name: str) -> Value:
        if (weights := self._weights(name)) is not None:
            return self.means @ weights
        if self._has_distribution:
            return self.distribution.mean(name)
        value, _, bend = self._expansion(name)
        return value + (bend.trace(axis1=-2, axis2=-1) / 2 if self.order > 1 else 0.0)

    def cov(self, a: str, b: str) -> Value:
        first, second = self._weights(a), self._weights(b)
        if first is not None and second is not None:
            return self.covariance @ second @ first
        if self._has_distribution:
            return self.distribution.cov(a, b)
        (_, left, bend), (_, right, other) = self._expansion(a), self._expansion(b)
        terms = left[..., None] * self.covariance * right[..., None, :] + bend * other.mT / 2
        return terms.sum((-2, -1))

    def moment(self, name: str, k: int, central: bool = False) -> Value:
        """The mean of a species to the power `k`, up to the order; `central` is about its mean.

        >>> round(float(js.moments.stationary(js.models.schlogl()).moment("X", 2)))
        2461
        """
        species = self.network.structure.species_index
        if not isinstance(name, str) or name not in species:
            raise ModelError(f"moment takes a species, not {name!r}. {suggest(name, species)}")
        if k not in range(self.order + 1):
            raise ModelError(f"This result has the moments 0 to {self.order}, and not {k!r}.")
        mean, higher = self.mean(name), self.higher[..., species[name], :]
        known = [1 + 0 * mean, 0 * mean, self.var(name)]
        known += [higher[..., j] for j in range(higher.shape[-1])]
        if central:
            return known[k]
        return sum(float(math.comb(k, j)) * known[j] * mean ** (k - j) for j in range(k + 1))

    @property
    def eigenvalues(self) -> Value:
        """Of the closed equations at rest, the slowest first, along a last axis.

        The state is stable if every real part is negative.
        """
        if self.jacobian is None:
            raise ModelError("Eigenvalues belong to a steady state: use js.moments.stationary.")
        xp = array_module(self.jacobian)
        # An equation that adds nothing, as for the square of a gene's 0 or 1, is marked by -inf.
        idle = self.jacobian == -np.inf
        matrix = xp.where(xp.isfinite(self.jacobian), self.jacobian, 0.0)
        far = -2 * abs(matrix).sum((-2, -1), keepdims=True) - 1
        found = xp.linalg.eigvals(xp.where(idle, far, matrix))
        found = xp.take_along_axis(found, xp.argsort(-found.real, axis=-1), -1)
        counts = found.shape[-1] - idle.sum((-2, -1))
        found = xp.where(np.arange(found.shape[-1]) < counts[..., None], found, -np.inf)
        found = xp.where(self.failed[..., None], np.nan, found)
        return found if is_traced(found) else found[..., : counts.max()]

    @property
    def relaxation_times(self) -> Value:
        """One for each eigenvalue: the time in which its mode shrinks by a factor e."""
        with np.errstate(divide="ignore"):
            return 1 / abs(self.eigenvalues.real)

    @functools.cached_property
    def distribution(self) -> Distribution:
        """The maximum-entropy law with these moments, to sample, plot or start from."""
        if self.rebuild is not None:
            return self.rebuild(self)
        if self.density is None:
            raise ModelError(
                f"The {self.method!r} gives moments and no distribution. "
                "Use closure='maxent', js.master or js.statistics."
            )
        return self.density

    @property
    def _has_distribution(self) -> bool:
        return self.density is not None or self.rebuild is not None

    def without_bulk(self) -> Any:
        """A file holds no function, so a density that was put off is found now, if it can be."""
        try:
            density = self.distribution
        except (ModelError, SimulationError):
            density = None
        return dataclasses.replace(self, density=density, start=None, rebuild=None)

    @property
    def bounds(self) -> dict[str, tuple[int, int]]:
        """The range of each species in the support, to give as `bounds=`."""
        return self.distribution.bounds

    def quantile(self, name: str, q: Any) -> Value:
        found = self.distribution.quantile(name, q)
        return array_module(found, self.means).where(self.failed, np.nan, found)[()]

    def pmf(self, *names: str, size: int | Sequence[int] | None = None) -> Value:
        found = self.distribution.pmf(*names, size=size)
        failed = self.failed[..., *(None,) * len(names)]
        return array_module(found, failed).where(failed, np.nan, found)

    def distribution_at(self, name: str, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.distribution.distribution_at(name, index)

    def band(self, name: str) -> tuple[Value, Value, str]:
        if self.density is not None:
            return super().band(name)
        mean, spread = self.mean(name), self.std(name)
        return mean - spread, mean + spread, "± sd"

    def plot(self, names: str | Iterable[str] | None = None, ax: "Axes | None" = None) -> "Axes":
        """Means with a band against time or a sweep; at one steady state, the pmf or error bars."""
        chosen = plots.chosen(self.names, names)
        if self.times is not None:
            return super().plot(names, ax)
        if self.sweep:
            ax = distribution_plots.swept(self, chosen, ax)
            return plots.finish(ax, [*self.sweep][-1], ax.get_ylabel(), self._note(chosen))
        if self.density is not None or (self.rebuild and len(self.network.species) <= 3):
            return self.plot_histogram(names, ax=ax)
        means, spreads = ([answer(name) for name in chosen] for answer in (self.mean, self.std))
        ax, labels = plots.axes(ax), [plots.literal(name) for name in chosen]
        ax.errorbar(labels, means, spreads, fmt="o", capsize=4, label=repr(self.method))
        return plots.finish(ax, "", "stationary amount", self._note(chosen))

    def _note(self, names: Sequence[str]) -> str:
        return f"mean, {self.band(names[0])[2]}" if names else ""

    def plot_histogram(
        self, names: str | Iterable[str] | None = None, time: float | None = None, ax: Any = None
    ) -> "Axes":
        """Bars at the saved time nearest to `time`, by default the last."""
        return self.distribution.plot_histogram(names, time, ax)

    def _table(self) -> "xarray.Dataset":
        variables = {
            f"{name}_{kind}": getattr(self, kind)(name)
            for name in self.names
            for kind in ("mean", "var")
        }
        return self._dataset(variables, **({} if self.times is None else {"time": self.times}))

    def to_xarray(self) -> "xarray.Dataset":
        """The mean and variance of each name and, if it is known, the pmf of each species."""
        dataset = self._table()
        if self.density is not None:
            whole = self.density.to_xarray()
            dataset.update(whole[[f"{name}_pmf" for name in self.network.species]])
        return dataset

    def to_pandas(self) -> "pandas.DataFrame":
        """Means and variances, with a row for each time and point of the sweep."""
        dataset = self._table()
        return (dataset if dataset.dims else dataset.expand_dims("row")).to_dataframe()

    def __repr__(self) -> str:
        when = "stationary" if self.times is None else self._span()
        return self._summary(when, abridge(self.names, 6))

    def _repr_html_(self) -> str:
        if self.times is not None:
            return super()._repr_html_()
        rows = [
            f"<tr><th>{html.escape(name)}</th><td>{self.mean(name):.6g}</td>"
            f"<td>{self.std(name):.6g}</td></tr>"
            for name in (plots.chosen(self.names, None) if self.means.ndim == 1 else ())
        ]
        table = f"<table><tr><th></th><th>mean</th><th>sd</th></tr>{''.join(rows)}</table>"
        return Outcome._repr_html_(self) + (table if rows else "")
