"""The models and optimizers that are timed."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo.llama import Llama, RmsNorm
from tf_mixed import finite
from tf_mixed.optimizers import update

Workload = tuple[keras.Model, np.ndarray, np.ndarray]


def _images(batch: int, side: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.standard_normal((batch, side, side, 3), dtype="float32")
    return x, random.integers(0, classes, batch)


def convnet(large: bool, frozen: bool = False) -> Workload:
    inputs = hidden = keras.Input((32, 32, 3))
    for width in (32, 64, 128):
        for _ in range(2):
            hidden = layers.Conv2D(width * (2 if large else 1), 3, padding="same", use_bias=False)(
                hidden
            )
            hidden = layers.ReLU()(layers.BatchNormalization()(hidden))
        hidden = layers.MaxPooling2D()(hidden)
    keras.Model(inputs, hidden).trainable = not frozen
    hidden = layers.Dense(128, "relu")(layers.GlobalAveragePooling2D()(hidden))
    return keras.Model(inputs, layers.Dense(10)(hidden)), *_images(512 if large else 32, 32, 10)


def transformer(large: bool, blocks: int = 4) -> Workload:
    batch, length, width = (64, 256, 512) if large else (16, 64, 128)
    inputs = keras.Input((length,), dtype="int32")
    hidden = layers.Embedding(1000, width)(inputs)
    for _ in range(blocks):
        normal = layers.LayerNormalization()(hidden)
        hidden += layers.MultiHeadAttention(width // 64, 64)(normal, normal)
        wide = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(hidden))
        hidden += layers.Dense(width)(wide)
    outputs = layers.Dense(1000)(layers.LayerNormalization()(hidden))
    x, y = np.random.default_rng(0).integers(0, 1000, (2, batch, length), dtype="int32")
    return keras.Model(inputs, outputs), x, y


def _language_model(model: Llama, batch: int, length: int) -> Workload:
    x, y = np.random.default_rng(0).integers(0, model.head.units, (2, batch, length), dtype="int32")
    return model, x, y


def gated(large: bool) -> Workload:
    if large:
        return _language_model(Llama(768, 4, 1000), 32, 256)
    return _language_model(Llama(128, 2, 1000), 8, 32)


def decoder(large: bool, quantized: str = "") -> Workload:
    model = Llama(2048, 4, 8000) if large else Llama(128, 2, 1000)
    if quantized:
        kind = getattr(keras.quantizers, f"{quantized.title()}QuantizationConfig")
        config = kind(activation_quantizer=None)
        model.quantize(config=config, filters=lambda layer: not isinstance(layer, RmsNorm))
    return _language_model(model, 1, 256 if large else 64)


def lora(large: bool, quantized: str = "") -> Workload:
    model, x, y = decoder(large, quantized)
    model.enable_lora(8)
    return model, x, y


def _normalized(x: Any, width: int, size: int, stride: int = 1) -> Any:
    x = layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
    return layers.BatchNormalization()(x)


def bottleneck(large: bool) -> Workload:
    inputs = keras.Input((56, 56, 3))
    hidden = layers.ReLU()(_normalized(inputs, 64 if large else 16, 3))
    for width in (64, 64, 128, 128) if large else (16, 32):
        is_same = hidden.shape[-1] == 4 * width
        stride = 1 if hidden.shape[-1] in (width, 4 * width) else 2
        branch = layers.ReLU()(_normalized(hidden, width, 1))
        branch = _normalized(layers.ReLU()(_normalized(branch, width, 3, stride)), 4 * width, 1)
        shortcut = hidden if is_same else _normalized(hidden, 4 * width, 1, stride)
        hidden = layers.ReLU()(shortcut + branch)
    outputs = layers.Dense(10)(layers.GlobalAveragePooling2D()(hidden))
    return keras.Model(inputs, outputs), *_images(64 if large else 4, 56, 10)


def residual(large: bool) -> Workload:
    widths = (64, 128, 256) if large else (16, 32, 64)
    inputs = keras.Input((32, 32, 3))
    hidden = layers.ReLU()(_normalized(inputs, widths[0], 3))
    for width in widths:
        for _ in range(2):
            stride = 1 if hidden.shape[-1] == width else 2
            branch = _normalized(layers.ReLU()(_normalized(hidden, width, 3, stride)), width, 3)
            shortcut = hidden if stride == 1 else _normalized(hidden, width, 1, stride)
            hidden = layers.ReLU()(shortcut + branch)
    outputs = layers.Dense(10)(layers.GlobalAveragePooling2D()(hidden))
    return keras.Model(inputs, outputs), *_images(256 if large else 32, 32, 10)


def resnet50(large: bool) -> Workload:
    batch, side = (128, 224) if large else (16, 64)
    model = keras.applications.ResNet50(
        weights=None, input_shape=(side, side, 3), classifier_activation=None
    )
    return model, *_images(batch, side, 1000)


def chain(depth: int) -> Workload:
    sys.setrecursionlimit(max(1000, 10 * depth))  # Keras walks a functional model by recursion
    inputs = hidden = keras.Input((16,))
    for _ in range(depth):
        hidden = layers.Dense(16, "tanh", kernel_initializer="orthogonal")(hidden)
    random = np.random.default_rng(0)
    x, y = random.standard_normal((32, 16), dtype="float32"), random.integers(0, 16, 32)
    return keras.Model(inputs, hidden), x, y


def dense_blocks(depth: int, width: int = 64) -> Workload:
    """Each layer adds to a running sum."""
    sys.setrecursionlimit(max(1000, 20 * depth))
    inputs = hidden = keras.Input((width,))
    for _ in range(depth):
        small = keras.initializers.VarianceScaling(1 / depth**2)
        hidden = hidden + layers.Dense(width, "relu", kernel_initializer=small)(hidden)
    random = np.random.default_rng(0)
    x, y = random.standard_normal((32, width), dtype="float32"), random.integers(0, 10, 32)
    return keras.Model(inputs, layers.Dense(10)(hidden)), x, y


# `large` asks for the size that suits a GPU.
MODELS: dict[str, Callable[[bool], Workload]] = {
    "convnet": convnet,
    "transformer": transformer,
    "frozen": lambda large: convnet(large, frozen=True),
    "resnet50": resnet50,
    "residual": residual,
    "bottleneck": bottleneck,
    "gated": gated,
    "lora": lora,
}
WRAPPERS: dict[str, Callable[[keras.Optimizer], keras.Optimizer]] = {
    "float32": lambda inner: inner,
    "stock": keras.optimizers.LossScaleOptimizer,
    "dynamic": tf_mixed.DynamicLossScaleOptimizer,
    "per-layer": tf_mixed.AdaptiveLossScaleOptimizer,
    "autocast": lambda inner: inner,
    "autocast-wrapped": tf_mixed.AdaptiveLossScaleOptimizer,
    "per-layer-16": lambda inner: tf_mixed.AdaptiveLossScaleOptimizer(inner, refresh_interval=16),
}

# Ways to store a large model's frozen weights: its policy, and how it is quantized. The first is
# Keras's own plain policy. The others run under `autocast`.
STORED = {
    "float16": ("float16", ""),
    "autocast-float16": ("float16", ""),
    "autocast-bfloat16": ("bfloat16", ""),
    "autocast-int8": ("float32", "int8"),
    "autocast-int4": ("float32", "int4"),
}


def compiled(build: Callable[..., Workload], method: str, **how: Any) -> tuple[keras.Model, Any]:
    """A model with Adam, and one batch for it."""
    keras.utils.set_random_seed(0)
    is_wide = method in ("float32", "autocast", "autocast-wrapped")
    policy, quantized = STORED.get(method, ("float32" if is_wide else "mixed_float16", ""))
    keras.mixed_precision.set_global_policy(policy)
    model, x, y = build(quantized) if quantized else build()
    if method.startswith("autocast"):
        tf_mixed.autocast(model)
    wrap = WRAPPERS["stock" if method == "float16" else "autocast" if method in STORED else method]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(wrap(keras.optimizers.Adam(1e-4)), loss, **{"jit_compile": True, **how})
    return model, (tf.constant(x), tf.constant(y))


@contextlib.contextmanager
def traced_for(gpu: bool, form: str = "") -> Iterator[None]:
    """Traces as for a GPU or a CPU. `form` forces the skip: "loop", "conditional", "selection"."""
    with mock.patch.object(finite, "on_cpu", lambda: not gpu):
        run_if = getattr(update, f"by_{form}") if form else update.run_if_under_xla()
        with mock.patch.object(update, "run_if_under_xla", lambda: run_if):
            yield


class Stepper:
    """Runs a training step, and counts the steps that were not applied."""

    def __init__(self, step: Callable[[], Any], optimizer: keras.Optimizer) -> None:
        self.step, self.optimizer, self.calls = step, optimizer, 0

    @classmethod
    def of(cls, model: keras.Model, batch: Any) -> Stepper:
        model.make_train_function()
        return cls(lambda: model.train_function(iter([batch])), model.optimizer)

    def __call__(self) -> None:
        self.step()
        self.calls += 1
        self.applied = int(self.optimizer.iterations.numpy())  # waits for the device

    def warm_up(self) -> Stepper:
        """Steps until the scale has settled."""
        self()
        while self.applied < 3:
            self()
            if self.calls > 50:
                raise RuntimeError("The scale does not settle.")
        self.calls = self.applied
        return self

    def check(self) -> None:
        if self.applied != self.calls:
            raise RuntimeError("A contender skipped steps, so its time is too low.")
