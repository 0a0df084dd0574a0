"""Multiplies data by a frozen 16-bit weight, as it is stored.

Only the data is scaled. The gradient is the same kind of product, so it needs nothing but the
weight itself, and no copy outlives a product. The result stays in range in one of three ways:

    in `fit`               delayed scaling judges it afterwards
    in compiled inference  the card returns it in float32
    elsewhere              the data makes room for the weight's largest entry
"""

from __future__ import annotations

import dataclasses
import math
import string
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2

from tf_mixed import floats
from tf_mixed.autocasting import gradients
from tf_mixed.autocasting.fusion import clusters, duplication
from tf_mixed.autocasting.products import calls, delayed_scales, operands, switches
from tf_mixed.autocasting.products.switches import Precision, Switch
from tf_mixed.autocasting.weights import storage
from tf_mixed.compat import tf_graphs, tf_tapes, tf_xla
from tf_mixed.graph import axes as labelling
from tf_mixed.graph import self_scaled
from tf_mixed.graph.axes import Axes
from tf_mixed.graph.call import Call

_LOG2_DATA_BOUND = 15.0
_PADDING = 7  # rows. Tensor cores take eight at a time.


def as_einsum(call: Call) -> Call | None:
    """The product of the data and the 16-bit form of the weight, if it is such a product."""
    is_stored = [bool(storage.stored_dtype(operand)) for operand in call.operands]
    if sum(is_stored) != 1 or "Conv" in call.op_type:
        return None
    if (axes := labelling.of(call)) is None:
        return None
    index = is_stored.index(True)
    data, weight = call.operands[1 - index], call.operands[index]
    lengths = dict(zip(axes[index], weight.shape, strict=True))
    for label, length in zip(axes[1 - index], data.shape, strict=True):
        is_summed = length is None and label not in axes.result
        if lengths.get(label, length) != length and not is_summed:  # one side may be broadcast
            return None
    letters = dict(zip(dict.fromkeys([*axes[0], *axes[1]]), string.ascii_letters, strict=False))
    texts = ["".join(map(letters.__getitem__, axes[i])) for i in (1 - index, index, 2)]
    equation = "{},{}->{}".format(*texts)
    return Call("Einsum", [data, storage.narrow_form(weight)], {"equation": equation})


def multiply(
    dtype: Precision, call: Call, number: int | None = None, is_gradient: bool = False
) -> tf.Tensor:
    """The float32 result of a call from `as_einsum`. `number` is as for `multiplying.multiply`."""
    data, weight = call.operands
    is_training = is_gradient or tf_tapes.is_recorded([data])
    with tf.name_scope(self_scaled.SELF_SCALED):
        with tf_tapes.not_recorded(), storage.converted_after(data):
            if is_gradient and weight.dtype != dtype:  # else XLA keeps the forward pass's copy
                call = _with(call, data, tf_xla.optimization_barrier(weight))
            if isinstance(dtype, Switch):
                result = _switched(dtype, call, is_gradient)
            elif dtype == tf.float16:
                result, number = _in_float16(call, number, is_gradient, is_training)
            else:
                result = _unscaled(dtype, call)
            result = gradients.without_gradient(result, [data])
        settings: dict[str, Any] = {
            "dtype": dtype.name,
            "op": call.op_type,
            "attributes": call.attributes,
            "operands": [],
            "number": None if is_gradient else number,
            "is_marked": clusters.marks_for_xla(tf_graphs.current_graph()),
        }
        return gradients.attach(RULE, settings, result, [data], [weight])


def _unscaled(dtype: tf.DType, call: Call) -> tf.Tensor:
    return tf.cast(_run(call, [tf.cast(operand, dtype) for operand in call.operands]), tf.float32)


def _switched(switch: Switch, call: Call, is_gradient: bool) -> tf.Tensor:
    result = switches.either(
        switch,
        lambda *pair: _unscaled(tf.float32, _with(call, *pair)),
        lambda *pair: _in_float16(_with(call, *pair), None, is_gradient, True)[0],
        call.operands,
        (call.attributes, is_gradient),
    )
    result.set_shape(calls.run(call, list(map(floats.widened, call.operands))).shape)
    return result


def _run(call: Call, pair: Sequence[tf.Tensor]) -> tf.Tensor:
    """XLA would join the products that share their data, and copy their weights to do so."""
    return calls.run(call, pair if pair[0].dtype == tf.float32 else tf_xla.shared_barrier(pair))


def _with(call: Call, data: tf.Tensor, weight: tf.Tensor) -> Call:
    return dataclasses.replace(call, inputs=[data, weight])


def _in_float16(
    call: Call, number: int | None, is_gradient: bool, is_training: bool
) -> tuple[tf.Tensor, int | None]:
    """The result, and its number if it has run at a delayed scale."""
    (data, weight), factor, axes = call.operands, None, labelling.of(call)
    assert axes is not None
    if weight.dtype == tf.bfloat16:  # its range is float32's, so bring its peak to 1
        factor = floats.floor_to_power_of_two(_peak(weight, floats.LARGEST_SCALE))
        weight = tf.cast(tf.cast(weight, tf.float32) * (1 / factor), tf.float16)
        call = _with(call, data, weight)
    if number is not None and (delayed := delayed_scales.current()):
        result = delayed.times_stored(number, call, axes, _run, factor, is_gradient)
        if result is not None:
            return result, number
    if tf_xla.in_xla() and not is_training:
        result = _with_float32_result(data, weight, axes)
        return result if factor is None else result * factor, None
    room = _room_for(weight, labelling.terms(call, axes) or 1)
    operand = operands.narrowed(data, axes.kept(0), _LOG2_DATA_BOUND, is_gradient, room)
    inverse_scale = operands.aligned(operand, axes.first, axes.result)
    inverse_scale = inverse_scale if factor is None else inverse_scale * factor
    return duplication.unscaled(_run(call, [operand.narrow, weight]), inverse_scale), None


