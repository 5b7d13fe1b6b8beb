"""What to do about the usual slips in reaction lines and formulas."""

import re

_ONE_A_LINE = "Write one reaction a line."
_VALUES = "Give values in params= or initial=, as in params={'k': 1.0}."
_BY_TOKEN = {
    ("=",): "Compare with '=='. A parameter gets its value in params=.",
    ("if", "?"): "For a choice, write where(condition, a, b).",
    ("&", "|"): "Join conditions with 'and' or 'or'.",
    ("[", "{"): "Name a species without brackets, and group with '(' and ')'.",
    ("/",): "A comment starts with '#'.",
    ("\u2212", "\u2013"): "That is not a minus sign: type '-'.",
    ("\u00d7", "\u00b7", "\u22c5"): "Multiply with '*'.",
    ("\u2264", "\u2265"): "Write '<=' or '>='.",
}


def for_token(token: str, text: str) -> str:
    """For a formula that cannot go on with `token`."""
    if "->" in text:
        return _ONE_A_LINE
    return next((hint for tokens, hint in _BY_TOKEN.items() if token in tokens), "")


def for_function(name: str) -> str:
    if "." in name:
        return "Write functions without a module's name."
    return f"To multiply, write {name}*(...)."


def for_arrows(line: str, arrows: int) -> str:
    """For a line that has none, or several."""
    if arrows:
        return _ONE_A_LINE
    if line.strip().lower().endswith((".xml", ".sbml", ".ant", ".net")):
        return "Read a model file with js.load(path)."
    return _VALUES if re.fullmatch(r"\w+\s*=[^@;>]*", line.strip()) else ""


def for_species(has_rate: bool) -> str:
    if not has_rate:
        return "The rate comes last, after '@': 'A + B -> C @ k'."
    return "Join species with '+', name them with letters, digits and '_', and write 0 for none."
