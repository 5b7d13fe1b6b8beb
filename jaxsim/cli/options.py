"""Turns the text of command-line options into the solvers' arguments."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim import formats, methods, models, ode
from jaxsim.errors import ModelError, suggest
from jaxsim.moments import study
from jaxsim.network import Network

METHODS: dict[str, Any] = {
    "direct": methods.Direct,
    "first-reaction": methods.FirstReaction,
    "next-reaction": methods.NextReaction,
    "rejection": methods.Rejection,
    "fixed-step": methods.FixedStep,
    "tau-leap": methods.TauLeap,
    "langevin": methods.Langevin,
    "hybrid": methods.Hybrid,
    "ode": ode.ODE,
}
CLOSURES = {name.replace("_", "-"): name for name in study.CLOSURES}
_GILLESPIE = "ssa", "gillespie", "exact"
_MOST_POINTS = 10**7
_SCALING = "volume", "molecules_per_unit", "rounded"


def as_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, by the names of Python's arguments."""
    readers: dict[str, Any] = {"closure": _closure, "sweep": _sweep, "bounds": _bounds}
    readers["n"] = lambda text: _number(text, "-n")
    found = {name: readers[name](x) if name in readers else x for name, x in given.items()}
    if "model" in found:
        scaling = {name: found.pop(name) for name in _SCALING if name in found}
        found["network"] = _model(found.pop("model"), scaling)
    if "set" in found:
        pairs = _pairs(found.pop("set"), "--set", "km=3")
        values = {name: _number(text, f"--set {name}") for name, text in pairs.items()}
        found["network"] = found["network"].with_values(values)
    if "method" in found or "dt" in found:
        found["method"] = _method(found.get("method"), found.pop("dt", None))
    if found.pop("stationary", False) and "until" in found:
        raise ModelError("Give either --until or --stationary.")
    points = found.pop("points", 101)
    if "until" in found:
        found["times"] = _times(found.pop("until"), points)
    return found


def _model(name: str, scaling: dict[str, Any]) -> Network:
    path = Path(name)
    if name in models.__all__:
        if scaling:
            raise ModelError(f"{name} is in molecules already: only a file can be scaled.")
        return getattr(models, name)()
    if not path.suffix and not path.exists():
        raise ModelError(f"{name!r} is neither a file nor a model. {suggest(name, models.__all__)}")
    return formats.load(path, **scaling)


def _method(name: str | None, dt: float | None) -> Any:
    if name is not None and name.lower() not in METHODS:
        hint = "Gillespie's is direct." if name.lower() in _GILLESPIE else suggest(name, METHODS)
        raise ModelError(f"There is no method {name!r}. {hint}")
    method = name and METHODS[name.lower()]
    fields = {field.name: field for field in dataclasses.fields(method)} if method else {}
    if dt is not None and "dt" not in fields:
        raise ModelError("--dt goes with --method tau-leap, langevin or fixed-step.")
    if dt is None and "dt" in fields and fields["dt"].default is dataclasses.MISSING:
        raise ModelError(f"--method {name} needs a step: add --dt.")
    return method and (method() if dt is None else method(dt=dt))


def _closure(name: str) -> str:
    spelled = name.lower().replace("_", "-")
    if spelled not in CLOSURES:
        raise ModelError(f"There is no closure {name!r}. {suggest(name, CLOSURES)}")
    return CLOSURES[spelled]


def _number(text: str, option: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ModelError(f"{option} needs a number, not {text!r}.")
    return number


def _pairs(entries: Iterable[str], option: str, example: str) -> dict[str, str]:
    pairs = {}
    for entry in entries:
        name, equals, text = (part.strip() for part in entry.rpartition("="))
        if not (name and equals):
            raise ModelError(f"{option} takes NAME=..., as in {option} {example}, not {entry!r}.")
        if "=" in name and "," in name:
            raise ModelError(f"Give {option} once for each name, not {entry!r}.")
        if name in pairs:
            raise ModelError(f"{option} names {name!r} twice.")
        pairs[name] = text
    return pairs


def _sweep(entries: Iterable[str]) -> dict[str, np.ndarray]:
    sweep = {}
    for name, text in _pairs(entries, "--sweep", "k4=2:5:31").items():
        option = f"--sweep {name}"
        numbers = [_number(part, option) for part in text.split(":" if ":" in text else ",")]
        if ":" not in text:
            sweep[name] = np.array(numbers)
        elif len(numbers) == 3 and numbers[2].is_integer() and 1 <= numbers[2] <= _MOST_POINTS:
            sweep[name] = np.linspace(numbers[0], numbers[1], int(numbers[2]))
        else:
            raise ModelError(f"{option} takes FIRST:LAST:COUNT or a list a,b,c, not {text!r}.")
    return sweep


def _bounds(entries: Iterable[str]) -> dict[str, tuple[float, ...]]:
    bounds = {}
    for name, text in _pairs(entries, "--bounds", "P=0:900").items():
        if text.count(":") != 1:
            raise ModelError(f"--bounds {name} takes LOW:HIGH, not {text!r}.")
        bounds[name] = tuple(_number(part, f"--bounds {name}") for part in text.split(":"))
    return bounds


def _times(until: float, points: int) -> np.ndarray:
    if not 0 <= until < math.inf:
        raise ModelError(f"--until must be a finite time, 0 or more, not {until}.")
    if not 1 <= points <= _MOST_POINTS:
        raise ModelError(f"--points must be from 1 to {_MOST_POINTS:,}, not {points}.")
    return np.linspace(0, until, points) if points > 1 else np.array([until])
