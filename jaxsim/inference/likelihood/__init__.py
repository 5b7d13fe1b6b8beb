"""From a table of measurements to its likelihood under a model.

`measurements` reads a table, and `parts` joins it to the model as one or more `Experiment`s. Each
has a `Route` (the `via_` files), which gives the log-probability of its rows. A `Likelihood` adds
these up at any values of the free parameters, for `log_likelihood`, `fit`, `posterior` and `abc`.
"""

from jaxsim.inference.likelihood.log_likelihood import log_likelihood
from jaxsim.inference.likelihood.measurements import Snapshots, TimeCourse
from jaxsim.inference.likelihood.noise import NegativeBinomial, Normal, Poisson

__all__ = ["NegativeBinomial", "Normal", "Poisson", "Snapshots", "TimeCourse", "log_likelihood"]
