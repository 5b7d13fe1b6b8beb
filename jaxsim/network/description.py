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


def as_html(network: Any) -> str:
    lines = [line[:400] for line in str(network).splitlines()]
    shown = lines if len(lines) <= 40 else [*lines[:30], "...", *lines[-3:]]
    text = html.escape("\n".join(shown))
    return f"<b>{network!r}</b><pre>{text}</pre>"
