"""Numbers as people and spreadsheets write them in a table's cells."""

import math
import re
import unicodedata
from collections.abc import Iterable

MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nd", "n.d.", "n.a.", "-", "–", "—"}
)
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is about one, or about a thousand
_OTHER_MARK = {".": ",", ",": "."}


def visible(cell: str) -> str:
    """Without padding, invisible marks, or the apostrophe of a cell typed as text."""
    seen = "".join(c for c in cell if unicodedata.category(c) != "Cf")
    return unicodedata.normalize("NFC", " ".join(seen.split()).removeprefix("'").strip('"'))


def tidy(cell: str) -> str:
    """`visible`, and without case."""
    return visible(cell).casefold().replace("\N{MINUS SIGN}", "-")


def as_number(text: str, decimal: str) -> float | None:
    """The value of a tidy cell: NaN if it is missing, and None if it is no finite number."""
    if text in MISSING:
        return math.nan
    marks = f"[{_OTHER_MARK[decimal]} '’]"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal}]\d*)?", text):
        text = re.sub(marks, "", text)
    if _OTHER_MARK[decimal] in text or not _PLAIN.fullmatch(text := text.replace(",", ".")):
        return None
    return value if math.isfinite(value := float(text)) else None


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark under which more of these tidy cells are numbers, or None if they do not tell."""
    marked = [text for text in texts if "," in text or "." in text]
    failures = {mark: sum(as_number(text, mark) is None for text in marked) for mark in ".,"}
    return None if failures["."] == failures[","] else min(failures, key=failures.__getitem__)


def is_ambiguous(text: str, suspect: str) -> bool:
    """Whether a mark among `suspect` may part either the thousands or the decimals here."""
    return bool(_EITHER.fullmatch(text)) and text[-4] in suspect
