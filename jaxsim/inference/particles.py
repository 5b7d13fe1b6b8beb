"""The bootstrap particle filter: one launch from each observation to the next, then resampling."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.ensemble import resuming
from jaxsim.ensemble.launcher import Launcher, shared_row
from jaxsim.ensemble.state import Observer, State
from jaxsim.ensemble.study import Options, prepare
from jaxsim.errors import ModelError
from jaxsim.inference.readings import Readings
from jaxsim.lockstep import Chain, Output
from jaxsim.lockstep.random import key_for
from jaxsim.methods.system import System
from jaxsim.network import Network
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats
from jaxsim.network.rates import Scope
from jaxsim.results.room import check_room
from jaxsim.results.status import Status

LogWeight = Callable[[Value, Mapping[str, Value]], Value]
_PENDING_BYTES = 32e6  # the most that is copied at an observation for delays under way


class Filtered(NamedTuple):
    log_likelihood: Value  # its exponential is an unbiased estimate of the likelihood
    terms: Value  # of that sum: one for each observation, given those before it
    ess: Value  # the effective number of particles at each observation
    firings: Value


@dataclasses.dataclass(frozen=True)
class _Handover(Observer):
    """Keeps only what a particle needs to go on."""

    system: System
    has_short_chains = True

    def finish(self, chain: Chain, state: State) -> None:
        resuming.write(self.system, chain, state)
        chain.buffer("outcome").write(0, [state.position.fault, state.position.firings])


def particle_filter(
    net: Network, times: Any, log_weight: LogWeight, **options: Unpack[Options]
) -> Filtered:
    """Estimates the likelihood of observations at `times`, with `n` particles.

    `log_weight(i, values)` gives each particle's log-density of observation `i`, which is traced.
    `values` maps the names of species, observables and parameters to the particles' values.
    A `jax.tree_util.Partial` may bind data to it, and then new data compile nothing.

    It takes the arguments of `simulate` except `sweep`; `max_firings` holds from one observation
    to the next. With `on_failure="flag"`, a particle that fails makes the result -inf.

    >>> from jaxsim.inference.particles import particle_filter
    >>> near_ten = lambda i, values: -0.5 * (values["X"] - 10.0) ** 2
    >>> particle_filter(js.models.birth_death(), [1.0, 2.0], near_ten, n=100, seed=0).ess.shape
    (2,)
    """
    if not callable(log_weight):
        raise ModelError("log_weight must be a function of (i, values).")
    study = prepare(net, as_floats(times, "times").reshape(-1), options, "A particle filter")
    if study.grid.axes:
        raise ModelError("A particle filter takes no sweep. Use jax.vmap over params=.")
    system = study.system()
    check_room(32.0 * study.n * (system.entry_count + 4), f"{study.n:,} particles", "Use fewer.")
    if not isinstance(log_weight, jax.tree_util.Partial):
        log_weight = jax.tree_util.Partial(log_weight)
    launcher = study.launcher(system, _Handover(system))
    return _filtered(launcher, study.inputs(system), dict(study.network.extras), log_weight)


def _ancestors(running: Value, u: Value) -> Value:
    """Systematic resampling from the running sums of the weights, in linear time."""
    n = len(running)
    copied = jnp.floor(running[:-1] / running[-1] * n + u).astype(np.int32)  # up to each particle
    return jnp.cumsum(jnp.zeros(n, np.int32).at[copied].add(1, mode="drop"))


def _handed_over(system: System, values: Value, arrays: Mapping[str, Value]) -> dict[str, Value]:
    """The inputs that differ between particles, from the outputs of a launch."""
    structure, species = system.structure, system.species_count
    found = {"amounts": arrays["final"][..., :species], "values": values}
    if structure.changing_params:
        places = np.array([structure.param_index[name] for name in structure.changing_params])
        found["values"] = values.at[..., places].set(arrays["final"][..., species:-1])
    return found | {
        f"resumed.{name}": arrays[name] for name in ("events", "pending") if name in arrays
    }


@functools.partial(jax.jit, static_argnums=0)
def _filtered(
    launcher: Launcher, inputs: dict[str, Value], extras: dict[str, Any], log_weight: LogWeight
) -> Filtered:
    system, n = launcher.driver.system, launcher.n
    room = min(launcher.driver.max_pending, max(8, int(_PENDING_BYTES / 16 / n)))
    outputs = resuming.outputs(system, room) | {"outcome": Output(2, np.float64)}
    times, (t0, max_firings), key = (inputs[name][0, 0] for name in ("times", "span", "key"))
    failed_before = inputs["resumed"][..., 3].any()

    def observe(carry: tuple[Any, ...], interval: Any) -> tuple[Any, Any]:
        (particles, firings, lost), (i, begin, end, own_key, u) = carry, interval
        begin = jnp.where(lost, end, begin)  # once the likelihood is 0, the particles stand still
        # Every interval has new streams, so copies of a particle part ways.
        fresh = {
            "times": shared_row(end),
            "span": shared_row(begin, max_firings),
            "key": shared_row(own_key),
            "resumed": shared_row(begin, np.ones(2), failed_before),
            "resumed.stream": np.zeros((1, 1, 4), np.uint32),
        }
        arrays = launcher.run(inputs | fresh | particles, outputs).arrays
        moved = _handed_over(system, particles["values"], arrays)
        scope = Scope(system.structure, moved["amounts"][0].T, moved["values"][0].T, extras, end)
        logs = jnp.asarray(log_weight(i, Readings(system.structure, scope.__getitem__)), float)
        if logs.shape not in ((), (n,)):
            raise ModelError(f"log_weight gave the shape {logs.shape}, not one for each particle.")
        fault, fired = arrays["outcome"][0].T
        logs = jnp.where(fault != Status.OK, np.inf, jnp.where(jnp.isnan(logs), -np.inf, logs))
        top = logs.max()
        lost |= ~jnp.isfinite(top)
        weights = jnp.where(lost, 1.0, jnp.exp(logs - top))
        running = jnp.cumsum(weights)
        kept = _ancestors(running, u)
        resampled = {name: x[:, kept] if x.shape[1] > 1 else x for name, x in moved.items()}
        found = jnp.stack([top + jnp.log(running[-1] / n), running[-1] ** 2 / (weights @ weights)])
        return (resampled, firings + fired, lost), jnp.where(lost, np.array([-np.inf, 0]), found)

    steps = np.arange(len(times))
    keys = key_for(key, np.arange(len(times) + 1))
    offsets = jax.random.uniform(
        jax.random.wrap_key_data(keys[-1], impl="threefry2x32"), steps.shape
    )
    intervals = steps, jnp.append(t0, times[:-1]), times, keys[:-1], offsets
    start = _first_particles(system, inputs, outputs, n), np.zeros(n), np.False_
    (_, firings, _), found = lax.scan(observe, start, intervals)
    terms, ess = found.T
    return Filtered(terms.sum(), terms, ess, firings.sum().astype(np.int64))


def _first_particles(
    system: System, inputs: Mapping[str, Value], outputs: Mapping[str, Output], n: int
) -> dict[str, Value]:
    """In the shapes that `_handed_over` gives."""

    def for_each(array: Value) -> Value:
        return jnp.broadcast_to(array, (1, n, array.shape[-1]))

    values = inputs["values"]
    found = {
        "amounts": for_each(inputs["amounts"]),
        "values": for_each(values) if system.structure.changing_params else values,
    }
    for name in outputs.keys() & {"events", "pending"}:
        given = inputs[f"resumed.{name}"][..., : outputs[name].width]
        blank = jnp.zeros((1, n, outputs[name].width))
        found[f"resumed.{name}"] = blank.at[..., : given.shape[-1]].set(given)
    return found
