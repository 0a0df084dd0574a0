"""Marks the tensor from which a tape starts the backward pass of a loss."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import tensorflow as tf

# Names rather than ops, which would keep their graph alive.
_SEEDS: weakref.WeakKeyDictionary[tf.Graph, set[str]] = weakref.WeakKeyDictionary()
_LOSSES: weakref.WeakKeyDictionary[tf.Graph, set[str]] = weakref.WeakKeyDictionary()


def mark(loss: tf.Tensor) -> tf.Tensor:
    """An identity that notes the gradient which later arrives at it."""

    @tf.custom_gradient
    def identity(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return _noted(value, _LOSSES), lambda upstream: _noted(upstream, _SEEDS)

    return identity(loss)


def _noted(tensor: tf.Tensor, notes: weakref.WeakKeyDictionary[tf.Graph, set[str]]) -> tf.Tensor:
    tensor = tf.identity(tensor)
    notes.setdefault(tensor.graph, set()).add(tensor.op.name)
    return tensor


def seeds_in(graph: tf.Graph) -> list[tf.Operation]:
    return [graph.get_operation_by_name(name) for name in _SEEDS.get(graph, ())]


def losses_in(graph: tf.Graph) -> list[tf.Operation]:
    return [graph.get_operation_by_name(name) for name in _LOSSES.get(graph, ())]
