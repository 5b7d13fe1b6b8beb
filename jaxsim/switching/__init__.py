"""Switching rates and rare events."""

from jaxsim.switching.outcomes import SwitchingRates, TooFewEvents
from jaxsim.switching.two_state import rates

__all__ = ["SwitchingRates", "TooFewEvents", "rates"]
