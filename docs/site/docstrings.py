"""Makes Markdown of our docstrings, for the API reference."""

import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^(>>> .*(?:\n.+)*)", re.MULTILINE)
_CODE_OR_STAR = re.compile(r"(`[^`]*`)|\*")


def _as_markdown(index: int, part: str) -> str:
    if index % 2:
        return f"```pycon\n{part}\n```"
    return _CODE_OR_STAR.sub(lambda found: found[1] or r"\*", part)  # as in (*sweep, n)


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            parts = _EXAMPLE.split(obj.docstring.value)
            obj.docstring.value = "".join(_as_markdown(*part) for part in enumerate(parts))
