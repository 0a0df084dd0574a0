"""Has the backward pass of a graph read copies of a block's ops, and not their first results.

The block is traced once, as ever, and TensorFlow builds its usual backward pass. From the moment
that this reaches the block, each new op gets copies in place of the block's tensors. So the user's
code never runs twice, and what is copied decides the memory, never the result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, final

import tensorflow as tf

from tf_mixed.autocasting import gradients
from tf_mixed.autocasting.recomputation import schedule
from tf_mixed.autocasting.recomputation.copies import BlockCopy
from tf_mixed.compat import keras_layers, tf_graphs, tf_tapes
from tf_mixed.graph import op_types

_BACKWARD = "_tf_mixed_backward"  # the attribute of a graph


def run(function: Callable[[], Any]) -> Any:
    """Its results, each behind an op that tells when the backward pass arrives."""
    _install()
    graph = tf_graphs.current_graph()
    start, results, end = graph.num_operations(), function(), graph.num_operations()

    def marked(result: Any) -> Any:
        if not (isinstance(result, tf.Tensor) and result.dtype.is_floating):
            return result
        if keras_layers.logits_of(result) is not None:
            return result  # a cross-entropy must find them, or it clips the probabilities
        output = gradients.attach(_OUTPUT, [start, end], schedule.checkpoint(result), [result])
        keras_layers.copy_mask(result, output)
        return output

    return tf.nest.map_structure(marked, results)


def _arrive(span: list[int], tensors: Sequence[tf.Tensor], upstream: tf.Tensor) -> list[tf.Tensor]:
    if (graph := tf_graphs.current_graph()) is None:
        return [upstream]
    if not hasattr(graph, _BACKWARD):
        setattr(graph, _BACKWARD, _BackwardPass())
    stored = schedule.checkpoint(tf.identity(upstream))
    getattr(graph, _BACKWARD).arrive(span, tensors[0], stored)
    return [gradients.attach(gradients.UNCHANGED, None, stored, [upstream])]


_OUTPUT = gradients.Rule("recomputed block/1", _arrive, is_identity=True)
_install = functools.cache(lambda: gradients.install(_OUTPUT, gradients.UNCHANGED))


@final
class _BackwardPass:
    """Stands between one graph and the ops that are added to it."""

    def __init__(self) -> None:
        self._blocks: dict[tf.Operation, BlockCopy] = {}  # the innermost that it has reached
        self._by_span: dict[Any, tuple[BlockCopy, set[str]]] = {}

    def arrive(self, span: list[int], output: tf.Tensor, upstream: tf.Tensor) -> None:
        """A block may have several outputs. One that comes again begins another backward pass."""
        tf_graphs.map_inputs_of_new_ops(upstream.graph, self._inputs_for)
        key = (output.graph, *span)
        if key not in self._by_span or output.name in self._by_span[key][1]:
            ops = output.graph.get_operations()[slice(*span)]
            self._by_span[key] = (block := BlockCopy(ops, upstream), set())
            self._blocks |= dict.fromkeys(ops, block)
        self._by_span[key][1].add(output.name)

    def _inputs_for(self, op_type: str, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        # No tape has recorded a copy, so a gradient of this gradient needs the originals.
        if op_type in op_types.SHAPE_OPS or tf_tapes.is_recorded(inputs):
            return inputs
        return [self._blocks[x.op].value_of(x) if x.op in self._blocks else x for x in inputs]
