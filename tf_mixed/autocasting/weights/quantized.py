"""The gradient of Keras's int8 and int4 layers, whose product runs outside the layer's call."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.autocasting.weights import storage
from tf_mixed.compat import patches, tf_xla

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


def lost_gradient_message(layer: keras.Layer) -> str:
    return (
        f"The embedding {layer.name!r} is quantized, and rounds the inputs of its logits. "
        "Keras gives that rounding no gradient, so all the layers before it would learn from a "
        "wrong one, with `autocast` or without. Leave it out: "
        f"`model.quantize(mode, filters=lambda layer: layer.name != {layer.name!r})`."
    )
