"""Gradients of expectations, likelihoods, and fitting."""
