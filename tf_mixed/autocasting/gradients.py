"""Gives a tensor a gradient of our own, in a form that survives TensorFlow's transformations.

`tf.custom_gradient` registers a closure for good. That keeps every traced model alive, and the
closure's tensors are out of reach once a loop or a function is differentiated twice. So in a graph
the tensor passes through an annotated `IdentityN`, whose inputs and annotation hold all that its
gradient needs. The annotation stays with the op when the graph is copied, saved or loaded.
"""

from __future__ import annotations

import contextlib
import functools
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import ops

from tf_mixed.compat import patches, tf_tapes

Gradients = Sequence[tf.Tensor | None]
# From settings, inputs and the upstream gradient to the gradients of the first inputs, or of all.
Backward = Callable[[Any, Sequence[tf.Tensor], tf.Tensor], Gradients]


class Rule(NamedTuple):
    """How to differentiate one kind of result. Exports hold its name and its settings."""

    name: str
    backward: Backward
    # Goes into a SavedModel, for a process without this package. It must use only plain ops.
    portable: Backward | None = None
    is_identity: bool = False  # the result equals the one input, so a vectorized copy may skip it


# For an op without a gradient.
UNCHANGED = Rule("unchanged/1", lambda _, __, upstream: [upstream], is_identity=True)
_RULES: dict[str, Rule] = {}
_ANNOTATION = "_tf_mixed"  # the attribute of an op
_LOST_GRADIENT = (
    "TensorFlow has dropped the gradient of a float16 product of tf_mixed's `autocast`. If the "
    "model was loaded from an export, call `tf_mixed.autocast` on any layer first. Otherwise, turn "
    '`autocast` off for this derivative, with `dtype="float32"`.'
)


def install(*rules: Rule) -> None:
    """Has TensorFlow differentiate and export their results by these rules."""
    _RULES.update({rule.name: rule for rule in rules})
    patches.install(patches.GRADIENT_LOOKUP, _with_our_gradients)
    patches.install(patches.EXPORTED_OPS, _with_exported_gradients)


def attach(
    rule: Rule,
    settings: Any,
    result: tf.Tensor,
    inputs: Sequence[tf.Tensor],
    saved: Sequence[tf.Tensor] = (),
) -> tf.Tensor:
    """`result`, whose gradient is now `rule.backward(settings, [*inputs, *saved], upstream)`.

    Args:
        rule: An installed one. If TensorFlow drops it, `result` keeps the gradient that it had.
        settings: In a graph, JSON must be able to hold them.
        result: In eager execution, no tape may have recorded it.
        inputs: What the gradient flows to.
        saved: Further tensors that the gradient reads, and treats as constants.
    """
    if not tf.executing_eagerly():
        with tf_tapes.not_recorded():
            saved = list(map(tf.stop_gradient, saved))
            result = tf.identity_n([result, *inputs, *saved])[0]
            _annotate(result.op, rule, settings)
    backward = functools.partial(_run, rule.backward, settings, [*inputs, *saved])
    tf_tapes.record_op("TfMixed", [result], inputs, lambda g: backward(g)[: len(inputs)])
    return result


def without_gradient(result: tf.Tensor, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """`result`, such that differentiating it with respect to any of `inputs` raises an error.

    If TensorFlow dropped a product's gradient, it would use those of its ops, which underflow.
    """
    if tf.executing_eagerly():
        return result
    # A tape ignores an op that it cannot trace back to a watched tensor, so tie it to the inputs.
    tied = tf.identity_n([result, *inputs])[0]
    return tf.raw_ops.PreventGradient(input=tied, message=_LOST_GRADIENT)


def settings_of(op: tf.Operation, rule: Rule) -> Any:
    """None unless `attach` made `op` for `rule`. Its inputs are `[result, *inputs, *saved]`."""
    found, settings = _read(op)
    return settings if found is rule else None


def is_identity(op: tf.Operation) -> bool:
    rule = _read(op)[0]
    return rule is not None and rule.is_identity


def _annotate(op: tf.Operation, rule: Rule, settings: Any) -> None:
    attributes = {_ANNOTATION: json.dumps([rule.name, settings])}
    if rule.portable is not None:  # a SavedModel holds the gradient under this name
        attributes["_gradient_op_type"] = f"TfMixedGradient-{uuid.uuid4().hex}"
    for key, value in attributes.items():
        op._set_attr(key, tf.compat.v1.AttrValue(s=value.encode()))  # noqa: SLF001


def annotation_of(op: tf.Operation) -> str:
    attributes = op.node_def.attr if op.type == "IdentityN" else {}
    return str(attributes[_ANNOTATION].s.decode()) if _ANNOTATION in attributes else ""


def _read(op: tf.Operation) -> tuple[Rule | None, Any]:
    name, settings = json.loads(annotation_of(op) or "[null, null]")
    return _RULES.get(name), settings


def _run(
    backward: Backward, settings: Any, tensors: Sequence[tf.Tensor], upstream: Any
) -> list[tf.Tensor | None]:
    gradients = backward(settings, tensors, tf.convert_to_tensor(upstream))
    return [*gradients, *[None] * (len(tensors) - len(gradients))]


def _gradient_function(op: tf.Operation, is_portable: bool) -> Callable[..., Gradients] | None:
    rule, settings = _read(op)
    if rule is None or (backward := rule.portable if is_portable else rule.backward) is None:
        return None

    def gradient(_: Any, upstream: Any, *others: Any) -> Gradients:
        # `attach` hands out only the op's first output, so only zeros arrive at the others.
        return [None, *_run(backward, settings, op.inputs[1:], upstream)]

    return gradient


def _with_our_gradients(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op: _gradient_function(op, is_portable=False) or original(op)


def _with_exported_gradients(original: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow looks a gradient up by its name, so each is registered while its op is saved."""
    registry = ops._gradient_registry  # noqa: SLF001

    def op_types(function: Any) -> Iterator[tuple[bytes, tf.Operation]]:
        for name, op in original(function):
            with contextlib.ExitStack() as stack:
                if gradient := _gradient_function(op, is_portable=True):
                    key = name.decode()
                    # Loading an export registers the saved gradient, which cannot always be saved
                    # again: it may hold tensors of another graph.
                    if loaded := registry._registry.pop(key, None):  # noqa: SLF001
                        stack.callback(registry._registry.update, {key: loaded})  # noqa: SLF001
                    registry.register(tf.autograph.experimental.do_not_convert(gradient), key)
                    stack.callback(registry._registry.pop, key)  # noqa: SLF001
                yield name, op

    return op_types
