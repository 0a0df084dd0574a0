"""Changes to a model that can be taken back: its policies, its marks and its weights' types.

Code that changes a model says how to undo that. Outside a transaction, the change simply stays.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from tf_mixed import scopes

_UNDO = contextvars.ContextVar[contextlib.ExitStack | None]("undo", default=None)


@contextlib.contextmanager
def undone(only_on_error: bool = False) -> Iterator[None]:
    """Takes back the changes that this thread makes in a block, the latest first."""
    stack = contextlib.ExitStack()
    try:
        with scopes.assigned(_UNDO, stack):
            yield
        if only_on_error:
            on_undo(stack.pop_all().close)
    finally:
        with scopes.assigned(_UNDO, None):
            stack.close()


def on_undo(function: Callable[..., Any], *arguments: Any) -> None:
    if (stack := _UNDO.get()) is not None:
        stack.callback(function, *arguments)


def assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    if name in attributes:
        on_undo(attributes.update, {name: attributes[name]})
    else:
        on_undo(attributes.pop, name, None)
    attributes[name] = value
