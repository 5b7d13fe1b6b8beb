"""Opens a model file, and hands its text to the reader for its format."""

import importlib
import os
from pathlib import Path

from jaxsim.errors import ModelError
from jaxsim.formats.scaling import Scaling, with_whole_counts
from jaxsim.network.network import Network

MAX_BYTES = 200_000_000
# Imported on first use, as libsbml and antimony are slow to load.
_READERS = {".xml": "sbml", ".sbml": "sbml", ".ant": "antimony_text", ".net": "bionetgen"}
_INSTEAD = {
    "": "The ready-made models are in js.models.",
    ".bngl": "Run BioNetGen's generate_network(), and load the .net file that it writes.",
    ".nc": "Read a saved result with js.open.",
    ".txt": "Give reaction lines, as text, to js.Network.",
}


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"Expected the path of a file, not {type(path).__name__}.")
    return Path(path)


def _read_text(path: Path, max_bytes: float) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise ModelError(
                f"The file is over {max_bytes:,.0f} bytes. Raise max_bytes= to read it."
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"Cannot read the file: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(f"Line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text or not text.strip():
        raise ModelError("The file is empty, or is not UTF-8 text.")
    return text


def load(
    path: str | os.PathLike[str],
    *,
    volume: float | None = None,
    molecules_per_unit: float | None = None,
    rounded: bool = False,
    max_bytes: float = MAX_BYTES,
) -> Network:
    """Reads SBML (`.xml`, `.sbml`), Antimony (`.ant`) or a BioNetGen network (`.net`).

    Species are amounts in the file's own units. To have molecules instead, give either
    `molecules_per_unit`, or the `volume` in litres of the first compartment, which keeps
    concentrations and the ratios of compartments. Discrete methods need whole counts: `rounded`
    rounds the starting ones, and makes a parameter of each species that is in no reaction.

    >>> js.models.sir().to_sbml("sir.xml")
    >>> js.load("sir.xml").species
    ('S', 'I', 'R')
    """
    file, scaling = _as_path(path), Scaling(volume, molecules_per_unit)
    try:
        if file.suffix.lower() not in _READERS:
            raise ModelError(
                "A model file is SBML (.xml, .sbml), Antimony (.ant) or a BioNetGen network "
                "(.net). " + _INSTEAD.get(file.suffix.lower(), _INSTEAD[".txt"])
            )
        text = _read_text(file, max_bytes)
        reader = importlib.import_module(f"jaxsim.formats.{_READERS[file.suffix.lower()]}")
        network = reader.read(text, file, scaling)
        return with_whole_counts(network) if rounded else network
    except ModelError as error:
        raise ModelError(f"{str(file)[:300]}: {error}") from None
    except RecursionError:
        raise ModelError(f"{file}: its formulas are nested too deeply to read.") from None


def write_sbml(network: Network, path: str | os.PathLike[str]) -> None:
    """Writes a network as SBML Level 3 Version 2."""
    from jaxsim.formats.sbml_export import as_sbml

    file, text = _as_path(path), as_sbml(network)
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ModelError(f"{file}: cannot write the file: {error.strerror}.") from None
