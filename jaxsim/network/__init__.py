"""Models: reactions, formulas, inputs and events, and the rates they come to."""

from jaxsim.network.events import Event
from jaxsim.network.inputs import Interpolated, Steps
from jaxsim.network.network import Network
from jaxsim.network.reaction import Reaction

__all__ = ["Event", "Interpolated", "Network", "Reaction", "Steps"]
