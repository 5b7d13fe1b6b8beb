"""Runs coupled pairs of chains, a small step apart in each number of a parameter."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsim.ensemble.readout import Column
from jaxsim.inference.gradients.coupled import MARK, Paired, doubled, doubled_inputs
from jaxsim.inference.gradients.experiment import Experiment, kept_for
from jaxsim.inference.gradients.knobs import Arrays, Knob, first_slopes
from jaxsim.network import Network
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import is_traced

Reduce = Callable[[Value, Arrays, Arrays, Value], Any]


def _steps(experiment: Experiment, knob: Knob, value: Value) -> Value:
    step, xp = experiment.step, array_module(value)
    if isinstance(step, tuple) and knob.name in dict(step):
        return np.full(value.shape, float(dict(step)[knob.name]))
    # Bias goes as the step squared and variance as its inverse, so this keeps their ratio.
    relative = step if isinstance(step, float) else 0.05 * experiment.launcher.n**-0.2
    # Entries of both signs are weights, not rates: a small one needs no small step.
    typical = xp.sqrt((value**2).mean(-1, keepdims=True)) * (value < 0).any(-1, keepdims=True)
    size = xp.maximum(abs(value), typical)
    return relative * xp.where(size == 0, 1.0, size)


def differences(
    experiment: Experiment, network: Network, inputs: Arrays, knob: Knob, reduce: Reduce
) -> Any:
    """`reduce(index, low paths, high paths, gap)` for each of a knob's numbers, stacked.

    The gap is (points, chains), and NaN for a pair that has failed.
    """
    system, columns, value = experiment.system, experiment.columns, knob.of(inputs)
    marked = [Column(own.name + MARK, own.source + MARK, own.extreme) for own in columns]
    observer = kept_for(doubled(system), (*columns, *marked), None)
    steps, index = _steps(experiment, knob, value), system.structure.param_index
    slopes = first_slopes(network, inputs, knob, experiment.varied)
    slopes[knob.name] = np.float64(1)
    numbers = inputs[knob.buffer]
    places = np.arange(numbers.shape[-1])

    def one(entry: Value) -> Any:
        xp = array_module(entry, value)
        step, own = (xp.asarray(x)[..., entry, None] for x in (steps, value))
        # One side only, where the other would take a rate below 0.
        below = xp.where((own >= 0) & (own < step), 0.0, step)
        direction: Value = places == knob.start + entry
        if knob.buffer == "values":
            direction = sum((places == index[name]) * by[..., None] for name, by in slopes.items())
        pair = (inputs | {knob.buffer: numbers + by * direction} for by in (-below, step))
        paths, sound, *_ = experiment.sample(Paired(), observer, doubled_inputs(system, *pair))
        low, high = ({c.name: paths[c.name + mark] for c in columns} for mark in ("", MARK))
        gap = array_module(sound, step).where(sound, (step + below)[..., 0], np.nan)
        return reduce(entry, low, high, gap)

    if is_traced(inputs):
        return jax.lax.map(one, np.arange(knob.size))
    return jax.tree.map(lambda *rows: array_module(*rows).stack(rows), *map(one, range(knob.size)))
