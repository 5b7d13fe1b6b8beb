"""The subcommands."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsim import ensemble, master, models, moments
from jaxsim.cli import options, output
from jaxsim.ensemble.study import default_method
from jaxsim.errors import ModelError, SimulationError
from jaxsim.moments.hierarchy import MAX_EQUATIONS
from jaxsim.network.jumps import for_jumps
from jaxsim.ode import ODE

app = typer.Typer(
    help="Stochastic chemical kinetics on JAX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_MOST_LINES = 200

Model = Annotated[
    str, typer.Argument(help="An SBML, Antimony or .net file, or a name from 'jaxsim models'.")
]
Volume = Annotated[float | None, typer.Option(help="Scales a file to this many litres.")]
PerUnit = Annotated[float | None, typer.Option(help="Scales a file's unit of amount.")]


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Points = Annotated[int, _option(help="Saved times; 101 by default.")]
Settings = Annotated[
    list[str] | None, _option("--set", metavar="NAME=VALUE", help="A parameter or count.")
]
Sweep = Annotated[list[str] | None, _option(metavar="NAME=FIRST:LAST:COUNT", help="Or NAME=a,b,c.")]
Plot = Annotated[Path | None, _option(help="A picture: .png, .pdf or .svg.")]
Until = Annotated[float | None, _option(help="The end time. Without it, the stationary law.")]
AtRest = Annotated[bool, _option("--stationary", help="The same as no --until.")]
Bounds = Annotated[list[str] | None, _option(metavar="NAME=LOW:HIGH", help="Found by default.")]
Solution = Annotated[Path | None, _option("-o", "--output", help="All as .nc, moments as .csv.")]


@app.command()
def run(
    model: Model,
    until: Annotated[float, _option(help="The end time.")],
    n: Annotated[str, _option("-n", "--n", metavar="COUNT", help="Chains; 1 by default.")] = "1",
    seed: Annotated[int | None, _option(help="Needed by every method but ode.")] = None,
    method: Annotated[str | None, _option(help=", ".join(options.METHODS) + ".")] = None,
    dt: Annotated[float | None, _option(help="The step of a fixed-step method.")] = None,
    points: Points = 101,
    settings: Settings = None,
    sweep: Sweep = None,
    save: Annotated[list[str] | None, _option(metavar="NAME", help="Keeps only these.")] = None,
    out: Annotated[Path | None, _option("-o", "--output", help="Paths, as .nc or .csv.")] = None,
    plot: Plot = None,
    volume: Volume = None,
    molecules_per_unit: PerUnit = None,
    engine: Annotated[str, _option(help="auto, fused or vmap.")] = "auto",
    max_firings: Annotated[float, _option(help="In one chain; 1e9 by default.")] = 1e9,
) -> None:
    """Simulates an ensemble. Without -o, prints means and standard deviations."""
    output.check_outputs(out, plot)
    network = options.read_model(model, volume, molecules_per_unit)
    chosen = options.read_method(method, dt)
    # With nothing to draw or write, no path need be kept, however large n is.
    keeps_paths = out or plot or isinstance(chosen, ODE)
    solve: Any = ensemble.simulate if keeps_paths else ensemble.statistics
    result = solve(
        options.with_settings(network, settings or ()),
        options.read_times(until, points),
        n=options.read_number(n, "-n"),
        seed=seed,
        method=chosen,
        sweep=options.read_sweep(sweep or ()),
        save=save,
        engine=engine,
        max_firings=max_firings,
    )
    output.report(result, out, plot)


@app.command("master")
def solve_master(
    model: Model,
    until: Until = None,
    stationary: AtRest = False,
    points: Points = 101,
    tol: Annotated[float, _option(help="The L1 error; 1e-8 by default.")] = 1e-8,
    bounds: Bounds = None,
    reflecting: Annotated[bool, _option("--reflecting", help="Reflects at --bounds.")] = False,
    settings: Settings = None,
    sweep: Sweep = None,
    out: Solution = None,
    plot: Plot = None,
    volume: Volume = None,
    molecules_per_unit: PerUnit = None,
    max_states: Annotated[float, _option(help="5e6 by default.")] = 5e6,
    max_work: Annotated[float, _option(help="Estimated operations; 1e12 by default.")] = 1e12,
) -> None:
    """Solves the master equation. Without -o, prints means and standard deviations."""
    output.check_outputs(out, plot)
    times = options.read_span(until, stationary, points)
    network = options.read_model(model, volume, molecules_per_unit)
    solve: Any = master.solve if times else master.stationary
    result = solve(
        options.with_settings(network, settings or ()),
        *times,
        tol=tol,
        bounds=options.read_bounds(bounds or ()),
        boundary="reflecting" if reflecting else "absorbing",
        sweep=options.read_sweep(sweep or ()),
        max_states=max_states,
        max_work=max_work,
    )
    output.report(result, out, plot)
    if not out:
        print(repr(result))


@app.command("moments")
def solve_moments(
    model: Model,
    until: Until = None,
    stationary: AtRest = False,
    points: Points = 101,
    order: Annotated[int | None, _option(help="2 by default; 12 for maxent at rest.")] = None,
    closure: Annotated[
        str | None, _option(help=f"{', '.join(options.CLOSURES)}. normal in time, maxent at rest.")
    ] = None,
    equations: Annotated[bool, _option("--equations", help="Prints them, unsolved.")] = False,
    bounds: Bounds = None,
    settings: Settings = None,
    sweep: Sweep = None,
    out: Solution = None,
    plot: Plot = None,
    volume: Volume = None,
    molecules_per_unit: PerUnit = None,
    max_equations: Annotated[float, _option(help="5,000 by default.")] = MAX_EQUATIONS,
    max_states: Annotated[float | None, _option(help="In the support of maxent.")] = None,
) -> None:
    """Closes and solves the moment equations. Without -o, prints means and standard deviations."""
    output.check_outputs(out, plot)
    times = options.read_span(until, stationary, points)
    network = options.read_model(model, volume, molecules_per_unit)
    network = options.with_settings(network, settings or ())
    closure = options.read_closure(closure or ("normal" if times else "maxent"))
    if order is None:
        order = 12 if closure == "maxent" and not (times or equations) else 2
    if equations:
        if out or plot or sweep:
            raise ModelError("--equations only prints, so it takes no -o, --plot or --sweep.")
        print(moments.equations(network, order, max_equations=max_equations))
        return
    solve: Any = moments.solve if times else moments.stationary
    result = solve(
        network,
        *times,
        order=order,
        closure=closure,
        bounds=options.read_bounds(bounds or ()),
        sweep=options.read_sweep(sweep or ()),
        max_equations=max_equations,
        max_states=max_states,
    )
    output.report(result, out, plot)
    if not out:
        print(repr(result))


@app.command()
def info(model: Model, volume: Volume = None, molecules_per_unit: PerUnit = None) -> None:
    """Shows a model's reactions, parameters and initial amounts."""
    network = options.read_model(model, volume, molecules_per_unit)
    lines = str(network).splitlines()
    if len(lines) > _MOST_LINES:
        lines = [*lines[:20], "...", *(line[:400] for line in lines[len(network.reactions) :][:20])]
    print(repr(network), *lines, sep="\n")
    try:
        for_jumps(network)
        print(f"default method: {default_method(network)!r}")
    except ModelError as refusal:
        print(f"default method: none. {_for_the_shell(str(refusal))}")


