"""A model's quantities by name, as a user's function gets them."""

from collections.abc import Callable, Iterator, Mapping

from jaxsim.errors import ModelError, suggest
from jaxsim.network.functions import Value
from jaxsim.network.structure import Structure


class Readings(Mapping[str, Value]):
    """Each is worked out only when it is asked for."""

    def __init__(self, structure: Structure, read: Callable[[str], Value]) -> None:
        self._structure, self._read = structure, read

    def __getitem__(self, name: str) -> Value:
        if name not in self:
            raise ModelError(
                f"{name!r} is not a species, observable or parameter. "
                + suggest(name, self._structure.names)
            )
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._structure.names

    def __iter__(self) -> Iterator[str]:
        return iter((*self._structure.species, *dict(self._structure.observables)))

    def __len__(self) -> int:
        return len(self._structure.species) + len(self._structure.observables)
