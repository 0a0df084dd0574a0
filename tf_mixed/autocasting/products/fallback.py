"""Has a measured product run in float32 when its data are too far apart for float16.

A *vector* holds the features of one position or token. In a convolution and in attention, several
share a scale, so padding of -1e9 would flush the real steps beside it. The product then branches,
which on a card makes the host wait. `delayed/` judges the same vectors, after the step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_mixed.autocasting.fusion import clusters, recompute
from tf_mixed.autocasting.fusion.recompute import Reader
from tf_mixed.autocasting.products import calls
from tf_mixed.autocasting.products.operands import Operand
from tf_mixed.compat import tf_graphs
from tf_mixed.graph import self_scaled
from tf_mixed.graph.call import Call

# Of a vector's largest entry. Float16 has steps of 2**-24 there, so the vector is 0.5% off.
_SMALLEST_PEAK = 2.0**-18


def doubt_of(call: Call, judged: Sequence[Operand | None]) -> tf.Tensor | None:
    """Whether a vector of these narrowed operands has lost its digits. None if none can."""
    lowest = [
        _lowest_peak(wide, operand, operand.feature_axis)
        for wide, operand in zip(call.operands, judged, strict=True)
        if operand and operand.feature_axis is not None
    ]
    if len(lowest) < 2:
        return lowest[0] < _SMALLEST_PEAK if lowest else None
    # The terms that two such vectors make must have their digits too.
    return tf.reduce_min([*lowest, lowest[0] * lowest[1]]) < _SMALLEST_PEAK


def unless(doubt: tf.Tensor | None, call: Call, run: Callable[[], tf.Tensor]) -> tf.Tensor:
    """What `run` returns, or in doubt the float32 product."""
    if doubt is None or tf.executing_eagerly():
        return calls.run(call) if doubt else run()
    graph, is_marked = tf_graphs.current_graph(), clusters.marks_for_xla(tf_graphs.current_graph())

    def branch(compute: Callable[[], tf.Tensor]) -> tf.Tensor:
        if is_marked:
            clusters.mark_graph()
        with tf.name_scope(self_scaled.SELF_SCALED):
            return compute()

    def in_float32() -> tf.Tensor:
        return calls.run(call, [recompute.copy_for_branch(x, graph) for x in call.operands])

    with clusters.in_cluster(is_marked):
        return tf.cond(doubt, lambda: branch(in_float32), lambda: branch(run))


def _lowest_peak(wide: tf.Tensor, operand: Operand, axis: int) -> tf.Tensor:
    """In the units of the float16 copy, of the vectors that are not zero."""
    peaks = tf.reduce_max(tf.abs(recompute.copy_for(Reader.PEAK, wide)), axis, keepdims=True)
    units = operand.inverse_scale
    units = tf.reduce_max(units, axis, keepdims=True) if axis in operand.scale_axes else units
    return tf.reduce_min(tf.where(peaks > 0, peaks / units, math.inf))
