"""Tables of measurements: DataFrames, and delimited text as people save it."""

import collections
import csv
import dataclasses
import io
import itertools
import numbers
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from jaxsim.errors import ModelError, abridge, suggest
from jaxsim.formats.tables_numbers import (
    MISSING,
    as_number,
    decimal_mark,
    is_ambiguous,
    tidy,
    visible,
)

if TYPE_CHECKING:
    import pandas

_DELIMITERS = ",;\t| "
_MOST_TITLE_ROWS = 200
_SUMMARY = re.compile(r"(grand )?(total|sum|mean|average|avg|median):?")


@dataclasses.dataclass(frozen=True)
class Table:
    """The columns that were asked for. The index holds the row numbers that a user would see."""

    cells: "pandas.DataFrame"
    spare: "pandas.DataFrame"  # the other columns
    source: str
    decimal: str | None  # None if no cell tells
    suspect: str  # the marks that may part thousands

    def refuse(self, position: int | np.integer, column: Any, problem: str) -> NoReturn:
        cell = self.cells[column].iloc[position]
        shown = repr(cell.strip()[:60]) if isinstance(cell, str) else str(cell)[:60]
        raise ModelError(
            f"{self.source}, row {self.cells.index[position]}, column {column!r}: {shown} {problem}"
        )

    def _parsed(self, column: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's value or NaN, and whether it is something other than a number or a gap."""
        import pandas

        cells = self.cells[column]
        if cells.dtype.kind in "biuf":
            values = cells.to_numpy(float, na_value=np.nan)
            return values, np.isinf(values)
        codes, distinct = pandas.factorize(cells)
        found = []
        for code, cell in enumerate(distinct):
            text, is_text = tidy(str(cell)), isinstance(cell, str)
            if is_text and self.decimal is None and is_ambiguous(text, self.suspect):
                fix = "Say which with decimal='.' or decimal=','."
                self.refuse(int(np.argmax(codes == code)), column, f"can be read two ways. {fix}")
            found.append(as_number(text, (is_text and self.decimal) or "."))
        found.append(np.nan)  # for the code -1, of what pandas holds as missing
        return np.array(found, float)[codes], np.array([x is None for x in found])[codes]

    def numbers(self, column: Any) -> np.ndarray:
        """A column as floats, with NaN where a value is missing."""
        values, wrong = self._parsed(column)
        for position in np.flatnonzero(wrong)[:1]:
            fix = "Leave a missing value empty, and give a date as the time since the start."
            self.refuse(position, column, f"is not a finite number. {fix}")
        self._refuse_summary(column, values)
        return values

    def _refuse_summary(self, column: Any, values: np.ndarray) -> None:
        """Such as a spreadsheet's row of totals, whose title is in a column that is not read."""
        titles = self.spare.tail(8).to_numpy(object)
        for position, row in enumerate(titles, start=len(values) - len(titles)):
            above = values[:position][~np.isnan(values[:position])]
            words = [cell for cell in row if _SUMMARY.fullmatch(tidy(str(cell)))]
            if (
                words
                and len({*above}) > 1
                and not self.spare.head(position).isin(words).any(axis=None)
            ):
                summaries = above.sum(), above.mean(), np.median(above)
                if np.isclose(values[position], summaries, rtol=0.01, atol=0).any():
                    fix = "Delete such rows, or change that title if this one is data."
                    self.refuse(position, column, f"is the {words[0]!r} of the rows above. {fix}")

    def labels(self, column: Any) -> np.ndarray:
        """A column as text in which equal values are spelled alike, and "" is a missing one."""
        import pandas

        values, wrong = self._parsed(column)
        codes, distinct = pandas.factorize(self.cells[column])
        texts = np.array([*(_text(cell) for cell in distinct), ""])[codes]
        return np.where(wrong, texts, np.where(np.isnan(values), "", (values + 0.0).astype(str)))

    def refuse_lookalikes(self, column: Any, allowed: Collection[str] = ()) -> None:
        """Such as 'AA' and 'Aa', which may be two things or one. `allowed` spellings are one."""
        spellings: dict[str, set[str]] = collections.defaultdict(set)
        for label, cell in set(zip(self.labels(column), self.cells[column], strict=True)):
            spellings[label] |= {visible(cell)} if isinstance(cell, str) and label else set()
        for alike in spellings.values():
            if len(alike) > 1 and not alike <= set(allowed):
                raise ModelError(
                    f"{self.source}: the column {column!r} has {abridge(map(repr, sorted(alike)))}"
                    ", which count as one label. If they are, spell them alike. If not, give them "
                    "names that differ by more than case, zeros or a full stop."
                )

    def subset(self, kept: np.ndarray) -> Self:
        return dataclasses.replace(self, cells=self.cells[kept], spare=self.spare[kept])

    def where(self, column: Any, wanted: Any) -> Self:
        """The rows that hold this value, or one of a list of values."""
        choices = (
            list(wanted) if np.ndim(wanted) or isinstance(wanted, set | frozenset) else [wanted]
        )
        labels = self.labels(column)
        spelled = [_label(choice) for choice in choices]
        if all(isinstance(choice, numbers.Real) for choice in choices) and "" not in spelled:
            for position in np.flatnonzero(labels == "")[:1]:
                self.refuse(position, column, "is missing, so where= cannot place the row.")
        for choice, label in zip(choices, spelled, strict=True):
            if label not in labels:
                known = [text.removesuffix(".0") for text in dict.fromkeys(labels.tolist())]
                raise ModelError(
                    f"{self.source}: no row that where= keeps has {choice!r} in the column "
                    f"{column!r}. {suggest(choice, known)}"
                )
        is_kept = np.isin(labels, spelled)
        # "None" or "-" names a condition here, which the other ways to spell a gap do not.
        gaps = [own for own, label in zip(choices, spelled, strict=True) if not label]
        if gaps and all(isinstance(own, str) and own.strip() for own in gaps):
            gaps = [*map(tidy, gaps)]
            is_named = np.isin([tidy(str(cell)) for cell in self.cells[column]], gaps)
            is_kept &= (labels != "") | is_named | ~is_named.any()
        kept = self.subset(is_kept)
        if words := [choice for choice in choices if isinstance(choice, str)]:
            kept.refuse_lookalikes(column, words)
        return kept


def _text(value: Any) -> str:
    text = unicodedata.normalize("NFKC", tidy(str(value))).removesuffix(".")
    return {"true": "1.0", "false": "0.0"}.get(text, text)


def _label(value: Any) -> str:
    if isinstance(value, numbers.Real | np.bool_):
        return "" if value != value else str(float(value) + 0.0)
    number = as_number(tidy(str(value)), ".")
    return _text(value) if number is None else _label(number)


def _header_key(name: Any) -> str:
    plain = unicodedata.normalize("NFKC", tidy(str(name))).lstrip("#")
    return re.sub(r"[\s_()\[\]]|-(?!$)", "", plain) or plain  # GFP- is not GFP


def _places(header: Sequence[Any], name: Any) -> list[int]:
    """The columns with this name, or failing that with another spelling of it."""
    exact = [i for i, own in enumerate(header) if str(own).strip() == str(name).strip()]
    return exact or [i for i, own in enumerate(header) if _header_key(own) == _header_key(name)]


def _located(header: Sequence[Any], wanted: Sequence[Any], source: str) -> list[int]:
    found = [_places(header, name) for name in wanted]
    for name, places in zip(wanted, found, strict=True):
        if not places:
            known = [str(own).strip()[:60] for own in header if str(own).strip()]
            raise ModelError(f"{source} has no column {name!r}. {suggest(name, known)}")
        if len(places) > 1:
            raise ModelError(f"{source} has {len(places)} columns named {name!r}. Rename one.")
    return [places[0] for places in found]


def _rows(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and cells. Raises csv.Error with that line as its argument."""
    lines: Any = io.StringIO(text)
    lines = map(str.strip, lines) if delimiter == " " else lines
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if strict and reader.line_num > line and _is_runaway(cells, delimiter):
                raise csv.Error
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        if strict:
            raise csv.Error(line) from None


def _is_runaway(cells: list[str], delimiter: str) -> bool:
    """Whether a quote that was never closed has swallowed the rows after it."""
    rows = (line for cell in cells for line in cell.split("\n")[1:])
    return any(re.match(rf"[\d.]+({re.escape(delimiter)}[\d.]|$)", line) for line in rows)


def _find_header(text: str, wanted: Sequence[Any]) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the first row that names most of the wanted columns."""
    keys = {_header_key(name) for name in wanted}

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int]:
        delimiter, line, cells = candidate
        named = len(keys & {_header_key(cell) for cell in cells})
        return named, delimiter != " " and len(cells) > 1, -line

    candidates = (
        (delimiter, line, cells)
        for delimiter in _DELIMITERS
        for line, cells in itertools.islice(_rows(text, delimiter, False), _MOST_TITLE_ROWS)
        if any(map(str.strip, cells))
    )
    return max(candidates, key=merit, default=(",", 0, []))


def _aligned(text: str, delimiter: str, first: int, header: list[str]) -> list[str]:
    """NumPy puts a "#" before the header, and R gives the quoted names of its rows none."""
    if delimiter == " " and header[0] == "#":
        return header[1:]
    below = next(itertools.islice(io.StringIO(text), first, None), "")
    cells = next(_rows(below, delimiter, False), (0, []))[1]
    has_names = below.startswith('"') and len(cells) == len(header) + 1 and cells[-1].strip()
    return ["", *header] if has_names and not below.rstrip().endswith('"') else header


def _is_marked(cell: str) -> bool:
    """With a comment's "#", which a spreadsheet's #N/A and #DIV/0! are not."""
    return cell.startswith("#") and tidy(cell) not in MISSING and not cell.endswith(("!", "?"))


def _body(text: str, delimiter: str, first: int, header: list[str], source: str) -> dict[int, list]:
    """The rows below the header by line, less blank ones, comments and repeats of the header."""
    body, width = {}, len(header)
    try:
        for line, cells in _rows(text, delimiter, True):
            if line <= first or cells == header or not "".join(cells).strip():
                continue
            if _is_marked(cells[0]) and len(cells) < width:
                continue
            # Between spaces an empty cell leaves no trace, so those after it would shift.
            if "".join(cells[width:]).strip() or (delimiter == " " and len(cells) < width):
                raise ModelError(
                    f"{source}, row {line} has {len(cells)} cells, but the header in row {first} "
                    f"has {width}. Look for a missing cell or a stray {delimiter!r}."
                )
            body[line] = cells[:width] + [""] * (width - len(cells))
    except csv.Error as error:
        raise ModelError(f'{source}, row {error}: a quote (") is never closed.') from None
    marked = [line for line, cells in body.items() if _is_marked(cells[0])]
    if 0 < 2 * len(marked) < sum(bool(cells[0].strip()) for cells in body.values()):
        raise ModelError(
            f"{source}, row {marked[0]} starts with '#', and has as many cells as the others. "
            "Delete the row if it is commented out, or else the '#'."
        )
    return body


def _from_file(path: Path, wanted: Sequence[Any], encoding: str) -> tuple["pandas.DataFrame", str]:
    import pandas

    fix = "Save it as CSV in UTF-8, name its encoding=, or pass a DataFrame."
    try:
        text = path.expanduser().read_text(encoding)
    except OSError as error:
        raise ModelError(f"Cannot read {str(path)[:300]}: {error.strerror}.") from None
    except (UnicodeError, LookupError) as error:
        raise ModelError(f"{path} cannot be read as text ({error}). {fix}") from None
    if "\0" in text or not text.strip():
        raise ModelError(f"{path} is empty, or is not text in {encoding}. {fix}")
    delimiter, first, header = _find_header(text, wanted)
    _located(header, wanted, str(path))
    header = _aligned(text, delimiter, first, header)
    body = _body(text, delimiter, first, header, str(path))
    return pandas.DataFrame(list(body.values()), list(body), header, object), delimiter


def _from_memory(table: Any, wanted: Sequence[Any]) -> "pandas.DataFrame":
    import pandas

    if not isinstance(table, pandas.DataFrame | Mapping):
        raise ModelError(
            "A table is a DataFrame, a dictionary of columns or the path of a file, "
            f"not {type(table).__name__}."
        )
    try:
        frame = pandas.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise ModelError(f"The columns do not make a table: {error}.") from None
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    if any(_places(levels, name) and not _places(list(frame), name) for name in wanted):
        return frame.reset_index(levels).set_axis(frame.index)
    return frame


def read_table(
    table: Any, wanted: Sequence[Any], decimal: str | None = None, encoding: str = "utf-8-sig"
) -> Table:
    """Finds the `wanted` columns, whatever their case or spacing, below any title rows."""
    if decimal not in (None, ".", ","):
        raise ModelError(f"decimal= must be '.' or ',', not {decimal!r}.")
    wanted = list(dict.fromkeys(wanted))
    if isinstance(table, str | os.PathLike):
        source, (frame, delimiter) = str(table), _from_file(Path(table), wanted, encoding)
    else:
        source, frame, delimiter = "The table", _from_memory(table, wanted), ","
    places = _located(list(frame), wanted, source)
    cells = frame.iloc[:, places].set_axis(wanted, axis=1)
    spare = frame.iloc[:, [i for i in range(frame.shape[1]) if i not in places]]
    written = (cells[name].unique() for name in wanted if cells[name].dtype.kind == "O")
    texts = {tidy(cell) for column in written for cell in column if isinstance(cell, str)}
    # Semicolons and decimal commas are the habit of the countries in which a point parts thousands.
    others = {tidy(cell) for cell in spare.head(50).to_numpy(object).flat if isinstance(cell, str)}
    suspect = ",." if delimiter == ";" or decimal_mark(others) == "," else ","
    return Table(cells, spare, source, decimal or decimal_mark(texts), suspect)
