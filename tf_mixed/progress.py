"""Tells the user what takes so long. Plain lines suit a terminal, a notebook and a log alike."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Iterator

from tf_mixed import scopes

_FIRST_SECONDS, _LONGEST_PAUSE = 5.0, 30.0
_STAGE = contextvars.ContextVar[list[str] | None]("stage", default=None)


@contextlib.contextmanager
def shown(task: str) -> Iterator[None]:
    """Prints the task and its `stage` now and then, once the block has taken a few seconds."""
    if _STAGE.get() is not None:
        yield
        return
    latest, is_done, start = ["starting"], threading.Event(), time.monotonic()

    def report() -> None:
        pause = _FIRST_SECONDS
        while not is_done.wait(pause):
            seconds, pause = time.monotonic() - start, min(1.5 * pause, _LONGEST_PAUSE)
            print(f"{task}: {latest[0]} ({seconds:.0f} s so far)", file=sys.stderr, flush=True)

    (thread := threading.Thread(target=report, daemon=True)).start()
    try:
        with scopes.assigned(_STAGE, latest):
            yield
    finally:
        is_done.set()
        thread.join()


def stage(text: str) -> None:
    if (latest := _STAGE.get()) is not None:
        latest[0] = text
