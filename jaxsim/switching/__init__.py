"""Switching rates and rare events."""

from jaxsim.switching.outcomes import RareEvent, SwitchingRates, TooFewEvents
from jaxsim.switching.rare_events import rare
from jaxsim.switching.two_state import rates

__all__ = ["RareEvent", "SwitchingRates", "TooFewEvents", "rare", "rates"]
