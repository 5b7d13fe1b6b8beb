"""What an SBML model's units of substance and volume come to."""

import collections
from collections.abc import Callable

import libsbml

from jaxsim.errors import ModelError
from jaxsim.formats.sbml_document import Element
from jaxsim.formats.scaling import AVOGADRO, Scaling

_MOLECULES = {("mole", 1): AVOGADRO, ("avogadro", 1): AVOGADRO, ("item", 1): 1.0}
_LITRES = {("litre", 1): 1.0, ("liter", 1): 1.0, ("metre", 3): 1e3, ("meter", 3): 1e3}
Unit = tuple[float, str, float]  # factor, base unit, its exponent


def _unit(model: Element, name: str) -> Unit | None:
    """None if the file does not say."""
    definition = model.getUnitDefinition(name) if name else None
    if definition is None:
        return None if name in ("", "substance", "volume") else (1.0, name, 1)
    factor, bases = 1.0, []
    for part in definition.getListOfUnits():
        exponent = part.getExponentAsDouble()
        try:
            factor *= (abs(part.getMultiplier()) * 10.0 ** part.getScale()) ** exponent
        except ArithmeticError:
            raise ModelError(f"The unit {name!r} has no finite size.") from None
        if part.getKind() != libsbml.UNIT_KIND_DIMENSIONLESS:
            bases.append((libsbml.UnitKind_toString(part.getKind()), exponent))
    if len(bases) > 1:
        return 1.0, name, 1
    base, exponent = bases[0] if bases else ("dimensionless", 1)
    return factor, base, exponent


def _substance(model: Element, species: Element) -> Unit | None:
    default = model.getSubstanceUnits() if model.getLevel() > 2 else "substance"
    return _unit(model, species.getSubstanceUnits() or default)


def _size(unit: Unit, sizes: dict[tuple[str, int], float], what: str) -> float:
    factor, base, exponent = unit
    if (base, exponent) not in sizes:
        raise ModelError(f"volume= cannot convert {what} in {base!r}. Use molecules_per_unit=.")
    return factor * sizes[base, exponent]  # type: ignore[index]


def declared_substance(model: Element) -> str | None:
    """The unit of the reacting species, if the file declares one that is not molecules."""
    for species in model.getListOfSpecies():
        unit = None if species.getBoundaryCondition() else _substance(model, species)
        if unit is not None and unit[:2] not in ((1.0, "item"), (1.0, "dimensionless")):
            return unit[1] if unit[0] == 1 else f"{unit[0]:.12g} {unit[1]}"
    return None


def molecules_per_unit(
    model: Element, scaling: Scaling, size_of: Callable[[str], float]
) -> tuple[dict[str, float], float]:
    """The molecules in one of the file's units: of each species, and of a reaction's extent."""
    names = [species.getId() for species in model.getListOfSpecies()]
    if scaling.volume is None:
        scale = scaling.per_unit
        return dict.fromkeys(names, scale), scale
    spaces = [
        compartment
        for compartment in model.getListOfCompartments()
        if not compartment.getSpatialDimensionsAsDouble() < 3  # NaN when Level 3 leaves it unset
    ]
    if not spaces or not size_of(spaces[0].getId()) > 0:
        raise ModelError("volume= needs a compartment with a volume. Use molecules_per_unit=.")
    default = model.getVolumeUnits() if model.getLevel() > 2 else "volume"
    unit = _unit(model, spaces[0].getUnits() or default) or (1.0, "litre", 1)
    growth = scaling.volume / (size_of(spaces[0].getId()) * _size(unit, _LITRES, "a volume"))

    def scale_of(unit: Unit | None) -> float:
        return growth * _size(unit or (1.0, "mole", 1), _MOLECULES, "an amount")

    scales = {each.getId(): scale_of(_substance(model, each)) for each in model.getListOfSpecies()}
    # Without conversion factors a law is in its species' units, whatever the extent's are called.
    converted = any(each.isSetConversionFactor() for each in (model, *model.getListOfSpecies()))
    if not scales or (converted and model.getExtentUnits()):
        return scales, scale_of(_unit(model, model.getExtentUnits()))
    return scales, collections.Counter(scales.values()).most_common(1)[0][0]
