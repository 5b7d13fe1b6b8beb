"""Model files: SBML, Antimony and BioNetGen networks."""

from jaxsim.formats.files import load, write_sbml

__all__ = ["load", "write_sbml"]
