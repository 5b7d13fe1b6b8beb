"""The observer behind `simulate`: it keeps every saved value of every chain."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble import resuming
from jaxsim.ensemble.readout import Readout
from jaxsim.ensemble.state import Observer, State
from jaxsim.errors import ModelError
from jaxsim.lockstep import Chain, Output, Scalar, for_range, only_if
from jaxsim.lockstep.elementary import whole_number
from jaxsim.methods.system import MAX_COUNT, Position, Setting
from jaxsim.network.expression import Expression, Symbol
from jaxsim.results.ensemble import gap_value
from jaxsim.results.status import Status

GROUPS = "counts", "reals"
SAVE_LESS = "Save fewer times or names (save=), pass a smaller dtype=, or use js.statistics."


@dataclasses.dataclass(frozen=True)
class Reading(Observer):
    """An observer of saved quantities, among which may be running extremes."""

    readout: Readout

    @property
    def tables(self) -> dict[str, np.ndarray]:
        return self.readout.tables

    @property
    def watched(self) -> tuple[Expression, ...]:
        return tuple(Symbol(column.source) for column in self.readout.columns if column.extreme)

    def start(self) -> Any:
        return self.readout.first_extremes()

    def moved(
        self,
        chain: Chain,
        seen: Any,
        position: Position,
        setting: Setting,
        reaction: Any,
        go: Scalar,
    ) -> Any:
        return self.readout.extremes(seen, position, setting)

    def view(self, state: State) -> Any:
        return state.position, state.setting, state.next_save, state.seen


def saved_dtypes(dtype: Any, fractional: bool) -> tuple[np.dtype, np.dtype]:
    """Of the counts and of the real values, given a caller's `dtype`."""
    try:
        chosen = np.dtype(dtype if dtype is not None else np.float64 if fractional else np.int64)
    except TypeError:
        chosen = np.dtype(object)
    if chosen.name in ("float32", "float64"):
        return chosen, chosen
    if chosen.kind not in "iu" or fractional:
        kinds = "for this method" if fractional else "or an integer type"
        raise ModelError(f"dtype must be float32 or float64 {kinds}, not {dtype!r}.")
    return chosen, np.dtype(np.float64)


def _exact_range(dtype: np.dtype) -> tuple[float, float]:
    """The whole numbers that both a dtype and a chain hold exactly."""
    if dtype.kind == "f":
        return -(2.0 ** (np.finfo(dtype).nmant + 1)), 2.0 ** (np.finfo(dtype).nmant + 1)
    return max(np.iinfo(dtype).min, -MAX_COUNT), min(np.iinfo(dtype).max, MAX_COUNT - 1)


@dataclasses.dataclass(frozen=True)
class Paths(Reading):
    dtypes: tuple[np.dtype, np.dtype]  # of the counts and of the real values

    def outputs(self, times: int) -> dict[str, Output]:
        saved = zip(GROUPS, self.readout.groups, self.dtypes, strict=True)
        return {
            **{name: Output(len(group) * times, dtype) for name, group, dtype in saved if group},
            "outcome": Output(2, np.int32),
            "firings": Output(1, np.int64),
        }

    def save(self, chain: Chain, state: State) -> Scalar:
        times, (low, high) = chain.buffer("times").width, _exact_range(self.dtypes[0])

        def store_count(place: Scalar, value: Scalar, fits: Scalar) -> Scalar:
            stored = value if self.dtypes[0].kind == "f" else whole_number(value)
            chain.buffer("counts")[place * times + state.saved] = stored  # a gap, unless it fits
            if low <= -MAX_COUNT:
                return fits & (jnp.abs(value) <= float(high))
            return fits & (value >= float(low)) & (value <= float(high))

        def store_real(place: Scalar, value: Scalar, _: None) -> None:
            chain.buffer("reals")[place * times + state.saved] = value

        self.readout.visit(1, self.view(state), store_real)
        fits = self.readout.visit(0, self.view(state), store_count, np.True_)
        failure = Status.BAD_COUNT if high >= MAX_COUNT - 1 else Status.DOES_NOT_FIT
        return jnp.where(fits, np.int32(Status.OK), np.int32(failure))

    def finish(self, chain: Chain, state: State) -> None:
        times = chain.buffer("times").width

        def leave_gaps(name: str, names: int, gap: float) -> None:
            def leave(place: Scalar, _: None) -> None:
                row = chain.buffer(name)
                for_range(state.saved, times, lambda k, _: row.write(place * times + k, [gap]))

            only_if(state.saved < times, lambda: for_range(0, names, leave))

        for name, group, dtype in zip(GROUPS, self.readout.groups, self.dtypes, strict=True):
            if group:
                leave_gaps(name, len(group), gap_value(dtype))
        chain.buffer("outcome").write(0, [state.position.fault, state.saved])
        chain.buffer("firings")[0] = state.position.firings
        resuming.write(self.readout.system, chain, state)
