"""Trains one of the demo's models by one method."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.autocasting.api import autocast
from tf_mixed.cli.demo.examples import Example
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer


class Method(NamedTuple):
    name: str
    policy: str
    convert: Callable[[keras.Model], keras.Model] = lambda model: model
    wrap: Callable[[keras.Optimizer], keras.Optimizer] = lambda optimizer: optimizer


FLOAT32 = Method("float32", "float32")
STOCK = Method("stock float16", "mixed_float16", wrap=keras.optimizers.LossScaleOptimizer)
# On a card, products as small as the demo's would stay in float32, and so show nothing.
AUTOCAST = Method("tf_mixed.autocast", "float32", functools.partial(autocast, products="all"))
WRAPPER = Method("tf_mixed's optimizer", "mixed_float16", wrap=AdaptiveLossScaleOptimizer)


class Score(NamedTuple):
    right: float  # the share of the held-out examples
    loss: float  # on those
    skipped: int


@np.errstate(over="ignore")  # NumPy would warn of the -1e9 in the middle of the progress bar
def train(example: Example, method: Method, steps: int, on_step: Callable[[], Any]) -> Score:
    previous = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(method.policy)
    try:
        keras.utils.set_random_seed(0)
        model = method.convert(example.build())
    finally:
        keras.mixed_precision.set_global_policy(previous)
    optimizer = method.wrap(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-2, steps))
    )
    model.compile(optimizer, example.loss, jit_compile=True)

    data = tf.data.Dataset.from_tensor_slices((example.x, example.y))
    data = data.shuffle(len(example.x), seed=0).repeat().batch(128, drop_remainder=True)
    tick = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: on_step())
    model.fit(data.take(steps), shuffle=False, verbose=0, callbacks=[tick])
    outputs = model(example.x_test).numpy()
    right, loss = example.is_right(outputs).mean(), example.loss(example.y_test, outputs)
    return Score(float(right), float(loss), steps - int(optimizer.iterations.numpy()))
