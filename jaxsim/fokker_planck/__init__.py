"""The Fokker-Planck equation in one and two dimensions."""

from jaxsim.fokker_planck.solvers import solve, stationary

__all__ = ["solve", "stationary"]
