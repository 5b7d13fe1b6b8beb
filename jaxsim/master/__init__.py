"""The chemical master equation: whole distributions, in time and at rest."""

from jaxsim.master.solvers import first_passage, solve, stationary
from jaxsim.master.starts import Stationary

__all__ = ["Stationary", "first_passage", "solve", "stationary"]
