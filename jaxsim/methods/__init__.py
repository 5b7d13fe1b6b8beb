"""How one chain advances: one file a method, and what they share."""

from jaxsim.methods.direct import Direct
from jaxsim.methods.first_reaction import FirstReaction
from jaxsim.methods.fixed_step import FixedStep
from jaxsim.methods.hybrid import Hybrid
from jaxsim.methods.langevin import Langevin
from jaxsim.methods.next_reaction import NextReaction
from jaxsim.methods.rejection import Rejection
from jaxsim.methods.tau_leap import TauLeap

__all__ = [
    "Direct",
    "FirstReaction",
    "FixedStep",
    "Hybrid",
    "Langevin",
    "NextReaction",
    "Rejection",
    "TauLeap",
]
