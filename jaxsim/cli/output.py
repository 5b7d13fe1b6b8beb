"""Writes a result as a table, a CSV file or a picture."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.results.storage import check_destination, replacing

_ROWS, _NAMES = 11, 6  # of the printed table


class Files(NamedTuple):
    """Where -o and --plot send a result."""

    data: Path | None
    picture: Path | None

    @classmethod
    def checked(cls, data: Path | None, picture: Path | None) -> Self:
        """Refuses before the run what could not be written after it."""
        for path in filter(None, (data, picture)):
            check_destination(path)
        if data and data.suffix.lower() not in (".nc", ".csv"):
            raise ModelError(f"-o writes .nc or .csv, not {data.name!r}.")
        if picture and picture.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".jpeg"):
            raise ModelError(f"--plot writes .png, .pdf, .svg or .jpg, not {picture.name!r}.")
        return cls(data, picture)

    def report(self, result: Any) -> None:
        """Writes the files, and prints a table unless one of them holds the numbers."""
        if self.data:
            _write(result, self.data)
        print(f"{result!r}\nWrote {self.data}" if self.data else _table(result))
        if self.picture:
            _draw(result, self.picture)


def _table(result: Any) -> str:
    """Means and standard deviations at some of the times, or for a sweep at the last."""
    if result.times is None:
        return _at_rest(result)
    if len(result.names) <= _NAMES or result.sweep:
        return _by_row(result)
    rows = [[name, result.mean(name)[-1], result.std(name)[-1]] for name in result.names]
    return _aligned([f"t = {result.times[-1]:g}", "mean", "sd"], rows)


def _at_rest(result: Any) -> str:
    points = list(itertools.product(*result.sweep.values()))
    rows = [
        [name, *point, mean, sd]
        for name in result.names
        for point, mean, sd in zip(
            points, np.ravel(result.mean(name)), np.ravel(result.std(name)), strict=True
        )
    ]
    return _aligned(["stationary", *result.sweep, "mean", "sd"], rows)


def _by_row(result: Any) -> str:
    times = result.times
    answers = {
        f"{name} {kind}": answer(name)
        for name in result.names
        for kind, answer in (("mean", result.mean), ("sd", result.std))
    }
    if result.sweep:
        labels = [[*point, times[-1]] for point in itertools.product(*result.sweep.values())]
        columns = [values[..., -1].ravel() for values in answers.values()]
    else:
        shown = np.unique(np.linspace(0, len(times) - 1, _ROWS).round().astype(int))
        labels, columns = (
            [[t] for t in times[shown]],
            [values[shown] for values in answers.values()],
        )
    rows = [[*label, *values] for label, *values in zip(labels, *columns, strict=True)]
    return _aligned([*result.sweep, "time", *answers], rows)


def _aligned(header: list[str], rows: list[list[Any]]) -> str:
    cells = [header, *([x if isinstance(x, str) else f"{x:.6g}" for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def _as_text(name: str) -> str:
    """Keeps a spreadsheet from taking a name for a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def _write(result: Any, path: Path) -> None:
    if path.suffix.lower() == ".nc":
        result.save(path)
        return
    frame = result.to_pandas().reset_index().rename(columns=_as_text)
    with replacing(path) as partial:
        frame.to_csv(partial, index=False)


def _draw(result: Any, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    result.plot(ax=figure.subplots())
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)
