"""Switching rates and rare events."""
