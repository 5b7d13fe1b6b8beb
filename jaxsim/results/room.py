"""Whether a result will fit in memory."""

from jaxsim.errors import ModelError
from jaxsim.lockstep import resources
from jaxsim.lockstep.unstable import is_tracing


def check_room(
    size: float, what: str, remedy: str, batched: bool = True, error: type[ModelError] = ModelError
) -> None:
    """Refuses a result of `size` bytes that would take more than half of the free memory.

    One that is `batched` is gathered on the host, unless it is being traced.
    """
    free = resources.device_memory()
    if batched and not is_tracing():
        free = max(free, resources.host_memory())
    if size > free / 2:
        raise error(
            f"{what} would take {size / 1e9:,.1f} GB, more than half of the {free / 1e9:,.1f} GB "
            f"that is free. {remedy}"
        )
