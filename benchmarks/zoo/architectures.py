"""Small forms of real architectures, as builders like those of `benchmarks/zoo/models.py`.

Those from `keras.applications` keep their blocks, their initial values and their preprocessing of
pixels from 0 to 255. Random layers are off, so that float32 sees the same function.
"""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import layers
from keras.src.applications import convnext, efficientnet

from benchmarks.zoo import models

Task = tuple[keras.Model, np.ndarray, np.ndarray, dict[str, Any]]
SHAPE, CLASSES = (32, 32, 3), 10


def _task(model: keras.Model, largest: float = 255.0) -> Task:
    random = np.random.default_rng(0)
    x = random.uniform(0, largest, (16, *SHAPE)).astype("float32")
    return model, x, random.integers(0, CLASSES, len(x)), models.CLASSIFY


def _head() -> dict[str, Any]:
    return {
        "weights": None,
        "input_shape": SHAPE,
        "classes": CLASSES,
        "classifier_activation": None,
    }


def small_convnext() -> Task:
    model = convnext.ConvNeXt([1, 1, 2, 1], [16, 32, 64, 128], weights_name="small", **_head())
    return _task(model)


def small_efficientnet() -> Task:
    blocks = [dict(block, repeats=1) for block in efficientnet.DEFAULT_BLOCKS_ARGS[:4]]
    still = {"dropout_rate": 0, "drop_connect_rate": 0}
    return _task(efficientnet.EfficientNet(0.5, 1, 32, blocks_args=blocks, **still, **_head()))


def small_mobilenet() -> Task:
    whole = keras.applications.MobileNet(alpha=0.25, **_head())
    pooled = layers.GlobalAveragePooling2D()(whole.get_layer("conv_pw_4_relu").output)
    return _task(keras.Model(whole.input, layers.Dense(CLASSES)(pooled)), largest=1)


def vision_transformer() -> Task:
    inputs = keras.Input(SHAPE)
    x = layers.Reshape((16, 32))(layers.Conv2D(32, 8, 8)(layers.Rescaling(1 / 255)(inputs)))
    x += layers.Embedding(16, 32)(keras.ops.zeros_like(x[..., 0], "int32") + np.arange(16))
    for _ in range(3):
        normal = layers.LayerNormalization(epsilon=1e-6)(x)
        x += layers.MultiHeadAttention(4, 8)(normal, normal)
        x += layers.Dense(32)(layers.Dense(64, "gelu")(layers.LayerNormalization(epsilon=1e-6)(x)))
    pooled = layers.GlobalAveragePooling1D()(layers.LayerNormalization(epsilon=1e-6)(x))
    return _task(keras.Model(inputs, layers.Dense(CLASSES)(pooled)))


def with_lora() -> Task:
    """The transformer, frozen, with Keras's own adapters on its dense layers."""
    model, *rest = vision_transformer()
    for layer in model.layers:
        if isinstance(layer, layers.Dense):
            layer.enable_lora(4, lora_alpha=8)
        else:
            layer.trainable = False
    return model, *rest


REAL = {
    "ConvNeXt": small_convnext,
    "EfficientNet": small_efficientnet,
    "MobileNet": small_mobilenet,
    "vision transformer": vision_transformer,
    "LoRA": with_lora,
}
