"""The reaction networks that BioNetGen generates: `.net` files."""

import collections
import contextlib
import functools
import gc
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.formats.bionetgen_blocks import Blocks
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
    rewrite,
    substitute,
)
from jaxsim.network.network import Network
from jaxsim.network.parser import NAME, NUMBER, parse
from jaxsim.network.reaction import MAX_ORDER, Side, Step
from jaxsim.network.structure import Structure, bind, in_dependency_order

_BUILT_IN: dict[str, Expression] = {"_pi": Number(math.pi), "_e": Number(math.e), "time": TIME}
_NUMBER, _FACTOR = re.compile(NUMBER), re.compile(f"{NUMBER}|{NAME}")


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
        return _Reader(Blocks(text), scaling.per_unit).network()


def _halves_up(node: Expression) -> Expression:
    """BioNetGen rounds a half up, where we round it to an even number."""
    if isinstance(node, Call) and node.function == "round":
        return Call("floor", (Call("add", (*node.arguments, Number(0.5))),))
    return node


class _Reader:
    def __init__(self, blocks: Blocks, scale: float) -> None:
        self.blocks, self.scale = blocks, scale
        self.meanings: dict[str, Expression] = {}
        self.species: dict[str, str] = {}  # by number
        self.ones: dict[str, tuple[str, float]] = {}  # each as a term of a reaction
        self.fixed: set[str] = set()
        self.params: set[str] = set()
        # Tens of thousands of lines share a few formulas, and many of their sides.
        self.formula, self.member, self.side, self.constant = map(
            functools.cache, (self._formula, self._member, self._side, self._constant)
        )

    def _formula(self, text: str) -> Expression:
        if _NUMBER.fullmatch(text):
            return Number(float(text))
        if text in self.meanings:
            return self.meanings[text]
        if "*" in text and all(map(_FACTOR.fullmatch, factors := text.split("*"))):
            return Call("mul", tuple(map(self.formula, factors)))
        text = re.sub(r"\(\s*\)", "", text)  # a function of no arguments is a name
        tree = parse(re.sub(r"\brint\s*\(", "round(", re.sub(r"\bif\s*\(", "where(", text)))
        tree = rewrite(tree, _halves_up)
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
        species = self.member(number) if weight else Symbol(self._named(number))
        if not weight:
            return species
        factor = self.formula(weight)
        if type(factor) is not Number and not self.params.issuperset(names_in(factor)):
            raise ModelError("a weight in a group is a number or a parameter.")
        return Call("mul", (factor, species))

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
        if order == 1:
            return self.formula(text)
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
        constants = map(self.constant, rates, *orders)
        # As Step(...) would, without a call into Python for each.
        others = map(itertools.repeat, Step((), ())[3:])
        fields = zip(reactants, products, constants, *others, strict=False)
        return tuple(map(tuple.__new__, itertools.repeat(Step), fields))

    def _reactions(self) -> tuple[Step, ...]:
        """A column at a time, which is faster. Only if that fails is the line at fault sought."""
        with contextlib.suppress(ModelError):
            if columns := self.blocks.columns("reactions", 3):
                return self._steps(*columns)
        return tuple(self.blocks.each("reactions", 3, 3, lambda _, *row: self._steps(*zip(row))[0]))

    def network(self) -> Network:
        each = self.blocks.each
        for block, unit in (("parameters", 1.0), ("functions", 1.0), ("groups", self.scale)):
            each(block, 1, 2, functools.partial(self._declare, unit))
        params = dict(each("parameters", 2, 2, self._definition))
        self.params.update(params)
        initial = dict(each("species", 2, 2, self._species))
        if len(initial) != len(self.species):
            twice = collections.Counter(self.species.values()).most_common(1)[0][0]
            raise ModelError(f"The species {twice!r} is listed twice.")
        groups = each("groups", 1, 2, self._group)
        functions = each("functions", 2, 2, self._definition)
        structure = Structure(
            species=tuple(initial),
            params=tuple(params),
            reactions=self._reactions(),
            observables=(*groups, *in_dependency_order(dict(functions))),
        )
        values, amounts = (
            {name: x.value if isinstance(x, Number) else x for name, x in given.items()}
            for given in (params, initial)
        )
        return Network.blank(structure).replace(values, amounts)
