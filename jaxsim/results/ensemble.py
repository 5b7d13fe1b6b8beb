"""The saved paths of many chains."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, abridge
from jaxsim.network.description import counted
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import Input, is_traced
from jaxsim.results.final import Final
from jaxsim.results.result import Origin, Sampled, checked_sizes, free_name, rank_of, record, static

if TYPE_CHECKING:
    import xarray


def gap_value(dtype: np.dtype) -> float:
    """What stands at the times that a failed chain did not reach."""
    return {"f": np.nan, "i": -1, "u": 0}[dtype.kind]


@record
class Ensemble(Sampled):
    """`run["P"]` has the shape (*sweep, n, times). Variances divide by n - 1.

    A chain flagged in `status` has -1 (NaN among floats) at the times it did not reach.
    """

    times: Value
    counts: Value  # (*sweep, n, count_names, times)
    reals: Value  # (*sweep, n, real_names, times)
    status: Value  # (*sweep, n)
    reached: Value  # (*sweep, n): how many of the times are filled in
    firings: Value  # (*sweep, n)
    final: Final
    first_chain: Value
    per_chain: dict[str, Value]
    origin: Origin
    count_names: tuple[str, ...] = static()
    real_names: tuple[str, ...] = static()
    order: tuple[str, ...] = static()

    @property
    def names(self) -> tuple[str, ...]:
        return self.order

    @property
    def n(self) -> int:
        """The number of chains at each point of the sweep."""
        return np.shape(self.status)[-1]

    def __contains__(self, name: object) -> bool:
        return name in self.order

    def __iter__(self) -> Iterator[str]:
        return iter(self.order)

    def __getitem__(self, name: str) -> Value:
        for names, values in ((self.count_names, self.counts), (self.real_names, self.reals)):
            if name in names:
                return values[..., names.index(name), :]
        return self._constant(name)

    def _constant(self, name: str) -> Value:
        """A parameter that the run did not change, which there was no need to save."""
        network, varied = self.network, self.sweep | self.per_chain
        structure = network.structure
        if name not in structure.params or name in structure.changing_params:
            raise self._unknown(name)
        shape = (*np.shape(self.status), len(self.times))
        if name in self.final.changing:  # an earlier run's events could set it
            return array_module(self.final.changed).broadcast_to(self.final[name][..., None], shape)
        later = {axis: len(self.sweep) - place for place, axis in enumerate(self.sweep)}
        varied = {
            own: values.reshape(-1, *[1] * (1 if own in self.per_chain else later[own] + 1))
            for own, values in varied.items()
            if own not in network.extras
        }
        varied |= {name: x[..., None] for name, x in self.final.first_counts.items()}
        value = (varied | network.starting_values(varied)).get(name, network.params[name])
        if isinstance(value, Input):
            value = value(self.times)
        elif name in network.extras:
            raise self._unknown(name)
        return array_module(value).broadcast_to(value, shape)

    def _complete(self, answer: Value, extra_axes: int = 0) -> Value:
        """NaN at the times that some chain did not reach."""
        xp = array_module(answer, self.reached)
        known = xp.arange(np.shape(self.times)[-1]) < self.reached.min(-1)[..., None]
        return xp.where(known.reshape(*known.shape, *[1] * extra_axes), answer, np.nan)

    def mean(self, name: str) -> Value:
        return self._complete(self[name].mean(-2, dtype=float))

    def _centred(self, name: str) -> Value:
        return self[name] - self.mean(name)[..., None, :]

    def cov(self, a: str, b: str) -> Value:
        left = self._centred(a)
        right = left if a == b else self._centred(b)
        return array_module(left).einsum("...nt,...nt->...t", left, right) / max(self.n - 1, 1)

    def _fourth_central_moment(self, name: str) -> Value:
        return (self._centred(name) ** 4).mean(-2)

    def quantile(self, name: str, q: Any) -> Value:
        ranks = rank_of(q, self.n) - 1
        xp = array_module(self[name], ranks)
        by_time = xp.sort(xp.moveaxis(self[name], -2, -1).copy(), -1)
        return self._complete(xp.moveaxis(by_time, -1, 0)[ranks])

    def pmf(self, *names: str, size: int | Sequence[int] | None = None) -> Value:
        if not names:
            raise ModelError("Name the species: run.pmf('P'), or run.pmf('M', 'P') for both.")
        paths = [self[name] for name in names]
        xp = array_module(*paths)
        paths = [xp.nan_to_num(xp.round(x)) if x.dtype.kind == "f" else x for x in paths]
        if not is_traced(paths):
            size = [max(int(x.max()), 0) + 1 for x in paths] if size is None else size
            for name, x in zip(names, paths, strict=True):
                if (x[self.status == 0] < 0).any():
                    raise ModelError(f"{name!r} takes negative values, so it has no pmf of counts.")
        elif size is None:
            raise ModelError("Under jit or vmap, pmf needs size=, the number of counts from 0.")
        sizes, leading = checked_sizes(names, size), paths[0][..., 0, :].shape
        bins = math.prod(leading) * math.prod(sizes)
        cell, inside = xp.arange(math.prod(leading)).reshape(*leading[:-1], 1, -1), True
        for x, length in zip(paths, sizes, strict=True):
            cell, inside = cell * length + x.astype(int), inside & (x >= 0) & (x < length)
        cell = xp.where(inside, cell, bins).ravel()
        tally = (
            jnp.bincount(cell, length=bins + 1) if xp is jnp else np.bincount(cell, None, bins + 1)
        )
        return self._complete(tally[:bins].reshape(*leading, *sizes) / self.n, len(sizes))

    def examples(self, name: str) -> Value:
        return self._with_gaps(name, slice(3))

    def distribution_at(self, name: str, index: int) -> tuple[np.ndarray, np.ndarray]:
        values, counts = np.unique(self._with_gaps(name)[:, index], return_counts=True)
        return values, counts / self.n

    def _with_gaps(self, name: str, chains: slice = slice(None)) -> np.ndarray:
        values, reached = np.asarray(self[name][..., chains, :]), np.asarray(self.reached)
        if (reached == len(self.times)).all():
            return values
        return np.where(np.arange(len(self.times)) < reached[..., chains, None], values, np.nan)

    def to_xarray(self) -> "xarray.Dataset":
        """One variable a name, over (*sweep, chain, time). Values never reached are NaN."""
        self._refuse_batched()
        variables = {name: self._with_gaps(name) for name in self.names}
        chains = self.first_chain + np.arange(self.n)
        dataset = self._dataset(variables, chain=chains, time=self.times)
        axis = list(dataset.coords)[len(self.sweep)]
        for name, values in self.per_chain.items():
            dataset.coords[free_name(name, dataset.variables)] = axis, np.asarray(values)
        return dataset

    def without_bulk(self) -> "Ensemble":
        return dataclasses.replace(self, counts=self.counts[..., :0], reals=self.reals[..., :0])

    def with_bulk(self, variables: Sequence[np.ndarray]) -> "Ensemble":
        by_name = dict(zip(self.names, variables, strict=True))

        def stacked(names: tuple[str, ...], blank: np.ndarray) -> np.ndarray:
            array = np.empty((*blank.shape[:-1], len(self.times)), blank.dtype)
            gap = gap_value(array.dtype)
            for place, name in enumerate(names):
                array[..., place, :] = np.where(np.isnan(by_name[name]), gap, by_name[name])
            return array

        counts, reals = stacked(self.count_names, self.counts), stacked(self.real_names, self.reals)
        return dataclasses.replace(self, counts=counts, reals=reals)

    def __repr__(self) -> str:
        failed = 0 if is_traced(self.status) else int(np.count_nonzero(self.status))
        chains = counted(self.n, "chain") + (f" ({failed:,} failed)" if failed else "")
        return self._summary(chains, self._span(), abridge(self.names, 6))
