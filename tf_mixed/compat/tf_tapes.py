"""What gradient tapes record, and what runs eagerly."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record, tape
from tensorflow.python.framework import op_callbacks


def is_recorded(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an open gradient tape would record an op on any of these tensors."""
    return bool(record.should_record_backprop(list(tensors)))


def has_tangent(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an open `ForwardAccumulator` follows any of them."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def is_recording() -> bool:
    """Whether this thread has an open tape or `ForwardAccumulator`."""
    return bool(record.could_possibly_record())


def record_op(
    name: str, outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], gradient: Any
) -> None:
    """All open tapes record one op. An accumulator derives the forward mode from its gradient."""
    record.record_operation(name, list(outputs), list(inputs), gradient)


def reads() -> Any:
    """A context whose `watched_variables()` are the trainable ones that were read in it."""
    return record.VariableWatcher()


def watched_handle(variable: tf.Variable) -> tf.Tensor:
    """Its handle. The tapes that watch what is read now watch it."""
    tape.variable_accessed(variable)
    return variable.handle


def recomputed_by(forward: Any) -> Any:
    """The function that `tf.recompute_grad` was given, if this is its `tf.custom_gradient`."""
    if getattr(forward, "__qualname__", "") != "recompute_grad.<locals>.inner":
        return None
    return inspect.getclosurevars(forward).nonlocals.get("f")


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
