"""Where chains stood at the end of a run."""

import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.network.description import counted
from jaxsim.network.functions import Value
from jaxsim.results.result import Sweep, record, static


@record
class Final:
    """Everything needed to go on: pass it as `initial=`, or carry it through `lax.scan`.

    `final["P"]` has the shape (*sweep, n), for a species or a parameter that events change.
    """

    time: Value
    amounts: Value  # (*sweep, n, species)
    changed: Value  # (*sweep, n, changing parameters)
    memory: dict[str, Value]  # the solver's own, each (*sweep, n, ...)
    key: Value
    swept: Sweep
    species: tuple[str, ...] = static()
    changing: tuple[str, ...] = static()
    layout: tuple[tuple[str, str], ...] = static()  # what each part of `memory` is valid for
    first_chain: Value = 0

    @property
    def n(self) -> int:
        """The number of chains at each point of the sweep."""
        return np.shape(self.amounts)[-2]

    @property
    def touched(self) -> Value:
        """Whether each entry of `changed` was set on the way. If that is not on record, it has."""
        return self.memory.get("touched", np.ones(np.shape(self.changed), bool))

    @property
    def first_counts(self) -> dict[str, Value]:
        """Those at the very first start, if the formula of a parameter reads any."""
        counts = self.memory.get("first counts")
        names = () if counts is None else self.species
        return {name: counts[..., place] for place, name in enumerate(names)}  # type: ignore[index]

    def __getitem__(self, name: str) -> Value:
        for names, values in ((self.species, self.amounts), (self.changing, self.changed)):
            if name in names:
                return values[..., names.index(name)]
        raise ModelError(f"The final state has no {name!r}. {suggest(name, self.species)}")

    def __repr__(self) -> str:
        return f"Final({counted(self.n, 'chain')} at t = {self.time})"
