"""Runs a float32 product, and those of its gradient, in a narrow type."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import ops

from tf_mixed import floats
from tf_mixed.autocasting import gradients
from tf_mixed.autocasting.fusion import clusters, duplication
from tf_mixed.autocasting.products import (
    calls,
    delayed_scales,
    fallback,
    operands,
    slices,
    stored_products,
    switches,
    vectorization,
)
from tf_mixed.autocasting.products.operands import Operand
from tf_mixed.autocasting.products.slices import Slices
from tf_mixed.autocasting.products.switches import Precision, Switch
from tf_mixed.compat import tf_graphs, tf_tapes, tf_xla
from tf_mixed.graph import axes as labelling
from tf_mixed.graph import self_scaled, walk
from tf_mixed.graph.axes import Axes
from tf_mixed.graph.call import Call

# A product that sums fewer terms usually combines coordinates, or positions and frequencies. Those
# need all their digits, and tensor cores would gain nothing.
FEWEST_TERMS = 4
_MOST_AXES = 5  # with more, TensorFlow's own kernels may refuse to broadcast the scales
_DEPTHWISE_GRADIENT = "DepthwiseConv2dNativeBackpropFilter"


class Reusable(NamedTuple):
    """What the products of a gradient can take over from the forward pass."""

    narrowed: Sequence[tuple[tf.Tensor, Operand]] = ()  # operands, each with its float32 tensor
    upstream: tf.Tensor | None = None
    slice_axes: Sequence[int] = ()  # of `upstream`: those along which the result's scales differ
    number: int | None = None  # of the forward product, if delayed scaling has a part in it


_NOTHING = Reusable()


def reason_for_float32(call: Call, has_state: bool) -> str:
    """The reason why a product of the forward pass should stay in float32, if there is one.

    `has_state` says whether its layer has weights that it updates itself.
    """
    if (axes := _narrow_axes(call)) is None:
        if (found := labelling.of(call)) and _has_too_many_axes(found):
            return f"without XLA, it has over {_MOST_AXES} axes"
        is_known = all(operand.shape.rank is not None for operand in call.operands)
        return "it is no product of matrices" if is_known else "an operand's rank is unknown"
    if (terms := labelling.terms(call, axes)) is not None and terms < FEWEST_TERMS:
        return f"it sums only {terms} terms"
    # Such a product may be a power iteration, whose rounding adds up from step to step.
    updates_state = has_state and labelling.has_vector(call, axes)
    return "a vector updates the layer's state" if updates_state else ""


def has_wide_gradient(call: Call) -> bool:
    """Whether one of the two products in the gradient of a narrow product stays in float32."""
    return call.op_type.startswith("Depthwise") and not tf_xla.will_be_compiled()


def _narrow_axes(call: Call) -> Axes | None:
    """Its axes, or None if it cannot be narrow, as where the kernel would sum in float16."""
    if (axes := labelling.of(call)) is None or _has_too_many_axes(axes):
        return None
    if call.op_type == "Einsum" and set(axes.first) == set(axes.second):
        return None
    is_compiled = tf_xla.will_be_compiled()
    return None if call.op_type == _DEPTHWISE_GRADIENT and not is_compiled else axes


def _has_too_many_axes(axes: Axes) -> bool:
    return max(map(len, axes)) > _MOST_AXES and not tf_xla.will_be_compiled()


def all_in(
    dtype: Precision, reusable: Reusable = _NOTHING
) -> contextlib.AbstractContextManager[None]:
    """Has `multiply` run every float32 product that TensorFlow is asked for meanwhile."""
    install()
    handler = calls.Handler(lambda call, _: multiply(dtype, call, reusable))
    return calls.handled_by(handler, dtype)


def multiply(
    dtype: Precision, call: Call, reusable: Reusable = _NOTHING, number: int | None = None
) -> tf.Tensor:
    """The float32 result. Its gradient scales itself, and so needs no loss scale.

    A forward product that has a `number` may run at the step's delayed scales.
    """
    if (axes := _narrow_axes(call)) is None:
        return calls.run(call)
    if is_flattened(call):
        return _flattened(dtype, call, number)
    inputs = [tf.convert_to_tensor(value, dtype_hint=tf.int32) for value in call.inputs]
    call = dataclasses.replace(call, inputs=inputs)

    with tf.name_scope(self_scaled.SELF_SCALED):
        with tf_tapes.not_recorded():
            narrowed: list[Operand] = []
            if found := _at_delayed_scales(call, axes, reusable, number):
                product, result = found
            elif isinstance(dtype, Switch):
                product, result, narrowed = _switched(dtype, call, axes, reusable)
            elif dtype == tf.float16:
                chosen = _slices_of(call, axes, reusable.number if number is None else number)
                product, result, narrowed = _measured(call, axes, reusable, chosen, number)
            else:  # bfloat16 has float32's range
                product = calls.run(call, [tf.cast(operand, dtype) for operand in call.operands])
                result = tf.cast(product, tf.float32)
            result = gradients.without_gradient(result, call.operands)
        settings = {
            "dtype": dtype.name,
            "op": call.op_type,
            "attributes": (call if tf.executing_eagerly() else _made_by(product)).attributes,
            "operands": [operand[2:] for operand in narrowed],
            "result": axes.in_result([operand.scale_axes for operand in narrowed]),
            "number": number if found or not narrowed else None,
            "is_marked": clusters.marks_for_xla(tf_graphs.current_graph()),
        }
        saved = [tensor for operand in narrowed for tensor in operand[:2]]
        return gradients.attach(_RULE, settings, result, inputs, saved)


def _made_by(product: tf.Tensor) -> Call:
    return Call.of(product.op.inputs[0].op if product.op.type == "Cast" else product.op)


def with_known_width(call: Call) -> Call:
    """Undoes how `tf.tensordot`, and so a `Dense`, hides the shape of a batch of unknown size.

    It transposes the batch to the order that it has, and reshapes it by values that it computes.
    """
    moved = walk.before_flattening(rows := call.operands[0])
    if moved is rows or moved.op.type != "Transpose" or call.op_type != "MatMul":
        return call
    batch, order = moved.op.inputs[0], tf.get_static_value(moved.op.inputs[1])
    if "Tensordot" not in rows.op.name or order is None or list(order) != sorted(order):
        return call
    width = call.operands[1].shape[0]
    flat = tf.reshape(batch, [-1, width]) if width else rows
    return dataclasses.replace(call, inputs=[flat, call.inputs[1]])


def is_flattened(call: Call) -> bool:
    """Whether `multiply` makes one `MatMul` of it: it is a batch of matrices times one matrix.

    Otherwise that matrix's gradient would be computed for each example, stored, and summed.
    """
    if "BatchMatMul" not in call.op_type or call.attributes["adj_x"]:
        return False
    first, second = (operand.shape for operand in call.operands)
    return bool(second.rank == 2 < first.rank and first[-1] and second.num_elements())


def _flattened(dtype: Precision, call: Call, number: int | None) -> tf.Tensor:
    (batch, matrix), is_transposed = call.operands, call.attributes["adj_y"]
    rows = tf.reshape(batch, [-1, batch.shape[-1]])
    attributes = {"transpose_a": False, "transpose_b": is_transposed}
    result = multiply(dtype, Call("MatMul", [rows, matrix], attributes, call.name), number=number)
    lengths = [tf.shape(batch)[i] if n is None else n for i, n in enumerate(batch.shape[:-1])]
    return tf.reshape(result, [*lengths, result.shape[-1]])


def _at_delayed_scales(
    call: Call, axes: Axes, reusable: Reusable, number: int | None
) -> tuple[tf.Tensor, tf.Tensor] | None:
    """The float16 product and the float32 result, unless the operands must be measured."""
    if (delayed := delayed_scales.current()) is None:
        return None
    if reusable.number is not None:
        return delayed.backward(reusable.number, call, axes, reusable.upstream)
    return None if number is None else delayed.forward(number, call, axes)


def _slices_of(call: Call, axes: Axes, number: int | None) -> list[Slices]:
    """A product that has kept losing digits in `fit` is judged whatever its operands' origin."""
    chosen, scales = slices.choose(call, axes), delayed_scales.current()
    has_failed = number is not None and scales and scales.narrows_anew(number)
    return chosen if has_failed else fallback.where_raw(call, chosen)


