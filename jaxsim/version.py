"""The release, and since when its random paths have been the same."""

__version__ = "0.5.0"
DRAWS_SINCE = "0.2.0"  # raise it with any change to the firings that a seed gives
