"""Antimony, which its own library turns into SBML."""

import re
import threading
from pathlib import Path

import antimony

from jaxsim.errors import ModelError
from jaxsim.formats import sbml
from jaxsim.formats.scaling import Scaling
from jaxsim.network.expression import MAX_DEPTH
from jaxsim.network.network import Network

_registry = threading.Lock()  # the library keeps what it has read in global state


def _check_nesting(text: str) -> None:
    for number, line in enumerate(text.split("\n"), start=1):
        nesting = 0
        for bracket in re.findall(r"[()]", line):
            nesting += 1 if bracket == "(" else -1
            if nesting > MAX_DEPTH:
                raise ModelError(f"Line {number}: it is nested more than {MAX_DEPTH} deep.")


def _last_error(text: str) -> str:
    try:
        problem = antimony.getLastError()
    except UnicodeDecodeError as error:  # it quotes single bytes of a character it cannot read
        problem = error.object.decode(errors="replace")
    if "actually an SBML model" in problem:
        return "Line 1: this is SBML and not Antimony. Give the file the suffix .xml."
    if found := re.search(r"line (\d+):", problem):
        line = "".join(text.split("\n")[int(found[1]) - 1 :][:1])
        if odd := re.search(r"[^ -~\t]", re.sub(r'".*?"|(#|//).*', "", line)):
            return f"Line {found[1]}: outside comments and quotes, Antimony cannot read {odd[0]!r}."
    return " ".join(problem.replace("Error in model string, line", "Line").split())[:400]


def _as_sbml(text: str, folder: Path) -> str:
    with _registry:
        try:
            antimony.addDirectory(str(folder.resolve()))
            if antimony.loadAntimonyString(text + "\n") < 0:
                raise ModelError(_last_error(text))
            return antimony.getSBMLString(antimony.getMainModuleName())
        finally:
            antimony.clearPreviousLoads()
            antimony.clearDirectories()


def read(text: str, path: Path, scaling: Scaling) -> Network:
    _check_nesting(text)
    translation = _as_sbml(text, path.parent)
    try:
        network = sbml.read(translation, path, scaling)
    except ModelError as error:  # its line numbers are the translation's
        raise ModelError(re.sub(r"^Line \d+[,:] ", "", str(error))) from None
    if not (
        network.reactions or network.events or network.structure.derivatives or network.observables
    ):
        raise ModelError("The file defines no reaction, rule or event.")
    return network