def _measured(
    call: Call, axes: Axes, reusable: Reusable, chosen: Sequence[Slices], number: int | None = None
) -> tuple[tf.Tensor, tf.Tensor, list[Operand]]:
    """The float16 product, the float32 result, and the operands that its gradient can use again."""
    for index, other in _saved_operands(call, reusable):
        if found := _times_saved(call, axes, index, other, reusable):
            # It has lost what it lost in the forward pass. The rows of a gradient may be tiny.
            doubt = fallback.doubt_of(call, [None, other][:: -1 if index else 1])
            return found[0], fallback.unless(doubt, call, found[1]), []
    pair = list(map(_narrowed, call.operands, chosen))
    doubt, kept = fallback.doubt_of(call, pair), pair
    if number is not None and (scales := delayed_scales.current()):
        if doubt is not None and scales.takes_doubt(number, doubt):
            doubt, kept = None, [operand._replace(feature_axis=None) for operand in pair]
        kept = [] if scales.narrows_anew(number) else kept
    return *_product(call, axes, pair, doubt), kept


def _narrowed(wide: tf.Tensor, how: Slices) -> Operand:
    operand = operands.narrowed(wide, how.scale_axes, how.log2_bound)
    return operand._replace(feature_axis=how.feature_axis)


def _saved_operands(call: Call, reusable: Reusable) -> Iterator[tuple[int, Operand]]:
    """In the backward pass: where the gradient stands, and the other operand as it was narrowed."""
    for index, saved in enumerate(reversed(call.operands)):
        other = next((narrow for wide, narrow in reusable.narrowed if wide is saved), None)
        if other and call.operands[index] is reusable.upstream:
            yield index, other


