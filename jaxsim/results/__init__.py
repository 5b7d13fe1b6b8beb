"""What solvers return: the shared questions, saving and plots."""

from jaxsim.results.ensemble import Ensemble
from jaxsim.results.final import Final
from jaxsim.results.status import Status
from jaxsim.results.storage import read as open

__all__ = ["Ensemble", "Final", "Status", "open"]
