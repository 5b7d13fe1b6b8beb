"""Measurements, checked and sorted: independent cells, or one system followed in time."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NoReturn, Self, TypedDict, Unpack

import numpy as np

from jaxsim.errors import ModelError, abridge, suggest
from jaxsim.formats.tables import Table, read_table
from jaxsim.inference.likelihood.noise import Noise, Noiseless
from jaxsim.master import Stationary
from jaxsim.network.arguments import given_options
from jaxsim.network.inputs import as_floats
from jaxsim.network.overrides import named
from jaxsim.results import Distribution
from jaxsim.results.storage import storable

storable(Stationary)
Initial = Mapping[str, Any] | Distribution | Stationary | None
Columns = Mapping[str, Any] | Iterable[str] | str
Noises = Noise | Mapping[str, Noise | None] | None


class Options(TypedDict, total=False):
    """The keyword arguments that both kinds of data take."""

    where: Mapping[Any, Any] | None
    params: Mapping[str, Any] | None
    conditions: Mapping[str, Any] | None
    initial: Initial
    t0: float | None
    decimal: str | None
    encoding: str


class Measurements:
    """The rows of a table that hold a measurement."""

    followed: ClassVar[bool]  # whether the rows of a series come from one system
    names: tuple[str, ...]  # what the model calls each measured column
    columns: tuple[str, ...]
    noises: tuple[Noise, ...]
    values: np.ndarray  # (rows, names), with NaN for a missing value
    times: np.ndarray  # (rows,)
    time_column: str | None  # None for cells at rest
    series: np.ndarray  # (rows,): one number for each condition and replicate
    conditions: dict[str, np.ndarray]  # (rows,) each
    rows: tuple[str, ...]  # as the user numbers them
    source: str
    params: dict[str, Any]
    initial: Initial
    t0: Any
    replicate_hint: str | None = None  # an unused column that tells repeated times apart

    def _read(
        self, table: Any, time: Any, columns: Columns, noise: Noises, options: Any, *labels: Any
    ) -> Table:
        given = given_options(options, Options.__annotations__)
        measured, conditions = _by_name(columns), named(given.get("conditions"), "conditions")
        self.params = dict(named(given.get("params"), "params"))
        for name in self.params.keys() & conditions.keys():
            raise ModelError(f"{name!r} is in both params= and conditions=.")
        self.names, self.columns = tuple(measured), tuple(map(str, measured.values()))
        self.noises = _noises(noise, self.names)
        self.initial, self.time_column = given.get("initial"), None if time is None else str(time)
        self.t0 = as_floats(given["t0"], "t0") if "t0" in given else None
        where = given.get("where", {})
        if not isinstance(where, Mapping):
            raise ModelError("where= takes a dictionary from columns to values: {'replicate': 1}.")

        placing = [*([] if time is None else [time]), *conditions.values()]
        reading = {name: given[name] for name in ("decimal", "encoding") if name in given}
        found = read_table(table, [*measured.values(), *placing, *where, *labels], **reading)
        found = _rows_measured(found, measured.values())
        for column, wanted in where.items():
            found = found.where(column, wanted)
        for column in (*placing, *labels):
            for position in np.flatnonzero(found.labels(column) == "")[:1]:
                found.refuse(position, column, "is missing, in a row with a measurement.")
        for column in labels:
            found.refuse_lookalikes(column)

        pairs = zip(measured.values(), self.noises, strict=True)
        self.values = np.stack([_measured(found, *pair) for pair in pairs], 1)
        self.times = np.zeros(len(self.values)) if time is None else found.numbers(time)
        self.conditions = {name: found.numbers(column) for name, column in conditions.items()}
        self.series = numbered(len(self), *self.conditions.values(), *map(found.labels, labels))
        self.rows, self.source = tuple(map(str, found.cells.index)), found.source
        for array in (self.values, self.times, self.series, *self.conditions.values()):
            array.flags.writeable = False  # log_likelihood keeps what it has made of them
        return found

    def refuse(self, position: int | np.integer, problem: str) -> NoReturn:
        raise ModelError(f"{self.source}, row {self.rows[position]}: {problem}")

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        times = np.unique(self.times)
        when = f"{len(times)} times from {times[0]:g} to {times[-1]:g}"
        when = when if len(times) > 1 else f"at t = {times[0]:g}"
        parts = [f"{len(self):,} rows", abridge(self.names, 6)]
        parts.append("at rest" if self.time_column is None else when)
        if self.series.any():
            parts.append(f"{self.series.max() + 1} {'series' if self.followed else 'conditions'}")
        return f"{type(self).__name__}({', '.join(parts)})"

    # For saving with a fit. It is no pytree, as its values decide the shapes of compiled code.
    def tree_flatten(self) -> tuple[dict[str, Any], None]:
        return vars(self), None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Mapping[str, Any]) -> Self:
        data = object.__new__(cls)
        vars(data).update(fields)
        return data


@storable
class Snapshots(Measurements):
    """Independent cells, one a row, each measured once.

    Args:
        table: a DataFrame, a dictionary of columns, or the path of a delimited text file.
        time: the column of times. Without one, the cells are at their stationary law.
        columns: for each measured species or observable, its column. The others are hidden.
        noise: how measurements scatter, or a law for each name. By default they are exact counts.
        where: keeps the rows with these values, or lists of values: {"replicate": 1}.
        params: the model's values in this experiment.
        conditions: for a parameter or initial count that differs between rows, its column.
        initial: counts, a `Distribution` or `Stationary()`, in place of the network's start.
        t0: when the model starts, by default 0.
        decimal: "." or ",", for a file that does not show which it uses.
        encoding: of the file, by default UTF-8.

    >>> js.Snapshots({"t": [1, 1, 2], "rna": [4, 0, 7]}, time="t", columns={"M": "rna"})
    Snapshots(3 rows, M, 2 times from 1 to 2)
    """

    followed = False

    def __init__(
        self,
        table: Any,
        time: Any = None,
        columns: Columns = (),
        noise: Noises = None,
        **options: Unpack[Options],
    ) -> None:
        self._read(table, time, columns, noise, options)


@storable
class TimeCourse(Measurements):
    """One system, followed in time. Takes the arguments of `Snapshots`.

    Args:
        replicates: a column with one value for each independent system in the table. False says
            that there is one system, which was read several times at once.

    >>> flu = {"day": [1, 2, 3], "ill": [3, 8, 26]}
    >>> js.TimeCourse(flu, time="day", columns={"I": "ill"}, noise=js.Poisson())
    TimeCourse(3 rows, I, 3 times from 1 to 3)
    """

    followed = True

    def __init__(
        self,
        table: Any,
        time: Any = None,
        columns: Columns = (),
        noise: Noises = None,
        *,
        replicates: Any = None,
        **options: Unpack[Options],
    ) -> None:
        if time is None:
            raise ModelError("A TimeCourse needs time=, the name of its column of times.")
        labels = [] if replicates is None or replicates is False else [replicates]
        found = self._read(table, time, columns, noise, options, *labels)
        if replicates is None:
            self.replicate_hint = _replicate_column(found, self.series, self.times)


def numbered(rows: int, *columns: np.ndarray) -> np.ndarray:
    """A number from 0 up for each row, equal where all the columns are."""
    numbers = np.zeros(rows, int)
    for column in columns:
        codes = np.unique(column, return_inverse=True)[1]
        numbers = np.unique(numbers * rows + codes, return_inverse=True)[1]
    return numbers


def _replicate_column(table: Table, series: np.ndarray, times: np.ndarray) -> str | None:
    """An unused column whose few values each go with one reading of every repeated time."""
    moments = numbered(len(times), series, times)
    repeats = np.bincount(moments).max()
    for name, cells in table.spare.items() if repeats > 1 else ():
        labels = cells.to_numpy().astype(str)
        is_few = len(set(labels)) <= repeats * (series.max() + 1)
        if is_few and numbered(len(times), moments, labels).max() + 1 == len(times):
            return str(name).strip()
    return None


def _by_name(columns: Columns) -> Mapping[str, Any]:
    listed = [columns] if isinstance(columns, str) else columns
    if not isinstance(listed, Mapping) and isinstance(listed, Iterable):
        listed = {name: name for name in listed}
    if not named(listed, "columns"):
        raise ModelError("columns= must say what was measured, as in columns={'M': 'rna_count'}.")
    return listed


def _noises(noise: Noises, names: tuple[str, ...]) -> tuple[Noise, ...]:
    laws = noise if isinstance(noise, Mapping) else dict.fromkeys(names, noise)
    for name, law in laws.items():
        if name not in names:
            raise ModelError(
                f"noise= names {name!r}, but columns= does not. {suggest(name, names)}"
            )
        if law is not None and not isinstance(law, Noise):
            raise ModelError(
                "noise= takes js.Normal(sd), js.Poisson() or js.NegativeBinomial(size), "
                f"not {repr(law)[:60]}."
            )
    return tuple(laws.get(name) or Noiseless() for name in names)


def _rows_measured(table: Table, columns: Iterable[Any]) -> Table:
    filled = {column: table.labels(column) != "" for column in columns}
    for column in (column for column, own in filled.items() if not own.any()):
        raise ModelError(f"{table.source} has no measurement in the column {column!r}.")
    return table.subset(np.any(list(filled.values()), 0))


def _measured(table: Table, column: Any, noise: Noise) -> np.ndarray:
    values = table.numbers(column)
    if not noise.is_count:
        return values
    counts = np.round(values) + 0.0
    wrong = (counts < 0) | (np.abs(values - counts) > 1e-9) | (counts > 2.0**53)
    for position in np.flatnonzero(wrong)[:1]:
        fix = "For measurements that are not counts, pass noise=js.Normal(sd)."
        table.refuse(position, column, f"is not a count, which is a whole number from 0 up. {fix}")
    return counts


def as_tables(data: Any) -> tuple[Measurements, ...]:
    tables = tuple(data) if isinstance(data, list | tuple) else (data,)
    if not tables or not all(isinstance(table, Measurements) for table in tables):
        raise ModelError(
            "data must be js.Snapshots(...), js.TimeCourse(...) or a list of them, "
            f"not {'an empty list' if not tables else type(data).__name__}."
        )
    return tables
