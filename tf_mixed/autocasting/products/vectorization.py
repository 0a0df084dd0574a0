"""Keeps a product's gradient through `tf.vectorized_map` and Jacobians, which rebuild its ops."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from tf_mixed.autocasting import gradients
from tf_mixed.compat import patches, tf_graphs, tf_tapes

# This package emits these. TensorFlow would warn, and run each in a loop.
_ELEMENTWISE = ("Bitcast", "PreventGradient", "XlaOptimizationBarrier", "XlaReducePrecision")


def install(
    convert: Callable[[tf.Operation, Callable[..., Any]], Any],
    replace: Callable[[tf.Operation], tf.Tensor | None],
) -> None:
    """Changes how `tf.vectorized_map` and Jacobians rebuild the first output of some ops.

    Args:
        convert: Takes each `IdentityN` to be vectorized, and a function that vectorizes any
            function of that op's inputs. It returns what that returns, or None to leave the op.
        replace: Takes each op that was made as a copy of another. It returns a tensor to use in
            place of the first output, or None.
    """

    # A forward accumulator differentiates each op as it is made, and raises if it cannot.
    def create_op(op_type: str, *args: Any, **kwargs: Any) -> tf.Operation:
        old = tf_graphs.current_graph()._default_original_op  # noqa: SLF001
        is_hidden = old is not None and old.type == op_type and _needs_no_derivative(old)
        with tf_tapes.not_recorded() if is_hidden else contextlib.nullcontext():
            return create_recorded(op_type, *args, **kwargs)

    # The other outputs of an `IdentityN` bypass it, or their gradients would reach the old result.
    def convert_annotated(given: Any) -> Any:
        if gradients.is_identity(given.op):
            return [given.inputs[1], *given.inputs[1:]]
        first = convert(given.op, functools.partial(_vectorize, given))
        return converters["IdentityN"](given) if first is None else [first, *given.inputs[1:]]

    def create_replaced(*args: Any, **kwargs: Any) -> Any:
        first = replace(op := create_op(*args, **kwargs))
        others = op.inputs[1:] if op.type == "IdentityN" else op.outputs[1:]
        return op if first is None else types.SimpleNamespace(outputs=[first, *others])

    def convert_elementwise(given: Any) -> list[Any]:
        tensors, dtypes = [x.t for x in given.inputs], [t.dtype for t in given.outputs]
        outputs = create_op(given.op_type, tensors, dtypes, given.op.node_def.attr).outputs
        return [pfor.wrap(t, x.is_stacked) for t, x in zip(outputs, given.inputs, strict=True)]

    def with_ours(known: dict[str, Any]) -> dict[str, Any]:
        missing = dict.fromkeys(_ELEMENTWISE, convert_elementwise)
        return missing | known | {"IdentityN": convert_annotated}

    create_recorded = patches.install(patches.VECTORIZED_COPY, lambda _: create_replaced)
    converters = patches.install(patches.VECTORIZERS, with_ours)


def _needs_no_derivative(op: tf.Operation) -> bool:
    if op.type == "XlaReducePrecision":  # as in `without_mantissa`, which is piecewise constant
        return bool(op.get_attr("mantissa_bits") == 0)
    # A guard that only feeds an annotated op is rebuilt, and then left unused.
    return op.type == "PreventGradient" and all(
        map(gradients.annotation_of, op.outputs[0].consumers())
    )


def _vectorize(given: Any, function: Callable[..., tf.Tensor]) -> Any:
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in given.op.inputs]
    graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph
    outer = given.pfor
    converter = pfor.PFor(
        outer.loop_var,
        outer.loop_len_vector[0],
        graph.get_operations(),
        outer.fallback_to_while_loop,
        outer.all_indices,
        outer.all_indices_partitioned,
        outer.pfor_config,
    )
    for placeholder, value in zip(graph.inputs, given.inputs, strict=True):
        converter._add_conversion(placeholder, value)  # noqa: SLF001
    return converter._convert_helper(graph.outputs[0])  # noqa: SLF001