def _switched(
    switch: Switch, call: Call, axes: Axes, reusable: Reusable
) -> tuple[tf.Tensor, tf.Tensor, list[Operand]]:
    """As `_measured`. It saves only how it slices, and the backward pass narrows anew."""
    product = calls.run(call)  # for its shape and attributes. It never runs.
    bare, chosen = (
        dataclasses.replace(Call.of(product.op), inputs=[]),
        _slices_of(call, axes, None),
    )
    saved = [
        (index, Slices(list(x.scale_axes), x.log2_bound, x.feature_axis))
        for index, x in _saved_operands(call, reusable)
    ]

    def wide(*inputs: tf.Tensor) -> tf.Tensor:
        return calls.run(dataclasses.replace(bare, inputs=list(inputs)))

    def narrow(*inputs: tf.Tensor) -> tf.Tensor:
        own, again = dataclasses.replace(bare, inputs=list(inputs)), _NOTHING
        for index, how in saved:
            narrowed = (other := own.operands[1 - index], _narrowed(other, how))
            again = Reusable([narrowed], own.operands[index], reusable.slice_axes)
        return _measured(own, axes, again, chosen)[1]

    key = (bare, axes, chosen, saved, reusable.slice_axes)
    result = switches.either(switch, wide, narrow, call.inputs, key)
    result.set_shape(product.shape)
    unused = tf.constant(0.0)
    return product, result, [Operand(unused, unused, *how) for how in chosen]


