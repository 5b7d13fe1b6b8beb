"""The reaction networks that BioNetGen generates: `.net` files."""

import collections
import contextlib
import functools
import gc
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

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
from jaxsim.network.reaction import MAX_ORDER, Side, Step
from jaxsim.network.structure import Structure, bind, in_dependency_order

_READ = ("parameters", "species", "groups", "functions", "reactions")
# These describe the rules behind the network. Volumes are already in its rate constants.
_SKIPPED = ("molecule types", "observables", "reaction rules", "compartments", "energy patterns")
_BUILT_IN = {"_pi": parse(3.141592653589793), "_e": parse(2.718281828459045), "time": TIME}
_ACTION = re.compile(r"(substanceUnits|version|setOption|setModelName)\(.*")


def _blocks(lines: list[str]) -> dict[str, list[range]]:
    """The places of each block's lines."""
    blocks: dict[str, list[range]] = {}
    ends = iter([place for place, line in enumerate(lines) if line[:4] in ("end ", "end\t")])
    after = 0
    while (place := next((i for i in range(after, len(lines)) if lines[i]), None)) is not None:
        (word, *words), after = lines[place].split(), place + 1
        if _ACTION.fullmatch(lines[place]):
            continue
        if word != "begin" or (name := " ".join(words)) not in (*_READ, *_SKIPPED):
            raise ModelError(
                f"Line {after}: {lines[place][:60]!r} begins no block of a BioNetGen network. "
                "For a .bngl model, run generate_network() and load the .net file that it writes."
            )
        if (end := next(ends, None)) is None:
            raise ModelError(
                f"Line {len(lines)}: the file stops before 'end {name}'. Is it cut short?"
            )
        if lines[end].split()[1:] != words:
            raise ModelError(f"Line {end + 1}: expected 'end {name}', not {lines[end][:60]!r}.")
        blocks.setdefault(name, []).append(range(after, end))
        after = end + 1
    for needed in ("species", "reactions"):
        if not any(lines[place] for part in blocks.get(needed, ()) for place in part):
            raise ModelError(f"The file lists no {needed}. Is it cut short?")
    return blocks


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Reading makes a great many tuples and no garbage, so looking for it is time wasted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read(text: str, path: Path, scaling: Scaling) -> Network:
    if scaling.volume is not None:
        raise ModelError("A BioNetGen network declares no units. Use molecules_per_unit=.")
    with _uncollected():
        lines = [line.partition("#")[0].strip() for line in text.split("\n")]
        return _Reader(lines, float(scaling.molecules_per_unit or 1)).network()