@app.command("models")
def list_models() -> None:
    """Lists the ready-made models."""
    width = max(map(len, models.__all__))
    for name in models.__all__:
        print(f"{name:{width}}  {getattr(models, name).__doc__.splitlines()[0]}")


def _for_the_shell(message: str) -> str:
    """A message with Python's spelling of the options replaced by the command line's."""
    spellings = {
        "js.load(path, volume=)": "--volume",
        "molecules_per_unit=": "--molecules-per-unit",
        "volume=": "--volume",
        "method=js.ODE()": "--method ode",
        "js.TauLeap()": "--method tau-leap",
        "max_firings=": "--max-firings",
        "max_states=": "--max-states",
        "max_equations=": "--max-equations",
        "closure='maxent'": "--closure maxent",
        "closure='normal' with order=2": "--closure normal",
        "js.moments.solve": "--until",
        " With on_failure='flag' the others are kept.": "",
        "max_work=": "--max-work",
        "bounds=": "--bounds",
        "tol=": "--tol",
        "boundary='reflecting'": "--reflecting",
        "js.master.solve": "--until",
        "js.statistics or js.simulate": "jaxsim run",
        "js.simulate or js.statistics": "jaxsim run",
        "js.master.stationary": "jaxsim master",
        "js.master": "jaxsim master",
        "seed=0": "--seed 0",
        "sweep=": "--sweep",
        "save=": "--save",
        ", pass a smaller dtype=, or use js.statistics": ", or leave out -o and --plot",
        " With on_failure='flag', such chains are marked in .status and the rest go on.": "",
    }
    for python, shell in spellings.items():
        message = message.replace(python, shell)
    return message


def main(arguments: list[str] | None = None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"warning: {text}", file=sys.stderr)  # type: ignore[assignment]
            app(arguments, prog_name="jaxsim")
    except (ModelError, SimulationError) as error:
        print(f"error: {_for_the_shell(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ModelError) else 1)
