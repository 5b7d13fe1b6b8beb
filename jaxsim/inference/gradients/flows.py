"""Finds what a function or a rate law is smooth in, and what makes it jump."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError
from jaxsim.lockstep.unstable import Equation, Jaxpr, Literal, called_jaxpr, opened
from jaxsim.methods.laws import plain_constant
from jaxsim.methods.system import System
from jaxsim.network.expression import TIME
from jaxsim.network.inputs import is_traced
from jaxsim.network.python_jumps import STEPPED, is_continuous
from jaxsim.network.rates import Scope

Labels = frozenset[Any]


class Flow(NamedTuple):
    """How a value depends on labelled arguments."""

    smooth: Labels = frozenset()  # those it has a derivative in
    jumps: frozenset[Labels] = frozenset()  # for each place where it may jump, those that decide

    @property
    def deciding(self) -> Labels:
        return frozenset().union(*self.jumps)

    @property
    def labels(self) -> Labels:
        return self.smooth | self.deciding


def joined(flows: Sequence[Flow]) -> Flow:
    return Flow(*(frozenset().union(*(flow[part] for flow in flows)) for part in range(2)))


def flows(closed: Jaxpr, labels: Sequence[Any]) -> list[Flow]:
    """For each result of a jaxpr, given a label for each of its arguments."""
    return _follow(closed, [Flow(frozenset([label])) for label in labels])


def _follow(closed: Jaxpr, operands: Sequence[Flow]) -> list[Flow]:
    jaxpr, _ = opened(closed)
    known = dict(zip(jaxpr.invars, operands, strict=True))

    def read(var: Any) -> Flow:
        return Flow() if isinstance(var, Literal) else known.get(var, Flow())

    for equation in jaxpr.eqns:
        results = _through(equation, [read(var) for var in equation.invars])
        known.update(zip(equation.outvars, results, strict=False))
    return [read(var) for var in jaxpr.outvars]


def _through(equation: Equation, operands: list[Flow]) -> list[Flow]:
    name, flow, count = equation.primitive.name, joined(operands), len(equation.outvars)
    if is_continuous(equation):
        return [flow] * count
    if (body := called_jaxpr(equation)) is not None:
        return _follow(body, operands)
    if name == "cond":
        outcomes = [_follow(branch, operands[1:]) for branch in equation.params["branches"]]
        return [joined([operands[0], *column]) for column in zip(*outcomes, strict=True)]
    if name == "is_finite" or (name == "ne" and equation.invars[0] is equation.invars[1]):
        return [Flow()]
    broken = Flow(jumps=flow.jumps | {flow.labels}) if flow.smooth else flow
    if name == "rem":
        return [broken._replace(smooth=flow.smooth)]
    return [
        flow if jnp.issubdtype(var.aval.dtype, np.floating) and name not in STEPPED else broken
        for var in equation.outvars
    ]


def traced_flows(system: System, formulas: Any) -> list[Flow]:
    """How each of `formulas(scope)` depends on the model's names and on TIME."""
    structure, zero = system.structure, np.float64(0)
    numbers: dict[str, Any] = dict.fromkeys((*structure.species, *structure.params), zero)
    numbers |= {own.name: own.tree.unflatten(map(np.zeros, own.shapes)) for own in system.trees}

    def worked_out(numbers: dict[str, Any], t: Any) -> list[Any]:
        amounts = [numbers[name] for name in structure.species]
        scope = Scope(structure, amounts, (), numbers, t)
        return [jnp.asarray(value, float) for value in formulas(scope)]

    closed = jax.make_jaxpr(worked_out)(numbers, zero)
    if is_traced(opened(closed)[1]):
        raise ModelError(
            "A propensity function closes over a traced value, which js.expect cannot follow. "
            "Make it a parameter (a pytree will do), and read it from p."
        )
    labels = [name for name in sorted(numbers) for _ in jax.tree.leaves(numbers[name])]
    smooth = set(system.smooth)

    def timed(labels: Any) -> Any:
        return labels | {TIME} if labels & smooth else labels

    found = flows(closed, [*labels, TIME])
    return [Flow(flow.smooth, frozenset(map(timed, flow.jumps))) for flow in found]


@functools.lru_cache(maxsize=64)
def law_flows(system: System) -> dict[int, Flow]:
    """For each reaction that is more than mass action with a plain constant."""
    structure = system.structure
    steps = {
        j: step for j, step in enumerate(structure.reactions) if not plain_constant(step, structure)
    }
    found = traced_flows(system, lambda scope: [scope.flux(step, j) for j, step in steps.items()])
    return dict(zip(steps, found, strict=True))