class _Reader:
    def __init__(self, lines: list[str], scale: float) -> None:
        self.lines, self.blocks, self.scale = lines, _blocks(lines), scale
        self.meanings: dict[str, Expression] = {}
        self.species: dict[str, str] = {}  # by number
        self.ones: dict[str, tuple[str, float]] = {}  # each as a term of a reaction
        self.fixed: set[str] = set()
        self.params: set[str] = set()
        # Tens of thousands of lines share a few formulas, and many of their sides.
        self.formula, self.member, self.side, self.constant = map(
            functools.cache, (self._formula, self._member, self._side, self._constant)
        )

    def _each(self, block: str, fields: range, handle: Callable) -> list:
        """`handle(*columns)` for each line, whose last column may hold spaces."""
        results, lines, splits = [], self.lines, fields[-1] - 1
        for part in self.blocks.get(block, ()):
            try:
                for place in part:
                    if columns := lines[place].split(None, splits):
                        if len(columns) not in fields or not columns[0].isdigit():
                            raise ModelError(f"expected a number and {splits} more columns.")
                        results.append(handle(*columns))
            except ModelError as error:
                raise ModelError(f"Line {place + 1} ({lines[place][:80]}): {error}") from None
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
        return name.removesuffix("()"), self.formula(text.removeprefix("="))

    def _species(self, number: str, pattern: str, start: str) -> tuple[str, Expression]:
        name = pattern.replace("$", "")
        name += "()" if name in self.meanings else ""
        if not number.strip("0"):
            raise ModelError("species are numbered from 1.")
        if number in self.species:
            raise ModelError(f"there is already a species number {number}.")
        self.species[number], self.ones[number] = name, (name, 1.0)
        if "$" in pattern:
            self.fixed.add(name)
        amount = self.formula(start)
        return name, amount if self.scale == 1 else product(amount, Number(self.scale))

    def _named(self, number: str) -> str:
        if number not in self.species:
            raise ModelError(f"there is no species number {number[:20]!r}.")
        return self.species[number]

    def _member(self, text: str) -> Expression:
        weight, _, number = text.rpartition("*")
        species = Symbol(self._named(number))
        if not weight:
            return species
        factor = self.formula(weight)
        if type(factor) is not Number and not self.params.issuperset(names_in(factor)):
            raise ModelError("a weight in a group is a number or a parameter.")
        return product(factor, species)

    def _group(self, _: str, name: str, members: str = "") -> tuple[str, Expression]:
        terms = tuple(map(self.member, members.replace(",", " ").split()))
        return name, Call("add", terms) if terms else ZERO

    def _side(self, numbers: str) -> Side:
        first, _, second = numbers.partition(",")
        ones = self.ones
        if first != second and first in ones and second in ones:  # as most are
            return ones[first], ones[second]
        if numbers in ones:
            return (ones[numbers],)
        names = [self._named(number) for number in numbers.split(",") if number != "0"]
        return tuple((name, float(count)) for name, count in collections.Counter(names).items())

    def _order(self, numbers: str) -> float:
        return sum(count for _, count in self.side(numbers))  # type: ignore[misc]

    def _constant(self, text: str, order: float = 1) -> Expression:
        law = re.match(r"(?:\S*\*)?(Sat|MM|Hill)\s+\w", text)
        if law:
            raise ModelError(f"the {law[1]} rate law is not read. Write it as a function.")
        with np.errstate(over="ignore"):
            factor = float(np.float64(self.scale) ** (1 - order))
        return product(Number(factor), self.formula(text))

    def _clamped(self, reactants: Side, products: Side) -> Side:
        """A clamped species comes out as it went in."""
        made = [term for term in products if term[0] not in self.fixed]
        return (*made, *(term for term in reactants if term[0] in self.fixed))

    def _steps(self, lefts: Sequence[str], rights: Sequence[str], rates: Sequence[str]) -> tuple:
        reactants, products = list(map(self.side, lefts)), map(self.side, rights)
        if max(map(len, lefts)) > MAX_ORDER and max(map(self._order, lefts)) > MAX_ORDER:
            raise ModelError(f"mass action takes at most {MAX_ORDER} reactant molecules.")
        if self.fixed:
            products = map(self._clamped, reactants, products)
        orders = () if self.scale == 1 else (map(self._order, lefts),)
        return tuple(map(Step, reactants, products, map(self.constant, rates, *orders)))

    def _reactions(self) -> tuple[Step, ...]:
        """A column at a time, which is faster. Only if that fails is the line at fault sought."""
        parts = (self.lines[part.start : part.stop] for part in self.blocks["reactions"])
        rows = [line.split(None, 3) for part in parts for line in part if line]
        with contextlib.suppress(ValueError):
            numbers, lefts, rights, rates = zip(*rows, strict=True)
            if "".join(numbers).isdigit():
                return self._steps(lefts, rights, rates)
        each = self._each("reactions", range(4, 5), lambda _, *row: self._steps(*zip(row))[0])
        return tuple(each)

    def network(self) -> Network:
        three, two_or_three = range(3, 4), range(2, 4)
        for block, unit in (("parameters", 1.0), ("functions", 1.0), ("groups", self.scale)):
            self._each(block, two_or_three, functools.partial(self._declare, unit))
        params = dict(self._each("parameters", three, self._definition))
        self.params.update(params)
        initial = dict(self._each("species", three, self._species))
        if len(initial) != len(self.species):
            twice = collections.Counter(self.species.values()).most_common(1)[0][0]
            raise ModelError(f"The species {twice!r} is listed twice.")
        groups = self._each("groups", two_or_three, self._group)
        functions = self._each("functions", three, self._definition)
        structure = Structure(
            species=tuple(initial),
            params=tuple(params),
            reactions=self._reactions(),
            observables=(*groups, *in_dependency_order(dict(functions))),
        )
        params, initial = (
            {name: x.value if isinstance(x, Number) else x for name, x in given.items()}
            for given in (params, initial)
        )
        return Network.blank(structure).replace(params=params, initial=initial)
