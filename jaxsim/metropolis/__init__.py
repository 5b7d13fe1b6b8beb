"""Metropolis chains in lockstep: for any density, and for the Ising model."""

from jaxsim.metropolis.chains import Chains
from jaxsim.metropolis.diagnostics import MixingWarning
from jaxsim.metropolis.proposals import Adaptive, Proposal
from jaxsim.metropolis.sampler import sample
from jaxsim.metropolis.spins.lattices import Lattices, binder_crossing
from jaxsim.metropolis.spins.model import ising

__all__ = [
    "Adaptive",
    "Chains",
    "Lattices",
    "MixingWarning",
    "Proposal",
    "binder_crossing",
    "ising",
    "sample",
]
