"""Coupled finite differences (Anderson, 2012): two copies of a network, with nearby parameters.

Each reaction fires in both copies at the lower of their two rates, and in one alone at the rest of
its rate. Each copy has its exact law, and they stay together as long as they can.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.readout import Column
from jaxsim.errors import ModelError, SimulationError
from jaxsim.inference.gradients.embedding import Borrowed, is_python
from jaxsim.inference.gradients.parameters import Arrays, Parameter, first_slopes
from jaxsim.inference.gradients.reach import reach
from jaxsim.inference.gradients.runner import Runner, kept_for
from jaxsim.lockstep import select, when
from jaxsim.methods import Direct
from jaxsim.methods.firing import Chosen, fire, index_of
from jaxsim.methods.kinetics import Kinetics
from jaxsim.methods.method import Proposal
from jaxsim.methods.system import Position, System
from jaxsim.methods.tables import whole_law
from jaxsim.network import Network
from jaxsim.network.expression import ZERO, Expression, Symbol, call, substitute
from jaxsim.network.functions import Value, array_module, evaluate
from jaxsim.network.inputs import is_traced
from jaxsim.network.reaction import Step
from jaxsim.network.structure import Structure

_MARK = "'"  # ends the second copy's names


def _shares(a: Expression, b: Expression) -> list[Expression]:
    """The rates of firing in both copies, in the first alone, and in the second alone."""
    excesses = (call("max", call("add", x, call("neg", y)), ZERO) for x, y in ((a, b), (b, a)))
    return [call("min", a, b), *excesses]


@dataclasses.dataclass(frozen=True)
class _PythonShare:
    structure: Structure
    index: int
    share: int

    def __call__(self, x: Mapping[str, Value], p: Mapping[str, Value], t: Value) -> Value:
        rates = {mark: Borrowed(self.structure, self.index, mark)(x, p, t) for mark in ("", _MARK)}
        return evaluate(_shares(Symbol(""), Symbol(_MARK))[self.share], rates.__getitem__, t)


def _doubled_structure(structure: Structure) -> Structure:
    renamed = {name: name + _MARK for name in structure.names}
    symbols = {name: Symbol(other) for name, other in renamed.items()}
    marked = functools.partial(substitute, meanings=symbols)

    def twin(step: Step) -> Step:
        step = step.map(marked)
        sides = step.reactants, step.products, step.bursts
        used, made, bursts = (tuple((renamed[name], by) for name, by in own) for own in sides)
        return step._replace(reactants=used, products=made, bursts=bursts)  # type: ignore[arg-type]

    def shared_out(share: int, j: int, step: Step) -> Step:
        own = (twin(step) if share == 2 else step)._replace(constant=None)
        if is_python(step):
            return own._replace(function=_PythonShare(structure, j, share))
        law = whole_law(step, fractional=False)
        return own._replace(law=_shares(law, marked(law))[share])

    def both(definitions: Any) -> Any:
        return (*definitions, *((renamed[name], marked(tree)) for name, tree in definitions))

    return Structure(
        species=_twice(structure.species),
        params=_twice(structure.params),
        reactions=tuple(
            shared_out(share, *pair)
            for share in range(3)
            for pair in enumerate(structure.reactions)
        ),
        observables=both(structure.observables),
        events=(*structure.events, *(event.map(marked, renamed) for event in structure.events)),
        unlisted=both(structure.unlisted),
    )


def _twice(names: tuple[str, ...]) -> tuple[str, ...]:
    return (*names, *(name + _MARK for name in names))


@functools.lru_cache(maxsize=64)
def _doubled(system: System) -> System:
    structure = _doubled_structure(system.structure)
    return dataclasses.replace(
        system,
        structure=structure,
        stepped=_twice(system.stepped),
        smooth=_twice(system.smooth),
        trees=(*system.trees, *(own._replace(name=own.name + _MARK) for own in system.trees)),
        tabled=Direct().is_tabled(structure),
    )


def _doubled_inputs(system: System, first: Arrays, second: Arrays) -> Arrays:
    """The inputs of `_doubled(system)`, from those of its two copies."""
    if "resumed.pending" in first and first["resumed.pending"].shape[-1] > 1:
        raise ModelError(
            "The coupled estimator cannot go on from a run with delayed reactions under way. "
            "Start it from the beginning, or use the score."
        )

    def joined(*parts: Value) -> Value:
        xp, lead = array_module(*parts), np.broadcast_shapes(*(x.shape[:2] for x in parts))
        return xp.concatenate([xp.broadcast_to(x, (*lead, x.shape[2])) for x in parts], -1)

    found = first | {name: joined(first[name], second[name]) for name in ("values", "amounts")}
    stepped, smooth = len(system.stepped), len(system.smooth)
    groups = range(stepped), range(stepped, stepped + smooth)
    courses = [own[f"input.{k}"] for group in groups for own in (first, second) for k in group]
    found |= {f"input.{k}": course for k, course in enumerate(courses)}
    if system.trees:
        found["trees"] = joined(first["trees"][..., :-1], second["trees"])
    if system.structure.events:
        found["resumed.events"] = joined(first["resumed.events"], second["resumed.events"][..., 1:])
    # A firing that an earlier run had drawn is not the pair's next.
    found["resumed"] = joined(
        first["span"][..., :1], np.zeros((1, 1, 1)), first["resumed"][..., 2:]
    )
    return found


@dataclasses.dataclass(frozen=True)
class _Paired(Direct):
    """For `_doubled(system)`: the second copy repeats a shared firing, with the same draws."""

    def propose(self, kinetics: Kinetics, position: Position) -> Proposal:
        return super().propose(kinetics, position)._replace(note=position.firings)

    def commit(self, kinetics: Kinetics, position: Position, proposal: Proposal) -> Position:
        system, reaction, commit = kinetics.system, proposal.reaction, super().commit
        count = system.reaction_count // 3
        shared = (position.firings > proposal.note) & (index_of(reaction) < count)
        if isinstance(reaction, Chosen):
            twin: Any = Chosen((np.True_,) * (2 * count) + reaction.masks[: count - 1])
        else:
            twin = jnp.where(shared, reaction + 2 * count, reaction)
        again = position._replace(stream=select(shared, proposal.stream, position.stream))
        moved = fire(system, kinetics.setting, again, twin, shared)
        moved = commit(kinetics, moved._replace(firings=position.firings), proposal)
        if not system.tabled:
            return moved
        return when(
            shared, lambda own: commit(kinetics, own, proposal._replace(reaction=twin)), moved
        )


def _steps(
    runner: Runner, network: Network, inputs: Arrays, parameter: Parameter, direction: Value
) -> Value:
    step, xp = runner.step, array_module(value := parameter.of(inputs))
    if isinstance(step, tuple) and parameter.name in dict(step):
        return np.full(value.shape, float(dict(step)[parameter.name]))
    # Entries of both signs are weights, not rates: a small one needs no small step.
    typical = xp.sqrt((value**2).mean(-1, keepdims=True)) * (value < 0).any(-1, keepdims=True)
    size = xp.maximum(abs(value), typical)
    size = xp.where(size == 0, 1.0, size)
    if isinstance(step, float):
        return step * size
    # Bias goes as the step squared and variance as its inverse, so this keeps their ratio.
    relative = 0.05 * runner.launcher.n**-0.2
    if parameter.buffer == "trees":
        return relative * size
    return relative * reach(network, inputs, parameter, direction, size)


def differences(
    runner: Runner,
    network: Network,
    inputs: Arrays,
    parameter: Parameter,
    reduce: Callable[..., Any],
) -> Any:
    """`reduce(index, low paths, high paths, gap)` for each of a parameter's numbers, stacked.

    The gap is (points, chains), and NaN for a pair that has failed.
    """
    system, columns, value = runner.system, runner.columns, parameter.of(inputs)
    marked = [Column(own.name + _MARK, own.source + _MARK, own.extreme) for own in columns]
    observer = kept_for(_doubled(system), (*columns, *marked), None)
    slopes = first_slopes(network, inputs, parameter, runner.varied)
    slopes[parameter.name] = np.float64(1)
    numbers = inputs[parameter.buffer]
    places, index = np.arange(numbers.shape[-1]), system.structure.param_index
    along = sum((places == index[name]) * by[..., None] for name, by in slopes.items())
    steps = _steps(runner, network, inputs, parameter, along)

    def one(entry: Value) -> Any:
        xp = array_module(entry, value)
        step, own = (xp.asarray(x)[..., entry, None] for x in (steps, value))
        # One side only, where the other would take a rate below 0.
        below = xp.where((own >= 0) & (own < step), 0.0, step)
        direction = along if parameter.buffer == "values" else places == parameter.start + entry
        pair = (inputs | {parameter.buffer: numbers + by * direction} for by in (-below, step))
        try:
            paths, sound, *_ = runner.sample(_Paired(), observer, _doubled_inputs(system, *pair))
        except SimulationError as error:
            raise SimulationError(
                f"The model failed a step away in {parameter.name!r}. If that left its range, give "
                f"a shorter step=. With ' marking the second copy: {error}"
            ) from None
        low, high = ({c.name: paths[c.name + mark] for c in columns} for mark in ("", _MARK))
        gap = array_module(sound, step).where(sound, (step + below)[..., 0], np.nan)
        return reduce(entry, low, high, gap)

    if is_traced(inputs):
        return jax.lax.map(one, np.arange(parameter.size))
    return jax.tree.map(
        lambda *rows: array_module(*rows).stack(rows), *map(one, range(parameter.size))
    )
