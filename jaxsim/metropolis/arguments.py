"""Checks of the arguments that `sample` and `ising` share."""

from typing import Any

import jax
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.lockstep.random import key_words
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats, is_traced

_RULE = "A temperature must be positive and finite"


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
    wrong = ~((temperatures > 0) & (temperatures < np.inf))
    if is_traced(temperatures):
        import equinox

        return equinox.error_if(temperatures, wrong, f"{_RULE}.")
    if wrong.any():
        raise ModelError(f"{_RULE}, not {temperatures[wrong][0]:g}.")
    return temperatures
