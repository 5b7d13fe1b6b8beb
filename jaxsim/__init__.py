"""Stochastic chemical kinetics on JAX."""

import jax

from jaxsim import fokker_planck, master, metropolis, models, moments, ode, switching
from jaxsim.ensemble import first_passage, simulate, statistics, trace
from jaxsim.errors import EngineWarning, ModelError, SimulationError
from jaxsim.formats import load
from jaxsim.inference.bayes import (
    ApproximatePosterior,
    LogUniform,
    Posterior,
    Uniform,
    abc,
    posterior,
)
from jaxsim.inference.fitting import Fit, fit
from jaxsim.inference.gradients import Sensitivity, expect, sensitivity
from jaxsim.inference.likelihood import (
    NegativeBinomial,
    Normal,
    Poisson,
    Snapshots,
    TimeCourse,
    log_likelihood,
)
from jaxsim.master import Stationary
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
from jaxsim.results import (
    Arrival,
    Density,
    Distribution,
    Ensemble,
    Final,
    FirstPassage,
    Moments,
    Statistics,
    Status,
    Trace,
    open,
)
from jaxsim.version import __version__ as __version__

# A scoped switch does not survive a caller's jit, grad or vmap, and float32 stalls the clock.
jax.config.update("jax_enable_x64", True)

__all__ = [
    "ODE",
    "ApproximatePosterior",
    "Arrival",
    "Density",
    "Direct",
    "Distribution",
    "EngineWarning",
    "Ensemble",
    "Event",
    "Final",
    "FirstPassage",
    "FirstReaction",
    "Fit",
    "FixedStep",
    "Hybrid",
    "Interpolated",
    "Langevin",
    "LogUniform",
    "ModelError",
    "Moments",
    "NegativeBinomial",
    "Network",
    "NextReaction",
    "Normal",
    "Poisson",
    "Posterior",
    "Reaction",
    "Rejection",
    "Sensitivity",
    "SimulationError",
    "Snapshots",
    "Stationary",
    "Statistics",
    "Status",
    "Steps",
    "TauLeap",
    "TimeCourse",
    "Trace",
    "Uniform",
    "abc",
    "expect",
    "first_passage",
    "fit",
    "fokker_planck",
    "load",
    "log_likelihood",
    "master",
    "metropolis",
    "models",
    "moments",
    "ode",
    "open",
    "posterior",
    "sensitivity",
    "simulate",
    "statistics",
    "switching",
    "trace",
]
