"""Ensembles of paths: the driver, its observers, and the functions that run them."""

from jaxsim.ensemble.first_passage import first_passage
from jaxsim.ensemble.simulate import simulate
from jaxsim.ensemble.statistics import statistics
from jaxsim.ensemble.trace import trace

__all__ = ["first_passage", "simulate", "statistics", "trace"]
