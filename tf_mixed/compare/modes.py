"""What a comparison asks of `autocast` while it runs a model, in this thread."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from tf_mixed import scopes
from tf_mixed.compat import keras_layers, tf_traces


class Mode(NamedTuple):
    is_suspended: bool = False
    ignores_cost: bool = False
    is_isolated: bool = False
    is_training: bool = False


_MODE = contextvars.ContextVar("mode", default=Mode())  # noqa: B039  (it is immutable)


def current() -> Mode:
    return _MODE.get()


def is_dry_run() -> bool:
    """Whether the model runs only to be looked at, or for its shapes. Other ranks may not do so."""
    return current().is_isolated or keras_layers.in_stateless_scope()


def suspended() -> contextlib.AbstractContextManager[None]:
    """Lets every model run as it would without `autocast`."""
    return _in_mode(current()._replace(is_suspended=True))


def cost_ignored() -> contextlib.AbstractContextManager[None]:
    """Has products run narrow whatever they cost, so that a few examples stand for a full batch."""
    return _in_mode(current()._replace(ignores_cost=True))


def as_training() -> contextlib.AbstractContextManager[None]:
    """For a pass that no tape records, and that must agree with one that a tape does."""
    return _in_mode(current()._replace(is_training=True))


def isolated() -> contextlib.AbstractContextManager[None]:
    """For a trace that will run as `isolated.py` describes: uncompiled, and on one rank alone."""
    return _in_mode(current()._replace(is_isolated=True))


@contextlib.contextmanager
def _in_mode(mode: Mode) -> Iterator[None]:
    with scopes.assigned(_MODE, mode), tf_traces.traced_as(mode):
        yield
