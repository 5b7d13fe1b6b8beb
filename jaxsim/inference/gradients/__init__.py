"""Gradients of means over sampled paths."""

from jaxsim.inference.gradients.expectation import expect
from jaxsim.inference.gradients.result import Sensitivity
from jaxsim.inference.gradients.sensitivities import sensitivity

__all__ = ["Sensitivity", "expect", "sensitivity"]
