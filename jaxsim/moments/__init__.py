"""Moment equations and their closures."""
