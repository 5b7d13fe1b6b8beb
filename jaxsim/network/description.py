"""A network in words."""

import html
from collections.abc import Mapping
from typing import Any

from jaxsim.network.expression import show, show_number


def as_text(network: Any) -> str:
    def listing(values: Mapping[str, Any]) -> str:
        return ", ".join(
            f"{name} = {show_number(value) if isinstance(value, float) else value}"
            for name, value in values.items()
        )

    lines = [str(step) for step in network.reactions]
    lines += [f"d{name}/dt = {show(rate)}" for name, rate in network.structure.derivatives]
    parts = {
        "params": network.params,
        "initial": network.initial,
        "observables": network.observables,
    }
    lines += [f"{title}: {listing(values)}" for title, values in parts.items() if values]
    return "\n".join([*lines, *map(repr, network.events)])


def abridged(network: Any, most: int) -> str:
    """Its text, or if that has over `most` lines, the first reactions and the first of the rest."""
    lines, count = as_text(network).splitlines(), len(network.reactions)
    if len(lines) > most:
        lines = [*lines[: min(count, 20)], "...", *(line[:400] for line in lines[count:][:20])]
    return "\n".join(lines)


def as_html(network: Any) -> str:
    return f"<b>{network!r}</b><pre>{html.escape(abridged(network, 40))}</pre>"


def counted(count: int, noun: str) -> str:
    """As in "1 chain" and "1,000 chains"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
