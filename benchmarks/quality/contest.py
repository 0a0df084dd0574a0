"""Sets per-layer scales beside stock Keras and float32, on any builder like those of `models`.

All models share one optimizer of each kind, so that its update is compiled once. It is built for
stand-in variables, and is handed a NaN for a step whose gradients are not finite.
"""

import functools
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from benchmarks.common import measuring

MOST_SKIPS = 80  # stock has then tried every scale down to 2**-64
MOST_WEIGHTS = 128


class Run(NamedTuple):
    each: np.ndarray  # each variable's error, at the first and at the tenth applied step
    skipped: int

    @property
    def errors(self):
        return self.each.max(axis=1).tolist()

    def __repr__(self):
        return f"errors {self.errors[0]:.2%} and {self.errors[1]:.2%}, {self.skipped} skipped"


def holds(ours, stock):
    """The promise: within 1% of float32 or 1.5 times stock's error, and no stall."""
    pairs = zip(ours.errors, stock.errors, strict=True)
    return all(a <= max(0.01, 1.5 * b) for a, b in pairs) and ours.skipped <= stock.skipped + 3


@functools.cache
class Contestant:
    def __init__(self, wrapper):
        self.optimizer = optimizer = wrapper(keras.optimizers.SGD())
        self.stand_ins = [keras.Variable(0.0, dtype="float32") for _ in range(MOST_WEIGHTS)]
        optimizer.build(self.stand_ins)
        self.start = [(variable, variable.numpy()) for variable in optimizer.variables]
        apply = optimizer.apply if wrapper is measuring.Stock else optimizer.apply_unscaled
        self.apply = tf.function(lambda verdict: apply([verdict], self.stand_ins[:1]))

    def restart(self):
        for variable, value in self.start:
            variable.assign(value)

    def applied(self):
        return int(self.optimizer.inner_optimizer.iterations.numpy())

    def stepper(self, model, loss, batch, xla):
        """A function from a batch of any size to its gradients, or to None if it is skipped."""
        signature = [tf.TensorSpec([None, *t.shape[1:]], t.dtype) for t in batch]

        @tf.function(input_signature=signature, autograph=False, jit_compile=xla)
        def backward(x, y):
            with tf.GradientTape() as tape:
                value = self.optimizer.scale_loss(tf.reduce_mean(loss(y, model(x, training=True))))
            found = list(map(tf.convert_to_tensor, tape.gradient(value, model.trainable_weights)))
            if type(self.optimizer) is measuring.Stock:
                return [gradient / self.optimizer.dynamic_scale for gradient in found]
            return self.optimizer.unscale_gradients(found, self.stand_ins[: len(found)])

        def step(x, y):
            gradients, before = [g.numpy() for g in backward(x, y)], self.applied()
            self.apply(tf.constant(0.0 if all(np.isfinite(g).all() for g in gradients) else np.nan))
            return gradients if self.applied() > before else None

        return step


class Contest:
    """One model, traced once for each optimizer. Its weights and its batch may change."""

    def __init__(self, builder, xla=False):
        self.wide, x, y, settings = measuring.build(builder, "float32")
        self.model, self.xla = measuring.build(builder)[0], xla
        self.loss, self.batch = keras.losses.get(settings["loss"]), (x, y)
        self.stepper = functools.cache(
            lambda who: who.stepper(self.model, self.loss, map(tf.constant, self.batch), xla)
        )

    def exact(self):
        """Float32's gradients, with None for those that are nothing but its own rounding noise.

        The bias before a batch norm is one. Such a gradient changes when the loss is tripled.
        """
        x, y = map(tf.constant, self.batch)
        with tf.GradientTape(persistent=True) as tape:
            value = tf.reduce_mean(self.loss(y, self.wide(x, training=True)))

        def times(factor):
            found = tape.gradient(value, self.wide.trainable_weights, tf.constant(factor))
            return [tf.convert_to_tensor(gradient).numpy() / factor for gradient in found]

        return [
            once
            if np.isfinite(once).all() and measuring.worst_error([again], [once]) < 0.1
            else None
            for once, again in zip(times(1.0), times(3.0), strict=True)
        ]

    def run(self, wrapper, exact):
        contestant = Contestant(wrapper)
        contestant.restart()
        step, batch = self.stepper(contestant), self.batch
        # Without XLA, which would compile again, some steps see a batch of another size.
        other = batch if self.xla else [array[: 1 + len(array) // 2] for array in batch]
        each, skipped = np.full((2, len(exact)), np.inf), 0
        while contestant.applied() < 10 and skipped < MOST_SKIPS:
            gradients = step(*(other if contestant.applied() in (3, 4) else batch))
            skipped += gradients is None
            if gradients is not None and contestant.applied() in (1, 10):
                each[contestant.applied() // 10] = [
                    0 if e is None else measuring.worst_error([g], [e])
                    for g, e in zip(gradients, exact, strict=True)
                ]
        return Run(each, skipped)

    def both(self, always_stock=True):
        """Our run, and stock's. A perfect one can stand in for stock's, if ours holds even then."""
        exact = self.exact()
        ours, perfect = self.run(measuring.Adaptive, exact), Run(np.zeros((2, len(exact))), 0)
        if holds(ours, perfect) and not always_stock:
            return ours, perfect
        return ours, self.run(measuring.Stock, exact)
