"""A progress bar that appears only once a run has turned out to be long."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

PATIENCE_SECONDS = 1.0
Progress = Callable[[float], None]


def shows_bar(wanted: bool | None) -> bool:
    """By default, only if someone watches."""
    if wanted is not None:
        return wanted
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextlib.contextmanager
def progress_bar(wanted: bool | None, chains: int) -> Iterator[Progress | None]:
    """Gives a function to call with the fraction done."""
    if not shows_bar(wanted):
        yield None
        return
    began = time.monotonic()
    bar: Any = None

    def update(fraction: float) -> None:
        nonlocal bar
        if bar is None and time.monotonic() > began + PATIENCE_SECONDS:
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
            bar = tqdm(
                None,
                f"{chains:,} chains",
                1.0,
                False,
                initial=fraction,
                bar_format=layout,
                smoothing=0,
                miniters=0,
            )
        if bar is not None:
            bar.update(max(min(fraction, 1.0) - bar.n, 0.0))

    try:
        yield update
    finally:
        if bar is not None:
            bar.close()
