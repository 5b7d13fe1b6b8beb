"""Statistics of an ensemble whose paths were never kept."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsim.errors import ModelError, abridge
from jaxsim.network.description import counted
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced
from jaxsim.network.stamps import stamp_of
from jaxsim.results.result import Origin, Sampled, checked_sizes, rank_of, record, static

if TYPE_CHECKING:
    import xarray

MOST_PAIRED = 48  # names whose covariances are kept
_FEW_BINS, _FEW_MOLECULES = 20, 5


def pairs(names: int) -> tuple[np.ndarray, ...]:
    """The places of the names whose products are summed: (1, 0), (2, 0), (2, 1), ..."""
    return np.tril_indices(names if names <= MOST_PAIRED else 0, -1)


@record
class Histogram:
    """How many chains had each combination of values, from `lows` up, at each time."""

    tally: Value  # (*sweep, times, *sizes)
    names: tuple[str, ...] = static()
    lows: tuple[int, ...] = static()

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.tally.shape[-len(self.names) :]

    def over(self, lows: Sequence[int], sizes: Sequence[int]) -> "Histogram":
        """Padded or cut to other ranges."""
        xp, tally = array_module(self.tally), self.tally
        for axis, old, new, size in zip(range(-len(lows), 0), self.lows, lows, sizes, strict=True):
            places = np.arange(size) + new - old
            inside = (places >= 0) & (places < tally.shape[axis])
            tally = xp.take(tally, places * inside, axis) * inside.reshape(-1, *[1] * (-1 - axis))
        return Histogram(tally, self.names, tuple(lows))

    def trimmed(self) -> "Histogram":
        """Over just the values that occur."""
        where = np.nonzero(np.asarray(self.tally).reshape(-1, *self.sizes).any(0))
        lows = [low + int(min(at, default=0)) for low, at in zip(self.lows, where, strict=True)]
        return self.over(lows, [int(np.ptp(at)) + 1 if at.size else 1 for at in where])

    def is_cut(self, reached: Value) -> Value:
        """Where some of the chains that got there lie outside the range."""
        return self.tally.sum(tuple(range(-len(self.names), 0))) < reached


def _pooled(pieces: Sequence[tuple[Histogram, Value]]) -> Histogram:
    """The sum of histograms, each with its `reached`, over the range that all of them know."""
    ranges = np.array([(own.lows, np.add(own.lows, own.sizes)) for own, _ in pieces])
    # Only a given size cuts values off, and its bins start at 0.
    cut = [not any(x.lows) and (is_traced(x) or bool(x.is_cut(n).any())) for x, n in pieces]
    if any(cut):
        lows, ends = ranges[cut, 0].max(0), ranges[cut, 1].min(0)
    else:
        lows, ends = ranges[:, 0].min(0), ranges[:, 1].max(0)
    names = pieces[0][0].names
    sizes = checked_sizes(names, (ends - lows).tolist())
    tally = sum(own.over(lows.tolist(), sizes).tally for own, _ in pieces)
    return Histogram(tally, names, tuple(lows.tolist()))


@record
class Statistics(Sampled):
    """Sums over chains, from which the shared questions are answered. Variances divide by n - 1.

    Statistics of separate pieces of a study merge: `first + second`.
    """

    times: Value
    centre: Value  # (*sweep, times, names): near the mean, so that the sums do not cancel
    powers: Value  # (*sweep, times, names, 4): sums of the first four powers of value - centre
    products: Value  # (*sweep, times, pairs): sums of products, in the order of `pairs`
    reached: Value  # (*sweep, times): the chains that got there
    firings: Value  # (*sweep,), over all chains
    histograms: tuple[Histogram, ...]
    pieces: Value  # (pieces, 4): the seed's two words, the first chain, and how many
    origin: Origin
    order: tuple[str, ...] = static()
    n: int = static()
    study: str | None = static(default=None)  # in a checkpoint, a digest of the call it belongs to

    @property
    def names(self) -> tuple[str, ...]:
        return self.order

    @property
    def failed(self) -> Value:
        """How many chains were flagged, at each point of the sweep."""
        return self.n - self.reached[..., -1].astype(int)

    def _place(self, name: str) -> int:
        if name not in self.order:
            raise self._unknown(name)
        return self.order.index(name)

    def _average(self, sums: Value, extra_axes: int = 0) -> Value:
        """NaN at the times that some chain did not reach."""
        complete = (self.reached == self.n).reshape(*self.reached.shape, *[1] * extra_axes)
        return array_module(sums).where(complete, sums / self.n, np.nan)

    def _moment(self, name: str, power: int) -> Value:
        return self._average(self.powers[..., self._place(name), power - 1])

    def mean(self, name: str) -> Value:
        return self.centre[..., self._place(name)] + self._moment(name, 1)

    def cov(self, a: str, b: str) -> Value:
        low, high = sorted([self._place(a), self._place(b)])
        if a != b and not self.products.shape[-1]:
            raise ModelError(f"Covariances are kept for {MOST_PAIRED} names at most: pass save=.")
        product = (
            self._moment(a, 2)
            if a == b
            else self._average(self.products[..., high * (high - 1) // 2 + low])
        )
        cov = (product - self._moment(a, 1) * self._moment(b, 1)) * self.n / max(self.n - 1, 1)
        return array_module(cov).maximum(cov, 0.0) if a == b else cov

    def _fourth_central_moment(self, name: str) -> Value:
        m1, m2, m3, m4 = (self._moment(name, power) for power in range(1, 5))
        return m4 - 4 * m3 * m1 + 6 * m2 * m1**2 - 3 * m1**4

    def _histogram(self, names: Sequence[str]) -> tuple[Histogram, Value]:
        """The histogram of these names, and where a given size has cut values off it."""
        for whole in sorted(self.histograms, key=lambda histogram: len(histogram.names)):
            if names and set(names) <= set(whole.names):
                xp, count = array_module(whole.tally), len(whole.names)
                axes = [whole.names.index(name) - count for name in names]
                cut = whole.is_cut(self.reached)
                tally = xp.moveaxis(whole.tally, axes, range(-len(axes), 0))
                tally = tally.sum(tuple(range(-count, -len(axes))))
                if len(axes) < count:  # what was cut off could belong in any of these bins
                    tally = xp.where(cut.reshape(*cut.shape, *[1] * len(axes)), np.nan, tally)
                return Histogram(tally, tuple(names), tuple(whole.lows[a] for a in axes)), cut
        wanted = names[0] if len(names) == 1 else tuple(names)
        raise ModelError(f"That needs a histogram: pass histogram=[{wanted!r}] to js.statistics.")

    def pmf(self, *names: str, size: int | Sequence[int] | None = None) -> Value:
        histogram, cut = self._histogram(names)
        if min(histogram.lows) < 0:
            raise ModelError(f"{abridge(names)} takes negative values, so has no pmf of counts.")
        ends = np.add(histogram.lows, histogram.sizes)
        sizes = checked_sizes(names, ends.tolist() if size is None else size)
        beyond = (np.moveaxis(np.indices(sizes), 0, -1) >= ends).any(-1)
        unknown = cut.reshape(*cut.shape, *[1] * len(names)) & beyond
        tally = histogram.over([0] * len(names), sizes).tally
        return self._average(array_module(tally).where(unknown, np.nan, tally), len(names))

    def quantile(self, name: str, q: Any) -> Value:
        ranks, (histogram, cut) = rank_of(q, self.n), self._histogram([name])
        xp, tally = array_module(histogram.tally, ranks), histogram.tally
        ranks = ranks.reshape(*ranks.shape, *[1] * tally.ndim)
        below = (tally.cumsum(-1) < ranks).sum(-1)
        known = (self.reached == self.n) & (tally.sum(-1) >= ranks[..., 0])
        if name not in self.network.species:  # an observable may have been cut off from below
            known &= ~cut
        self._refuse_coarse(name, histogram)
        return xp.where(known, histogram.lows[0] + below, np.nan)

    def _refuse_coarse(self, name: str, histogram: Histogram) -> None:
        """Rounding leaves nothing of a small fraction."""
        bins = histogram.lows[0] + np.arange(histogram.sizes[0])
        if is_traced(self.powers) or name in self.network.structure.totals:
            return
        few = _FEW_MOLECULES if name in self.network.species else _FEW_BINS
        is_small = np.abs(bins)[np.reshape(histogram.tally, (-1, len(bins))).any(0)] < few
        is_uncut = histogram.tally.sum(-1) == self.n
        is_rounded = np.abs(histogram.tally @ bins / self.n - self.mean(name)) > 1e-9
        if is_small.all() and (is_rounded & is_uncut).any():
            raise ModelError(
                f"A histogram rounds {name!r} to whole numbers, which is too coarse for its "
                f"distribution. Use js.simulate, or an observable such as '1000*{name}'."
            )

    def band(self, name: str) -> tuple[Value, Value, str]:
        mean, std = self.mean(name), self.std(name)
        return mean - std, mean + std, "± 1 sd"

    def distribution_at(self, name: str, index: int) -> tuple[np.ndarray, np.ndarray]:
        histogram, _ = self._histogram([name])
        self._refuse_coarse(name, histogram)
        (occurring,) = np.nonzero(np.asarray(histogram.tally[index]))
        return occurring + histogram.lows[0], np.asarray(histogram.tally[index])[occurring] / self.n

    def about(self, centre: Value) -> tuple[Value, Value]:
        """`powers` and `products` about another centre."""
        xp, by = array_module(self.powers), self.centre - centre
        sums = [
            xp.broadcast_to(self.reached[..., None], by.shape),
            *xp.moveaxis(self.powers, -1, 0),
        ]
        powers: list[Value] = [
            sum(math.comb(p, k) * sums[k] * by ** (p - k) for k in range(p + 1))
            for p in range(1, 5)
        ]
        a, b = pairs(len(self.order))
        moved = by[..., a] * powers[0][..., b] + by[..., b] * sums[1][..., a]
        return xp.stack(powers, -1), self.products + moved

    def merge(self, *others: "Statistics") -> "Statistics":
        """The statistics of all these pieces' chains together."""
        total = self
        for other in others:
            _check_mergeable(total, other)
            total = total.extended(other)
        return total

    def extended(self, other: "Statistics") -> "Statistics":
        """`merge`, unchecked."""
        powers, products = other.about(self.centre)
        return dataclasses.replace(
            self,
            powers=self.powers + powers,
            products=self.products + products,
            reached=self.reached + other.reached,
            firings=self.firings + other.firings,
            histograms=tuple(
                _pooled([(ours, self.reached), (theirs, other.reached)])
                for ours, theirs in zip(self.histograms, other.histograms, strict=True)
            ),
            pieces=array_module(self.pieces).concatenate([self.pieces, other.pieces]),
            n=self.n + other.n,
            study=None,
        )

    __add__ = merge

    def __radd__(self, other: Any) -> "Statistics":
        """For `sum`, which starts from 0."""
        return self if type(other) is int and other == 0 else NotImplemented

    def to_xarray(self) -> "xarray.Dataset":
        """The mean, variance and standard error of the mean of each name, over (*sweep, time)."""
        answers = {"mean": self.mean, "var": self.var, "sem": self.standard_error}
        variables = {
            f"{name}_{kind}": answers[kind](name) for name in self.names for kind in answers
        }
        return self._dataset(variables, time=self.times)

    def __repr__(self) -> str:
        return self._summary(counted(self.n, "chain"), self._span(), abridge(self.names, 6))


