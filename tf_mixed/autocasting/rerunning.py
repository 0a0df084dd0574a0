"""Has `evaluate` and `predict` take a batch again in float32 if float16 could not serve it.

Each convolution would otherwise branch by itself, as in `products/fallback.py`, and that costs a
convolutional network more memory traffic than float32 has.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, final

import keras
import tensorflow as tf

from tf_mixed.autocasting import marking
from tf_mixed.autocasting.products import fallback
from tf_mixed.compare import modes
from tf_mixed.compat import keras_layers, tf_graphs
from tf_mixed.fit import hooks, rollback
from tf_mixed.graph import effects


@final
class _Rerun:
    """Stands in for the test or the predict function."""

    def __init__(self, function: Callable[[Any], Any], steps: int) -> None:
        self._function, self._steps = function, steps
        with tf.init_scope():  # it only rises, so that threads can share it
            self._doubts = tf.Variable(0, trainable=False, dtype=tf.int64)
        self._attempt = tf.function(self._traced_attempt, autograph=False, reduce_retracing=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_function"), name)

    def __call__(self, batches: Any) -> Any:
        """Keras gives the test function an iterator, and the predict function a list."""
        if not tf.executing_eagerly():
            return self._function(batches)
        if isinstance(batches, list):
            return self._run(batches)
        for batch in itertools.chain([next(batches)], itertools.islice(batches, self._steps - 1)):
            logs = self._run([batch])
        return logs

    def _run(self, batches: list[Any]) -> Any:
        result, is_refused = self._attempt(batches)
        if is_refused is None or not is_refused:
            return result
        with modes.suspended():
            return self._function(batches)

    def _traced_attempt(self, batches: list[Any]) -> tuple[Any, tf.Tensor | None]:
        with fallback.counted_in(self._doubts):
            traced = rollback.trace(self._function, batches)
        if not tf_graphs.uses(traced.graph, self._doubts):
            return traced(), None
        if not effects.can_be_repeated(traced.graph, ranks_agree=False):
            return self._function(batches), None
        before = self._doubts.read_value()
        result = rollback.undone_if(lambda: self._doubts > before, traced, self._doubts)
        return result, self._doubts > before


def attach(model: keras.Model, name: str) -> None:
    """Call it whenever the model has made its function of that name."""
    function = getattr(model, name)
    is_new = not isinstance(function, _Rerun) and hooks.guard_of(model, name) is None
    strategy = model.distribute_strategy
    has_strategy = tf.distribute.has_strategy() or strategy is not tf.distribute.get_strategy()
    is_plain = not (model.run_eagerly or has_strategy)
    convolves = any("kernel_size" in vars(layer) for layer in keras_layers.all_layers(model))
    if is_new and is_plain and convolves and marking.is_on(model, ["float16"]):
        setattr(model, name, _Rerun(function, model.steps_per_execution))
