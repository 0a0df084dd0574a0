"""Has other ops of the backward pass read an operand's float16 copy, which is stored anyway.

XLA would otherwise store the float32 tensor for them, or compute it a second time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf

from tf_mixed.compat import patches, tf_graphs

CopyOf = Callable[[tf.Tensor], tf.Tensor | None]  # in the tensor's own shape, if it has a copy

_RESHAPES = ("Identity", "Reshape")


def origin(tensor: tf.Tensor) -> tf.Tensor:
    """The first tensor that has the same entries, in the same order."""
    return origin(tensor.op.inputs[0]) if tensor.op.type in _RESHAPES else tensor


def bias_gradient(gradient: tf.Tensor, copy_of: CopyOf) -> tf.Tensor:
    """If it is a sum of terms that have a copy, the same sum of that. Otherwise `gradient`."""
    op = gradient.op
    if op.type in _RESHAPES:
        first = bias_gradient(op.inputs[0], copy_of)
    else:
        first = copy_of(op.inputs[0]) if op.type in ("BiasAddGrad", "Sum") else None
    if first is None or first is op.inputs[0]:
        return gradient
    return tf_graphs.copy_op(op, [first, *op.inputs[1:]], []).outputs[0]


@functools.cache
def mask_relus_by(copy_of: CopyOf) -> None:
    """Has the gradient of a ReLU on a residual stream take its mask from the copy of its output.

    The copy has the same signs. So the float32 stream need not be kept for the backward pass.
    """

    def wrap(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(function)
        def wrapper(
            gradients: tf.Tensor, features: tf.Tensor, name: str | None = None
        ) -> tf.Tensor:
            is_stream = tf.is_symbolic_tensor(features) and _follows_sum(features)
            copy = copy_of(features) if is_stream else None
            return function(gradients, features if copy is None else copy, name=name)

        return wrapper

    patches.install("ReluGrad", wrap)


def _follows_sum(features: tf.Tensor) -> bool:
    """Whether the ReLU's input is a sum of tensors of its own shape, and not one with a bias."""
    if features.op.type != "Relu" or features.shape.rank is None:
        return False
    total = origin(features.op.inputs[0]).op
    return total.type in ("AddN", "AddV2") and all(t.shape == features.shape for t in total.inputs)
