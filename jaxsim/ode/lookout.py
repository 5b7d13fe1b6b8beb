"""What a step must not pass over: triggers that turn, formulas that jump, and narrow pulses."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.expression import TIME, Call, Expression, Symbol, call
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Interpolated
from jaxsim.network.intervals import Interval, enclose, reads
from jaxsim.network.python_jumps import Jump, jumps_in
from jaxsim.network.rates import Scope
from jaxsim.network.switches import COMPARISONS, STAIRS, switch_times
from jaxsim.ode.equations import Equations, Numbers

_LINEAR = frozenset({"neg", "time"})
_TURNING = STAIRS | {"mod", "rem", "abs", "sin", "cos", "pow"}
_PIECES = 4

Rates = Callable[[Value, Value, Numbers], Value]


def _gap(comparison: Call) -> Expression:
    left, right = comparison.arguments
    return call("add", left, call("neg", right))


def _switch(node: Expression) -> tuple[Expression, Expression] | None:
    """For a formula that jumps: what tells its branch, and the smooth quantity that decides it."""
    match node:
        case Call(name, _) if name in COMPARISONS:
            return node, _gap(node)
        case Call(name, (inner,)) if name in STAIRS:
            return node, inner
        case Call("mod" | "rem" as name, operands):
            ratio = call("div", *operands)
            return call("floor" if name == "mod" else "trunc", ratio), ratio
    return None


class Lookout:
    """Steps end exactly where a trigger's comparison turns, or a rate jumps in time.

    A rate that jumps with the state is left to the error control, since a solution may slide along
    the jump, unless it is `sensitive`: a derivative needs to know how the moment moves.
    """

    def __init__(
        self,
        equations: Equations,
        triggers: Iterable[Expression],
        extras: Mapping[str, Any],
        sensitive: bool,
    ) -> None:
        self._ramps = {Symbol(name) for name, x in extras.items() if isinstance(x, Interpolated)}
        self.equations, self.triggers, self.sensitive = equations, tuple(triggers), sensitive
        structure = equations.structure
        self._stops = switch_times(structure, [*self.triggers, *equations.formulas])
        switches = dict(filter(None, map(_switch, structure.nodes(self.triggers))))
        self._closed = [x for x in switches if isinstance(x, Call) and x.function in ("le", "ge")]
        self._grazing = [
            gap
            for branch, gap in switches.items()
            if self._moves(gap) and isinstance(branch, Call) and branch.function in COMPARISONS
        ]
        self.may_miss_jumps = equations.opaque and not sensitive
        for branch, gap in filter(None, map(_switch, structure.nodes(equations.formulas))):
            if sensitive or not self._moves(gap):
                switches[branch] = gap
            else:
                self.may_miss_jumps = True
        self.switches = switches
        nodes = dict.fromkeys(structure.nodes([*self.triggers, *equations.formulas]))
        self._timed = [node for node in nodes if self._may_pulse(node)]
        in_rates = dict.fromkeys(structure.nodes(equations.formulas))
        self._swept = [node for node in in_rates if self._may_pulse_on_the_way(node)]
        self._windows = self._thresholds(in_rates)

    def _moves(self, formula: Expression) -> bool:
        leaves = self.equations.structure.leaves(formula)
        return any(isinstance(x, Symbol) and x.name in self.equations.places for x in leaves)

    def about_to_meet(
        self, t: Value, y: Value, numbers: Numbers, later: Value, rates: Rates
    ) -> Value:
        """Whether a trigger's <= or >= is false now, and will be true a very little `later`."""
        if not self._closed:
            return jnp.asarray(False)
        moved = y + (later - t) * rates(t, y, numbers) if any(map(self._moves, self._closed)) else y
        now, then = self.equations.scope(t, y, numbers), self.equations.scope(later, moved, numbers)
        return jnp.any(jnp.array([then.truth(x) & ~now.truth(x) for x in self._closed]))

    def may_graze(self, ends: tuple[Any, Any], numbers: Numbers, rates: Rates) -> Value:
        """Whether a trigger's comparison may have turned and turned back between two (t, y): seen
        from either end, its two sides are on course to meet within the step."""
        if not self._grazing:
            return jnp.asarray(False)

        def gaps(t: Value, y: Value) -> Value:
            scope = self.equations.scope(t, y, numbers)
            return jnp.array([scope.number(gap) for gap in self._grazing])

        def meets(t: Value, y: Value, h: Value) -> Value:
            direction = jnp.ones_like(t), rates(t, y, numbers)
            gap, slope = jax.jvp(gaps, (t, y), direction)
            return jnp.sign(gap) * jnp.sign(gap + h * slope) < 0

        t, y = jax.tree.map(lambda first, last: jnp.stack([first, last]), *ends)
        return jnp.any(jnp.all(jax.vmap(meets)(t, y, t[::-1] - t), axis=0))

    def _may_pulse(self, node: Expression) -> bool:
        if not isinstance(node, Call) or node.function in _LINEAR:
            return False
        if node.function in COMPARISONS and TIME in node.arguments:
            return not any(side in self._stops for side in node.arguments)
        leaves = self.equations.structure.leaves(node)
        return TIME in leaves or (
            node.function not in ("add", "mul") and bool(leaves & self._ramps)
        )

    def _may_pulse_on_the_way(self, node: Expression) -> bool:
        """As the variables move steadily, which lets the steps grow without limit."""
        if not isinstance(node, Call) or node.function in _LINEAR:
            return False
        structure = self.equations.structure
        read = structure.names_read(node) & self.equations.places.keys()
        if read and read <= self._clocks:
            return True
        parts = structure.nodes([node] if node.function in (*COMPARISONS, "exp") else [])
        return any(isinstance(x, Call) and x.function in _TURNING and self._moves(x) for x in parts)

    @functools.cached_property
    def _clocks(self) -> set[str]:
        """The variables whose rates read none, such as an age."""
        equations = self.equations
        driven = [*equations.written_entries()[0]]
        driven += [*equations.bulk.entries[0]] if equations.bulk else []
        return set(equations.names) - {equations.names[row] for row in driven}

    def _thresholds(self, nodes: Iterable[Expression]) -> list[tuple[Expression, ...]]:
        """The gaps of comparisons that read the same variables, and so may make a window."""
        structure, alike = self.equations.structure, collections.defaultdict(list)
        for node in nodes:
            if isinstance(node, Call) and node.function in COMPARISONS and self._moves(node):
                read = structure.names_read(node) & self.equations.places.keys()
                alike[frozenset(read)].append(_gap(node))
        return [tuple(gaps) for gaps in alike.values() if len(gaps) > 1]

    def passes_window(self, before: Scope, after: Scope) -> Value:
        """Whether a step passes two thresholds of the same variables, at different moments."""

        def groups(scope: Scope) -> list[list[Value]]:
            in_python = [jump.gap for jump in self._python_jumps(scope) if jump.is_comparison]
            written = [[*map(scope.number, gaps)] for gaps in self._windows]
            return [*written, in_python] if len(in_python) > 1 else written

        passes = jnp.asarray(False)
        for ends in zip(groups(before), groups(after), strict=True):
            first, last = (jnp.array(gaps, float) for gaps in ends)
            turns, share = jnp.sign(first) * jnp.sign(last) < 0, first / (first - last)
            passes |= jnp.where(turns, share, 0.0).max() > jnp.where(turns, share, 1.0).min() + 1e-6
        return passes

    def next_stop(self, scope: Scope, inputs: Iterable[Any]) -> Value:
        """The next time that bare `t` is compared with, or at which an input has a corner."""
        known = [jnp.array([math.inf, *map(scope.number, self._stops)])]
        times = jnp.concatenate([*known, *(course.times for course in inputs)])
        later = jnp.where(times > scope.t, times, math.inf)
        return later[jnp.argmin(later)]

    def branches(self, scope: Scope) -> Value:
        """One number for each switch and then each trigger, which changes when that turns."""
        switches = [scope.number(branch) for branch in self.switches]
        switches += [jump.branch for jump in self._python_jumps(scope)] if self.sensitive else []
        truths = [scope.truth(trigger) for trigger in self.triggers]
        return jnp.nan_to_num(jnp.array([*switches, *truths], float))

    def gaps(self, scope: Scope) -> Value:
        gaps = [*map(scope.number, self.switches.values())]
        gaps += [jump.gap for jump in self._python_jumps(scope)] if self.sensitive else []
        return jnp.array(gaps + [0.0] * len(self.triggers), float)

    def _python_rates(self, scope: Scope) -> list[Value]:
        steps = self.equations.steps.items()
        return [scope.flux(s, i) for i, s in steps if s.law is None and s.constant is None]

    def _python_jumps(self, scope: Scope) -> list[Jump]:
        return jumps_in(lambda: self._python_rates(scope.fork())) if self.equations.opaque else []

    def _courses(self, scope: Scope) -> list[Value]:
        return [*map(scope.number, self._timed), *self._python_rates(scope)]

    def hides_pulse(self, scope_at: Callable[[Value, Value], Scope], ends: tuple) -> Value:
        """Whether a formula goes well outside its values at two (t, y), on a line between them.

        The stages of a step see any change between its ends, so what is left is near monotone.
        Interval bounds that are merely loose tighten as the step is cut up; a real pulse does not.
        """
        (t0, y0), (t1, y1) = ends

        def courses(t: Value) -> list[Value]:
            found = self._courses(scope_at(t, y0))
            if self._swept:
                share = (t - t0) / jnp.maximum(t1 - t0, 1e-300)
                found += map(scope_at(t, y0 + (y1 - y0) * share).number, self._swept)
            return [jnp.float64(value) for value in found]

        if not (self._timed or self._swept or self.equations.opaque):
            return jnp.asarray(False)
        timed = np.flatnonzero([bool(sources) for sources in reads(courses, t0)])
        if not timed.size:
            return jnp.asarray(False)

        first, last = (jnp.array(courses(t))[timed] for t in (t0, t1))
        defined = jnp.isfinite(first) & jnp.isfinite(last)  # as an unused branch need not be
        allowed = 0.5 * jnp.abs(first - last) + 0.05 * jnp.maximum(jnp.abs(first), jnp.abs(last))

        def looked_at(carry: tuple) -> tuple:
            """The whole step, as piece -1, and then its pieces."""
            piece, whole, parts = carry
            start, end = (t0 + (t1 - t0) * (piece + side) / _PIECES for side in (0, 1))
            span = Interval(jnp.where(piece < 0, t0, start), jnp.where(piece < 0, t1, end))
            ranges = enclose(courses, span)
            low, high = (jnp.array([ranges[i][side] for i in timed]) for side in (0, 1))
            excess = jnp.maximum(high - jnp.maximum(first, last), jnp.minimum(first, last) - low)
            parts = jnp.where(piece < 0, parts, jnp.maximum(parts, excess))
            return piece + 1, jnp.where(piece < 0, excess, whole), parts

        def in_doubt(carry: tuple) -> Value:
            return (carry[0] < _PIECES) & jnp.any(defined & ~(carry[1] <= allowed))

        unknown = -1.0, jnp.full(len(timed), jnp.nan), jnp.zeros(len(timed))
        _, whole, parts = jax.lax.while_loop(in_doubt, looked_at, unknown)
        # One that falls a thousandfold is in an exponent, and tells nothing as yet.
        loose = (parts < 0.5 * whole) & (parts > 1e-3 * whole) & jnp.isfinite(whole)
        return jnp.any(defined & ~(parts <= allowed) & ~loose)
