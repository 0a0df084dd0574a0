"""Has a measured product run in float32 when its data are too far apart for float16.

A *vector* holds the features of one position or token. In a convolution and in attention, several
share a scale, so padding of -1e9 would flush the real steps beside it. The product then branches.
On a card that makes the host wait, and XLA fuses less, so a graph spares the operands that padding
cannot reach, such as those after a normalization. `delayed/` judges the vectors after the step.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.autocasting.fusion import clusters, duplication
from tf_mixed.autocasting.fusion.duplication import Reader
from tf_mixed.autocasting.products import calls
from tf_mixed.autocasting.products.operands import Operand
from tf_mixed.autocasting.products.slices import Slices
from tf_mixed.compat import tf_graphs, tf_traces
from tf_mixed.graph import origins, self_scaled
from tf_mixed.graph.call import Call

# Of a vector's largest entry. Float16 has steps of 2**-24 there, so the vector is 0.5% off.
_SMALLEST_PEAK = 2.0**-18
_COUNTER = contextvars.ContextVar[tf.Variable | None]("doubts", default=None)


def where_raw(call: Call, chosen: Sequence[Slices]) -> list[Slices]:
    """`chosen`, without the feature axis of any operand that padding cannot reach."""
    return [
        how if how.feature_axis is None or origins.is_raw(x) else how._replace(feature_axis=None)
        for x, how in zip(call.operands, chosen, strict=True)
    ]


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


@contextlib.contextmanager
def counted_in(counter: tf.Variable) -> Iterator[None]:
    """Has traced products count their doubts and not branch, for a caller that can run again."""
    with scopes.assigned(_COUNTER, counter), tf_traces.traced_as(counter.ref()):
        yield


def unless(doubt: tf.Tensor | None, call: Call, result: tf.Tensor) -> tf.Tensor:
    """The result of the float16 product, or in doubt that of the float32 one."""
    if doubt is None or tf.executing_eagerly():
        return calls.run(call) if doubt else result
    graph = tf_graphs.current_graph()
    if (counter := _COUNTER.get()) is not None:
        counter.assign_add(tf.cast(doubt, counter.dtype))
        return result
    is_marked = clusters.marks_for_xla(graph)

    def branch(is_doubt: bool) -> tf.Tensor:
        if is_marked:
            clusters.mark_graph()
        with tf.name_scope(self_scaled.SELF_SCALED):
            given = call.operands if is_doubt else [result]
            copies = [duplication.copy_for_branch(tensor, graph) for tensor in given]
            return calls.run(call, copies) if is_doubt else copies[0]

    with clusters.in_cluster(is_marked):
        chosen = tf.cond(doubt, lambda: branch(True), lambda: branch(False))
    chosen.set_shape(result.shape)
    return chosen


def _lowest_peak(wide: tf.Tensor, operand: Operand, axis: int) -> tf.Tensor:
    """In the units of the float16 copy, of the vectors that are not zero."""
    peaks = tf.reduce_max(tf.abs(duplication.copy_for(Reader.PEAK, wide)), axis, keepdims=True)
    units = operand.inverse_scale
    units = tf.reduce_max(units, axis, keepdims=True) if axis in operand.scale_axes else units
    return tf.reduce_min(tf.where(peaks > 0, peaks / units, math.inf))
