"""The command line."""

from jaxsim.cli.commands import main

__all__ = ["main"]
