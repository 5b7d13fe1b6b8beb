"""What solvers return: the shared questions, saving and plots."""

from jaxsim.results.arrival import Arrival
from jaxsim.results.density import Density
from jaxsim.results.distribution import Distribution
from jaxsim.results.ensemble import Ensemble
from jaxsim.results.final import Final
from jaxsim.results.moments import Moments
from jaxsim.results.passage import FirstPassage
from jaxsim.results.statistics import Statistics
from jaxsim.results.status import Status
from jaxsim.results.storage import read as open
from jaxsim.results.trace import Trace

__all__ = [
    "Arrival",
    "Density",
    "Distribution",
    "Ensemble",
    "Final",
    "FirstPassage",
    "Moments",
    "Statistics",
    "Status",
    "Trace",
    "open",
]