def _peak(weight: tf.Tensor, most: float) -> tf.Tensor:
    """The largest magnitude. Unfused, `abs` would copy the weight."""
    peak = tf.cast(tf.maximum(tf.reduce_max(weight), -tf.reduce_min(weight)), tf.float32)
    return tf.where(peak < most, tf.maximum(peak, floats.SMALLEST_SCALE), most)


def _room_for(weight: tf.Tensor, terms: int) -> tf.Tensor:
    """A power of two, at least 1, that bounds the norm of any `terms` of its entries."""
    bound = _peak(weight, floats.FLOAT16_MAX) * (2 * math.sqrt(terms))
    return floats.floor_to_power_of_two(tf.maximum(bound, 1.0))


def _with_float32_result(data: tf.Tensor, weight: tf.Tensor, axes: Axes) -> tf.Tensor:
    """No sum can overflow, so only the data's largest entries must fit."""
    peaks = tf.reduce_max(tf.abs(data), axes.summed(0), keepdims=True) * 2.0**-_LOG2_DATA_BOUND
    peaks = tf.clip_by_value(peaks, floats.SMALLEST_SCALE, floats.LARGEST_SCALE)
    inverse_scale = floats.nearest_power_of_two(peaks)
    narrow = tf.cast(data / inverse_scale, tf.float16)
    operand = operands.Operand(narrow, inverse_scale, axes.kept(0), math.inf)
    # For one vector, XLA would store all the terms in float32. So it gets rows of zeros beside it.
    rows = [axis for axis in axes.kept(0) if axes.first[axis] not in axes.second]
    lengths = [data.shape[axis] for axis in rows]
    is_padded = lengths[:1] in ([1], [None]) and set(lengths[1:]) <= {1}
    if is_padded:
        narrow = tf.pad(narrow, [[0, _PADDING * (a == rows[0])] for a in range(len(axes.first))])
    narrow, weight = tf_xla.shared_barrier([narrow, weight])
    result = _dot(narrow, weight, axes)
    if is_padded:
        before = (slice(None),) * axes.result.index(axes.first[rows[0]])
        result = result[*before, :-_PADDING]
    return result * operands.aligned(operand, axes.first, axes.result)


def _dot(data: tf.Tensor, weight: tf.Tensor, axes: Axes) -> tf.Tensor:
    shared = [label for label in axes.first if label in axes.second]
    batch = [label for label in shared if label in axes.result]
    summed = [label for label in shared if label not in axes.result]
    places = [[list(map(axes[i].index, group)) for i in (0, 1)] for group in (summed, batch)]
    result = dot_with_float32_result(data, weight, *places)
    order = [*batch, *(label for label in (*axes.first, *axes.second) if label not in shared)]
    return tf.transpose(result, list(map(order.index, axes.result)))


def dot_with_float32_result(
    first: tf.Tensor, second: tf.Tensor, summed: Sequence[list[int]], batch: Sequence[list[int]]
) -> tf.Tensor:
    """An op that only XLA has. The result has the batch axes, and then the others in order."""
    axes = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=summed[0],
        rhs_contracting_dimensions=summed[1],
        lhs_batch_dimensions=batch[0],
        rhs_batch_dimensions=batch[1],
    )
    return gen_xla_ops.xla_dot_v2(first, second, axes.SerializeToString(), "", tf.float32)


def _backward_call(settings: dict[str, Any], weight: tf.Tensor, upstream: tf.Tensor) -> Call:
    data, of_weight, result = settings["attributes"]["equation"].replace("->", ",").split(",")
    return Call("Einsum", [upstream, weight], {"equation": f"{result},{of_weight}->{data}"})


def _gradients(
    settings: dict[str, Any], tensors: Sequence[tf.Tensor], upstream: tf.Tensor
) -> gradients.Gradients:
    if settings["is_marked"]:  # the gradient of a loop or a function has a graph of its own
        clusters.mark_graph()
    # A gradient that is differentiated again is no mere update, so all its digits count.
    number = None if tf_tapes.is_recorded([upstream, tensors[0]]) else settings["number"]
    call = _backward_call(settings, tensors[1], upstream)
    dtype = switches.precision_named(settings["dtype"], of_gradient=True)
    return [multiply(dtype, call, number, is_gradient=True)]


def _gradients_in_float32(
    settings: dict[str, Any], tensors: Sequence[tf.Tensor], upstream: tf.Tensor
) -> gradients.Gradients:
    return [calls.run(_backward_call(settings, tf.cast(tensors[1], tf.float32), upstream))]


RULE = gradients.Rule("stored product/1", _gradients, _gradients_in_float32)
