"""Checks of the arguments that `sample` and `ising` share."""

from typing import Any

import jax
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.lockstep.random import key_words
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats, is_traced


def checked_key(seed: Any) -> Value:
    if not jax.config.read("jax_enable_x64"):
        raise ModelError("jaxsim needs 64-bit numbers: turn jax_enable_x64 back on.")
    if seed is None:
        raise ModelError("Sampling needs a seed, such as seed=0.")
    key = key_words(seed)
    return key if is_traced(key) else np.asarray(key)


def checked_temperatures(values: Any) -> Value:
    temperatures = as_floats(values, "The temperature")
    if not temperatures.size:
        raise ModelError("Give at least one temperature.")
    if not is_traced(temperatures):
        for wrong in temperatures[~((temperatures > 0) & (temperatures < np.inf))]:
            raise ModelError(f"A temperature must be positive and finite, not {wrong:g}.")
    return temperatures
