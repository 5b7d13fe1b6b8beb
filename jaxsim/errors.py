"""What jaxsim raises and warns."""

import difflib
from collections.abc import Iterable


class ModelError(ValueError):
    """A model, file or argument is wrong."""


class SimulationError(RuntimeError):
    """A run cannot go on."""


class NoRoomForEvent(SimulationError):
    """An event was pending more often than its queue allows."""


class EngineWarning(UserWarning):
    """A run fell back to the slower vmap engine."""


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that helps with a mistyped name: the nearest known one, or else a list."""
    names = list(known)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"The choices are: {abridge(names)}." if names else "There are none to choose from."


def abridge(items: Iterable[str], most: int = 12) -> str:
    """A comma-separated list, cut short if it is long."""
    listed = list(items)
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
