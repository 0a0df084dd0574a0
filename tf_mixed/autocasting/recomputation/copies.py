"""Copies those ops of a block that one backward pass needs.

An op with an effect is not copied, and its result is kept: a variable's value, a seed, or a draw of
`tf.random`. So is a small tensor, such as a norm's statistics or a product's scales.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, final

import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.autocasting import gradients
from tf_mixed.autocasting.fusion import duplication
from tf_mixed.compare import modes
from tf_mixed.compat import tf_functions, tf_graphs, tf_xla
from tf_mixed.graph import effects, op_types, walk

_SMALL = 1 / 16  # of the bytes of the block's output
_OF_SHAPE = 64  # bytes
_OPAQUE = (tf.resource, tf.string, tf.variant)


@final
class BlockCopy:
    """Its ops wait for the `upstream` gradient of the block's output."""

    def __init__(self, ops: Sequence[tf.Operation], upstream: tf.Tensor) -> None:
        self._ops, self._upstream = set(ops), upstream
        self._few = max(_SMALL * walk.estimated_size(upstream) * upstream.dtype.size, _OF_SHAPE)
        self._copies: dict[tf.Operation, tf.Operation] = {}
        self._rows: dict[tf.Operation, tuple[tf.Tensor, tf.Tensor]] = {}  # of each softmax
        self._held: dict[Any, tf.Tensor] = {}
        # XLA ignores control edges. Elsewhere, this op also parts the copies from its clusters.
        self._controls = [] if tf_xla.in_xla() else [tf_graphs.empty_op_after([upstream.op])]

    def value_of(self, tensor: tf.Tensor) -> tf.Tensor:
        pending = [tensor] if self._is_missing(tensor) else []
        while pending:
            op = pending[-1].op
            controls = [x for other in op.control_inputs for x in other.outputs[:1]]
            if missing := list(filter(self._is_missing, [*op.inputs, *controls])):
                pending += missing
            elif self._is_missing(pending.pop()):
                self._copy(op)
        return self._copied(tensor) if self._is_recomputed(tensor) else tensor

    def _copy(self, op: tf.Operation) -> None:
        inputs = [self._copied(x) if self._is_recomputed(x) else self._kept(x) for x in op.inputs]
        controls = [self._copies[other] for other in op.control_inputs if other in self._copies]
        is_softmax = op.type == "Softmax" and inputs[0].dtype == tf.float32
        with tf_graphs.current_graph().name_scope(None):  # `is_self_scaled` reads the op's own
            if is_softmax and tf_xla.in_xla() and op.graph is self._upstream.graph:
                self._copies[op] = self._softmax(op, inputs[0]).op
            else:
                self._copies[op] = tf_graphs.copy_op(op, inputs, [*self._controls, *controls])

    def _copied(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._copies[tensor.op].outputs[tensor.value_index]

    def _is_missing(self, tensor: tf.Tensor) -> bool:
        """A conditional gets further outputs when it is differentiated."""
        copy = self._copies.get(tensor.op)
        is_copied = copy is not None and tensor.value_index < len(copy.outputs)
        return not is_copied and self._is_recomputed(tensor)

    def _is_recomputed(self, tensor: tf.Tensor) -> bool:
        op = tensor.op
        if op not in self._ops or not op.inputs or op.type in op_types.LOOPS:
            return False
        return self._is_large(tensor) and not effects.with_effects([op])

    def _is_large(self, tensor: tf.Tensor) -> bool:
        if tensor.dtype in _OPAQUE:
            return False
        if (entries := tensor.shape.num_elements()) is not None:
            most = self._few if tensor.dtype.is_floating else _OF_SHAPE
            return bool(entries * tensor.dtype.size > most)
        return tensor.shape.rank is None or (tensor.shape.rank > 1 and tensor.shape[-1] != 1)

    def _kept(self, tensor: tf.Tensor) -> tf.Tensor:
        """XLA takes it for a new tensor, and so cannot merge a copy with its original."""
        may_be_shape = tensor.op.type == "Const" or tensor.dtype in (tf.int32, tf.int64)
        is_array = tensor.shape.rank not in (0, 1) or self._is_large(tensor)
        if may_be_shape or tensor.dtype in _OPAQUE or not (is_array and tf_xla.in_xla()):
            return tensor
        if tensor.ref() not in self._held:
            held = tf_xla.shared_barrier([tensor, self._upstream])[0]
            self._held[tensor.ref()] = gradients.attach(gradients.UNCHANGED, None, held, [tensor])
        return self._held[tensor.ref()]

    def _softmax(self, op: tf.Operation, again: tf.Tensor) -> tf.Tensor:
        """The first pass is spelled out, so that each row's maximum and sum can be kept."""
        with scopes.patched(self, "_ops", set()):
            if (key := duplication.original_of(op)) not in self._rows:
                highest = tf.reduce_max(op.inputs[0], -1, keepdims=True)
                self._rows[key] = highest, tf.reduce_sum(tf.exp(op.inputs[0] - highest), -1, True)
            highest, total = self._rows[key]
            spelled_out = tf.exp(op.inputs[0] - highest) / total
            spelled_out = gradients.attach(gradients.UNCHANGED, None, spelled_out, op.outputs)
        readers = [x for x in op.outputs[0].consumers() if x is not spelled_out.op]
        reroute = functools.partial(tf_functions.reroute, op.outputs[0], spelled_out, readers)
        tf_graphs.when_traced(op.graph, reroute)  # later copies must still find the op
        result = tf.exp(tf.minimum(again - highest, 0.0)) / total
        if modes.current().is_suspended:  # a float32 product needs it stored, so its input can go
            # In the shape that XLA gives it, the gradient can take its place.
            stored = tf_xla.optimization_barrier(tf.squeeze(result))
            stored = tf.reshape(stored, tf.shape(again))
            return gradients.attach(gradients.UNCHANGED, None, stored, [result])
        return result
