"""Trains one task with one method, and measures the result."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.demo.tasks import Task
from tf_mixed.diagnosis import probe
from tf_mixed.optimizers.base import ScalingOptimizer


class Method(NamedTuple):
    name: str
    policy: str
    wrap: Callable[[keras.Optimizer], keras.Optimizer] = lambda optimizer: optimizer


class Result(NamedTuple):
    score: float
    skipped: int
    flushed: float  # the share of gradient entries that are zero only in this method
    seconds_per_step: float


def run(
    task: Task, method: Method, steps: int, seed: int = 0, on_step: Callable[[], Any] = lambda: None
) -> Result:
    previous = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(method.policy)
    try:
        keras.utils.set_random_seed(seed)
        model = task.build()
    finally:
        keras.mixed_precision.set_global_policy(previous)
    optimizer = method.wrap(keras.optimizers.Adam(1e-3))
    model.compile(optimizer, task.loss, jit_compile=True, auto_scale_loss=False)

    data = tf.data.Dataset.from_tensor_slices((task.x, task.y))
    data = data.shuffle(len(task.x), seed).repeat().batch(task.batch_size, drop_remainder=True)
    times = []

    def tick(batch: int, logs: Any) -> None:
        times.append(time.perf_counter())
        on_step()

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=tick)
    model.fit(data.take(steps).prefetch(2), shuffle=False, verbose=0, callbacks=[clock])
    skipped = steps - int(optimizer.iterations.numpy())
    step_time = float(np.median(np.diff(times))) if steps > 1 else float("nan")
    return Result(task.score(model), skipped, _flushed(model, *next(iter(data))), step_time)


def _flushed(model: keras.Model, x: Any, y: Any) -> float:
    """Compares the gradients that the next step would apply with float32's."""

    def gradients(optimizer: keras.Optimizer | None) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            with probe.watching(model, lambda *_: None):
                loss = model.compute_loss(x, y, model(x, training=True))
            loss = loss if optimizer is None else optimizer.scale_loss(loss)
        found = tape.gradient(loss, model.trainable_weights)
        return (
            optimizer.unscale_gradients(found) if isinstance(optimizer, ScalingOptimizer) else found
        )

    ours = tf.function(lambda: gradients(model.optimizer), jit_compile=True, autograph=False)()
    with probe.in_float32(model):
        exact = gradients(None)
    pairs = zip(ours, exact, strict=True)
    lost = sum(np.count_nonzero((a.numpy() == 0) & (b.numpy() != 0)) for a, b in pairs)
    return float(lost / sum(b.shape.num_elements() for b in exact))
