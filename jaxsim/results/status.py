"""How a chain ended."""

import enum


class Status(enum.IntEnum):
    """The values in `run.status`. They are saved in files, so they never change."""

    OK = 0
    MAX_FIRINGS = 1
    BLOW_UP = 2
    BAD_PROPENSITY = 3  # negative, infinite or NaN
    BAD_COUNT = 4  # negative, fractional or above 2^53
    DOES_NOT_FIT = 5  # in the dtype asked for
    BAD_EVENT = 6
    TOO_MANY_PENDING = 7
    BAD_DELAY = 8
    STEP_TOO_LONG = 9
    SOLVER_FAILED = 10
