"""A small ConvNeXt and a LoRA model, trained on Fashion-MNIST through `compile` and `fit`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import layers

from benchmarks.common import timing
from benchmarks.quality import trial
from benchmarks.zoo import models, tasks, workloads
from tf_mixed.cli.demo import images

FOLDER = Path("/usr/share/datasets/fashion-mnist")
STEPS, SEEDS = 600, range(3)


def _task(name: str, build: Callable[[], keras.Model], data: images.Images) -> tasks.Task:
    loss, score = models.CLASSIFY["loss"], tasks.accuracy_on(data)
    rate = keras.optimizers.schedules.CosineDecay(5e-3, STEPS)
    return tasks.Task(name, build, loss, data.x_train, data.y_train, score, 32, rate)


def small_convnext(data: images.Images) -> tasks.Task:
    def block(x: keras.KerasTensor) -> keras.KerasTensor:
        # 3 x 3 in place of 7 x 7: the maps are tiny, and a CPU's float16 convolutions are slow.
        y = layers.DepthwiseConv2D(3, padding="same")(x)
        y = layers.Dense(4 * x.shape[-1], "gelu")(layers.LayerNormalization(epsilon=1e-6)(y))
        return x + models.Factor(1e-6)(layers.Dense(x.shape[-1])(y))

    def build() -> keras.Model:
        inputs = keras.Input((28, 28))
        x = layers.Conv2D(16, 4, 4)(layers.Reshape((28, 28, 1))(inputs))
        x = layers.LayerNormalization(epsilon=1e-6)(x)
        x = block(x)
        x = layers.Conv2D(32, 2, 2, "same")(layers.LayerNormalization(epsilon=1e-6)(x))
        x = block(x)
        x = layers.LayerNormalization(epsilon=1e-6)(layers.GlobalAveragePooling2D()(x))
        return keras.Model(inputs, layers.Dense(10)(x))

    return _task("ConvNeXt", build, data)


def lora(data: images.Images) -> tasks.Task:
    """A frozen network that has learned the pictures upside down, and adapters of rank 8."""

    def build(weights: list[list[np.ndarray]] | None = None) -> keras.Model:
        inputs = keras.Input((28, 28))
        x = layers.Flatten()(inputs)
        for i, units in enumerate((128, 128, 10)):
            dense = layers.Dense(units, name=f"base_{i}", trainable=weights is None)
            y = dense(x)
            if weights is not None:
                dense.set_weights(weights[i])
                low = layers.Dense(8, use_bias=False)(x)
                y += layers.Dense(units, use_bias=False, kernel_initializer="zeros")(low * 2.0)
            x = layers.ReLU()(y)
        return keras.Model(inputs, y)

    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("float32")
    base = build()
    base.compile("adam", models.CLASSIFY["loss"])
    base.fit(data.x_train[:, ::-1], data.y_train, batch_size=128, verbose=0)
    weights = [base.get_layer(f"base_{i}").get_weights() for i in range(3)]
    return _task("LoRA", lambda: build(weights), data)


def training() -> None:
    data = images.fashion_mnist(FOLDER)
    for task in (small_convnext(data), lora(data)):
        rows = []
        for name in ("float32", "stock", "per-layer"):
            policy = "float32" if name == "float32" else "mixed_float16"
            method = trial.Method(name, policy, workloads.WRAPPERS[name])
            runs = list(trial.runs(task, method, STEPS, SEEDS))
            scores = ", ".join(f"{run.score:.1%}" for run in runs)
            rows.append([name, scores, ", ".join(str(run.skipped) for run in runs)])
        timing.table([task.name, "test accuracy by seed", f"skipped of {STEPS}"], rows)
