"""Trains small models on the device, to see that the gradients are right."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tf_mixed import devices
from tf_mixed.autocasting.api import autocast
from tf_mixed.errors import UserError
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer

METHODS = ("wrapper", "autocast", "autocast in fit")
TOLERANCE = 0.02
_MOST_SKIPS = 20
_FIX = (
    "Do not train this way here. If only the checks with XLA fail, set TF_MIXED_NO_XLA=1 and pass "
    "`jit_compile=False`. Report it as a bug, with the output of `--json`."
)


def _convolutional(x: Any, compiled: bool) -> Any:
    # Smooth activations throughout: one that rounds across a ReLU's kink changes a whole entry.
    x = layers.Conv1D(x.shape[-1], 3, padding="same", use_bias=False)(x)
    return layers.Conv1D(x.shape[-1], 3, 2, activation="tanh")(layers.BatchNormalization()(x))


def _attention(x: Any, compiled: bool) -> Any:
    width, normal = x.shape[-1], layers.LayerNormalization()(x)
    heads = max(width // 64, 1)
    x += layers.MultiHeadAttention(heads, width // heads, use_bias=False)(normal, normal)
    return x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x))


def _recurrent(x: Any, compiled: bool) -> Any:
    # XLA cannot compile cuDNN's.
    return layers.LSTM(x.shape[-1], return_sequences=True, use_cudnn=not compiled and "auto")(x)


MODELS = {"convolutional": _convolutional, "attention": _attention, "recurrent": _recurrent}


def built(
    name: str, policy: str, compiled: bool, shape: tuple[int, ...] = (8, 8, 16), depth: int = 1
) -> tuple[keras.Model, tuple[tf.Tensor, tf.Tensor]]:
    """A model whose weights are the same under every policy, and a batch for it."""
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    x = inputs = keras.Input(shape[1:])
    for _ in range(depth):
        x = MODELS[name](x, compiled)
    outputs = layers.Dense(4, dtype="float32")(layers.GlobalAveragePooling1D()(x))
    keras.mixed_precision.set_global_policy("float32")
    return keras.Model(inputs, outputs), (tf.random.normal(shape), tf.random.normal([shape[0], 4]))


def _loss(model: keras.Model, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean((model(x, training=True) - y) ** 2)


def gradients(name: str, method: str, compiled: bool) -> str:
    """Compares a step with float32's, and then has one overflow."""
    reference, (x, y) = built(name, "float32", compiled)
    with devices.without_tf32():
        with tf.GradientTape() as tape:
            loss = _loss(reference, x, y)
        exact = tape.gradient(loss, reference.trainable_weights)

    if method == "wrapper":
        model = built(name, "mixed_float16", compiled)[0]
    else:  # on a card, products this small would stay in float32
        model = autocast(reference, products="all")
    weights = model.trainable_weights
    optimizer = AdaptiveLossScaleOptimizer(keras.optimizers.SGD(1.0))
    model.compile(optimizer, "mse", jit_compile=compiled)

    @tf.function(jit_compile=compiled, autograph=False)
    def step(factor: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(factor * _loss(model, x, y))
        optimizer.apply(tape.gradient(loss, weights), weights)

    def movement(factor: float) -> list[np.ndarray]:
        """At a rate of 1, that is the gradient which was applied."""
        before = [weight.numpy() for weight in weights]
        if method == "autocast in fit":
            model.train_on_batch(x, y, tf.fill([len(x)], factor))
        else:
            step(tf.constant(factor))
        return [old - weight.numpy() for old, weight in zip(before, weights, strict=True)]

    for _ in range(_MOST_SKIPS):
        applied = movement(1.0)
        if not optimizer.last_step_skipped:
            break
    errors = [
        np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(applied, exact, strict=True)
    ]
    worst = int(np.argmax(errors))  # the first NaN, if there is one
    if not errors[worst] <= TOLERANCE:
        raise UserError(
            f"The gradient of '{weights[worst].path}' is off by {errors[worst]:.1%}. {_FIX}"
        )
    # Without a loss scale, even the largest finite factor may give finite gradients.
    too_large = 3e38 if method == "wrapper" else np.inf
    if any(moved.any() for moved in movement(too_large)) or not optimizer.last_step_skipped:
        raise UserError(f"A step that overflowed was not skipped. {_FIX}")
    return f"Gradients are within {errors[worst]:.2%} of float32's, and an overflow is skipped."


def spike(compiled: bool) -> str:
    """Runs the convolution that comes closest to `autocast`'s bound on a result.

    That is one large entry in the image and one in the kernel. cuDNN may choose Winograd's
    algorithm, whose intermediates can be many times larger than any result.
    """
    random = np.random.default_rng(0)
    shapes = (8, 32, 32, 64), (3, 3, 64, 64)
    x, kernel = (random.normal(0, 1e-3, shape).astype("float32") for shape in shapes)
    for example in range(len(x)):  # at each place within a tile
        x[example, 8 + example, 8 + example, 0] = 1e3 * 2 ** (example / len(x))
    kernel[0, 0, 0, 0] = 1e3
    (layer := layers.Conv2D(64, 3, padding="same", use_bias=False)).build(x.shape)
    layer.set_weights([kernel])

    def both_passes(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return [y, *tape.gradient(y, [x, layer.kernel], x)]

    with devices.without_tf32():
        exact = [np.float64(tensor) for tensor in both_passes(tf.constant(x))]
    autocast(layer, products="all")
    run = tf.function(both_passes, jit_compile=True, autograph=False) if compiled else both_passes
    pairs = zip(run(tf.constant(x)), exact, strict=True)
    worst = np.max([np.linalg.norm(np.float64(a) - e) / np.linalg.norm(e) for a, e in pairs])
    if not worst <= TOLERANCE:
        raise UserError(
            f"A convolution under `autocast` is off by {worst:.1%}, as when cuDNN's algorithm "
            "overflows within. Give `autocast` the argument `keep_float32=[keras.layers.Conv2D]` "
            "for images with such spikes. Report it as a bug, with the output of `--json`."
        )
    return f"The result and the gradients are within {worst:.2%} of float32's."
