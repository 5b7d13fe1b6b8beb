"""What a fit found."""

import html
import math
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.errors import ModelError, abridge
from jaxsim.inference.fitting import plots
from jaxsim.inference.likelihood.free import name_of, slots_of, unpacked
from jaxsim.inference.likelihood.likelihood import SEARCH_DEFAULTS, Likelihood
from jaxsim.inference.likelihood.measurements import Measurements, as_tables
from jaxsim.network.functions import Value
from jaxsim.results.result import Origin, Outcome, record, static

if TYPE_CHECKING:
    import pandas
    import xarray

_ENTANGLED = 0.98  # a correlation at which either error is 5 times what it would be alone


@record
class Fit(Outcome):
    """Maximum-likelihood values. `network` is the model with them in place.

    `free` labels each number that was fitted. Those of an input or a pytree are "w[0]", "w[1]", ...
    """

    values: Value
    covariance: Value  # in the order of `free`; NaN for what is unidentifiable or at a limit
    log_likelihood: Value
    starts: Value  # the log-likelihood at which each search ended
    initial: Any
    origin: Origin
    free: tuple[str, ...] = static()
    logarithmic: tuple[bool, ...] = static()
    confounded: tuple[tuple[str, ...], ...] = static()  # sets that the data cannot tell apart
    converged: bool = static()
    evaluations: int = static()
    data: tuple[Measurements, ...] = static()
    used_bounds: tuple = static()

    @property
    def via(self) -> str:
        """The route to the likelihood."""
        return self.origin.method

    @property
    def params(self) -> dict[str, Any]:
        """The fitted values, with an input or a pytree in its own form."""
        slots = slots_of(self.network, dict.fromkeys(map(name_of, self.free)))
        found = unpacked(self.network, slots, np.asarray(self.values))
        return {name: x if name in self.network.extras else float(x) for name, x in found.items()}

    @property
    def unidentifiable(self) -> tuple[str, ...]:
        """The free names that the data do not determine."""
        return tuple(name for name in self.free if any(name in own for own in self.confounded))

    @property
    def standard_errors(self) -> dict[str, float]:
        """inf for a value that is unidentifiable, and NaN for one that a limit holds."""
        errors = zip(self.free, np.sqrt(np.diag(self.covariance)).tolist(), strict=True)
        return dict(errors) | dict.fromkeys(self.unidentifiable, math.inf)

    @property
    def at_limits(self) -> tuple[str, ...]:
        """The free names that a limit holds."""
        return tuple(name for name, error in self.standard_errors.items() if math.isnan(error))

    @property
    def correlation(self) -> np.ndarray:
        """In the order of `free`."""
        errors = np.sqrt(np.diag(self.covariance))
        return np.asarray(self.covariance) / np.outer(errors, errors)

    @property
    def bounds(self) -> dict[str, tuple[int, int]]:
        """Those of the master equation, to give as `bounds=` under jit."""
        return dict(self.used_bounds)

    @property
    def observations(self) -> int:
        """The number of rows fitted, which is the n of `bic`."""
        return sum(map(len, self.data))

    @property
    def aic(self) -> float:
        """Akaike's information criterion. Of two fits to the same data, the lower is better."""
        return 2 * len(self.free) - 2 * float(self.log_likelihood)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, which charges more for a value than `aic`."""
        return len(self.free) * math.log(self.observations) - 2 * float(self.log_likelihood)

    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        """Wald intervals, made on the log scale for the values that were searched on it."""
        if not 0 < level < 1:
            raise ModelError(f"level must be between 0 and 1, not {level!r}.")
        values, errors = np.asarray(self.values), np.array(list(self.standard_errors.values()))
        reach = NormalDist().inv_cdf((1 + level) / 2) * np.array([[-1], [1]]) * errors
        with np.errstate(all="ignore"):
            ends = np.where(self.logarithmic, values * np.exp(reach / values), values + reach)
        return dict(zip(self.free, map(tuple, ends.T.tolist()), strict=True))

    @property
    def faults(self) -> list[str]:
        """What `fit` warns of."""
        found = [
            f"The data cannot tell {abridge(names)} apart. Fix one of them, or measure more."
            if len(names) > 1
            else f"The data do not determine {names[0]}. Fix it, or measure more."
            for names in self.confounded
        ]
        more = "particles=" if self.via == "particles" else "starts= or max_steps="
        stopped = f"The search did not converge, so its errors mean little. Raise {more}."
        return found if self.converged else [stopped]

    @property
    def notes(self) -> list[str]:
        """The faults, the values at limits, and the pairs that are barely separable."""
        held = [f"{name} is at a limit, so it has no standard error." for name in self.at_limits]
        pairs = [
            f"The data barely tell {self.free[i]} and {self.free[j]} apart: their correlation is "
            f"{self.correlation[i, j]:.3f}."
            for i, j in np.argwhere(np.triu(np.abs(self.correlation) > _ENTANGLED, 1))
        ]
        return [*self.faults, *held, *pairs]

    def plot(self, data: Any = None, ax: Any = None) -> Any:
        """The model over the fitted data, or over other `data`. Returns the axes.

        Snapshots get a histogram for each time, and so an array of axes. Given one `ax`, they are
        drawn against time instead.
        """
        tables = self.data if data is None else as_tables(data)
        options = {"initial": self.initial, "t0": self.origin.t0}
        defaults = SEARCH_DEFAULTS | {"max_work": 1e12}
        likelihood = Likelihood(self.network, tables, (), self.via, None, options, defaults)
        likelihood.find_bounds(likelihood.start, for_model=data is not None)
        return plots.over_data(likelihood, ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The estimates, errors and 95% intervals, along the dimension `parameter`."""
        low, high = np.array(list(self.intervals().values())).T
        errors = list(self.standard_errors.values())
        columns = {"estimate": self.values, "standard_error": errors, "low": low, "high": high}
        dataset = self._dataset(columns, parameter=self.free)
        scores = {"log_likelihood": float(self.log_likelihood), "aic": self.aic, "bic": self.bic}
        return dataset.assign_attrs(scores, converged=int(self.converged))

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each free name, with its 95% interval from `low` to `high`."""
        return self.to_xarray().to_dataframe()

    def _heading(self) -> str:
        return (
            f"Fit(log-likelihood {self.log_likelihood:.2f}, AIC {self.aic:.1f}, "
            f"BIC {self.bic:.1f}, {self.observations:,} rows, via {self.via})"
        )

    def __repr__(self) -> str:
        width = max(map(len, self.free))
        columns = zip(self.free, self.values, self.standard_errors.values(), strict=True)
        rows = [f"{name:{width}} = {x:.5g} ± {error:.2g}" for name, x, error in columns]
        return "\n  ".join([self._heading(), *rows, *self.notes])

    def _repr_html_(self) -> str:
        table = self.to_pandas().to_html(float_format="{:.4g}".format, index_names=False)
        notes = "".join(f"<div>{html.escape(note)}</div>" for note in self.notes)
        return f"<b>{html.escape(self._heading())}</b>{table}{notes}"
