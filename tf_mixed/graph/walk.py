"""Follows the edges of a traced graph, and enters its loops, conditionals and calls."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Container, Iterable, Sequence

import tensorflow as tf

from tf_mixed.compat import tf_graphs
from tf_mixed.graph import op_types

_UNKNOWN_LENGTH = 64


def bodies(op: tf.Operation) -> list[tf.Graph]:
    called = tf_graphs.called_graphs(op) if op.type in op_types.BLOCKS else {}
    return [graph for graphs in called.values() for graph in graphs]


def nested_ops(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """`ops`, and the ops in their bodies at any depth."""
    inner = [o for op in ops for graph in bodies(op) for o in graph.get_operations()]
    return [*ops, *nested_ops(inner)] if inner else list(ops)


def predecessors(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def ancestors(ops: Iterable[tf.Operation], within: Container[tf.Operation]) -> set[tf.Operation]:
    """`ops` and all that they need, along the paths that stay `within`."""
    found: set[tf.Operation] = set()
    pending = list(ops)
    while pending:
        if (op := pending.pop()) in within and op not in found:
            found.add(op)
            pending += predecessors(op)
    return found


def in_topological_order(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """A graph's own order is not one: differentiating a loop gives it inputs that came after it."""
    return list(graphlib.TopologicalSorter({op: predecessors(op) for op in ops}).static_order())


def before_flattening(tensor: tf.Tensor) -> tf.Tensor:
    """The batch that a matrix with an unknown number of rows was made from, or else `tensor`."""
    is_reshaped = tf.is_symbolic_tensor(tensor) and tensor.op.type == "Reshape"
    is_vague = is_reshaped and tensor.shape.rank == 2 and tensor.shape[0] is None
    return tensor.op.inputs[0] if is_vague and tensor.op.inputs[0].shape.rank else tensor


def estimated_size(tensor: tf.Tensor) -> int:
    """The number of its entries, with a guess for each length that is not known."""
    lengths = [None] if tensor.shape.rank is None else tensor.shape
    return math.prod(_UNKNOWN_LENGTH if length is None else length for length in lengths)
