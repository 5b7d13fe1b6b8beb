"""Two engines that run the code for one chain as many chains. They know no chemistry."""

from jaxsim.lockstep.lane import (
    Buffer,
    Scalar,
    as_index,
    for_range,
    loop,
    only_if,
    select,
    until_stalled,
    when,
)
from jaxsim.lockstep.launch import Results, rows_of, run, share_of
from jaxsim.lockstep.program import Chain, Output, Program

__all__ = [
    "Buffer",
    "Chain",
    "Output",
    "Program",
    "Results",
    "Scalar",
    "as_index",
    "for_range",
    "loop",
    "only_if",
    "rows_of",
    "run",
    "select",
    "share_of",
    "until_stalled",
    "when",
]
