"""Two pretrained models in float32, under Keras's two mixed policies, and under `autocast`.

python -m benchmarks.quality.pretrained [t5] [resnet18] [--methods ...] [--seeds N]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.common import measuring, timing
from benchmarks.quality import training
from tf_mixed.autocasting import marking
from tf_mixed.cli.demo import images
from tf_mixed.optimizers.base import wrappers_of
from tutorials import flan_t5

POLICIES = {
    "float32": "float32",
    "stock float16": "mixed_float16",
    "stock bfloat16": "mixed_bfloat16",
    "autocast": "float32",
}
BATCH = 16


class Task(NamedTuple):
    build: Callable[[], keras.Model]
    train: Any
    validation: Any
    loss: Callable[[Any, Any], Any]
    score: Callable[[Any, Any], Any]
    xla: bool = True


def t5() -> Task:
    source = "google/flan-t5-small"
    x, y = flan_t5.encoded(flan_t5.fortunes(), source, 48)

    def build() -> keras.Model:
        flan_t5.load_weights(model := flan_t5.t5(x[0].shape[1], y.shape[1]), source)
        return model

    return Task(build, *flan_t5.split(x, y), flan_t5.token_loss, flan_t5.exact_match)


def _resnet18() -> keras.Model:
    """timm's weights, on Fashion-MNIST at twice its size, with a new head."""
    file = flan_t5.pretrained_file("timm/resnet18.a1_in1k", "model.safetensors")
    arrays = safetensors.numpy.load_file(file)

    def normalized(x: Any, convolution: str, norm: str, stride: int = 1) -> Any:
        kernel = arrays[f"{convolution}.weight"].transpose(2, 3, 1, 0)
        first = layers.Conv2D(kernel.shape[-1], len(kernel), stride, use_bias=False)
        second = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        x = second(first(layers.ZeroPadding2D(len(kernel) // 2)(x)))
        first.set_weights([kernel])
        names = ("weight", "bias", "running_mean", "running_var")
        second.set_weights([arrays[f"{norm}.{name}"] for name in names])
        return x

    inputs = keras.Input((28, 28, 1))
    x = layers.UpSampling2D(2)(layers.Concatenate()([inputs] * 3))
    x = layers.ReLU()(normalized(x, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}.downsample.0.weight" in arrays else 1
        branch = layers.ReLU()(normalized(x, f"{name}.conv1", f"{name}.bn1", stride))
        if stride == 2:
            x = normalized(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = layers.ReLU()(x + normalized(branch, f"{name}.conv2", f"{name}.bn2"))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def resnet18() -> Task:
    data = images.fashion_mnist(training.FOLDER)
    return Task(
        _resnet18,
        (data.x_train[: 50 * BATCH, ..., None], data.y_train[: 50 * BATCH]),
        (data.x_test[: 32 * BATCH, ..., None], data.y_test[: 32 * BATCH]),
        lambda y, logits: keras.ops.sparse_categorical_crossentropy(y, logits, from_logits=True),
        keras.metrics.sparse_categorical_accuracy,
        xla=False,  # on a CPU, its gradients of convolutions are slow
    )


TASKS = {"t5": t5, "resnet18": resnet18}


def _built(task: Task, method: str) -> keras.Model:
    model = measuring.build(task.build, POLICIES[method])
    return tf_mixed.autocast(model) if method == "autocast" else model


def first_step(task: Task, model: keras.Model) -> tuple[float, list[np.ndarray]]:
    """Without XLA, which on a CPU leaves out some of the roundings that a model asks for."""
    x, y = keras.tree.map_structure(lambda array: tf.constant(array[:BATCH]), task.train)
    with keras.StatelessScope(), tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_mean(task.loss(y, tf.cast(model(x, training=True), tf.float32)))
    # Stock float16 gets the scale at which its optimizer would settle.
    for scale in 2.0 ** np.arange(15, -8, -1) if model.compute_dtype == "float16" else [1.0]:
        found = tape.gradient(loss, model.trainable_weights, tf.constant(scale, tf.float32))
        if tf_mixed.all_finite(found) or not np.isfinite(loss):
            break
    return float(loss), [tf.convert_to_tensor(g).numpy() / np.float32(scale) for g in found]


class Run(NamedTuple):
    score: float
    skipped: int
    retaken: int


def _retaken_steps(model: keras.Model) -> int:
    return sum(wrapper.retaken_steps for wrapper in wrappers_of(model))


def _trained(
    task: Task, model: keras.Model, method: str, seeds: int
) -> tuple[list[np.ndarray], list[Run]]:
    """The first batch's gradients in `fit`, and a run for each seed, which orders the batches."""
    inner = keras.optimizers.Adam(3e-4)
    optimizer = measuring.Stock(inner) if method == "stock float16" else inner
    model.compile(optimizer, task.loss, metrics=[task.score], jit_compile=task.xla)
    model.optimizer.build(model.trainable_weights)
    start = [(v, v.numpy()) for v in (*model.weights, *model.optimizer.variables)]
    results, steps = [], len(task.train[1]) // BATCH
    model.train_on_batch(*keras.tree.map_structure(lambda array: array[:BATCH], task.train))
    gradients = [momentum.numpy() / (1 - inner.beta_1) for momentum in inner._momentums]
    for seed in range(seeds):
        retaken = -_retaken_steps(model)
        for variable, value in start:
            variable.assign(value)
        order = np.random.default_rng(seed).permutation(len(task.train[1]))[: steps * BATCH]
        x, y = keras.tree.map_structure(lambda array: array[order], task.train)  # noqa: B023
        model.fit(x, y, BATCH, shuffle=False, verbose=0)
        score = model.evaluate(*task.validation, BATCH, verbose=0)[1]
        retaken += _retaken_steps(model)
        results.append(Run(score, steps - int(inner.iterations.numpy()), retaken))
    return gradients, results


def _share_in_16_bits(model: keras.Model) -> str:
    if not marking.is_on(model):
        return "none" if model.compute_dtype == "float32" else "all"
    return tf_mixed.autocast_summary(model).splitlines()[-1].partition(" products")[0]


def _errors(gradients: list[np.ndarray], exact: list[np.ndarray]) -> list[str]:
    errors = [measuring.worst_error([g], [e]) for g, e in zip(gradients, exact, strict=True)]
    return [f"{np.median(errors):.2%}", f"{max(errors):.2%}"]


def compare(name: str, methods: list[str], seeds: int) -> None:
    task, rows = TASKS[name](), []
    exact = first_step(task, _built(task, "float32"))[1]
    for method in methods:
        model = _built(task, method)
        loss, gradients = first_step(task, model)
        row = [method, f"{loss:.4f}", *_errors(gradients, exact), _share_in_16_bits(model)]
        gradients, runs = _trained(task, model, method, seeds)
        row.append(" and ".join(_errors(gradients, exact)) if method == "autocast" else "")
        row.append(", ".join(f"{run.score:.1%}" for run in runs))
        row += [", ".join(str(run[field]) for run in runs) for field in (1, 2)]
        rows.append(row)
        keras.backend.clear_session()
    columns = ("first loss", "median error", "worst error", "16-bit products")
    columns += ("errors in fit", "scores", "skipped", "retaken")
    timing.table([name, *columns], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=" or ".join(TASKS))
    parser.add_argument("--methods", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for name in options.tasks:
        compare(name, options.methods, options.seeds)
