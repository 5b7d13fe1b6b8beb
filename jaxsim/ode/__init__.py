"""The rate equations: time courses, steady states and bifurcations."""

from jaxsim.ode.diagram import Branch, Diagram, Fold, bifurcation
from jaxsim.ode.integration import integrate as integrate  # for js.simulate
from jaxsim.ode.method import ODE
from jaxsim.ode.steady import SteadyState, steady_states

__all__ = [
    "ODE",
    "Branch",
    "Diagram",
    "Fold",
    "SteadyState",
    "bifurcation",
    "steady_states",
]
