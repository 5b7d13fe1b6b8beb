"""The subcommands and options that the command line accepts, and their help."""

import argparse
import re
from pathlib import Path
from typing import Any

from jaxsim.cli.options import CLOSURES, METHODS
from jaxsim.version import __version__


def _number(help: str, kind: type = float, metavar: str = "NUMBER", **more: Any) -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": help, **more}


def _repeated(metavar: str, help: str) -> dict[str, Any]:
    return {"action": "append", "metavar": metavar, "help": f"{help}; may be repeated"}


_MODEL = {
    "model": {"metavar": "MODEL", "help": "an SBML, Antimony or .net file, or a ready-made model"},
    "--volume": _number("scales a file to this volume", metavar="LITRES"),
    "--molecules-per-unit": _number("scales a file's unit of amount"),
    "--rounded": {"action": "store_true", "help": "rounds a file's starting counts"},
}
_SOLVING = _MODEL | {
    "--points": _number("saved times; 101 by default", int),
    "--set": _repeated("NAME=VALUE", "a parameter or initial count"),
    "--sweep": _repeated("NAME=FIRST:LAST:COUNT", "or NAME=a,b,c"),
    "-o --output": {"type": Path, "metavar": "FILE", "help": "the result, as .nc or .csv"},
    "--plot": {"type": Path, "metavar": "FILE", "help": "a picture: .png, .pdf, .svg or .jpg"},
}
_RUN = _SOLVING | {
    "--until": _number("the end time", metavar="TIME", required=True),
    "-n --n": {"metavar": "COUNT", "help": "chains; 1 by default"},
    "--seed": _number("needed by every method but ode", int),
    "--method": {"metavar": "NAME", "help": f"{', '.join(METHODS)}; an exact one by default"},
    "--dt": _number("the step of a fixed-step method", metavar="STEP"),
    "--save": _repeated("NAME", "keeps only this"),
    "--engine": {"metavar": "NAME", "help": "auto, fused or vmap"},
    "--max-firings": _number("raises the limit for one chain"),
}
_DISTRIBUTION = _SOLVING | {
    "--until": _number("the end time; without it, the stationary law", metavar="TIME"),
    "--stationary": {"action": "store_true", "help": "the same as no --until"},
    "--bounds": _repeated("NAME=LOW:HIGH", "the counts to cover, found by default"),
    "--max-states": _number("raises the limit on the states covered"),
}
_MASTER = _DISTRIBUTION | {
    "--tol": _number("the L1 error allowed"),
    "--reflecting": {"action": "store_true", "help": "keeps the mass inside --bounds"},
    "--max-work": _number("raises the limit on estimated operations"),
}
_MOMENTS = _DISTRIBUTION | {
    "--closure": {"metavar": "NAME", "help": ", ".join(CLOSURES)},
    "--order": _number("of the highest moments", int),
    "--equations": {"action": "store_true", "help": "prints them, and solves nothing"},
    "--max-equations": _number("raises the limit on their number"),
}
_COMMANDS: dict[str, tuple[str, dict[str, Any]]] = {
    "run": ("Simulates an ensemble.", _RUN),
    "master": ("Solves the master equation.", _MASTER),
    "moments": ("Closes and solves the moment equations.", _MOMENTS),
    "info": ("Shows a model's reactions, parameters and initial amounts.", _MODEL),
    "models": ("Lists the ready-made models.", {}),
}


def parser() -> argparse.ArgumentParser:
    """It leaves out the options that are not given, so that the solvers' own defaults hold."""
    whole = argparse.ArgumentParser("jaxsim", description="Stochastic chemical kinetics on JAX.")
    whole.add_argument("--version", action="version", version=f"jaxsim {__version__}")
    commands = whole.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, (summary, options) in _COMMANDS.items():
        table = " Without -o, prints means and standard deviations." * ("--plot" in options)
        command = commands.add_parser(
            name,
            help=summary,
            description=summary + table,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        for flags, settings in options.items():
            command.add_argument(*flags.split(), **settings)
    return whole


_KEYWORD = re.compile(
    r"(?<![\w-])(volume|molecules_per_unit|max_(?:firings|states|equations|work)"
    r"|bounds|closure|order|save|seed|sweep|tol)=(?:'(\w+)'|(\d+))?"
)
_PHRASES = {
    r"js\.load\(path, volume=\)": "--volume",
    r"js\.load\(path, rounded=True\)": "--rounded",
    r"method=js\.ODE\(\)": "--method ode",
    r"(method=)?js\.TauLeap\(\)": "--method tau-leap",
    r"boundary='reflecting'": "--reflecting",
    r", pass a smaller dtype=, or use js\.statistics": ", or leave out -o and --plot",
    r" With on_failure='flag'.*?\.(?!\w)": "",
    r"js\.(statistics|simulate)( or js\.(statistics|simulate))?": "jaxsim run",
    r"js\.(master|moments)\.solve": "--until",
    r"js\.(master|moments)(\.stationary)?": r"jaxsim \1",
}


def for_the_shell(message: str) -> str:
    """A message with Python's spelling of the options replaced by the command line's."""
    for python, shell in _PHRASES.items():
        message = re.sub(python, shell, message)
    return _KEYWORD.sub(
        lambda found: f"--{found[1].replace('_', '-')} {found[2] or found[3] or ''}".strip(),
        message,
    )
