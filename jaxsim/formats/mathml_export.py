"""Writes our formula trees as MathML."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from jaxsim.errors import ModelError
from jaxsim.network.expression import (
    ONE,
    TIME,
    ZERO,
    Call,
    Expression,
    Number,
    Symbol,
    call,
    substitute,
)
from jaxsim.network.functions import LOGICAL, RANDOM, TRIGONOMETRIC
from jaxsim.network.inputs import Input, Steps
from jaxsim.network.parser import parse
from jaxsim.network.switches import COMPARISONS

_TAGS = {"add": "plus", "mul": "times", "div": "divide", "neg": "minus", "pow": "power"}
_TAGS |= {"le": "leq", "ge": "geq", "ne": "neq", "ceil": "ceiling", "log": "ln"}
_TAGS |= {"log10": "log", "sqrt": "root"}
_TAGS |= {f"a{name}": f"arc{name}" for name in TRIGONOMETRIC}
# The functions that SBML lacks, in terms of their arguments a, b and c.
_SPELLED_OUT = {
    "expm1": "2*exp(a/2)*sinh(a/2)",
    "log1p": "2*atanh(a/(2 + a))",
    "log2": "log(a)/log(2)",
    "sign": "where(a > 0, 1, where(a < 0, -1, 0))",
    "trunc": "where(a < 0, ceil(a), floor(a))",
    "round": "where(a % 2 == 0.5, floor(a), floor(a + 0.5))",
    "mod": "a - b*floor(a/b)",
    "rem": "a - b*trunc(a/b)",
    "hill": "(a/b)^c/(1 + (a/b)^c)",
    "repress": "1/(1 + (a/b)^c)",
}


def element(tag: str, *children: Element, text: str | None = None, **attributes: str) -> Element:
    made = Element(tag, attributes)
    made.extend(children)
    made.text = text
    return made


def _number(value: float) -> Element:
    if math.isnan(value):
        return element("notanumber")
    if math.isinf(value):
        infinity = element("infinity")
        return infinity if value > 0 else element("apply", element("minus"), infinity)
    return element("cn", text=repr(float(value)))


def _node(node: Expression, ids: Mapping[str, str], truth: bool = False) -> Element:
    logical = isinstance(node, Call) and node.function in LOGICAL | COMPARISONS
    if logical != truth:  # not every reader takes a condition as a number, or the reverse
        return _node(
            call("ne", node, ZERO) if truth else call("where", node, ONE, ZERO), ids, truth
        )
    if isinstance(node, Number):
        return _number(node.value)
    if isinstance(node, Symbol):
        return element("ci", text=ids[node.name])
    if node == TIME:
        url = "http://www.sbml.org/sbml/symbols/time"
        return element("csymbol", text="time", encoding="text", definitionURL=url)
    name, parts = node
    if name in RANDOM:
        raise ModelError(f"SBML core cannot hold the random draw {name}(...).")
    if name in _SPELLED_OUT:
        meanings = dict(zip("abc", parts, strict=False))
        return _node(substitute(parse(_SPELLED_OUT[name]), meanings), ids)
    if name == "where":
        piece = element("piece", _node(parts[1], ids), _node(parts[0], ids, True))
        return element("piecewise", piece, element("otherwise", _node(parts[2], ids)))
    operands = [_node(part, ids, name in LOGICAL) for part in parts]
    return element("apply", element(_TAGS.get(name, name)), *operands)


def as_mathml(formula: Expression, ids: Mapping[str, str], truth: bool = False) -> Element:
    return element("math", _node(formula, ids, truth), xmlns="http://www.w3.org/1998/Math/MathML")


def as_formula(course: Input) -> Expression:
    """An input as a formula in time."""
    times, values = course.times.tolist(), course.values.tolist()
    if isinstance(course, Steps):
        return _by_time(times[1:], [Number(value) for value in values])
    line = parse("v + (w - v)*((x - s)/(e - s))")
    pieces = [
        substitute(line, {"x": TIME} | dict(zip("sevw", map(Number, ends), strict=True)))
        for ends in zip(times, times[1:], values, values[1:], strict=False)
    ]
    return _by_time(times, [Number(values[0]), *pieces, Number(values[-1])])


def _by_time(cuts: Sequence[float], pieces: Sequence[Expression]) -> Expression:
    if not cuts:
        return pieces[0]
    half = len(cuts) // 2
    earlier = _by_time(cuts[:half], pieces[: half + 1])
    later = _by_time(cuts[half + 1 :], pieces[half + 1 :])
    return call("where", call("lt", TIME, Number(cuts[half])), earlier, later)
