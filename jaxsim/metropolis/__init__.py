"""Metropolis chains in lockstep: for any density, and for the Ising model."""

from jaxsim.metropolis.chains import Chains
from jaxsim.metropolis.diagnostics import MixingWarning
from jaxsim.metropolis.proposals import Adaptive, Proposal
from jaxsim.metropolis.sampler import sample

__all__ = ["Adaptive", "Chains", "MixingWarning", "Proposal", "sample"]
