"""Ready-made networks. Each takes values for its parameters or initial counts by name."""

from jaxsim.models.circuits import repressilator, toggle_switch, vilar
from jaxsim.models.classics import (
    birth_death,
    gene_expression,
    lotka_volterra,
    michaelis_menten,
    schlogl,
    sir,
    telegraph,
)

__all__ = [
    "birth_death",
    "gene_expression",
    "lotka_volterra",
    "michaelis_menten",
    "repressilator",
    "schlogl",
    "sir",
    "telegraph",
    "toggle_switch",
    "vilar",
]
