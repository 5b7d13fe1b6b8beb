"""The deterministic method and its settings."""

import dataclasses
import math
import numbers
from typing import Any

from jaxsim.errors import ModelError


@dataclasses.dataclass(frozen=True)
class ODE:
    """Integrates the rate equations, stiff or not.

    `atol` is in the model's units; by default it follows the size of each variable. `solver` is an
    adaptive diffrax solver to use in place of the default, implicit ones. `max_steps` holds
    between two saved times, and a delayed event may be pending `max_pending` times at once.

    >>> ODE(rtol=1e-6)
    ODE(rtol=1e-06)
    """

    rtol: float = 1e-8
    atol: float | None = None
    solver: Any = None
    max_steps: int = 1_000_000
    max_pending: int = 256

    def __post_init__(self) -> None:
        if not (isinstance(self.rtol, numbers.Real) and 1e-14 <= self.rtol < 1):
            raise ModelError(f"rtol must be a number from 1e-14 to below 1, not {self.rtol!r}.")
        atol = 0.0 if self.atol is None else self.atol
        if not (isinstance(atol, numbers.Real) and 0 <= atol < math.inf):
            raise ModelError(f"atol must be a finite number, 0 or more, not {self.atol!r}.")
        for name in ("max_steps", "max_pending"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 1 <= value < 2**62 and value == int(value)):
                raise ModelError(f"{name} must be a positive whole number, not {value!r}.")
        if self.solver is not None:
            import diffrax

            if not isinstance(self.solver, diffrax.AbstractAdaptiveSolver):
                raise ModelError("solver= takes an adaptive diffrax solver: diffrax.Tsit5(), say.")

    def __repr__(self) -> str:
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        shown = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"ODE({', '.join(shown)})"
