"""Moment equations, their closures, and the linear noise approximation."""

from jaxsim.moments.filtering import propagate
from jaxsim.moments.matrices import MomentEquations, equations
from jaxsim.moments.solvers import linear_noise, solve, stationary

__all__ = ["MomentEquations", "equations", "linear_noise", "propagate", "solve", "stationary"]
