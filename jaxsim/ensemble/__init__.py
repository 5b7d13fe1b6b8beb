"""Ensembles of paths: the driver, its observers, and the functions that run them."""

from jaxsim.ensemble.simulate import simulate

__all__ = ["simulate"]
