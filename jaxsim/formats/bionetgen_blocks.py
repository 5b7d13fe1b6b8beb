"""The layout of a BioNetGen `.net` file: named blocks of numbered rows."""

import re
from collections.abc import Callable
from typing import TypeVar

from jaxsim.errors import ModelError

Row = TypeVar("Row")
_READ = ("parameters", "species", "groups", "functions", "reactions")
# These describe the rules behind the network. Volumes are already in its rate constants.
_SKIPPED = ("molecule types", "observables", "reaction rules", "compartments", "energy patterns")
_ACTION = re.compile(r"(substanceUnits|version|setOption|setModelName)\(")
_LINE = re.compile(r"\S.*")
_END = re.compile(r"\n[^\S\n]*+(end[ \t].*)")


class Blocks:
    """The rows of each block, without comments."""

    def __init__(self, text: str) -> None:
        self._text = text = re.sub("#.*", "", text)
        self._spans: dict[str, list[slice]] = {name: [] for name in (*_READ, *_SKIPPED)}
        place = 0
        while line := _LINE.search(text, place):
            (word, *words), place = line[0].split(), line.end()
            if _ACTION.match(word):
                continue
            if word != "begin" or (name := " ".join(words)) not in self._spans:
                raise ModelError(
                    f"Line {self._number(place)}: {line[0].strip()[:60]!r} begins no block of a "
                    "BioNetGen network. For a .bngl model, run generate_network() and load the "
                    ".net file that it writes."
                )
            end = _END.search(text, place)
            if end is None or end[1].split()[1:] != words:
                found = f"not {end[1].strip()[:60]!r}." if end else "but the file is cut short."
                number = self._number(end.end() if end else len(text))
                raise ModelError(f"Line {number}: expected 'end {name}', {found}")
            self._spans[name].append(slice(place, end.start()))
            place = end.end()
        for needed in ("species", "reactions"):
            if not any(_LINE.search(text, span.start, span.stop) for span in self._spans[needed]):
                raise ModelError(f"The file lists no {needed}. Is it cut short?")

    def _number(self, place: int) -> int:
        return self._text.count("\n", 0, place) + 1

    def each(self, name: str, least: int, most: int, read: Callable[..., Row]) -> list[Row]:
        """`read(number, *columns)` for each row, whose last column may hold spaces."""
        results = []
        for span in self._spans[name]:
            try:
                for index, line in enumerate(self._text[span].split("\n")):  # noqa: B007
                    if row := line.strip().split(None, most):
                        if not (least < len(row) and row[0].isdigit()):
                            raise ModelError(f"expected a number and {most} more columns.")
                        results.append(read(*row))
            except ModelError as error:
                number = self._number(span.start) + index
                raise ModelError(f"Line {number} ({line.strip()[:80]}): {error}") from None
        return results

    def columns(self, name: str, count: int) -> list[list[str]] | None:
        """The columns after the numbers, in one split. None unless each line has just so many."""
        rows = "".join(self._text[span] for span in self._spans[name])
        cells, width = rows.replace("\n", " # ").split(), count + 2  # no other "#" is left
        lines = rows.count("\n")
        regular = len(cells) == lines * width and cells[::width].count("#") == lines
        if not (regular and "".join(cells[1::width]).isdigit()):
            return None
        return [cells[first::width] for first in range(2, width)]
