"""Values that are given by name, in `params=` and `initial=`."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.errors import ModelError, suggest
from jaxsim.network.expression import TIME, Expression, Symbol, show
from jaxsim.network.functions import Value
from jaxsim.network.inputs import Input, as_floats, is_traced
from jaxsim.network.parser import parse
from jaxsim.network.structure import Definitions, Structure, bind

_EXAMPLES = {
    "params": "{'k': 0.5}",
    "initial": "{'A': 100}",
    "observables": "{'total': 'A + B'}",
    "sweep": "{'k': [1, 2, 3]}",
    "bounds": "{'A': (0, 200)}",
}


def refuse_keywords(stray: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in stray:
        raise ModelError(
            f"There is no argument {name!r}. {suggest(name, known)} "
            f"If it is a parameter, write params={{{name!r}: ...}}."
        )


def named(mapping: Mapping[str, Any] | None, argument: str) -> Mapping[str, Any]:
    """An argument that should map names to values."""
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping):
        example = _EXAMPLES.get(argument)
        such = f", such as {argument}={example}" if example else ""
        raise ModelError(f"{argument}= takes a dictionary from names to values{such}.")
    return mapping


@jax.jit  # an eager jax.grad takes 1 ms over each operation that it meets outside jit
def _placed(vector: Value, places: np.ndarray, values: list[Value]) -> Value:
    return vector.at[places].set(jnp.array(values, float))


def with_entries(vector: Value, entries: Mapping[int, Value]) -> Value:
    if not entries:
        return vector
    places, values = np.array(list(entries)), list(entries.values())
    if is_traced(vector, values):
        return _placed(vector, places, values)
    vector = np.array(vector)
    vector[places] = values
    vector.flags.writeable = False
    return vector


def check_name(structure: Structure, name: str, argument: str) -> None:
    places = {"params": structure.param_index, "initial": structure.species_index}
    if name in places[argument]:
        return
    hint = suggest(name, places[argument])
    for other, names in places.items():
        hint = f"Set it with {other}=." if name in names else hint
    if name in structure.definitions:
        hint = f"It is defined as {show(structure.definitions[name])}."
    kind = "parameter" if argument == "params" else "species"
    raise ModelError(f"{name!r} is not a {kind} of this network. {hint}")


def overridden(
    structure: Structure,
    formulas: Definitions,
    others: Mapping[str, Any],
    params: Any,
    initial: Any,
) -> tuple[dict[str, Value], dict[str, Expression], dict[str, Any]]:
    """The numbers that are given, and then a network's `formulas` and `others` after them."""
    assigned, extras = dict(formulas), dict(others)
    given: dict[str, Value] = {}
    for argument, overrides in (("params", params), ("initial", initial)):
        for name, value in named(overrides, argument).items():
            check_name(structure, name, argument)
            assigned.pop(name, None)
            extras.pop(name, None)
            if type(value) is float and not math.isnan(value):  # a file has thousands
                given[name] = value
            elif isinstance(value, str | Expression):
                assigned[name] = _as_formula(name, value, structure)
            elif argument == "params" and _is_extra(value):
                extras[name], given[name] = _as_extra(name, value), 0.0
            else:
                given[name] = _as_scalar(name, value)
    _check_extras(extras, structure)
    return given, assigned, extras


def in_use(structure: Structure, formulas: Mapping[str, Expression]) -> set[str]:
    """The names that matter after the start, themselves or through parameters' `formulas`."""
    if structure.has_python:
        return {*structure.species, *structure.params}
    used = structure.names_read(*structure.expressions())
    own = formulas.keys() & structure.param_index.keys()
    while more := structure.names_read(*(formulas[name] for name in own & used)) - used:
        used |= more
    return used


def refuse_frozen(
    structure: Structure,
    formulas: Mapping[str, Expression],
    extras: Mapping[str, Any],
    written: Sequence[str],
    has_new_events: bool,
) -> None:
    """A parameter's formula is worked out once, so it must not seem to follow what changes.

    A model file may well mean the first value, so more is asked of formulas just `written`.
    """
    inputs = [Symbol(name) for name, x in extras.items() if isinstance(x, Input)]
    if not (formulas and (inputs or written or has_new_events)):
        return
    changing = structure.changing_params
    in_vain = [Symbol(name) for name in changing if not _is_read(name, structure)]
    used = in_use(structure, formulas) & structure.param_index.keys()
    for name in sorted(formulas.keys() & used - set(changing)):
        moving = [*in_vain, TIME] if name in written else in_vain * has_new_events
        for source in structure.leaves(formulas[name]) & {*inputs, *moving}:
            raise ModelError(
                f"The value of {name!r} is worked out once, at the start, so it cannot follow "
                f"{show(source)!r}. Move it from params= to observables={{{name!r}: "
                f"{show(formulas[name])!r}}}, or give it a number or an input of its own."
            )


def _as_formula(name: str, value: str | Expression, structure: Structure) -> Expression:
    try:
        formula = parse(value)
    except ModelError as error:
        raise ModelError(
            f"The value of {name!r} is a number or a formula, with no unit. {error}"
        ) from None
    return bind(formula, structure.names, f"The value of {name!r}")


def _is_extra(value: Any) -> bool:
    if isinstance(value, numbers.Real) or value is None:
        return False
    return not jax.tree_util.all_leaves([value]) or bool(getattr(value, "ndim", 0))


def _as_extra(name: str, value: Any) -> Any:
    return jax.tree.map(lambda leaf: as_floats(leaf, f"The value of {name!r}"), value)


def _as_scalar(name: str, value: Any) -> Value:
    if callable(value):
        raise ModelError(
            f"The value of {name!r} is a function. Write a formula in t in the reaction, as in "
            "'0 -> A @ k*(1 + sin(t))', or use js.Steps or js.Interpolated."
        )
    is_tracer = isinstance(value, jax.core.Tracer)  # `_placed` makes floats of those all at once
    number = value if is_tracer else as_floats(value, f"The value of {name!r}")
    if number.ndim:
        raise ModelError(
            f"The initial amount of {name!r} must be one number. "
            "For several, use sweep= or per_chain=."
        )
    if not is_traced(number) and np.isnan(number):
        raise ModelError(f"The value of {name!r} is NaN.")
    return number


def _check_extras(extras: Mapping[str, Any], structure: Structure) -> None:
    for name, value in extras.items():
        if name in structure.changing_params:
            raise ModelError(f"{name!r} is changed by the model, so it must be a plain number.")
        timings = (time for event in structure.events for time in (event.at, event.every) if time)
        if Symbol(name) in structure.nodes(timings):
            raise ModelError(f"{name!r} times an event, so it must be a plain number.")
        if not isinstance(value, Input) and _is_read(name, structure):
            raise ModelError(
                f"{name!r} is used in a formula, so it must be one number or an input. "
                "For several values, use sweep= or per_chain=; for values in time, js.Steps."
            )


def _is_read(name: str, structure: Structure) -> bool:
    return Symbol(name) in structure.nodes(structure.expressions())
