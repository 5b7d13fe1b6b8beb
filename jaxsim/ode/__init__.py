"""The rate equations: time courses, steady states and bifurcations."""

from jaxsim.ode.integration import Solution, integrate
from jaxsim.ode.method import ODE

__all__ = ["ODE", "Solution", "integrate"]
