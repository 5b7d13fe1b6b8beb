"""The reaction networks that BioNetGen generates: `.net` files."""

import collections
import functools
import re
from collections.abc import Callable
from pathlib import Path

from jaxsim.errors import ModelError, suggest
from jaxsim.formats.scaling import Scaling
from jaxsim.network.expression import (
    TIME,
    ZERO,
    Call,
    Expression,
    Number,
    Symbol,
    names_in,
    product,
    quotient,
    substitute,
)
from jaxsim.network.network import Network
from jaxsim.network.parser import parse
from jaxsim.network.reaction import Side, Step
from jaxsim.network.structure import Structure, bind, in_dependency_order

Lines = list[tuple[int, str]]
_READ = ("parameters", "species", "groups", "functions", "reactions")
# These describe the rules behind the network. Volumes are already in its rate constants.
_SKIPPED = ("molecule types", "observables", "reaction rules", "compartments", "energy patterns")
_BUILT_IN = {"_pi": parse(3.141592653589793), "_e": parse(2.718281828459045), "time": TIME}
_ACTION = re.compile(r"(substanceUnits|version|setOption|setModelName)\(.*")


def _blocks(text: str) -> dict[str, Lines]:
    blocks: dict[str, Lines] = {}
    name, number = None, 0
    for number, whole in enumerate(text.split("\n"), start=1):
        line = whole.partition("#")[0].strip()
        if not line:
            continue
        if name is not None and not line.startswith(("end ", "end\t")):
            blocks[name].append((number, line))
            continue
        word, title = line.split()[0], " ".join(line.split()[1:])
        if name is not None and title == name:
            name = None
        elif name is None and word == "begin" and title in (*_READ, *_SKIPPED):
            blocks.setdefault(name := title, [])
        elif not _ACTION.fullmatch(line):
            raise ModelError(
                f"Line {number}: expected 'end {name}', not {line[:60]!r}."
                if name
                else f"Line {number}: {line[:60]!r} begins no block of a BioNetGen network. "
                "For a .bngl model, run generate_network() and load the .net file that it writes."
            )
    if name is not None:
        raise ModelError(f"Line {number}: the file stops before 'end {name}'. Is it cut short?")
    for needed in ("species", "reactions"):
        if not blocks.get(needed):
            raise ModelError(f"The file lists no {needed}. Is it cut short?")
    return blocks


def read(text: str, path: Path, scaling: Scaling) -> Network:
    if scaling.volume is not None:
        raise ModelError("A BioNetGen network declares no units. Use molecules_per_unit=.")
    return _Reader(_blocks(text), float(scaling.molecules_per_unit or 1)).network()


class _Reader:
    def __init__(self, blocks: dict[str, Lines], scale: float) -> None:
        self.blocks, self.scale = blocks, scale
        self.meanings: dict[str, Expression] = {}
        self.species: dict[str, str] = {}  # by number
        self.fixed: set[str] = set()
        # Tens of thousands of reactions share a few rates.
        self.side, self.constant = functools.cache(self._side), functools.cache(self._constant)

    def _each(self, block: str, fields: range, handle: Callable) -> list:
        """`handle(*columns)` for each line, whose last column may hold spaces."""
        results = []
        for number, line in self.blocks.get(block, ()):
            columns = line.split(None, fields[-1] - 1)
            try:
                if len(columns) not in fields or not columns[0].isdigit():
                    raise ModelError(f"expected a number and {fields[-1] - 1} more columns.")
                results.append(handle(*columns))
            except ModelError as error:
                raise ModelError(f"Line {number} ({line[:80]}): {error}") from None
        return results

    def _formula(self, text: str) -> Expression:
        text = re.sub(r"\(\s*\)", "", text)  # a function of no arguments is a name
        tree = parse(re.sub(r"\brint\s*\(", "round(", re.sub(r"\bif\s*\(", "where(", text)))
        meanings = collections.ChainMap(self.meanings, _BUILT_IN)
        for name in names_in(tree):
            if name not in meanings:
                raise ModelError(f"{name!r} is not defined. {suggest(name, self.meanings)}")
        return bind(substitute(tree, meanings), self.meanings, "In this formula")

    def _declare(self, unit: float, _: str, name: str, rest: str = "") -> None:
        name = name.removesuffix("()")
        if name in self.meanings:
            raise ModelError(f"{name!r} is defined twice.")
        if "(" in name:
            raise ModelError("functions with arguments are not read.")
        self.meanings[name] = quotient(Symbol(name), Number(unit))

    def _definition(self, _: str, name: str, text: str) -> tuple[str, Expression]:
        return name.removesuffix("()"), self._formula(text.removeprefix("="))

    def _species(self, number: str, pattern: str, start: str) -> tuple[str, Expression]:
        name = pattern.replace("$", "")
        name += "()" if name in self.meanings else ""
        if number in self.species:
            raise ModelError(f"there is already a species number {number}.")
        self.species[number] = name
        if "$" in pattern:
            self.fixed.add(name)
        return name, product(self._formula(start), Number(self.scale))

    def _named(self, number: str) -> str:
        if number not in self.species:
            raise ModelError(f"there is no species number {number[:20]!r}.")
        return self.species[number]

    def _group(self, _: str, name: str, members: str = "") -> tuple[str, Expression]:
        terms = []
        for member in members.replace(",", " ").split():
            weight, _, number = member.rpartition("*")
            terms.append(product(self._formula(weight or "1"), Symbol(self._named(number))))
        return name, Call("add", tuple(terms)) if terms else ZERO

    def _side(self, numbers: str) -> Side:
        names = [self._named(number) for number in numbers.split(",") if number != "0"]
        return tuple((name, float(names.count(name))) for name in dict.fromkeys(names))

    def _constant(self, text: str, order: float) -> Expression:
        law = re.match(r"(?:\S*\*)?(Sat|MM|Hill)\s+\w", text)
        if law:
            raise ModelError(f"the {law[1]} rate law is not read. Write it as a function.")
        return product(Number(self.scale ** (1 - order)), self._formula(text))

    def _reaction(self, _: str, left: str, right: str, rate: str) -> Step:
        reactants, products = self.side(left), self.side(right)
        if self.fixed:  # a clamped species comes out as it went in
            products = tuple(term for term in products if term[0] not in self.fixed)
            products += tuple(term for term in reactants if term[0] in self.fixed)
        order = sum(count for _, count in reactants)  # type: ignore[misc]
        return Step(reactants, products, self.constant(rate, order))

    def network(self) -> Network:
        three, two_or_three = range(3, 4), range(2, 4)
        for block, unit in (("parameters", 1.0), ("functions", 1.0), ("groups", self.scale)):
            self._each(block, two_or_three, functools.partial(self._declare, unit))
        params = dict(self._each("parameters", three, self._definition))
        initial = dict(self._each("species", three, self._species))
        if len(initial) != len(self.species):
            twice = collections.Counter(self.species.values()).most_common(1)[0][0]
            raise ModelError(f"The species {twice!r} is listed twice.")
        groups = self._each("groups", two_or_three, self._group)
        functions = self._each("functions", three, self._definition)
        structure = Structure(
            species=tuple(initial),
            params=tuple(params),
            reactions=tuple(self._each("reactions", range(4, 5), self._reaction)),
            observables=in_dependency_order(dict(groups + functions)),
        )
        params, initial = (
            {name: x.value if isinstance(x, Number) else x for name, x in given.items()}
            for given in (params, initial)
        )
        return Network.blank(structure).replace(params=params, initial=initial)
