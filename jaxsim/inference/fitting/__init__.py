"""From a table of measurements to a likelihood, and to parameters with error bars."""

from jaxsim.inference.fitting.data import Snapshots, TimeCourse
from jaxsim.inference.fitting.estimation import fit
from jaxsim.inference.fitting.likelihood import log_likelihood
from jaxsim.inference.fitting.noise import NegativeBinomial, Normal, Poisson
from jaxsim.inference.fitting.result import Fit

__all__ = [
    "Fit",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Snapshots",
    "TimeCourse",
    "fit",
    "log_likelihood",
]
