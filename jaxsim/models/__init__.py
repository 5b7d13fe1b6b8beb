"""Ready-made networks. Each takes values for its parameters or initial counts by name."""

from jaxsim.models.circuits import repressilator, toggle_switch, vilar, yeast_switch
from jaxsim.models.classics import (
    birth_death,
    gene_expression,
    lotka_volterra,
    michaelis_menten,
    schlogl,
    sir,
    telegraph,
)
from jaxsim.models.lac import lac_operon, lac_tmg

__all__ = [
    "birth_death",
    "gene_expression",
    "lac_operon",
    "lac_tmg",
    "lotka_volterra",
    "michaelis_menten",
    "repressilator",
    "schlogl",
    "sir",
    "telegraph",
    "toggle_switch",
    "vilar",
    "yeast_switch",
]
