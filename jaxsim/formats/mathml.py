"""Reads libsbml's formula trees into ours."""

import itertools
import math

import libsbml

from jaxsim.errors import ModelError
from jaxsim.formats.sbml_document import Element
from jaxsim.network.expression import (
    MAX_DEPTH,
    ONE,
    TIME,
    ZERO,
    Call,
    Expression,
    Number,
    Symbol,
    call,
    negative,
    substitute,
    walk,
)
from jaxsim.network.functions import TRIGONOMETRIC

MAX_NODES = 1_000_000  # nested function definitions can multiply a formula's size
NAN = Number(math.nan)
RATE_OF = "rateOf"

# Our name for each function that means the same in both -> libsbml's.
_SAME = {
    **{name: f"FUNCTION_{name.upper()}" for name in (*TRIGONOMETRIC, "abs", "exp", "floor")},
    **{f"a{name}": f"FUNCTION_ARC{name.upper()}" for name in TRIGONOMETRIC},
    **{name: f"FUNCTION_{name.upper()}" for name in ("factorial", "min", "max", "rem")},
    **{name: f"LOGICAL_{name.upper()}" for name in ("and", "or", "xor", "not")},
    **{name: f"RELATIONAL_{name.upper()}" for name in ("lt", "gt", "eq")},
    **{name: f"RELATIONAL_{name.upper()}Q" for name in ("le", "ge", "ne")},
    "ceil": "FUNCTION_CEILING",
    "log": "FUNCTION_LN",
    "pow": "FUNCTION_POWER",
    "add": "PLUS",
    "mul": "TIMES",
    "div": "DIVIDE",
}
_RECIPROCALS = {"SEC": "cos", "CSC": "sin", "COT": "tan"}
_RECIPROCALS |= {f"{name}H": f"{base}h" for name, base in _RECIPROCALS.items()}
_CONSTANTS: dict[str, Expression] = {
    "CONSTANT_E": Number(math.e),
    "CONSTANT_PI": Number(math.pi),
    "CONSTANT_TRUE": ONE,
    "CONSTANT_FALSE": ZERO,
    "NAME_AVOGADRO": Number(6.02214179e23),  # the value that SBML Level 3 fixes
    "NAME_TIME": TIME,
}
_KINDS = {code: name[4:] for name, code in vars(libsbml).items() if name.startswith("AST_")}
_OURS = {theirs: ours for ours, theirs in _SAME.items()} | {"POWER": "pow"}
_EMPTY = {"add": ZERO, "mul": ONE, "and": ONE, "or": ZERO, "xor": ZERO}


def _piecewise(parts: list[Expression]) -> Expression:
    """Halves a long list of cases, so that a table of hundreds does not nest as deep."""
    if len(parts) < 2:
        return parts[0] if parts else NAN
    if len(parts) < 16:
        return call("where", parts[1], parts[0], _piecewise(parts[2:]))
    middle = len(parts) // 4 * 2
    first, second = _piecewise(parts[: middle - 1]), _piecewise(parts[middle:])
    return call("where", call("or", *parts[1:middle:2]), first, second)


