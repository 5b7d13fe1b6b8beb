"""Posteriors of a network's parameters, with a likelihood or from simulations alone."""

from jaxsim.inference.bayes.abc import abc
from jaxsim.inference.bayes.posterior import posterior
from jaxsim.inference.bayes.priors import LogUniform, Uniform
from jaxsim.inference.bayes.results import ApproximatePosterior, Posterior

__all__ = ["ApproximatePosterior", "LogUniform", "Posterior", "Uniform", "abc", "posterior"]
