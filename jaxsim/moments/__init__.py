"""Moment equations, their closures, and the linear noise approximation."""

from jaxsim.moments.filtering import propagate
from jaxsim.moments.solvers import linear_noise, solve, stationary

__all__ = ["linear_noise", "propagate", "solve", "stationary"]
