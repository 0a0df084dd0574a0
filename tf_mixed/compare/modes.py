"""What a comparison asks of `autocast` while it runs a model, in this thread."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from tf_mixed import scopes
from tf_mixed.compat import tf_traces


class Mode(NamedTuple):
    is_suspended: bool = False
    ignores_cost: bool = False


_MODE = contextvars.ContextVar("mode", default=Mode())  # noqa: B039  (it is immutable)


def current() -> Mode:
    return _MODE.get()


def suspended() -> contextlib.AbstractContextManager[None]:
    """Lets every model run as it would without `autocast`."""
    return _in_mode(current()._replace(is_suspended=True))


def cost_ignored() -> contextlib.AbstractContextManager[None]:
    """Has products run narrow whatever they cost, so that a few examples stand for a full batch."""
    return _in_mode(current()._replace(ignores_cost=True))


@contextlib.contextmanager
def _in_mode(mode: Mode) -> Iterator[None]:
    with scopes.assigned(_MODE, mode), tf_traces.traced_as(mode):
        yield
