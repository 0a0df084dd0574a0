"""Trains one task with one method, and measures the result."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from benchmarks.zoo.tasks import Task
from tf_mixed.compare import probe
from tf_mixed.optimizers.base import ScalingOptimizer


class Method(NamedTuple):
    name: str
    policy: str
    wrap: Callable[[keras.Optimizer], keras.Optimizer] = lambda optimizer: optimizer


class Result(NamedTuple):
    score: Any
    skipped: int
    # Both are NaN if a gradient is not finite, in this method or in float32.
    flushed: float  # the share of gradient entries that are zero only in this method
    error: float  # of the worst variable's gradient, against float32's
    seconds_per_step: float


def run(
    task: Task, method: Method, steps: int, seed: int = 0, on_step: Callable[[], Any] = lambda: None
) -> Result:
    return next(runs(task, method, steps, [seed], on_step))


def runs(
    task: Task,
    method: Method,
    steps: int,
    seeds: Sequence[int],
    on_step: Callable[[], Any] = lambda: None,
) -> Iterator[Result]:
    """One run for each seed. They share a model, because compiling takes longer than training."""
    model = _build(task, method.policy, seeds[0])
    optimizer = method.wrap(keras.optimizers.Adam(task.learning_rate))
    model.compile(optimizer, task.loss, jit_compile=True, auto_scale_loss=False)
    optimizer.build(model.trainable_weights)
    unused_state = [variable.numpy() for variable in optimizer.variables]
    compare = _comparison_with_float32(model)
    times: list[float] = []

    def tick(batch: int, logs: Any) -> None:
        times.append(time.perf_counter())
        on_step()

    for number, seed in enumerate(seeds):
        if number > 0:
            model.set_weights(_build(task, method.policy, seed).get_weights())
        for variable, value in zip(optimizer.variables, unused_state, strict=True):
            variable.assign(value)
        data = tf.data.Dataset.from_tensor_slices((task.x, task.y))
        data = data.shuffle(len(task.x), seed).repeat().batch(task.batch_size, drop_remainder=True)
        times.clear()
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=tick)
        model.fit(data.take(steps), shuffle=False, verbose=0, callbacks=[clock])
        skipped = steps - int(optimizer.iterations.numpy())
        step_time = float(np.median(np.diff(times))) if steps > 1 else float("nan")
        yield Result(task.score(model), skipped, *compare(*next(iter(data))), step_time)


def _build(task: Task, policy: str, seed: int) -> keras.Model:
    previous = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(policy)
    try:
        keras.utils.set_random_seed(seed)
        return task.build()
    finally:
        keras.mixed_precision.set_global_policy(previous)


def _comparison_with_float32(model: keras.Model) -> Callable[[Any, Any], tuple[float, float]]:
    """Returns what measures `flushed` and `error` of the gradients for a batch."""

    def gradients(x: Any, y: Any, optimizer: keras.Optimizer | None = None) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            with probe.watching(model, lambda *_: None):
                loss = model.compute_loss(x, y, model(x, training=True))
            loss = loss if optimizer is None else optimizer.scale_loss(loss)
        found = tape.gradient(loss, model.trainable_weights)
        if isinstance(optimizer, ScalingOptimizer):
            return optimizer.unscale_gradients(found)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return [gradient / optimizer.dynamic_scale for gradient in found]
        return found

    @tf.function(jit_compile=True, autograph=False)
    def as_trained(x: Any, y: Any) -> list[tf.Tensor]:
        return gradients(x, y, model.optimizer)

    def compare(x: Any, y: Any) -> tuple[float, float]:
        ours = [gradient.numpy() for gradient in as_trained(x, y)]
        with probe.in_float32(model):
            exact = [gradient.numpy().astype("float64") for gradient in gradients(x, y)]
        return flushed_and_error(ours, exact)

    return compare


def flushed_and_error(ours: list[np.ndarray], exact: list[np.ndarray]) -> tuple[float, float]:
    # A NaN is not zero, so counting would call a gradient that is all NaN 0% flushed.
    if not all(np.isfinite(gradient).all() for gradient in [*ours, *exact]):
        return math.nan, math.nan
    pairs = list(zip(ours, exact, strict=True))
    lost = sum(np.count_nonzero((a == 0) & (b != 0)) for a, b in pairs)
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) if b.any() else math.inf
        for a, b in pairs
        if a.any() or b.any()
    ]
    return float(lost / sum(b.size for b in exact)), float(max(errors, default=0))
