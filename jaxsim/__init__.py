"""Stochastic chemical kinetics on JAX."""

import jax

from jaxsim import models, ode
from jaxsim.ensemble import simulate
from jaxsim.errors import EngineWarning, ModelError, SimulationError
from jaxsim.formats import load
from jaxsim.methods import (
    Direct,
    FirstReaction,
    FixedStep,
    Hybrid,
    Langevin,
    NextReaction,
    Rejection,
    TauLeap,
)
from jaxsim.network import Event, Interpolated, Network, Reaction, Steps
from jaxsim.ode import ODE
from jaxsim.results import Ensemble, Final, Status, open

# A scoped switch does not survive a caller's jit, grad or vmap, and float32 stalls the clock.
jax.config.update("jax_enable_x64", True)
