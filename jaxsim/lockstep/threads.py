"""Threads for a CPU's launches. A ThreadPoolExecutor would add a tenth to a short one."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

_PATIENCE = 0.1  # seconds between calls of `meanwhile`


class _Helper:
    """A thread that does one job at a time."""

    def __init__(self) -> None:
        self.job: tuple[Callable[[int], Any], int] | None = None  # until it is done
        self.error: BaseException | None = None
        self.called: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.done: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="jaxsim", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self.called.get()
            if self.job is not None:
                try:
                    self.job[0](self.job[1])
                except BaseException as error:
                    self.error = error
                self.job = None
                self.done.put(None)

    def wait(self, meanwhile: Callable[[], None]) -> None:
        while self.job is not None or not self.done.empty():
            try:
                self.done.get(timeout=_PATIENCE)
            except queue.Empty:
                meanwhile()
        if self.error is not None:
            raise self.error


_idle: list[_Helper] = []


def _free_helper() -> _Helper:
    try:
        return _idle.pop()
    except IndexError:
        return _Helper()


def on_threads(
    work: Callable[[int], Any],
    workers: int,
    meanwhile: Callable[[], None] = lambda: None,
    stop: Callable[[], None] = lambda: None,
) -> None:
    """Calls `work` for each worker: 0 on this thread, which then calls `meanwhile` as it waits.

    No worker outlasts the call, since its buffers may then be freed. On an error or Ctrl-C, `stop`
    tells them to end.
    """
    helpers = [_free_helper() for _ in range(1, workers)]
    try:
        for worker, helper in enumerate(helpers, start=1):
            helper.job, helper.error = (work, worker), None
            helper.called.put(None)
        work(0)
        for helper in helpers:
            helper.wait(meanwhile)
    except BaseException:
        stop()
        for helper in helpers:
            helper.called.put(None)  # in case Ctrl-C came just before its call
            while helper.job is not None:
                with contextlib.suppress(KeyboardInterrupt):
                    time.sleep(1e-3)
        raise
    finally:
        _idle.extend(helpers)
