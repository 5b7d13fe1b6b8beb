"""Maximum-likelihood values with error bars.

`fit` minimises a `Loss` in the `Coordinates` of the free values, by `gradient_search` or, where
the likelihood is only estimated, by `particle_search`. The `hessian` there gives the `uncertainty`.
"""

from jaxsim.inference.fitting.fit import fit
from jaxsim.inference.fitting.result import Fit

__all__ = ["Fit", "fit"]
