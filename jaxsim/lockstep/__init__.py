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
from jaxsim.lockstep.launch import Results, run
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
    "run",
    "select",
    "until_stalled",
    "when",
]
