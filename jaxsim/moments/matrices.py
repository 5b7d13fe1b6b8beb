"""The open equations dμ/dt = A μ + A' μ', as matrices and as formulas."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.moments.closed import Model, closed
from jaxsim.moments.formulas import check_laws
from jaxsim.moments.hierarchy import MAX_EQUATIONS
from jaxsim.moments.monomials import Monomial
from jaxsim.moments.study import Study
from jaxsim.network import Network
from jaxsim.network.expression import ONE, Expression, Symbol, show
from jaxsim.network.functions import Value
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.ode.equations import numbers_of

_MOST_ROWS, _MOST_TERMS = 14, 24  # that are shown
Term = tuple[float, Expression, int]  # a number, a formula in the parameters, and a column


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MomentEquations:
    """μ holds the raw `moments`, from the constant 1 on, and μ' the `higher` ones they need."""

    A: Value
    A_higher: Value
    network: Network
    model: Model = dataclasses.field(metadata={"static": True})

    @property
    def order(self) -> int:
        """The degree of the highest of `moments`."""
        return self.model.order

    @property
    def species(self) -> tuple[str, ...]:
        """Those that are left once conserved totals are eliminated."""
        return closed(self.model).system.names

    @property
    def exponents(self) -> np.ndarray:
        """The power of each of `species`, with a row for each of `moments` and then of `higher`."""
        return closed(self.model).system.needed.exponents

    def _powers(self, monomial: Monomial) -> Iterator[tuple[str, int]]:
        return ((self.species[i], power) for i, power in collections.Counter(monomial).items())

    def _labels(self) -> tuple[str, ...]:
        return tuple(
            "*".join(name + f"^{k}" * (k > 1) for name, k in self._powers(monomial)) or "1"
            for monomial in closed(self.model).system.needed.listed
        )

    @property
    def moments(self) -> tuple[str, ...]:
        """A label for each row and column of `A`."""
        return self._labels()[: self.A.shape[-1]]

    @property
    def higher(self) -> tuple[str, ...]:
        """A label for each column of `A_higher`."""
        return self._labels()[self.A.shape[-1] :]

    @property
    def eliminated(self) -> dict[str, str]:
        """Each of the other species, in terms of `species`."""
        frame, found = self.model.frame, {}
        totals = frame.amounts(np.zeros(len(frame.free)), np.asarray(self.network.amounts))
        for name, total, weights in zip(self.network.species, totals, frame.weights, strict=True):
            if name not in self.species:
                parts = [(total, ""), *zip(weights, self.species, strict=True)]
                found[name] = _sum([(weight, text) for weight, text in parts if weight], "*")
        return found

    def _terms(self, rows: int) -> list[list[Term]]:
        """In the rate constants where the laws are polynomials, and otherwise in numbers."""
        equations = closed(self.model)
        system, laws = equations.system, equations.system.laws
        parts: dict[Expression, Value]
        if laws.taylor or any(step.bursts for step in self.model.structure.reactions):
            parts = {ONE: np.hstack([self.A[:rows], self.A_higher[:rows]])}
        else:
            scope = self.network.scope(self.network.amounts)
            origin = self.model.frame.amounts(np.zeros(system.size), self.network.amounts)
            units = np.eye(len(laws.formulas))
            parts = {
                formula: system.matrix(system.couplings(laws.polynomial(origin, unit), scope), rows)
                for formula, unit in zip(laws.formulas, units, strict=True)
            }
        return [
            [
                (matrix[row, column], formula, column)
                for formula, matrix in parts.items()
                for column in np.flatnonzero(matrix[row]).tolist()
            ]
            for row in range(rows)
        ]

    def latex(self, rows: int | None = None) -> str:
        """An `aligned` block of all the equations, or of the first `rows` with long ones cut."""
        listed = closed(self.model).system.needed.listed
        count = len(self.A) if rows is None else min(rows + 1, len(self.A))

        def moment(column: int) -> str:
            powers = self._powers(listed[column])
            inner = r"\,".join(_name(name) + f"^{{{k}}}" * (k > 1) for name, k in powers)
            return inner and rf"\langle {inner} \rangle"

        lines = []
        for row, terms in list(enumerate(self._terms(count)))[1:]:
            shown = terms if rows is None else terms[:_MOST_TERMS]
            texts = [(w, f"{_formula(f)} {moment(column)}".strip()) for w, f, column in shown]
            right = _sum(texts, r"\,") + r" + \dots" * (len(shown) < len(terms))
            right = re.sub(r"(?<=\d)e([+-])0*(\d+)(?![^{]*\})", r" \\cdot 10^{\1\2}", right)
            lines.append(rf"\frac{{d{moment(row)}}}{{dt}} &= {right.replace('^{+', '^{')}")
        lines += [r"&\vdots"] * (count < len(self.A))
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$${self.latex(_MOST_ROWS)}$$"

    def __str__(self) -> str:
        labels, lines = ["", *(f"<{label}>" for label in self._labels()[1:])], []
        for label, terms in list(zip(labels, self._terms(len(self.A)), strict=False))[1:]:
            texts = [
                (weight, "*".join(filter(None, [show(f, 6) * (f != ONE), labels[column]])))
                for weight, f, column in terms
            ]
            lines.append(f"d{label}/dt = {_sum(texts, '*')}")
        return "\n".join([*lines, *(f"{name} = {text}" for name, text in self.eliminated.items())])

    def __repr__(self) -> str:
        sizes = f"{self.A.shape[-1] - 1:,} moments, {self.A_higher.shape[-1]:,} higher"
        return f"MomentEquations(order {self.order}, {sizes})"


