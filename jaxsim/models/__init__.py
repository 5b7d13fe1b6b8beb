"""Ready-made networks. Each takes values for its parameters or initial counts by name."""

from jaxsim.models.classics import birth_death, gene_expression, schlogl, sir, telegraph, vilar

__all__ = ["birth_death", "gene_expression", "schlogl", "sir", "telegraph", "vilar"]
