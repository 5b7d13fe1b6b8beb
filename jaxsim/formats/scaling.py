"""How a file's amounts are turned into molecules."""

import dataclasses
import math
import numbers

from jaxsim.errors import ModelError

AVOGADRO = 6.02214076e23


@dataclasses.dataclass(frozen=True)
class Scaling:
    volume: float | None = None
    molecules_per_unit: float | None = None

    def __post_init__(self) -> None:
        if self.volume is not None and self.molecules_per_unit is not None:
            raise ModelError("Give volume= or molecules_per_unit=, not both.")
        for name, value in vars(self).items():
            if value is not None and not (
                isinstance(value, numbers.Real) and 0 < float(value) < math.inf
            ):
                raise ModelError(f"{name}= must be a positive number, not {value!r}.")

    @property
    def given(self) -> bool:
        return self.volume is not None or self.molecules_per_unit is not None