def _sum(terms: list[tuple[float, str]], times: str) -> str:
    text = ""
    for weight, factor in terms:
        number = "" if abs(weight) == 1 and factor else f"{abs(weight):.10g}"
        text += (" - " if weight < 0 else " + ") + times.join(filter(None, [number, factor]))
    return ("-" * text.startswith(" -") + text[3:]) or "0"


def _escaped(text: str) -> str:
    """Names are the user's text, and may come from a file."""
    return re.sub(r"[^\w .+\-*/(),=]|_", lambda mark: _SPELLINGS.get(mark[0], "?"), text)


_SPELLINGS = {"_": r"\_", "^": r"{\wedge}", "<": r"\lt ", ">": r"\gt "}


def _name(name: str) -> str:
    if indexed := re.fullmatch(r"([A-Za-z])_?(\d+)", name):
        return f"{{{indexed[1]}_{{{indexed[2]}}}}}"
    return name if len(name) == 1 and name.isalpha() else rf"\mathrm{{{_escaped(name)}}}"


def _formula(formula: Expression) -> str:
    if isinstance(formula, Symbol):
        return _name(formula.name)
    return "" if formula == ONE else rf"\mathrm{{{_escaped(show(formula, 6))}}}"


def equations(
    net: Network,
    order: int = 2,
    *,
    params: Mapping[str, Any] | None = None,
    initial: Mapping[str, Any] | None = None,
    t: float = 0.0,
    about: Mapping[str, Any] | None = None,
    max_equations: float = MAX_EQUATIONS,
) -> MomentEquations:
    """The equations of the raw moments up to `order`, with the rates at the time `t`.

    The initial counts fix the conserved totals. A law that is not a polynomial is replaced by its
    Taylor expansion `about` some counts, by default the initial ones. Events are left out.

    >>> print(js.moments.equations(js.Network("2 X -> 0 @ k", params={"k": 1}), 1))
    d<X>/dt = 2*k*<X> - 2*k*<X^2>
    """
    options = {"params": params, "initial": initial, "max_equations": max_equations}
    study, t = Study(net, order, "normal", options), as_floats(t, "t")
    if study.start is not None or t.ndim:
        raise ModelError("The equations take counts as initial=, and one time as t=.")
    model, network = Model(study.structure, study.frame, study.order, "normal"), study.network
    check_laws(model)
    system, frame, numbers = closed(model).system, model.frame, numbers_of(network)
    centre = frame.of(network.replace(initial=about).amounts) * bool(system.laws.taylor)
    couplings = closed(model).couplings(t, frame.amounts(centre, network.amounts), numbers)
    if system.laws.taylor:  # from powers of x - centre to powers of x
        couplings = couplings @ system.laws.terms.shift_matrix(-centre)
    matrix, size = system.matrix(couplings), len(system.tracked)
    matrix = matrix if is_traced(matrix) else np.asarray(matrix)
    return MomentEquations(matrix[:, :size], matrix[:, size:], network, model)