def _apply(kind: str, parts: list[Expression]) -> Expression | None:
    name, short = _OURS.get(kind, ""), kind.removeprefix("FUNCTION_")
    if name in _EMPTY and len(parts) < 2:
        return call(name, *parts) if parts else _EMPTY[name]
    if kind.startswith("RELATIONAL"):
        pairs = [call(name, *pair) for pair in itertools.pairwise(parts)]
        return pairs[0] if len(pairs) == 1 else _apply("LOGICAL_AND", [*pairs])
    if name in _EMPTY or name in ("min", "max") or name == "":
        arity = len(parts) or 1
    else:
        arity = 2 if name in ("div", "pow", "rem") else 1
    if name:
        return call(name, *parts) if len(parts) == arity else None
    match short, parts:
        case "PIECEWISE", _:
            return _piecewise(parts)
        case "MINUS", [only]:
            return negative(only)
        case "MINUS", [Call("add", terms), right]:
            return call("add", *terms, call("neg", right))
        case "MINUS", [left, right]:
            return call("add", left, call("neg", right))
        case "LOG", [Number(10.0), x] | [x]:
            return call("log10", x)
        case "LOG", [base, x]:
            return call("div", call("log", x), call("log", base))
        case "ROOT", [Number(2.0), x] | [x]:
            return call("sqrt", x)
        case "ROOT", [degree, x]:
            return call("pow", x, call("div", ONE, degree))
        case "QUOTIENT", [top, bottom]:
            return call("trunc", call("div", top, bottom))
        case "LOGICAL_IMPLIES", [premise, consequence]:
            return call("or", call("not", premise), consequence)
        case "RATE_OF", [x]:
            return call(RATE_OF, x)
        case _, [x] if short in _RECIPROCALS:
            return call("div", ONE, call(_RECIPROCALS[short], x))
        case _, [x] if short.removeprefix("ARC") in _RECIPROCALS:
            return call("a" + _RECIPROCALS[short[3:]], call("div", ONE, x))
    return None


def _operands(node: Element) -> list[Element]:
    """A node's children. libsbml nests a long sum or product in pairs, which this undoes."""
    kind, later = node.getType(), []
    while kind in (libsbml.AST_PLUS, libsbml.AST_TIMES) and node.getNumChildren() == 2:
        if node.getChild(0).getType() != kind:
            break
        later.append(node.getChild(1))
        node = node.getChild(0)
    return [*map(node.getChild, range(node.getNumChildren())), *reversed(later)]


def check_size(formula: Expression) -> Expression:
    if next(itertools.islice(walk(formula), MAX_NODES, None), None) is not None:
        raise ModelError(f"the formula has over {MAX_NODES:,} terms once its functions are opened.")
    return formula


class MathReader:
    """Reads a model's formulas, with its function definitions written out."""

    def __init__(self, model: Element) -> None:
        self._definitions = {each.getId(): each for each in model.getListOfFunctionDefinitions()}
        self._bodies: dict[str, Expression | None] = {}

    def read(self, node: Element, level: int = 0) -> Expression:
        if level > MAX_DEPTH:
            raise ModelError(f"the formula is nested more than {MAX_DEPTH} deep.")
        kind = _KINDS.get(node.getType(), "UNKNOWN")
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if kind == "NAME":
            return Symbol(node.getName())
        if kind == "REAL_E":  # libsbml multiplies by a power of ten, which rounds twice
            return Number(float(f"{node.getMantissa():.17f}e{node.getExponent()}"))
        if node.isNumber():
            return NAN if math.isnan(node.getValue()) else Number(float(node.getValue()))
        if kind == "FUNCTION_DELAY":
            raise ModelError("the delay csymbol (delay differential equations) is not simulated.")
        parts = [self.read(child, level + 1) for child in _operands(node)]
        if kind == "FUNCTION":
            return self._call(node.getName(), parts)
        formula = _apply(kind, parts)
        if formula is None:
            name = node.getName() or kind.lower()
            raise ModelError(
                f"{name!r} with {len(parts)} argument(s) is not SBML core mathematics."
            )
        return formula

    def _call(self, name: str, parts: list[Expression]) -> Expression:
        definition = self._definitions.get(name)
        if definition is None or definition.getBody() is None:
            raise ModelError(f"the function {name!r} is not defined.")
        if "/distribution" in definition.getAnnotationString():
            raise ModelError(f"the function {name!r} is a random draw, which is not simulated.")
        if name not in self._bodies:
            self._bodies[name] = None
            self._bodies[name] = self.read(definition.getBody())
        body, count = self._bodies[name], definition.getNumArguments()
        if body is None:
            raise ModelError(f"the function {name!r} calls itself.")
        if count != len(parts):
            raise ModelError(f"the function {name!r} takes {count} argument(s), not {len(parts)}.")
        formal = [definition.getArgument(index).getName() for index in range(count)]
        return check_size(substitute(body, dict(zip(formal, parts, strict=True))))
