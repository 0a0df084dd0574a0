"""What gradient tapes record, and what runs eagerly."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import op_callbacks


def is_recorded(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an open gradient tape would record an op on any of these tensors."""
    return bool(record.should_record_backprop(list(tensors)))


def not_recorded() -> contextlib.AbstractContextManager[None]:
    """Hides ops from every gradient tape and `ForwardAccumulator` of this thread."""
    manager: contextlib.AbstractContextManager[None] = record.stop_recording()
    return manager


@contextlib.contextmanager
def after_each_op(note: Callable[[str, Sequence[Any], Sequence[Any]], None]) -> Iterator[None]:
    """Calls `note(op type, inputs, outputs)` for each op that this thread runs eagerly."""

    def callback(op_type: Any, inputs: Any, _: Any, outputs: Any, *a: Any, **k: Any) -> None:
        if tf.executing_eagerly():
            note(tf.compat.as_str(op_type), inputs, outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
