"""The observer behind `statistics`: it adds each saved value to sums that all chains share."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.paths import Reading
from jaxsim.ensemble.state import State
from jaxsim.lockstep import Buffer, Chain, Output, Scalar, as_index, for_range, only_if
from jaxsim.methods.method import Scratch
from jaxsim.methods.system import MAX_COUNT
from jaxsim.results.statistics import pairs
from jaxsim.results.status import Status

_SAMPLE = Buffer("sample")  # the saved values, then the same less their centres
_MOST_UNROLLED = 12  # names


@dataclasses.dataclass(frozen=True)
class Sums(Reading):
    """For each time, "sums" has a count, four powers of each name, then the products of pairs.

    For each time, a histogram has its bins, and then how far in all values lay outside them.
    """

    histograms: tuple[tuple[str, ...], ...]

    @property
    def order(self) -> tuple[str, ...]:
        return self.readout.names[0] + self.readout.names[1]

    @property
    def row_length(self) -> int:
        return 1 + 4 * len(self.order) + len(pairs(len(self.order))[0])

    @property
    def scratch(self) -> Scratch:
        return {_SAMPLE.name: (2 * len(self.order) + 1, np.float64)}

    def outputs(self, times: int, sizes: Sequence[Sequence[int]]) -> dict[str, Output]:
        bins = {f"histogram.{k}": times * (math.prod(own) + 1) for k, own in enumerate(sizes)}
        widths = {"sums": times * self.row_length, "firings": 1} | bins
        return {name: Output(width, np.float64, summed=True) for name, width in widths.items()}

    def save(self, chain: Chain, state: State) -> Scalar:
        names, counted = len(self.order), len(self.readout.names[0])
        centres, sums = chain.buffer("centres"), chain.buffer("sums")
        sums = Buffer(sums.name, sums.start + state.saved * self.row_length)

        def add_powers(place: Scalar, value: Scalar, fits: Scalar) -> Scalar:
            offset = value - centres[state.saved * names + place]
            _SAMPLE.write(place, [value, offset], stride=names)
            square = offset * offset
            sums.add(1 + 4 * place, [offset, square, square * offset, square * square])
            return fits & ((place >= counted) | (jnp.abs(value) < MAX_COUNT))

        def add_products(a: Scalar, first: Scalar) -> Scalar:
            own = _SAMPLE[names + a]

            def add(width: int, b: Scalar) -> None:
                sums.add(first + b, [own * other for other in _SAMPLE.read(names + b, width)])

            for_range(0, a >> 3, lambda block, _: add(8, 8 * block))
            for_range(a & ~7, a, lambda b, _: add(1, b))
            return first + a

        view = self.view(state)
        fits = self.readout.visit(0, view, add_powers, np.True_)
        self.readout.visit(1, view, lambda place, *rest: add_powers(counted + place, *rest), fits)
        if names <= _MOST_UNROLLED:
            offsets = _SAMPLE.read(names, names)
            sums.add(1 + 4 * names, [x * y for a, x in enumerate(offsets) for y in offsets[:a]])
        elif len(pairs(names)[0]):
            for_range(1, names, add_products, np.int64(1 + 4 * names))
        sums.add(0, [jnp.where(fits, 1.0, 0.0)])
        for number, group in enumerate(self.histograms):
            self._tally(chain, number, group, state.saved)
        return jnp.where(fits, np.int32(Status.OK), np.int32(Status.BAD_COUNT))

    def _tally(self, chain: Chain, number: int, group: tuple[str, ...], saved: Scalar) -> None:
        ranges = chain.buffer(f"ranges.{number}").read(0, 2 * len(group))
        cell: Scalar = 0.0
        outside: Scalar = 0.0
        bins: Scalar = 1.0
        for name, low, size in zip(group, ranges[::2], ranges[1::2], strict=True):
            place = jnp.round(_SAMPLE[self.order.index(name)]) - low
            inside = jnp.clip(place, 0.0, size - 1.0)
            cell, bins, outside = (
                cell * size + inside,
                bins * size,
                outside + jnp.abs(place - inside),
            )
        row, first = chain.buffer(f"histogram.{number}"), saved * as_index(bins + 1.0)
        only_if(outside == 0, lambda: row.add(first + as_index(cell), [1.0]))
        only_if(outside != 0, lambda: row.add(first + as_index(bins), [outside]))

    def finish(self, chain: Chain, state: State) -> None:
        chain.buffer("firings").add(0, [state.position.firings])