def _times_saved(
    call: Call, axes: Axes, index: int, other: Operand, reusable: Reusable
) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Multiplies the gradient at `index` by a narrow operand of the forward pass, if it can."""
    wide, order = call.operands[index], -1 if index else 1
    if set(other.scale_axes) <= set(axes.kept(1 - index)):
        scale_axes = [axis for axis in reusable.slice_axes if axis in axes.kept(index)]
        bound = operands.LOG2_MAX_PRODUCT - other.log2_bound
        operand = operands.narrowed(wide, scale_axes, bound, is_gradient=True)
        return _product(call, axes, [operand, other][::order])
    if not operands.can_fold(axes, index, other):
        return None
    operand = operands.narrowed_with_scales_of(wide, reusable.slice_axes, axes, index, other)
    product = calls.run(call, [operand.narrow, other.narrow][::order])
    return product, duplication.unscaled(
        product, operands.aligned(operand, axes[index], axes.result)
    )


def _product(
    call: Call, axes: Axes, pair: Sequence[Operand], doubt: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    product = calls.run(call, [operand.narrow for operand in pair])
    first, second = (operands.aligned(pair[i], axes[i], axes.result) for i in (0, 1))
    # Apply the inverse scales one by one: their product can leave float32's range where the result
    # does not. Grappler would regroup two multiplications, but not across a division or a negation.
    if clusters.will_be_fused():
        negative = tf.multiply(tf.cast(-product, tf.float32), second, duplication.UNSCALED)
        result = tf.multiply(-negative, first, duplication.UNSCALED)
    else:
        result = tf.cast(product, tf.float32) * second / (1 / first)
    return product, fallback.unless(doubt, call, result)


def _call_in(settings: dict[str, Any], tensors: Sequence[tf.Tensor]) -> Call:
    count = len(tensors) - 2 * len(settings["operands"])
    return Call(settings["op"], list(map(floats.widened, tensors[:count])), settings["attributes"])


def op_gradients(
    op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], upstream: tf.Tensor
) -> Sequence[tf.Tensor | None]:
    """TensorFlow's gradient for an op that was never run. It must not need the op's output."""

    def attribute(name: str) -> Any:
        value = attributes[name]
        return value.encode() if isinstance(value, str) else value

    op = types.SimpleNamespace(inputs=list(inputs), get_attr=attribute, skip_input_indices=None)
    gradients: Sequence[tf.Tensor | None] = ops._gradient_registry.lookup(op_type)(op, upstream)  # noqa: SLF001
    return gradients


def _gradients_in_float32(
    settings: dict[str, Any], tensors: Sequence[tf.Tensor], upstream: tf.Tensor
) -> gradients.Gradients:
    call = _call_in(settings, tensors)
    return op_gradients(call.op_type, call.inputs, call.attributes, upstream)


def _gradients(
    settings: dict[str, Any], tensors: Sequence[tf.Tensor], upstream: tf.Tensor
) -> gradients.Gradients:
    """Runs TensorFlow's own gradient formula, with its products diverted to `multiply`."""
    call = _call_in(settings, tensors)
    saved = tensors[len(call.inputs) :]
    narrowed = [
        (call.operands[i], Operand(saved[2 * i], saved[2 * i + 1], *description))
        for i, description in enumerate(settings["operands"])
    ]
    if settings.get("is_marked"):  # the gradient of a loop or a function has a graph of its own
        clusters.mark_graph()
    # A gradient that is differentiated again is no mere update, so all its digits count.
    is_final = not tf_tapes.is_recorded([upstream, *call.operands])
    number = settings.get("number") if is_final else None
    reusable = Reusable(narrowed, upstream, settings["result"], number)
    with all_in(switches.precision_named(settings["dtype"], of_gradient=True), reusable):
        return _gradients_in_float32(settings, tensors, upstream)


def _settings_of(op: tf.Operation) -> Any:
    """A product with a stored weight is rebuilt as a plain one, with that weight widened."""
    return gradients.settings_of(op, _RULE) or gradients.settings_of(op, stored_products.RULE)


def _vectorized(op: tf.Operation, vectorize: Callable[..., Any]) -> Any:
    """TensorFlow vectorizes the float32 product, and `multiply` runs the product that results."""
    if (settings := _settings_of(op)) is None:
        return None
    with all_in(switches.precision_named(settings["dtype"])):
        return vectorize(lambda result, *tensors: calls.run(_call_in(settings, tensors)))


def _copied(op: tf.Operation) -> tf.Tensor | None:
    """Vectorization copies some ops directly: convolutions, and all that is loop-invariant.

    A tape would take the copy of an annotated op for a plain one, so that product is made anew.
    """
    if (settings := _settings_of(op)) is None:
        return calls.divert_op(op)
    return multiply(switches.precision_named(settings["dtype"]), _call_in(settings, op.inputs[1:]))


_RULE = gradients.Rule("product/1", _gradients, _gradients_in_float32)


@functools.cache
def install() -> None:
    gradients.install(_RULE, stored_products.RULE)
    vectorization.install(_vectorized, _copied)
