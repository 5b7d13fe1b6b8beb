"""Metropolis chains in lockstep."""
