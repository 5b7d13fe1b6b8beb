"""Stochastic chemical kinetics on JAX."""

import jax

from jaxsim.errors import EngineWarning, ModelError, SimulationError
from jaxsim.network import Event, Interpolated, Network, Reaction, Steps

# A scoped switch does not survive a caller's jit, grad or vmap, and float32 stalls the clock.
jax.config.update("jax_enable_x64", True)
