"""What each subcommand does."""

import gc
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from jaxsim import ensemble, master, models, moments
from jaxsim.cli import options, output, usage
from jaxsim.ensemble.study import default_method
from jaxsim.errors import ModelError, SimulationError
from jaxsim.network import Network, description
from jaxsim.network.jumps import for_jumps
from jaxsim.ode import ODE

_MOST_LINES = 200


def _run(network: Network, files: output.Files, times: Any, **given: Any) -> None:
    # With nothing to draw or write, no path need be kept, however large n is.
    keeps_paths = any(files) or isinstance(given.get("method"), ODE)
    solve: Any = ensemble.simulate if keeps_paths else ensemble.statistics
    files.report(solve(network, times, **given))


def _solve(solvers: Any, network: Network, files: output.Files, times: Any, given: Any) -> None:
    if times is None:
        result = solvers.stationary(network, **given)
    else:
        result = solvers.solve(network, times, **given)
    files.report(result)
    if not files.data:
        print(repr(result))


def _master(network: Network, files: output.Files, times: Any = None, **given: Any) -> None:
    if given.pop("reflecting", False):
        given["boundary"] = "reflecting"
    _solve(master, network, files, times, given)


def _moments(network: Network, files: output.Files, times: Any = None, **given: Any) -> None:
    if not given.pop("equations", False):
        _solve(moments, network, files, times, given)
    elif any(files) or "sweep" in given:
        raise ModelError("--equations only prints, so it takes no -o, --plot or --sweep.")
    else:
        limit = {name: given[name] for name in given.keys() & {"max_equations"}}
        print(moments.equations(network, given.get("order", 2), **limit))


def _info(network: Network, **_: Any) -> None:
    print(repr(network), description.abridged(network, _MOST_LINES), sep="\n")
    try:
        for_jumps(network)
        print(f"default method: {default_method(network)!r}")
    except ModelError as refusal:
        print(f"default method: none. {usage.for_the_shell(str(refusal))}")


def _models(**_: Any) -> None:
    width = max(map(len, models.__all__))
    for name in models.__all__:
        print(f"{name:{width}}  {getattr(models, name).__doc__.splitlines()[0]}")


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": _run,
    "master": _master,
    "moments": _moments,
    "info": _info,
    "models": _models,
}


def main(arguments: list[str] | None = None) -> NoReturn:
    """Runs one command, by default the process's own, and exits."""
    parser = usage.parser()
    given = vars(parser.parse_args(arguments))
    if (command := given.pop("command")) is None:
        parser.exit(2, parser.format_help())
    if arguments is None:
        gc.freeze()  # or Python looks through all of JAX for garbage, above all as it exits
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"warning: {text}", file=sys.stderr)  # type: ignore[assignment]
            files = output.Files.checked(given.pop("output", None), given.pop("plot", None))
            _COMMANDS[command](files=files, **options.as_keywords(given))
    except (ModelError, SimulationError) as error:
        print(f"error: {usage.for_the_shell(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ModelError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)