def _describe(result: Statistics) -> Any:
    """What the pieces of one study have in common."""
    origin = result.origin
    histograms = [histogram.names for histogram in result.histograms]
    return {
        "the model": (
            (str(origin.network), origin.network.assigned),
            jax.tree.leaves(origin.network),
        ),
        "the method": (repr(origin.method), []),
        "the times": ("", [result.times, origin.t0]),
        "the sweep": (origin.swept.names, origin.swept.values),
        "what is saved": ((result.order, histograms), []),
    }


def _check_mergeable(a: Statistics, b: Any) -> None:
    if not isinstance(b, Statistics):
        raise ModelError(f"Statistics merge only with Statistics, not {type(b).__name__}.")
    if is_traced(a, b):
        return
    for (what, ours), theirs in zip(_describe(a).items(), _describe(b).values(), strict=True):
        if ours[0] != theirs[0] or not all(
            np.array_equal(x, y, equal_nan=True) for x, y in zip(ours[1], theirs[1], strict=True)
        ):
            raise ModelError(f"These statistics cannot merge: they differ in {what}.")
    if len({stamp_of(own.origin.network.structure) for own in (a, b)} - {None}) > 1:
        raise ModelError("These statistics cannot merge: their Python propensities differ.")
    ours, theirs = np.asarray(a.pieces)[:, None], np.asarray(b.pieces)
    overlap = (ours[..., 2] < theirs[:, 2:].sum(-1)) & (theirs[:, 2] < ours[..., 2:].sum(-1))
    if (overlap & (ours[..., :2] == theirs[:, :2]).all(-1)).any():
        raise ModelError(
            "These statistics hold the same chains, which would count twice. Give each piece its "
            "own first_chain= or seed=."
        )
