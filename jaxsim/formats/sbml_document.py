"""Turns text into one flat libsbml model, or says why it cannot be simulated."""

import warnings
from pathlib import Path
from typing import Any, NoReturn
from xml.parsers import expat

import libsbml

from jaxsim.errors import ModelError

Element = Any  # any libsbml object
_MAX_NESTING = 1000  # libsbml recurses, and would overflow the stack
_PACKAGES = "http://www.sbml.org/sbml/level3/"
# Faults in notes, annotations and labels, which do not touch a model's meaning.
_COSMETIC = (range(10307, 10310), range(10401, 10405), range(10701, 10806), range(99401, 99410))


def place(element: Element) -> str:
    """Words for where an element is."""
    name = f" {element.getId()!r}" if element.getId() else ""
    line = f"Line {element.getLine()}, " if element.getLine() else ""
    return f"{line}{element.getElementName()}{name}"


def refuse(element: Element, problem: str) -> NoReturn:
    raise ModelError(f"{place(element)}: {problem}")


def _check_xml(text: str) -> None:
    """Stops what libsbml should not be handed: broken XML, entities, unknown required packages."""
    parser = expat.ParserCreate(namespace_separator=" ")
    open_tags: list[str] = []

    def fail(problem: str) -> NoReturn:
        raise ModelError(f"Line {parser.CurrentLineNumber}: {problem}")

    def start(tag: str, attributes: dict[str, str]) -> None:
        if not open_tags:
            if (root := tag.split()[-1]) != "sbml":
                fail(f"this XML is not SBML: it starts with <{root}> and not <sbml>.")
            for key, value in attributes.items():
                if key.startswith(_PACKAGES) and key.endswith(" required"):
                    package = key.removeprefix(_PACKAGES).partition("/")[2].partition("/")[0]
                    if package != "comp" and value.strip() in ("true", "1"):
                        fail(f"the SBML package {package!r} is not simulated.")
        open_tags.append(tag)
        if len(open_tags) > _MAX_NESTING:
            fail(f"the XML is nested more than {_MAX_NESTING} deep.")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: open_tags.pop()
    parser.EntityDeclHandler = lambda *_: fail("XML entities are not read. Write their values out.")
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        problem = expat.ErrorString(error.code)
        raise ModelError(f"Line {error.lineno}: not complete, valid XML ({problem}).") from None


def _raise_errors(document: Element) -> None:
    for error in map(document.getError, range(document.getNumErrors())):
        harmless = any(error.getErrorId() in codes for codes in _COSMETIC)
        harmless |= error.getErrorId() == libsbml.CompModelFlatteningFailed  # the next says why
        if error.getPackage() in ("layout", "render", "groups") or harmless:
            continue
        if error.getSeverity() >= libsbml.LIBSBML_SEV_ERROR:
            detail = error.getMessage().strip().splitlines()[-1].strip()
            line = f"Line {error.getLine()}: " if error.getLine() else ""
            raise ModelError(f"{line}{error.getShortMessage().rstrip('.')}. {detail[:400]}")


def _flatten(document: Element, path: Path) -> None:
    for external in document.getPlugin("comp").getListOfExternalModelDefinitions():
        source = external.getSource()
        if "://" in source and not source.startswith("file:"):
            refuse(external, f"{source!r} is not a local file. Save it beside the model.")
    document.setLocationURI(f"file:{path.resolve()}")
    options = libsbml.ConversionProperties()
    options.addOption("flatten comp", True)
    options.addOption("performValidation", False)
    if document.convert(options) != libsbml.LIBSBML_OPERATION_SUCCESS:
        _raise_errors(document)
        raise ModelError("The submodels of this comp model cannot be flattened into one.")


def _refuse_unsimulated(model: Element) -> None:
    fbc = model.getPlugin("fbc")
    if fbc is not None and (fbc.getNumObjectives() or fbc.getNumFluxBounds()):
        raise ModelError("This is a flux-balance model (the fbc package), which is not simulated.")
    for rule in model.getListOfRules():
        if rule.isAlgebraic() and rule.isSetMath():
            refuse(rule, "algebraic rules are not simulated. Rewrite it as an assignment rule.")
    for reaction in model.getListOfReactions():
        if reaction.isSetFast() and reaction.getFast():
            refuse(reaction, "fast reactions are not simulated. Give it a large rate instead.")
    if any(constraint.isSetMath() for constraint in model.getListOfConstraints()):
        message = "The model's SBML constraints are not checked. They do not change its course."
        warnings.warn(message, stacklevel=5)


def read_document(text: str, path: Path) -> Element:
    """The document, which owns its model and so must outlive it."""
    _check_xml(text)
    if text.startswith("<?xml"):  # the text is decoded already, whatever encoding this line names
        declaration, _, text = text.partition("?>")
        text = "\n" * declaration.count("\n") + text
    document = libsbml.readSBMLFromString('<?xml version="1.0" encoding="UTF-8"?>' + text)
    _raise_errors(document)
    if document.getModel() is None:
        raise ModelError("The SBML document holds no model.")
    if document.getPlugin("comp") is not None:
        _flatten(document, path)
    _refuse_unsimulated(document.getModel())
    return document
