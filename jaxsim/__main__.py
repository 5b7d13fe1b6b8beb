"""Lets `python -m jaxsim` stand for the `jaxsim` command."""

from jaxsim.cli import main

main()
