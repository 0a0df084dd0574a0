"""The gradient of Keras's int8 and int4 layers, whose product runs outside the layer's call."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import scopes, transactions
from tf_mixed.autocasting.weights import storage
from tf_mixed.compat import keras_layers, patches, tf_xla

_Context = Callable[[], contextlib.AbstractContextManager[None]]
_GRADIENT_CONTEXT = contextvars.ContextVar[Callable[[], _Context] | None]("context", default=None)


def keras_gradients_under(
    choose: Callable[[], _Context] | None,
) -> contextlib.AbstractContextManager[None]:
    """Calls `choose` after each forward pass for which Keras's own code defines a gradient.

    That gradient then runs under the context that was chosen.
    """
    if choose is not None:
        patches.install(patches.KERAS_GRADIENT, _with_context)
    return scopes.assigned(_GRADIENT_CONTEXT, choose)


def _with_context(original: Callable[..., Any]) -> Callable[..., Any]:
    @tf.autograph.experimental.do_not_convert
    def custom_gradient(function: Callable[..., Any]) -> Any:
        if (choose := _GRADIENT_CONTEXT.get()) is None:
            return original(function)

        @tf.autograph.experimental.do_not_convert
        def forward(*args: Any) -> Any:
            with storage.converted_after(args[0]):
                result, backward = function(*args)
            context = choose()

            def gradient(upstream: Any) -> Any:
                own = backward
                if tf_xla.in_xla():  # else XLA keeps each kernel that was dequantized forward
                    upstream, *weights = tf_xla.shared_barrier([upstream, *args[1:]])
                    own = function(args[0], *weights)[1]
                with context(), storage.converted_after(upstream):
                    return own(upstream)

            return result, gradient

        return original(forward)

    return custom_gradient


def stop_rounding_inputs(layer: keras.Layer) -> None:
    """An embedding that computes logits rounds its inputs, and Keras gives that no gradient."""
    if keras_layers.rounds_inputs_of_logits(layer):
        transactions.assign(vars(layer), "inputs_quantizer", _unrounded)


def _unrounded(inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return inputs, tf.ones((1,), inputs.dtype)
