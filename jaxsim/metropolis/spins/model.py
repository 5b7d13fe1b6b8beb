"""`ising`: replicas of a lattice at many temperatures."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxsim import lockstep
from jaxsim.ensemble.progress import progress_bar
from jaxsim.ensemble.study import whole_number
from jaxsim.errors import ModelError, suggest
from jaxsim.lockstep import resources
from jaxsim.lockstep.random import key_for
from jaxsim.metropolis.arguments import checked_key, checked_temperatures
from jaxsim.metropolis.spins import whole_lattice, words
from jaxsim.metropolis.spins.checkerboard import Checkerboard
from jaxsim.metropolis.spins.lattices import Lattices
from jaxsim.metropolis.spins.program import (
    Plan,
    Shuffle,
    alternates,
    thresholds,
    turning_thresholds,
)
from jaxsim.metropolis.spins.single_flips import SingleFlips
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.results.result import Origin, Sweep, Target
from jaxsim.results.room import check_room
from jaxsim.results.storage import storable

MAX_SIZE = 32_766  # so that a count of bonds fits in 32 bits
_LEAST_SHARED = 64  # the size from which a GPU shares a lattice among threads
_UPDATES = "random", "checkerboard"
_STARTS = "random", "ordered", "up", "down"


@storable
@dataclasses.dataclass(frozen=True)
class SpinFlips:
    """The settings of a run."""

    update: str
    warmup: int
    record_every: int


def ising(
    size: int,
    temperature: Any,
    sweeps: int,
    *,
    n: int = 1,
    seed: Any = None,
    start: Any = None,
    warmup: int | None = None,
    record_every: int | None = None,
    coupling: Any = 1.0,
    field: Any = 0.0,
    update: str = "random",
    engine: str = "auto",
    progress: bool | None = None,
) -> Lattices:
    """Runs `n` independent replicas of a periodic Ising lattice at each temperature.

    The energy is -coupling * (sum of s s' over bonds) - field * (sum of s).

    Args:
        size: the number of spins along a side.
        temperature: one, or an array of them, in units of energy.
        sweeps: how many to take after warm-up. A sweep is size^2 attempts to flip a spin.
        seed: a whole number or a JAX key.
        start: "random", "ordered" (either way up, by the weights of the two phases), "up",
            "down", or an array of 1 and -1 such as an earlier `spins`. By default ordered, or
            random if `warmup` is 0.
        warmup: sweeps taken first and not recorded; by default enough for a small lattice.
        record_every: attempts between records; by default a sweep's.
        update: "random" sites, or the much faster "checkerboard".
        engine: "auto", "fused" or "vmap".
        progress: whether to show a bar on a long run; by default, in terminals and notebooks.

    >>> run = js.metropolis.ising(20, [1.5, 3.5], 100, n=16, seed=0)
    >>> run.energy.shape
    (2, 16, 100)
    """
    key, temperatures = checked_key(seed), checked_temperatures(temperature)
    size, n = whole_number(size, "size", 2), whole_number(n, "n", 1)
    coupling, field = _number(coupling, "coupling"), _number(field, "field")
    method, records = _settings(
        size, whole_number(sweeps, "sweeps", 1), update, warmup, record_every
    )
    shape, jobs, packed = temperatures.shape, temperatures.size, update == "checkerboard"
    remedy = "Use fewer replicas, or a larger record_every=."
    check_room(jobs * n * (16.0 * records + 3 * size**2), "The records and spins", remedy)

    xp = array_module(coupling, field)
    spins, shuffle = _start(start, size, (*shape, n), method.warmup, coupling, field)
    unit = size**2 if packed else 1
    period, before = method.record_every // unit, method.warmup * size**2 // unit
    share = words.SHARE_OFFERED if packed else 1.0
    program = _program(size, packed, is_traced(field) or bool(field), jobs * n)
    inputs = {
        "key": key_for(key, np.arange(jobs))[:, None],
        "plan": xp.array(Plan(before + period, period, shuffle), np.int64)[None, None],
        "temperature": temperatures.reshape(-1, 1, 1),  # unread, but makes jax.grad refuse
        "terms": xp.stack([coupling, field])[None, None],
        "thresholds": thresholds(temperatures.ravel(), coupling, field, share)[:, None],
        "turning": turning_thresholds(temperatures.reshape(-1, 1, 1), coupling, field, size**2),
        "start": program.packing.packed(spins) if packed else spins.reshape(*spins.shape[:2], -1),
    }
    outputs = {name: lockstep.Output(records, np.float64) for name in ("energy", "magnetization")}
    outputs["spins"] = lockstep.Output(inputs["start"].shape[-1], inputs["start"].dtype)
    with progress_bar(progress, jobs * n) as report:
        if packed and engine == "auto" and _shares_lattices(size):
            recorded = range(before + period, before + period * records + 1, period)
            arrays, engine = whole_lattice.run(program, inputs, n, recorded, report), "xla"
        else:
            arrays, engine = lockstep.run(
                program, inputs, outputs, jobs, n, engine=engine, progress=report
            )

    last = arrays["spins"]
    if packed:
        unpack = _unpacked_on_device if isinstance(last, jax.Array) else words.Packing.unpacked
        last = unpack(program.packing, last)
    axes = {"temperature": temperatures} if len(shape) == 1 else {}
    if len(shape) > 1:
        axes = {f"temperature_{axis}": np.arange(length) for axis, length in enumerate(shape)}
    target = Target({"coupling": coupling, "field": field}, f"Ising model, {size} x {size}")
    return Lattices(
        energy=arrays["energy"].reshape(*shape, n, records),
        magnetization=arrays["magnetization"].reshape(*shape, n, records),
        spins=last.reshape(*shape, n, size, size),
        temperature=temperatures,
        origin=Origin(target, Sweep(tuple(axes), tuple(axes.values())), None, key, method, engine),
    )


_unpacked_on_device = jax.jit(words.Packing.unpacked, static_argnums=0)


def _program(size: int, packed: bool, has_field: bool, replicas: int) -> Any:
    on_a_cpu = resources.local_device().platform == "cpu"
    each_core = replicas / resources.thread_count() if on_a_cpu else 1
    if packed:
        return Checkerboard(size, Checkerboard.width_for(each_core), has_field)
    return SingleFlips(size, SingleFlips.width_for(each_core), on_a_cpu)


def _shares_lattices(size: int) -> bool:
    return size >= _LEAST_SHARED and resources.local_device().platform != "cpu"


def _number(value: Any, name: str) -> Value:
    number = as_floats(value, name)
    if number.ndim or not (is_traced(number) or np.isfinite(number)):
        raise ModelError(f"{name} must be one finite number, not {repr(value)[:60]}.")
    return number if is_traced(number) else float(number)


def _settings(
    size: int, sweeps: int, update: Any, warmup: Any, record_every: Any
) -> tuple[SpinFlips, int]:
    """Also the number of records."""
    sites = size**2
    if size > MAX_SIZE:
        raise ModelError(f"size can be at most {MAX_SIZE:,}, not {size:,}.")
    if update not in _UPDATES:
        raise ModelError(f"There is no update {update!r}. {suggest(update, _UPDATES)}")
    if warmup is None:  # an ordered start is forgotten in some 0.2 size^2 sweeps, at the slowest
        warmup = min(max(3 * sites, 200), max(sweeps, 1200))
    warmup = whole_number(warmup, "warmup", 0)
    every = sites if record_every is None else whole_number(record_every, "record_every", 1)
    if (warmup + sweeps) * sites >= 2**62:
        raise ModelError("A replica can make at most 2^62 attempts. Ask for fewer sweeps.")
    if every > sweeps * sites:
        raise ModelError(
            f"record_every is {every:,} attempts, but the run has only {sweeps * sites:,}."
        )
    if update == "checkerboard" and size % 2:
        raise ModelError(
            f"A periodic checkerboard needs an even size. Use update='random' for {size}."
        )
    if update == "checkerboard" and every % sites:
        raise ModelError(
            f"A checkerboard records whole sweeps: record_every must be a multiple of {sites:,}."
        )
    return SpinFlips(update, warmup, every), sweeps * sites // every


def _start(
    start: Any, size: int, replicas: tuple[int, ...], warmup: int, coupling: Value, field: Value
) -> tuple[Value, Value]:
    """Spins of shape (jobs or 1, n or 1, size, size), and what the replicas do to them."""
    # A cold lattice that starts at random can hold stripes for much longer than any warm-up.
    start = ("ordered" if warmup else "random") if start is None else start
    if not isinstance(start, str):
        return _given(start, size, replicas), Shuffle.NOTHING.value
    if start not in _STARTS:
        raise ModelError(f"There is no start {start!r}. {suggest(start, _STARTS)}")
    spins = np.full((1, 1, size, size), -1 if start == "down" else 1, np.int8)
    if start != "ordered":
        return spins, Shuffle.EACH_SPIN.value if start == "random" else Shuffle.NOTHING.value
    xp, signs = array_module(coupling, field), np.resize(np.array([1, -1], np.int8), size)
    aligned = xp.where(field < 0, -spins, spins)
    return xp.where(
        alternates(coupling, field), np.outer(signs, signs), aligned
    ), Shuffle.SIGN.value


def _given(start: Any, size: int, replicas: tuple[int, ...]) -> Value:
    spins = start if is_traced(start) else np.asarray(start)
    lead = (1,) * (len(replicas) + 2 - spins.ndim) + spins.shape[:-2]
    fits = len(lead) == len(replicas) and all(
        a in (1, b) for a, b in zip(lead, replicas, strict=True)
    )
    if spins.shape[-2:] != (size, size) or not fits:
        raise ModelError(
            f"start has the shape {spins.shape}. Give one {size} x {size} lattice, one for each "
            f"replica, or all {(*replicas, size, size)}."
        )
    if spins.dtype.kind not in "if" or not (is_traced(spins) or (np.abs(spins) == 1).all()):
        raise ModelError("The spins of start must all be 1 or -1.")
    spins = spins.astype(np.int8).reshape(*lead, size, size)
    if math.prod(lead[:-1]) > 1:
        spins = array_module(spins).broadcast_to(spins, (*replicas[:-1], *spins.shape[-3:]))
    return spins.reshape(-1, *spins.shape[-3:])
